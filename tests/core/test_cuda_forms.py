"""What the CUDA provider cannot run is written in other ops. The numbers are checked on the CPU."""

import numpy as np
import onnx
import pytest
from onnx import helper
from scipy import special

from cntk2onnx import core
from cntk2onnx.backend.cuda_kernels import nodes_without_kernel
from cntk2onnx.core.primitives.convolution import convolve_transposed
from cntk2onnx.core.primitives.windows import Window
from cntk2onnx.core.target import CUDA, ONNXRUNTIME
from tests.core_runs import compile_graph, runner

MANY = np.random.default_rng(0).normal(size=(2, 3, 2, 2, 1, 2, 2, 2, 2, 3)).astype(np.float32)
ORDER = (3, 9, 0, 7, 5, 1, 8, 2, 6, 4)
OF_MANY_AXES = {
    "transpose": (lambda x: core.transpose(x, ORDER), lambda x: x.transpose(ORDER)),
    "broadcast": (lambda x: x - core.reduce_max(x, [1, 3, 8]), lambda x: x - x.max((1, 3, 8), keepdims=True)),
    "where": (lambda x: core.masked(x, core.less(x, 0)), lambda x: np.minimum(x, 0)),
    "slice": (lambda x: core.narrow(x, 1, 1, 2), lambda x: x[:, 1:]),
    "pad": (lambda x: core.pad(x, {0: (1, 0), 9: (0, 2)}), lambda x: np.pad(x, [(1, 0), *[(0, 0)] * 8, (0, 2)])),
    "softmax": (lambda x: core.softmax(x, 1), lambda x: special.softmax(x, 1)),
    "take along": (lambda x: core.take_along(x, core.argmax(x, 6), 6), lambda x: x.max(6, keepdims=True)),
    "hardmax": (core.hardmax, lambda x: x == x.max(-1, keepdims=True)),
}


@pytest.mark.parametrize("target", [ONNXRUNTIME, CUDA], ids=["onnxruntime", "cuda"])
@pytest.mark.parametrize("name", OF_MANY_AXES)
def test_only_reshapes_see_more_than_8_axes(name, target):
    build, expect = OF_MANY_AXES[name]
    x = core.leaf("x", np.float32, MANY.shape)
    model = compile_graph([x], [build(x)], target=target)
    np.testing.assert_allclose(runner(model)(MANY)[0], expect(MANY), 1e-6)
    graph = onnx.shape_inference.infer_shapes(model).graph
    wide = {v.name for v in (*graph.input, *graph.value_info, *graph.output) if len(v.type.tensor_type.shape.dim) > 8}
    assert {node.op_type for node in graph.node if wide & {*node.input, *node.output}} == {"Reshape"}


@pytest.mark.parametrize("name", ["tan", "atan", "asin", "acos", "sinh", "cosh", "asinh", "atanh"])
def test_trigonometry_stays_on_cuda(name):
    values = np.float32([-1, -0.999, -0.6, -1e-6, 0, 1e-20, 0.3, 0.9, 1, 1.5, -7, 80, 1e12, -1e30])
    values = values[:-2] if name in ("tan", "sinh", "cosh") else values
    x = core.leaf("x", np.float32, values.shape)
    model = compile_graph([x], [getattr(core, name)(x)], target=CUDA)
    assert not nodes_without_kernel(model)
    with np.errstate(all="ignore"):
        expected = getattr(np, name.replace("a", "arc", 1) if name[0] == "a" else name)(values.astype(np.float64))
    np.testing.assert_allclose(runner(model)(values)[0], expected, 2e-6)


def test_a_transposed_convolution_with_unequal_pads_stays_on_cuda():
    x = core.leaf("x", np.float32, [1, 1, 3])
    y = convolve_transposed(x, core.constant([[[1, 10, 100]]], np.float32), (Window(3, 2, before=1),), [6])
    default, cuda = (compile_graph([x], [y], target=target) for target in (ONNXRUNTIME, CUDA))
    assert nodes_without_kernel(default) == {("ConvTranspose with unequal pads", "float32"): 1}
    assert not nodes_without_kernel(cuda)
    for model in default, cuda:
        assert runner(model)(np.float32([[[1, 2, 3]]]))[0].ravel().tolist() == [10, 102, 20, 203, 30, 300]


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "reported"),
    [
        ("GRU", 3, {}, ["GRU with linear_before_reset=0"]),
        ("GRU", 3, {"linear_before_reset": 1}, []),
        ("LSTM", 8, {}, ["LSTM with peepholes"]),
        ("LSTM", 3, {"clip": 3.0}, ["LSTM with clip"]),
        ("LSTM", 3, {"direction": "bidirectional", "activations": ["Sigmoid", "Tanh", "Tanh"] * 2}, []),
        ("RNN", 3, {"activations": ["Relu"]}, ["RNN with these activations"]),
    ],
)
def test_settings_that_send_a_cell_to_the_cpu_are_reported(op_type, inputs, attributes, reported):
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in "xy")
    graph = helper.make_graph([helper.make_node(op_type, ["x"] * inputs, ["y"], **attributes)], "cell", [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])
    assert [op for op, _ in nodes_without_kernel(model)] == reported
