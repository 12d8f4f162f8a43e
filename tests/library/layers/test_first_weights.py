"""A script starts from the weights that it started from in CNTK."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cntk import _twister
from tests import first_weights

RECORDED = dict(np.load(first_weights.RECORDED))


@pytest.mark.parametrize("name", first_weights.CASES)
def test_initializers_draw_cntks_numbers(name):
    np.testing.assert_array_equal(first_weights.values_of(name), RECORDED[name], strict=True)


def test_the_generator_gives_the_number_that_the_cpp_standard_requires():
    assert _twister.twister(5489)(10_000)[-1] == 9981545732273789042


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 2**64 - 1))
def test_normal_draws_do_not_depend_on_where_a_batch_ends(seed):
    words = _twister.twister(seed)(2000)
    parts, left = [], words[:0]
    for batch in np.split(words, 100):
        values, left = _twister._standard_normal(np.concatenate([left, batch]))
        parts.append(values)
    np.testing.assert_array_equal(np.concatenate(parts), _twister._standard_normal(words)[0])
