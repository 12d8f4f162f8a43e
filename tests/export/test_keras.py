"""Files that Keras saved, against what its `predict` gave."""

import numpy as np
import pytest

from cntk2onnx import Error, GraphError, Session, UnsupportedError, convert
from cntk2onnx.export.summary import summarize
from cntk2onnx.formats.load import read_model
from cntk2onnx.graph.axis import GraphAxis
from cntk2onnx.graph.index import GraphIndex
from cntk2onnx.graph.model import Kind
from cntk2onnx.lowering.keras import LEARNING_PHASE
from cntk2onnx.lowering.ops.known_functions import KERAS, NETOPT
from cntk2onnx_runtime import InputError
from tests.plain_graphs import fed, node, stored
from tests.recorded import CASES

FOLDER = CASES.parent / "keras-models"


def recorded(name):
    calls = np.load(FOLDER / f"{name}.npz")
    return FOLDER / f"{name}.cntk", calls["x"], calls["y"]


def only(results):
    (value,) = results.values()
    return value


def user_function(module, name, x):
    return node("UserFunction", x, module=module, op_name=f"{module}.{name}", state={}, **{"class": name})


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("name", ["normalized", "stacked", "printing", "old-time-distributed", "old-flattened"])
def test_an_export_predicts_as_keras_does_and_keeps_samples_apart(name, optimize):
    path, x, y = recorded(name)
    session = Session(convert(path, optimize=optimize))
    np.testing.assert_allclose(only(session.run({"x": x[0]})), y[0], atol=1e-5)
    np.testing.assert_allclose(only(session.run({"x": x[1, :1]})), y[1, :1], atol=1e-5)
    assert not session.signature.mixes_batch
    assert not summarize(read_model(path), {})["unsupported"]


def test_the_training_branch_is_gone_even_without_rewrites():
    model = convert(recorded("normalized")[0], optimize=False)
    assert not [each.op_type for each in model.graph.node if each.op_type.startswith("Reduce")]


@pytest.mark.parametrize("saved_phase", [0, 1])
def test_training_uses_the_statistics_of_the_batch_whatever_phase_was_saved(saved_phase):
    path, x, _ = recorded("normalized")
    root = read_model(path)
    index = GraphIndex(root)
    index.select(LEARNING_PHASE).value = np.array(saved_phase, np.float32)
    (dropout,) = (f for f in index.enclosing if f.op == "Dropout")
    weights = {each.name.partition("/")[2]: each.value for each in index.variables if "normalization" in each.name}
    normalized = only(Session(convert(root, outputs=[dropout.inputs[0].uid], training=True)).run({"x": x[0]}))
    np.testing.assert_allclose(normalized.mean(0), weights["beta"], atol=1e-5)
    assert "rng" in [entry.role for entry in Session(convert(root, training=True)).signature.inputs]


def test_a_branch_that_only_broadcasts_keeps_the_shape_of_the_other():
    x = fed("x", (3,))
    chosen = node("Select", stored(1, name=LEARNING_PHASE), x, stored(2))
    total = node("ReduceElements", chosen, reductionOpName="Sum", axis=GraphAxis.static(0))
    assert only(Session(convert(total.owner)).run({"x": np.ones((2, 3), np.float32)})).tolist() == [[6], [6]]


def test_only_the_stateful_layer_goes_on_from_call_to_call():
    path, x, y = recorded("stateful")
    stream = Session(convert(path, streaming=True)).stream()
    np.testing.assert_allclose([only(stream.feed({"x": call})) for call in x], y, atol=1e-5)
    stream.reset()
    np.testing.assert_allclose(only(stream.feed({"x": x[0]})), y[0], atol=1e-5)


@pytest.mark.parametrize(("state", "mixes"), [([[1, 2], [1, 2]], False), ([[1, 2], [3, 4]], True)])
def test_stored_rows_tie_a_sample_to_its_place_in_the_batch_only_if_they_differ(state, mixes):
    session = Session(convert(node("Plus", fed("x", (2,)), node("ToBatch", stored(state))).owner))
    assert only(session.run({"x": np.float32([[10, 10], [20, 20]])})).tolist() == np.add(state, [[10], [20]]).tolist()
    assert session.signature.mixes_batch is mixes


def test_a_stateful_model_takes_only_its_own_batch_size():
    path, x, _ = recorded("stateful")
    with pytest.raises(InputError, match="exported for a batch of 2"):
        Session(path).run({"x": x[0, :1]})
    with pytest.raises(GraphError, match="batch of 2, so the batch size cannot be 3"):
        convert(path, batch_size=3)


def test_a_model_without_a_stateful_layer_does_not_pretend_to_stream():
    with pytest.raises(GraphError, match="cannot stream"):
        convert(recorded("stacked")[0], streaming=True)


@pytest.mark.parametrize("name", ["stacked", "old-flattened"])
def test_the_number_of_steps_that_keras_built_in_cannot_be_changed(name):
    with pytest.raises(GraphError, match=r"\(6, 2\) does not fit 'x'"):
        convert(recorded(name)[0], shapes={"x": (6, 2)})


def test_a_shape_that_the_file_lacks_is_asked_for():
    path, x, y = recorded("old-reshaped")
    (reshape,) = (f for f in GraphIndex(read_model(path)).enclosing if f.op == "UserFunction")
    with pytest.raises(Error, match=f"--shape {reshape.uid}="):
        convert(path)
    session = Session(convert(path, shapes={reshape.uid: (2, 3)}))
    np.testing.assert_allclose(only(session.run({"x": x[0]})), y[0], atol=1e-5)


def test_two_reshapes_around_a_softmax_are_not_taken_for_time_distributed():
    inner = node("Softmax", user_function(KERAS, "ReshapeBatch", fed("x", (2, 3))))
    with pytest.raises(UnsupportedError, match="Keras did not save the shape"):
        convert(user_function(KERAS, "ReshapeBatch", inner).owner)


@pytest.mark.parametrize(("shape", "mixes"), [((-1, 6), False), ((-1, 3), True), ((-1, 4), True), ((-1, 12), True)])
def test_a_reshape_through_the_batch_mixes_unless_each_sample_keeps_its_row(shape, mixes):
    output = node("ToBatch", node("Reshape", node("UnpackBatch", fed("x", (2, 3))), newShape=shape))
    session, x = Session(convert(output.owner)), np.arange(12, dtype=np.float32).reshape(2, 2, 3)
    assert only(session.run({"x": x})).tolist() == x.reshape(shape).tolist()
    assert session.signature.mixes_batch is mixes


def test_the_old_conversions_between_a_static_axis_and_the_batch():
    state = user_function(KERAS, "ConvertToBatch", stored([[1, 2], [3, 4]], Kind.PARAMETER))
    session = Session(convert(user_function(KERAS, "ConvertToStatic", node("Plus", state, fed("x", (2,)))).owner))
    assert only(session.run({"x": np.ones((2, 2), np.float32)})).tolist() == [[2, 3], [4, 5]]
    assert session.signature.batch_size == 2


@pytest.mark.parametrize("name", ["SignWithEstimation", "pySign"])
def test_the_signs_of_netopt_pass_a_gradient_near_zero(name):
    output = user_function(NETOPT, name, fed("x", (4,)))
    session = Session(convert(output.owner, gradients=["x"]))
    values = np.float32([[-2, 0, 0.5, 3]]), np.full((1, 4), 7, np.float32)
    sign, gradient = session.run({e.name: v for e, v in zip(session.signature.inputs, values, strict=True)}).values()
    assert (sign.tolist(), gradient.tolist()) == ([[-1, -1, 1, 1]], [[0, 7, 7, 0]])
