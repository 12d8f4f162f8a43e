import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy import signal

from cntk2onnx import GraphError, convert
from cntk2onnx.graph.axis import AxisKind, GraphAxis
from cntk2onnx.graph.model import FREE, Kind
from tests.plain_graphs import SEQUENCE, fed, node, stored
from tests.window_graphs import AVERAGE, MAX, convolution, counting, evaluate, pooling

# From CNTK 2.7. The kernel is 1, 10, 100, so the digits of each result spell its window backwards.
AUTOMATIC_PADDING = [
    (4, 1, 5, [3210, 4321, 5432, 543, 54]),
    (3, 2, 6, [210, 432, 654]),
    (2, 2, 5, [21, 43, 5]),
    (1, 3, 6, [2, 5]),
    (3, 4, 8, [321, 765]),
    (2, 5, 10, [43, 98]),
    (4, 3, 7, [3210, 6543, 76]),
]


@pytest.mark.parametrize("free", [False, True])
@pytest.mark.parametrize(("size", "stride", "length", "expected"), AUTOMATIC_PADDING)
def test_automatic_padding_is_cntks(size, stride, length, expected, free):
    y = convolution([[10 ** np.arange(size)]], fed("x", (1, FREE if free else length)), (1, stride), (False, True))
    assert evaluate(y, x=counting(1, 1, length) % 10).tolist() == [[expected]]


def test_explicit_padding_and_dilation():
    y = convolution([[[1, 10]]], fed("x", (1, 4)), lowerPad=(0, 2), upperPad=(0, 1), dilation=(1, 2))
    assert evaluate(y, x=counting(1, 1, 4)).tolist() == [[[10, 20, 31, 42, 3]]]


@pytest.mark.parametrize("maps", [(), (2,), (2, 3)])
def test_kernels_slide_along_the_channels_too_and_maps_multiply_the_leading_axes(maps):
    x, kernels = counting(1, 4, 5), counting(*maps, 2, 3)
    planes = [[signal.correlate(x[0], k, "valid") for k in row] for row in kernels.reshape(*(*maps, 1, 1)[:2], 2, 3)]
    y = convolution(kernels, fed("x", (4, 5)))
    np.testing.assert_allclose(evaluate(y, x=x)[0], np.block(planes), rtol=1e-6)


@pytest.mark.parametrize(("maps", "strides"), [((3,), (2, 2)), ((3,), (1, 3)), ((2, 2), (1, 1))])
def test_a_transposed_convolution_is_the_transpose(maps, strides):
    kernels, x, padding = counting(*maps, 2, 3) % 5, counting(1, 2, 8), (False, True)
    y = evaluate(convolution(kernels, fed("x", (2, 8)), strides, padding), x=x)
    g = counting(*y.shape) % 3
    back = convolution(kernels, fed("g", y.shape[1:]), strides, padding, transpose=True, outputShape=(2, 8))
    assert np.vdot(evaluate(back, g=g), x) == np.vdot(g, y)


def test_a_transposed_convolution_of_free_size_ends_with_its_last_window():
    y = convolution([[[1, 10, 100]]], fed("x", (1, FREE)), (1, 2), transpose=True, outputShape=(0,))
    assert evaluate(y, x=counting(1, 1, 2)).tolist() == [[[1, 10, 102, 20, 200]]]


def test_each_group_sees_its_own_channels_under_an_even_padded_kernel():
    y = convolution([[[1, 10]], [[1, 10]]], fed("x", (2, 3)), (2, 1), (False, True), groups=2)
    assert evaluate(y, x=counting(1, 2, 3)).tolist() == [[[21, 32, 3], [54, 65, 6]]]


def test_kernels_may_be_shared_along_one_axis_only():
    x, kernels = counting(2, 2, 4, 5) % 7, counting(3, 4, 2, 2, 2) % 5
    y = convolution(kernels.reshape(12, 2, 2, 2), fed("x", (2, 4, 5)), sharing=[True, True, False])
    expected = np.einsum("nchwij,kwcij->nkhw", sliding_window_view(x, (2, 2), axis=(2, 3)), kernels)
    np.testing.assert_array_equal(evaluate(y, x=x), expected)


@pytest.mark.parametrize(("padded", "expected"), [(True, [2, 4, 2]), (False, [1, 3, 1])])
def test_lengths_after_a_convolution_along_the_sequence(padded, expected):
    y = convolution(np.ones((5, 2, 3)), fed("x", (2,), SEQUENCE), (1, 2), [padded], op="ConvolutionSequenceShape")
    assert evaluate(y, x=[counting(n, 2) for n in (3, 7, 4)]).ravel().tolist() == expected


def test_a_recurrence_over_images_finds_the_shape_of_its_spliced_state():
    x, kernels = fed("x", (1, 4, 3), SEQUENCE), np.sin(counting(2, 3, 3, 3)) / 4
    state = node("PastValue", x, stored(0), offset=1)
    both = node("Splice", x, state, axis=GraphAxis(AxisKind.STATIC, -3))
    y = state.owner.inputs[0] = node("Tanh", convolution(kernels, both, padding=(False, True, True)))
    sequences = [np.cos(counting(n, 1, 4, 3)) for n in (3, 1, 2)]
    for frames, results in zip(sequences, evaluate(y, x=sequences), strict=True):
        h = np.zeros((2, 4, 3))
        for frame, result in zip(frames, results, strict=True):
            framed = np.pad(np.concatenate([frame, h]), [(0, 0), (1, 1), (1, 1)])
            h = np.tanh([signal.correlate(framed, kernel, "valid")[0] for kernel in kernels])
            np.testing.assert_allclose(result, h, atol=1e-5)


@pytest.mark.parametrize(
    ("kernels", "attributes", "message"),
    [
        ((2, 4, 6), {}, "a window of 6 cells does not fit an axis of size 5"),
        ((2, 4, 2), {"strides": (0,)}, "must be fixed and positive"),
        ((2, 4, 2), {"strides": (1, 1, 1)}, "more axes than the operand"),
        ((3, 2, 2), {"groups": 2}, "2 groups of kernels"),
        ((2,), {}, "do not fit a sample of rank 2"),
        ((4, 1, 2), {"transpose": True, "outputShape": (1, 9)}, "does not give the operand's shape"),
    ],
)
def test_impossible_geometries_are_refused(kernels, attributes, message):
    with pytest.raises(GraphError, match=message):
        convert(convolution(np.ones(kernels), fed("x", (4, 5)), **attributes).owner)


def test_onnx_runtime_folds_normalization_into_the_convolutions(tmp_path):
    x = fed("x", (16, 8, 8))
    for stride in (1, 2):
        x = convolution(np.ones((16, 16, 3, 3)), x, (16, stride, stride), (False, True, True))
        statistics = [stored(counting(16) + i, Kind.PARAMETER) for i in range(4)]
        x = node("ReLU", node("BatchNormalization", x, *statistics, spatial=True, epsilon=1e-5))
    y = pooling(pooling(x, MAX, (3, 3), (2, 2), [True]), AVERAGE, (2, 2))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(convert(y.owner).SerializeToString(), options)
    ops = [n.op_type for n in onnx.load(options.optimized_model_filepath).graph.node]
    assert ops == ["Conv", "Relu", "Conv", "Relu", "MaxPool", "GlobalAveragePool"]
