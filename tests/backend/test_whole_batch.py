"""Every way to run a loop, against its equations in numpy: on clean data, and on data with NaN and infinities."""

import functools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cntk2onnx import core
from cntk2onnx.backend.loops.whole_batch import run_whole_batches
from cntk2onnx.core.node import substitute
from cntk2onnx.core.target import CUDA, ONNXRUNTIME, PORTABLE
from tests import loop_graphs as cells
from tests.core_runs import compile_graph, op_types, runner
from tests.loop_graphs import SIZE, build, data, stepwise

STEPS = 4
ANY_LENGTHS = st.lists(st.integers(0, 5), max_size=4)
EQUAL_LENGTHS = st.builds(lambda time, batch: [time] * batch, st.integers(1, 5), st.integers(1, 3))
WAYS = {
    "ragged": (ONNXRUNTIME, ANY_LENGTHS | st.just([1, 2, 300, 2] + [1] * 300)),
    "cuda": (CUDA, ANY_LENGTHS),
    "one sequence": (ONNXRUNTIME, st.lists(st.integers(0, 5), min_size=1, max_size=1)),
    "uniform": (PORTABLE, EQUAL_LENGTHS),
    "opset 9": (replace(PORTABLE, opset=9), EQUAL_LENGTHS),
    "unrolled": (replace(PORTABLE, control_flow=frozenset()), st.lists(st.just(STEPS), min_size=1, max_size=3)),
}
KINDS = (cells.lstm, cells.lstm_with_peepholes, cells.gru, cells.gru_resetting_last, cells.rnn)


@functools.cache
def compiled(way, cell, reverse):
    """The model, and a function of packed frames, lengths and initial states."""
    target, ((x, lengths, start), loop) = WAYS[way][0], build(cell, reverse, np.float32)
    outputs = [*loop.values(loop.updates[:1]), *map(loop.final, range(len(loop.carries)))]
    leaves, frames, batch = [x, lengths, start], x.shape[0], lengths.shape[0]
    if way == "one sequence":
        leaves, outputs = (substitute(nodes, {batch: core.as_node(1)}) for nodes in (leaves, outputs))
    if not target.ragged:
        time = STEPS if way == "unrolled" else core.symbol("time")
        equal = core.broadcast(core.as_node(time), [batch])
        leaves, count = [core.leaf("x", np.float32, (batch, time, SIZE)), start], core.frame_count(equal)
        outputs = substitute(outputs, {x: core.pack(leaves[0], equal, count), lengths: equal, frames: count})
    outputs = run_whole_batches(outputs, target, fuse=True, fixed=way not in ("ragged", "cuda"))
    model = compile_graph(leaves, outputs, target=target)
    run = runner(model)
    return model, run if target.ragged else lambda x, lengths, start: run(x.reshape(len(lengths), -1, SIZE), start)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("cell", KINDS)
@settings(max_examples=12)
@given(draws=st.data())
def test_a_frame_is_nan_exactly_where_the_equations_make_it_so(way, cell, draws):
    reverse, lengths = draws.draw(st.booleans()), draws.draw(WAYS[way][1])
    x, lengths, start = data(lengths, np.float32)
    # A ReLU passes an infinity on, and what then becomes of it is a matter of rounding.
    faults = [[np.nan]] + ([] if cell is cells.rnn else [[np.inf], [-np.inf], [np.inf, -np.inf, np.inf]])
    for row, fault in draws.draw(st.lists(st.tuples(st.integers(0, 9), st.sampled_from(faults)), max_size=2)):
        x[row : row + 1, : len(fault)] = fault
    if len(lengths) and draws.draw(st.booleans()):
        start[0, 1] = np.nan
    with np.errstate(invalid="ignore"):
        expected = stepwise(cell, reverse, x, lengths, start)
    for result, wanted in zip(compiled(way, cell, reverse)[1](x, lengths, start), expected, strict=True):
        spoilt = np.isnan(wanted).any(1)
        np.testing.assert_array_equal(np.isnan(result).any(1), spoilt)
        np.testing.assert_allclose(result[~spoilt], wanted[~spoilt], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("way", "kernels"),
    [
        ("one sequence", ["LSTM", "LSTM", "GRU", "GRU", "RNN"]),
        ("cuda", ["LSTM", "Scan", "Scan", "GRU", "Scan"]),
        ("uniform", ["LSTM", "Scan", "GRU", "GRU", "Scan"]),
        ("unrolled", ["LSTM", None, None, None, None]),
    ],
)
def test_a_loop_is_one_node_that_the_target_computes_correctly(way, kernels):
    for cell, kernel in zip(KINDS, kernels, strict=True):
        found = [
            op for op in op_types(compiled(way, cell, False)[0]) if op in ("LSTM", "GRU", "RNN", "Scan", "If", "Loop")
        ]
        assert found == [kernel] * bool(kernel)


@pytest.mark.parametrize("target", [CUDA, PORTABLE])
def test_a_row_that_has_ended_does_not_run_on_into_an_index_that_fails(target):
    lengths, frames = core.leaf("lengths", np.int64, [core.symbol("batch")]), core.symbol("frames")
    x, place = core.leaf("x", np.int64, (frames, 1)), core.carry(core.INT64, (frames, 1))
    update = core.take(core.constant([0, 1, 2, 3, 4]), place + x)
    loop = core.Loop.close(lengths, [place], [core.as_node(0)], [update], reverse=False)
    outputs = run_whole_batches([*loop.values([update]), loop.final(0)], target, fuse=True, fixed=False)
    values, finals = runner(compile_graph([x, lengths], outputs, target=target))([[4], [1], [1], [1]], [1, 0, 3])
    assert (values.ravel().tolist(), finals.ravel().tolist()) == ([4, 1, 2, 3], [4, 0, 3])
