"""Loops against the same equations run step by step in numpy."""

import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cntk2onnx import core
from tests.core_runs import assert_gradients_match_differences, compile_graph, op_types, runner
from tests.loop_graphs import (
    CELLS,
    MATRICES,
    build,
    data,
    gru,
    lstm_on_one_matrix,
    lstm_with_peepholes,
    rnn,
    running_sum,
    stepwise,
)


@functools.cache
def compiled(cell, reverse):
    leaves, loop = build(cell, reverse, np.float32)
    model = compile_graph(leaves, [*loop.values(loop.updates[:1]), *map(loop.final, range(len(loop.carries)))])
    return model, runner(model)


@pytest.mark.parametrize("cell", CELLS)
def test_cells_are_fused_by_their_equations_alone(cell):
    kernels = set(op_types(compiled(cell, False)[0])) & {"LSTM", "GRU", "RNN"}
    assert kernels == {CELLS[cell]} - {None}


@pytest.mark.parametrize("cell", CELLS)
@given(lengths=st.lists(st.integers(0, 6), max_size=5) | st.lists(st.integers(1, 6), max_size=5), reverse=st.booleans())
def test_any_batch_equals_its_sequences_run_stepwise(cell, lengths, reverse):
    arrays = data(lengths, np.float32)
    for result, expected in zip(compiled(cell, reverse)[1](*arrays), stepwise(cell, reverse, *arrays), strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("reverse", [False, True])
def test_a_sequence_that_runs_on_over_the_nans_of_others_does_not_show_them(cell, reverse):
    lengths = [0, 1, 40, *np.random.default_rng(0).integers(1, 25, 40)]
    arrays = data(lengths, np.float32)
    spoilt, clean = np.arange(len(lengths)) % 2 == 0, stepwise(cell, reverse, *arrays)
    arrays[0][np.repeat(spoilt, lengths)] = np.nan
    shown = [np.repeat(~spoilt, lengths), ~spoilt, ~spoilt]
    for result, expected, rows in zip(compiled(cell, reverse)[1](*arrays), clean, shown, strict=False):
        np.testing.assert_allclose(result[rows], expected[rows], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("cell", [lstm_on_one_matrix, lstm_with_peepholes, gru, running_sum])
@pytest.mark.parametrize(("lengths", "reverse"), [([4], False), ([3, 1, 0, 4], False), ([1, 3, 3], True)])
def test_gradients_through_loops_equal_finite_differences(cell, lengths, reverse):
    matrices = core.leaf("w", np.float64, MATRICES.shape)
    leaves, loop = build(cell, reverse, np.float64, matrices)
    output = loop.values([loop.updates[0] * loop.carries[-1]])[0] + core.sum_all(matrices)
    assert_gradients_match_differences(
        dict(zip([*leaves, matrices], [*data(lengths, np.float64), MATRICES], strict=True)), output
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: core.unpack(x, n, 5),
        lambda x, n: core.pack(core.tanh(core.unpack(x, n, 5)), n, x.shape[0]),
        lambda x, n: core.spread(core.sum_frames(x * x, n), n, x.shape[0]),
        core.Edge(last=True),
        core.Edge(last=False),
    ],
)
def test_gradients_of_sequence_primitives_equal_finite_differences(function):
    leaves = build(rnn, False, np.float64)[0][:2]
    assert_gradients_match_differences(
        dict(zip(leaves, data([2, 0, 4, 1], np.float64), strict=False)), function(*leaves)
    )
