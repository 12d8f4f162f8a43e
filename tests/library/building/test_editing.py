"""Finding, cloning and replacing parts of a graph."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import cntk2onnx as C
from tests.doc_examples import run_examples

DATA = np.float32([[1, -2]])


def dense(x, scale, name):
    inner = C.placeholder()
    weight = C.parameter(init=scale * np.eye(2, dtype=np.float32), name="W")
    return C.as_block(C.relu(inner @ weight, name="active"), [(inner, x)], "Dense", name)


@pytest.fixture
def model():
    return dense(dense(C.input_variable(2, name="x"), 2, "first"), 3, "second")


def test_names_inside_blocks_need_a_depth(model):
    assert model.find_by_name("active") is None
    assert [f.op_name for f in model.find_all_with_name("active", depth=-1)] == ["ReLU", "ReLU"]
    assert model.find_by_name("active", depth=1) == model.second.active  # The last block uses the one level up.
    assert model.find_by_name("x") == model.arguments[0]
    assert (model.first.W.value[0, 0], model.W.value[0, 0]) == (2, 3)
    assert [y.name for y in C.logging.get_node_outputs(model)] == ["second", "first"]
    with pytest.raises(C.GraphError, match="2 nodes are named 'W'"):
        model.find_by_name("W")


def test_parts_are_listed_in_cntks_order():
    first, second = (C.parameter((2, 2), name=name) for name in ("first", "second"))
    result = C.input_variable(2, name="x") @ first @ second
    assert [x.name for x in result.inputs] == ["x", "first", "second"]
    assert result.parameters == (second, first)


def test_an_output_inside_a_block_can_be_evaluated(model):
    assert_allclose(model.eval(DATA, model.first.active.inputs[0]), [[2, -4]])


@pytest.mark.parametrize(("method", "parameters", "expected"), [("share", 2, 0), ("clone", 2, 6), ("freeze", 0, 6)])
def test_only_a_sharing_clone_follows_the_original(model, method, parameters, expected):
    copy = model.clone(method)
    model.W.value = np.zeros((2, 2))
    assert len(copy.parameters) == parameters
    assert_allclose(copy.eval(DATA), [[expected, 0]])


def test_a_substitution_cuts_off_what_came_before(model):
    tail = model.clone(C.CloneMethod.share, {model.first: C.input_variable(2, name="features")})
    assert ([x.name for x in tail.arguments], tail.parameters) == (["features"], (model.W,))
    assert_allclose(model.eval(DATA), [[6, 0]])


def test_a_weight_inside_a_block_can_become_an_input(model, tmp_path):
    fed = C.input_variable((2, 2), dynamic_axes=[], name="fed")
    model.clone("share", {model.first.W: fed}).save(tmp_path / "model")
    assert_allclose(C.load_model(tmp_path / "model").eval({"x": DATA, "fed": -np.eye(2)}), [[0, 6]])


def test_a_substitution_that_matches_nothing_is_reported(model):
    with pytest.warns(UserWarning, match="'stranger' is not part"):
        model.clone("share", {C.input_variable(2, name="stranger"): C.input_variable(2)})


def test_a_failed_replacement_is_undone():
    hole = C.placeholder()
    result = C.relu(hole) + C.constant([1, 2])
    with pytest.raises(C.GraphError, match="do not match"):
        result.replace_placeholders({hole: C.input_variable(3)})
    assert result.placeholders == (hole,)
    assert_allclose(result.replace_placeholders({hole: C.input_variable(2)}).eval(DATA), [[2, 2]])


def test_one_inside_serves_two_blocks():
    hole = C.placeholder()
    inside = C.square(hole)
    blocks = [C.as_block(inside, [(hole, C.constant(value))], "Square") for value in ([2], [3, 4])]
    assert_allclose(C.splice(*blocks).eval(), [4, 9, 16])


def test_two_loads_of_one_file_keep_their_state_apart(tmp_path):
    count = C.parameter(1, 0)
    C.assign(count, count + C.input_variable(1, dynamic_axes=[])).save(tmp_path / "model")
    a, b = C.load_model(tmp_path / "model"), C.load_model(tmp_path / "model")
    C.combine(a, b).eval({a.arguments[0]: [1], b.arguments[0]: [10]})
    assert (a.parameters[0].value, b.parameters[0].value) == (1, 10)


def test_convert_and_session_take_graphs_and_their_parts(model, tmp_path):
    exported = C.convert(model, outputs=model.first, gradients=[model.first.W])
    assert [entry.name for entry in C.Session(exported).signature.outputs] == ["first", "W_gradient"]
    model.save(tmp_path / "model")
    model.save(tmp_path / "onnx", C.ModelFormat.ONNX)
    for source in (model, tmp_path / "model", tmp_path / "onnx"):
        assert_allclose(C.Session(source).run({"x": DATA})["second"], [[6, 0]])


def test_the_guide_runs_and_its_edits_do_what_it_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples("python.md")

    w2, w1, b1 = (p.value for p in C.load_model("digits.model").parameters)
    pixels = np.random.default_rng(0).uniform(0, 255, (3, 64)).astype(np.float32)

    def softmax(z):
        return np.exp(z) / np.exp(z).sum(1, keepdims=True)

    def run(file, data):
        (result,) = C.Session(file).run({"pixels": data}).values()
        return result

    x = pixels / 255
    hidden = np.maximum(x @ w1 + b1, 0)
    assert_allclose(run("features.onnx", x), hidden, atol=1e-5)
    assert_allclose(run("probabilities.onnx", pixels), softmax(hidden @ w2), atol=1e-5)
    assert_allclose(run("smooth.model", x), np.logaddexp(x @ w1 + b1, 0) @ w2, atol=1e-5)
