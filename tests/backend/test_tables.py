"""Loops over tokens give the same values and gradients from their tables as from their weights."""

import functools
from dataclasses import replace

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import cntk2onnx as C
from cntk2onnx.backend.loops.tables import TABLE_BRANCH
from cntk2onnx.core.costs import Costs
from cntk2onnx.core.subgraphs import graphs_in
from cntk2onnx.core.target import ONNXRUNTIME, TARGETS
from tests.core_runs import op_types

WORDS, EMBEDDING, SIZE = 11, 1024, 32


def weight(*shape, seed=0):
    values = np.random.default_rng([seed, *shape]).normal(size=shape) / np.sqrt(shape[0])
    return C.parameter(init=values.astype(np.float32))


def tokens(name="x"):
    return C.sequence.input_variable(WORDS, is_sparse=True, name=name)


def embedded(x):
    return C.times(x, weight(WORDS, EMBEDDING))


def gates(x, count, size=SIZE):
    return C.times(x, weight(x.shape[0], count * size)) + weight(count * size)


def parts(x, count):
    size = x.shape[0] // count
    return [C.slice(x, 0, k * size, (k + 1) * size) for k in range(count)]


def lstm(ahead, delay=C.sequence.past_value):
    size = ahead.shape[0] // 4
    h, c = C.placeholder(size), C.placeholder(size)
    i, f, o, g = parts(ahead + C.times(delay(h), weight(size, 4 * size, seed=1)), 4)
    cell = C.sigmoid(f) * delay(c) + C.sigmoid(i) * C.tanh(g)
    hidden = C.sigmoid(o) * C.tanh(cell)
    return hidden.replace_placeholders({h: hidden.output, c: cell.output})


def recurrence(step):
    state = C.placeholder(SIZE)
    output = step(C.sequence.past_value(state))
    return output.replace_placeholders({state: output.output})


def gru(ahead):
    def step(h):
        (z, r, u), matrices = parts(ahead, 3), [weight(SIZE, SIZE, seed=k) for k in range(3)]
        keep, reset = C.sigmoid(z + C.times(h, matrices[0])), C.sigmoid(r + C.times(h, matrices[1]))
        return (1 - keep) * C.tanh(u + C.times(h * reset, matrices[2])) + keep * h

    return recurrence(step)


def other(ahead):
    return recurrence(lambda h: C.sin(ahead + C.times(h, weight(SIZE, SIZE))))


def both_directions():
    x = embedded(tokens())
    return C.splice(lstm(gates(x, 4)), lstm(gates(C.tanh(x), 4), C.sequence.future_value))


def with_a_value_from_another_frame():
    x = embedded(tokens())
    return recurrence(lambda h: C.sin(gates(x, 1) + h * gates(C.sequence.future_value(x), 1)))


def with_two_inputs():
    return recurrence(lambda h: C.sin(gates(embedded(tokens()), 1) + h * gates(embedded(tokens("y")), 1)))


TABULATED = {
    "both_directions": both_directions,
    "last_of_a_gru": lambda: C.sequence.last(gru(gates(embedded(tokens()), 3))),
    "no_cell": lambda: other(gates(C.relu(embedded(tokens())), 1)),
    "another_frame": with_a_value_from_another_frame,
    "two_inputs": with_two_inputs,
}


def table_branches(model):
    return [node for graph in graphs_in(model.graph) for node in graph.node if node.name.startswith(TABLE_BRANCH)]


@functools.cache
def sessions(name, sequences, gradients=None):
    graph = TABULATED[name]()
    graph = C.reduce_sum(C.square(graph), C.Axis.all_axes()) if gradients else graph
    models = [C.convert(graph, optimize=on, sequences=sequences, gradients=gradients) for on in (False, True)]
    onnx.checker.check_model(models[1], full_check=True)
    assert table_branches(models[1]) and not table_branches(models[0])
    return [C.Session(model, threads=1) for model in models]


def rows(kind, count, rng):
    dense = np.eye(WORDS, dtype=np.float32)[rng.integers(WORDS, size=count)]
    if kind == "one is scaled":
        dense[:1] *= 0.5
    if kind == "one is empty":
        dense[:1] = 0
    if kind == "bags of two":
        dense += np.roll(dense, 1, 1)
    return sparse.csr_matrix(dense)


def assert_same(pair, lengths, kind):
    rng, feed = np.random.default_rng(0), {}
    for entry in pair[0].signature.inputs:
        feed[entry.name] = [rows(kind, n, rng) for n in lengths] if entry.role == "data" else np.float32(1)
    for expected, found in zip(*(session.run(feed).values() for session in pair), strict=True):
        expected, found = (x if isinstance(x, np.ndarray) else np.concatenate(list(x)) for x in (expected, found))
        np.testing.assert_allclose(found, expected, atol=1e-5 * max(np.abs(expected).max(initial=0), 1))


