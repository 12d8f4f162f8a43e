import numpy as np
import pytest

import cntk as C
from cntk2onnx import convert
from cntk2onnx.core.subgraphs import graphs_in


def classifier(name="head"):
    x = C.input_variable(12, name="x")
    hidden = C.layers.Dense(9, C.relu)(C.layers.Dense(10, C.tanh)(x))
    return C.softmax(C.layers.Dense(8, name=name)(hidden), name="shares")


def blocks(names):
    return {name.split("/")[0] for name in names}


@pytest.mark.parametrize("target", ["onnxruntime", "cuda", "portable"])
def test_nodes_and_weights_are_named_after_their_blocks(target):
    graph = convert(classifier(), target=target).graph
    assert [node.name.split("/")[0] for node in graph.node if node.op_type == "MatMul"] == ["Dense", "Dense_2", "head"]
    assert blocks(node.name for node in graph.node) == {"Dense", "Dense_2", "head", "shares"}
    weights = {(x.name.split("/")[0], x.name.split("/")[-1], x.dims[-1]) for x in graph.initializer}
    assert weights == {(block, key, n) for block, n in (("Dense", 10), ("Dense_2", 9), ("head", 8)) for key in "Wb"}


def test_a_gradient_is_named_after_its_node_and_parameters_keep_their_names():
    graph = convert(classifier(), gradients="all").graph
    assert blocks(node.name for node in graph.node if "/gradient/" in node.name) >= {"Dense", "Dense_2", "head"}
    assert {"W", "W_2", "W_3"} <= {x.name for x in graph.initializer}


def test_names_are_unique_and_do_not_depend_on_earlier_conversions():
    words = C.sequence.input_variable(20, is_sparse=True, name="words")
    model = C.layers.Recurrence(C.layers.LSTM(4))(C.layers.Embedding(6, name="embed")(words))
    first = convert(model)
    convert(classifier())
    assert convert(model) == first
    names = [node.name for graph in graphs_in(first.graph) for node in graph.node]
    assert len(set(names)) == len(names)
    assert all("/" in name for name in names)


def test_a_very_long_name_is_not_repeated_whole():
    model = convert(classifier("n" * 10_000))
    assert np.max([len(node.name) for node in model.graph.node]) < 200
