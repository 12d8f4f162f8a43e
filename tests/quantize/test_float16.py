import numpy as np
import onnx
import pytest

import cntk2onnx as C
from cntk2onnx_conformance.selfcheck import check
from tests.quantize.models import WIDTH, error, frames, layer, noise, recurrence, residual_network, weight_bytes


def embedded():
    return layer(C.times(C.input_variable(100, is_sparse=True, name="x"), C.parameter(init=noise(100, WIDTH))))


MODELS = {
    "dense": (lambda: C.softmax(layer(C.relu(layer(C.input_variable(WIDTH, name="x")) + 1), seed=1)), noise(5, WIDTH)),
    "convolutions": (lambda: residual_network(C.input_variable((32, 4, 4), name="x")), noise(2, 32, 4, 4)),
    "cell": (lambda: recurrence("plain"), [noise(n, WIDTH) for n in (40, 1, 7)]),
    "scan": (lambda: recurrence("projected"), [noise(n, WIDTH) for n in (40, 1, 7)]),
    "embedding": (embedded, np.eye(100, dtype=np.float32)),
}


@pytest.mark.parametrize("target", ["onnxruntime", "cuda", "portable"])
@pytest.mark.parametrize("name", MODELS)
def test_weights_take_half_the_bytes_behind_the_same_interface(name, target):
    build, x = MODELS[name]
    y = build()
    exact, model = C.convert(y, target=target), C.convert(y, target=target, quantize="float16")
    onnx.checker.check_model(model, full_check=True)
    assert (model.graph.input, model.graph.output) == (exact.graph.input, exact.graph.output)
    assert weight_bytes(model) < 0.55 * weight_bytes(exact)
    assert 0 < error(frames(model, x), frames(exact, x)) < 3e-3
    assert model.doc_string.startswith("In float16") and "in norm" in model.doc_string
    assert "agrees with its samples run alone" in check(model)


def test_normalizations_and_sums_stay_in_float32():
    x = C.input_variable(WIDTH, name="x")
    h = layer((x - 101325) / 8) * 500  # Neither the input nor the squares of h fit float16.
    y = C.softmax(h / C.sqrt(C.reduce_sum(h * h)))
    model, data = C.convert(y, quantize="float16"), 101325 + 8 * noise(4, WIDTH)
    typed = onnx.shape_inference.infer_shapes(model).graph
    half = {each.name for each in typed.value_info if each.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16}
    assert {node.op_type for node in typed.node if node.output[0] in half} == {"Cast", "MatMul"}
    assert error(frames(model, data), frames(C.convert(y), data)) < 1e-3


@pytest.mark.parametrize("scale", [1e-7, 1e6])
def test_a_layer_whose_weights_do_not_fit_stays_as_it_is(scale):
    y = C.times(C.input_variable(WIDTH), C.parameter(init=noise(WIDTH, WIDTH) * np.float32(scale)))
    with pytest.warns(UserWarning, match="Nothing was quantized"):
        assert C.convert(y, quantize="float16").graph == C.convert(y).graph


@pytest.mark.parametrize("target", ["onnxruntime", "portable"])
def test_a_tied_embedding_is_stored_once_in_half_the_bytes(target):
    table = C.parameter(init=noise(100, WIDTH))
    y = C.times_transpose(C.tanh(C.times(C.input_variable(100, is_sparse=True, name="x"), table)), table)
    model, rows = C.convert(y, target=target, quantize="float16"), np.eye(100, dtype=np.float32)
    assert weight_bytes(model) < 0.55 * table.value.nbytes
    assert 0 < error(frames(model, rows), np.tanh(table.value) @ table.value.T) < 3e-3


def test_frames_that_are_put_in_order_of_time_between_two_layers_load_on_a_cpu():
    x = C.sequence.input_variable(WIDTH, name="x")
    y = C.layers.Recurrence(C.layers.LSTM(8))(C.relu(layer(x)))
    data = list(noise(3, 5, WIDTH))
    model = C.convert(y, quantize="float16", sequence_length=5)
    assert 0 < error(frames(model, data), frames(C.convert(y), data)) < 3e-3