@pytest.mark.parametrize("name", TABULATED)
@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    lengths=st.lists(st.integers(1, 6), min_size=1, max_size=3) | st.lists(st.integers(1, 6), min_size=25, max_size=40),
    kind=st.just("one-hot") | st.sampled_from(["one is scaled", "one is empty", "bags of two"]),
    sequences=st.sampled_from(["padded", "packed"]),
)
def test_any_batch_gives_the_values_of_the_plain_graph(name, lengths, kind, sequences):
    assert_same(sessions(name, sequences), lengths, kind)


@pytest.mark.parametrize("name", ["both_directions", "last_of_a_gru"])
def test_the_forward_pass_of_a_gradient_may_use_tables(name):
    assert_same(sessions(name, "packed", "all"), [4, 1, 3] * 10, "one-hot")


@pytest.mark.parametrize(
    ("kind", "count", "used"), [("one-hot", 30, True), ("one-hot", 2, False), ("bags of two", 30, False)]
)
def test_a_large_one_hot_batch_takes_the_tables(kind, count, used):
    model = C.convert(TABULATED["last_of_a_gru"]())
    branch = onnx.helper.get_node_attr_value(table_branches(model)[0], "then_branch")
    for node in (node for graph in graphs_in(branch) for node in graph.node if node.op_type == "Tanh"):
        node.op_type = "Cos"
    feed = {"x": [rows(kind, 3, np.random.default_rng(0))] * count}
    (found,), (right,) = (s.run(feed).values() for s in (C.Session(model), sessions("last_of_a_gru", "padded")[0]))
    assert np.allclose(found, right, atol=1e-5) != used


def test_token_ids_take_the_tables_too():
    graph, ids = TABULATED["last_of_a_gru"](), list(np.arange(90).reshape(30, 3) % WORDS)
    plain, fast = (C.convert(graph, ids=["x"], optimize=on) for on in (False, True))
    assert table_branches(fast)
    np.testing.assert_allclose(*(next(iter(C.Session(m).run({"x": ids}).values())) for m in (fast, plain)), atol=1e-5)


def test_the_file_holds_no_table():
    model = C.convert(TABULATED["last_of_a_gru"]())
    assert [list(x.dims) for x in model.graph.initializer if x.dims[:1] == [WORDS]] == [[WORDS, EMBEDDING]]


@pytest.mark.parametrize("name", ["both_directions", "last_of_a_gru"])
def test_a_kernel_and_a_table_share_the_weights_of_the_file(name):
    graph = TABULATED[name]()
    stored = sum(np.prod(x.dims) for x in C.convert(graph).graph.initializer)
    assert stored < 1.25 * sum(x.value.size for x in graph.parameters)


@pytest.mark.parametrize("target", ["onnxruntime", "cuda", "portable"])
def test_an_input_that_is_at_the_gates_already_stores_no_identity(target):
    graph = lstm(C.times(tokens(), weight(WORDS, 4 * 128)))
    model = C.convert(graph, target=target)
    assert sum(np.prod(x.dims) for x in model.graph.initializer) < 1.25 * sum(x.value.size for x in graph.parameters)
    assert_same([C.Session(C.convert(graph, optimize=False)), C.Session(model)], [3], "one-hot")


def limit_tables(monkeypatch, cells):
    monkeypatch.setitem(TARGETS, ONNXRUNTIME.name, replace(ONNXRUNTIME, costs=Costs(table_cells=cells)))


def test_the_tables_of_a_model_share_one_limit(monkeypatch):
    x = embedded(tokens())
    stacked = other(gates(x, 1)) + recurrence(lambda h: C.sin(gates(x, 1) + h * other(gates(x, 1))))
    assert len(table_branches(C.convert(stacked))) == 2
    limit_tables(monkeypatch, WORDS * SIZE)
    assert len(table_branches(C.convert(stacked))) == 1


def test_a_wide_layer_on_the_way_to_a_table_counts_towards_the_limit(monkeypatch):
    limit_tables(monkeypatch, WORDS * 500)
    graphs = [other(gates(C.tanh(gates(embedded(tokens()), 1, width)), 1)) for width in (64, 500)]
    assert [len(table_branches(C.convert(graph))) for graph in graphs] == [1, 0]


@pytest.mark.parametrize("name", ["both_directions", "no_cell"])
def test_a_quantized_model_keeps_no_embedding_in_float(name):
    model = C.convert(TABULATED[name](), quantize="int8")
    onnx.checker.check_model(model, full_check=True)
    assert [x.data_type for x in model.graph.initializer if x.dims == [WORDS, EMBEDDING]] == [onnx.TensorProto.INT8]


@pytest.mark.parametrize(("size", "kernels"), [(16, 3), (128, 1), (256, 0)])
def test_a_large_lstm_whose_input_is_at_the_gates_already_runs_as_a_scan(size, kernels):
    graph = lstm(C.times(tokens(), weight(WORDS, 4 * size)))
    plain, fast = (C.convert(graph, optimize=on) for on in (False, True))
    assert op_types(fast).count("LSTM") == kernels
    for lengths in ([3], [3, 3], [9, 1, 4]):
        assert_same([C.Session(plain), C.Session(fast)], lengths, "one-hot")
