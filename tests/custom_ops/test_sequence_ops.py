import functools

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, RuntimeException

from cntk2onnx_custom_ops import SEQUENCES
from tests.custom_op_models import run_op

run = functools.partial(run_op, SEQUENCES)
assert_same = functools.partial(np.testing.assert_array_equal, strict=True)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int64])
@pytest.mark.parametrize("sample", [(), (3,), (2, 1, 2)])
@settings(max_examples=20, derandomize=True, deadline=None)
@given(lengths=st.lists(st.integers(0, 4), max_size=5), slack=st.integers(0, 2))
@example(lengths=[], slack=0)
@example(lengths=[], slack=2)
@example(lengths=[0, 0], slack=0)
@example(lengths=[0, 0], slack=1)
@example(lengths=[0, 1, 0, 0, 3, 0], slack=0)
def test_ops_agree_with_a_list_of_sequences(dtype, sample, lengths, slack):
    time = max(lengths, default=0) + slack
    lengths = np.array(lengths, np.int64)
    mask = np.arange(time) < lengths[:, None]
    padded = np.random.default_rng(0).integers(1, 999, (len(lengths), time, *sample)).astype(dtype)
    padded[~mask] = 0
    packed = padded[mask]
    first, last = np.zeros((2, len(lengths), *sample), dtype)
    for i in np.flatnonzero(lengths):
        first[i], last[i] = padded[i, 0], padded[i, lengths[i] - 1]

    assert_same(run("Mask", lengths, time), mask)
    assert_same(run("Pack", padded, lengths), packed)
    assert_same(run("Unpack", packed, lengths, time), padded)
    assert_same(run("Starts", lengths), np.cumsum(lengths) - lengths)
    assert_same(run("Owners", lengths), np.repeat(np.arange(len(lengths)), lengths))
    assert_same(run("First", packed, lengths), first)
    assert_same(run("Last", packed, lengths), last)


def test_nan_stays_where_it_is():
    nan = np.nan
    assert_same(run("Pack", [[1, nan], [2, 3]], [1, 2]), [1.0, 2, 3])
    assert_same(run("Unpack", [nan, 2, nan], [1, 0, 2], 2), [[nan, 0], [0, 0], [2, nan]])
    assert_same(run("First", [nan, nan], [1, 0, 1]), [nan, 0, nan])
    assert_same(run("Last", [nan, nan], [1, 0, 1]), [nan, 0, nan])


@pytest.mark.parametrize("lengths", [[4, 1], [-1, 2], [-1, 4], [-1, 0], [2**62, 1], [-(2**63), 1], [2**63 - 1] * 2])
def test_pack_refuses_a_length_out_of_range(lengths):
    with pytest.raises((Fail, RuntimeException), match="lengths_must_be_between_zero_and_time"):
        run("Pack", np.ones((2, 3)), lengths)


@pytest.mark.parametrize("lengths", [[1], [1, 1, 0]])
def test_pack_refuses_the_lengths_of_another_batch(lengths):
    with pytest.raises((Fail, RuntimeException), match="need_one_length_per_sequence"):
        run("Pack", np.ones((2, 3)), lengths)
