"""What converted legacy nodes compute, against their definitions in NumPy."""

import itertools

import numpy as np
import pytest
from scipy.special import log_softmax, logsumexp

import cntk2onnx
from tests.formats.legacy_writer import Network, pack, shape, text


def draw(*sizes, seed=0):
    return np.random.default_rng([seed, *sizes]).uniform(0.1, 1, sizes).astype(np.float32)


@pytest.fixture
def run(tmp_path):
    """Converts a node and gives its value for batches of sequences."""

    def run(net, output, **feeds):
        net.lists = {"Output": [output]}
        path = tmp_path / "model.dnn"
        path.write_bytes(net.to_bytes())
        model = cntk2onnx.convert(path, outputs=[output], keep_sequence_axis=True)
        return cntk2onnx.Session(model).run(feeds)[output]

    return run


@pytest.fixture
def check(run):
    """Compares a node's value for one sequence, or its one value for all frames."""

    def check(net, output, expected, **feeds):
        result = run(net, output, **{name: [frames] for name, frames in feeds.items()})
        result = np.asarray(result[0] if feeds and np.ndim(expected) else result)
        assert result.shape == np.shape(expected)
        np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-6)

    return check


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("count", [1, 3])
def test_lookup_table(check, count, sparse):
    table, words = draw(5, 2), np.array([[4, 0, 1], [2, 2, 3]])[:, :count]
    net = Network()
    y = net.node("LookupTable", net.parameter(table), net.input("x", 5 * count, sparse=sparse))
    check(net, y, table[words].reshape(2, -1), x=np.eye(5, dtype=np.float32)[words].reshape(2, -1))


def test_row_repeat(check):
    net, x = Network(), draw(4, 2, 3)
    check(net, net.node("RowRepeat", net.input("x", 2, 3), payload=pack("Q", 3)), np.tile(x, (1, 3, 1)), x=x)


def test_khatri_rao_product(check):
    net, a, b = Network(), draw(4, 2), draw(4, 3)
    y = net.node("KhatriRaoProduct", net.input("a", 2), net.input("b", 3))
    check(net, y, [np.kron(right, left) for left, right in zip(a, b, strict=True)], a=a, b=b)


def test_diagonal(check):
    net, matrix = Network(), draw(3, 3)
    check(net, net.node("Diagonal", net.parameter(matrix)), np.diag(matrix)[:, None])


@pytest.mark.parametrize(
    ("node_type", "definition"),
    [
        ("MatrixL1Reg", lambda x: np.abs(x).sum()),
        ("MatrixL2Reg", np.linalg.norm),
        ("SumElements", np.sum),
        ("SumColumnElements", lambda x: x.sum(axis=1, keepdims=True)),
        ("ExponentialLinearUnit", lambda x: np.where(x > 0, x, np.expm1(x))),
        ("Cosine", np.cos),
    ],
)
def test_nodes_of_one_input(check, node_type, definition):
    net, x = Network(), draw(4, 3) - 0.5
    check(net, net.node(node_type, net.input("x", 3)), definition(x), x=x)


@pytest.mark.parametrize(
    ("node_type", "definition"),
    [
        ("Pow", np.power),
        ("CrossEntropy", lambda a, b: -np.sum(a * np.log(b))),
        ("CrossEntropyWithSoftmax", lambda a, b: -np.sum(a * log_softmax(b, axis=1))),
        ("SquareError", lambda a, b: np.sum((a - b) ** 2)),
        ("ErrorPrediction", lambda a, b: np.sum(a.argmax(1) != b.argmax(1))),
    ],
)
def test_nodes_of_two_inputs(check, node_type, definition):
    net, a, b = Network(), draw(6, 3), draw(6, 3, seed=1)
    check(net, net.node(node_type, net.input("a", 3), net.input("b", 3)), definition(a, b), a=a, b=b)


def test_clip_takes_its_bounds_first(check):
    net, x = Network(), draw(4, 3)
    check(net, net.node("Clip", net.parameter([0.3]), net.parameter([0.6]), net.input("x", 3)), x.clip(0.3, 0.6), x=x)


def test_trace_passes_its_input_on(check):
    net, x = Network(), draw(4, 3)
    payload = text("hello") + pack("QQ??", 1, 2, 0, 0) + text("") + pack("??", 0, 1) + b"; \0" * 8 + pack("QQ", 9, 9)
    check(net, net.node("Trace", net.input("x", 3), payload=payload), x, x=x)


@pytest.mark.parametrize(("version", "sizes"), [(2, (3, 1, 1)), (31, (3,))])
@pytest.mark.parametrize(
    ("node_type", "definition"),
    [
        ("PerDimMeanVarNormalization", lambda x, mean, scale: (x - mean) * scale),
        ("PerDimMeanVarDeNormalization", lambda x, mean, scale: x / scale + mean),
    ],
)
def test_precomputed_normalization(check, node_type, definition, version, sizes):
    net, x, mean, scale = Network(version), draw(4, *sizes), draw(*sizes), draw(*sizes, seed=1)
    net.input("x", *sizes)
    statistics = [
        net.node(kind, "x", payload=b"\1" + net.matrix(value.ravel()))
        for kind, value in (("Mean", mean), ("InvStdDev", scale))
    ]
    check(net, net.node(node_type, "x", *statistics), definition(x, mean, scale), x=x)


def test_a_matrix_takes_a_whole_image(check):
    net, weights, x = Network(), draw(24, 5), draw(3, 2, 3, 4)
    check(net, net.times(net.parameter(weights), net.input("x", 2, 3, 4)), x.reshape(3, 24) @ weights, x=x)


def test_inner_product(check):
    net, weights, x = Network(), draw(4), draw(3, 2, 4)
    check(net, net.times(net.parameter(weights), net.input("x", 2, 4), output_rank=0), x @ weights, x=x)


def test_transpose_times(check):
    net, weights, x = Network(), draw(5, 4), draw(3, 4)
    y = net.times(net.parameter(weights), net.input("x", 4), node_type="TransposeTimes")
    check(net, y, x @ weights.T, x=x)


def test_times_with_a_scalar_scales(check):
    net, x = Network(), draw(3, 4)
    y = net.times(net.reduce(net.input("x", 4), "Plus", axis=0), "x")
    check(net, y, x.sum(axis=1, keepdims=True) * x, x=x)


@pytest.mark.parametrize(
    ("bounds", "new", "expected"), [((0, 0), (0, 2), (12, 2)), ((2, 4), (6,), (6, 4)), ((1, 1), (1,), (2, 3, 4, 1))]
)
def test_reshape_replaces_a_range_of_axes(check, bounds, new, expected):
    net, x = Network(), draw(3, 2, 3, 4)
    y = net.node("Reshape", net.input("x", 2, 3, 4), payload=pack("ii", *bounds) + shape(*new))
    check(net, y, x.reshape(3, *expected), x=x)


@pytest.mark.parametrize(
    ("payload", "order"), [(pack("ii", 1, 3), (0, 3, 2, 1)), (pack("ii4Q", 0, 0, 3, 1, 2, 0), (0, 3, 1, 2))]
)
def test_transpose(check, payload, order):
    net, x = Network(), draw(3, 2, 3, 4)
    check(net, net.node("TransposeDimensions", net.input("x", 2, 3, 4), payload=payload), x.transpose(order), x=x)


def test_strided_slice(check):
    net, x = Network(), draw(3, 7, 2)
    check(net, net.slice(net.input("x", 7, 2), 1, -1, axis=2, stride=2), x[:, 1:-1:2], x=x)


def test_gather_from_a_matrix(check):
    net, table, indices = Network(), draw(5, 2), np.float32([[4], [0], [4]])
    check(net, net.node("GatherPacked", net.input("i", 1), net.parameter(table)), table[[4, 0, 4]], i=indices)


def test_frames_chosen_by_two_conditions(check):
    """BrainScript gives the axes of all Where nodes the same name, whatever their lengths."""
    net, x = Network(), draw(5, 2)
    net.input("x", 2)

    def total_where(condition):
        where = net.node("Where", net.input(condition, 1), payload=text("WhereNodeAxis"))
        return net.node("SumElements", net.node("GatherPacked", net.node("PackedIndex", "x", where), "x"))

    y = net.node("Minus", total_where("a"), total_where("b"))
    a, b = np.float32([[1], [0], [1], [1], [0]]), np.float32([[0], [1], [0], [0], [0]])
    check(net, y, np.sum((a - b) * x), x=x, a=a, b=b)


@pytest.mark.parametrize("version", [1, 2])
def test_a_recurrent_network_from_before_tensors(check, version):
    """Its input claims to be an image, which rows and columns took no notice of."""
    net, x = Network(version), draw(4, 6)
    weights, recurrent, peephole, bias = draw(7, 3), draw(3, 3), draw(3), draw(6)
    shifted = net.node("Plus", net.input("x", 6), net.parameter(bias))
    joined = net.node("RowStack", net.slice(shifted, 2, 6), net.delay("h", 3, initial=0.1))
    memory = net.node(
        "DiagTimes", net.parameter(peephole), net.times(net.parameter(recurrent), net.delay("h", 3, initial=0.1))
    )
    net.node("Tanh", net.node("Minus", net.times(net.parameter(weights), joined), memory), name="h")
    h, expected = np.full(3, 0.1), []
    for frame in x:
        h = np.tanh(np.concatenate([(frame + bias)[2:], h]) @ weights - peephole * (h @ recurrent))
        expected.append([h])
    check(net, "h", expected, x=x.reshape(4, 6, 1, 1))


def hwc_windows(x, kernel, strides, padded):
    """[frame, column, row, channel, kernel column, kernel row] for images that lie column after column."""
    frames, height, width, channels = x.shape
    x = x.reshape(frames, width, height, channels)
    if padded:
        x = np.pad(x, [(0, 0), *((size // 2, (size - 1) // 2) for size in kernel[::-1]), (0, 0)])
    return np.lib.stride_tricks.sliding_window_view(x, kernel[::-1], axis=(1, 2))[:, :: strides[1], :: strides[0]]


def as_declared(columns_first):
    frames, width, height, channels = columns_first.shape
    return columns_first.reshape(frames, height, width, channels)


@pytest.mark.parametrize(
    ("version", "kernel", "strides", "padded"),
    [
        *itertools.product([2, 31], [(3, 5)], [(1, 1), (3, 2)], [False, True]),
        (31, (2, 4), (2, 1), True),
    ],
)
def test_hwc_convolution(check, version, kernel, strides, padded):
    net, x, weights = Network(version), draw(2, 6, 7, 3), draw(3, kernel[1], kernel[0], 4)
    matrix = net.parameter(weights.reshape(-1, 4))
    y = net.image_convolution(matrix, net.input("x", 6, 7, 3), kernel, strides, 4, padded, hwc=True)
    check(net, y, as_declared(np.tensordot(hwc_windows(x, kernel, strides, padded), weights, axes=3)), x=x)


def test_old_hwc_padding_gives_an_even_kernel_one_more_place(check):
    net, x, weights = Network(2), draw(2, 4, 4, 1), draw(4, 1)
    y = net.image_convolution(net.parameter(weights), net.input("x", 4, 4, 1), (2, 2), (1, 1), 1, padded=True, hwc=True)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), (2, 2), (1, 2))
    check(net, y, windows.reshape(2, 5, 5, 4) @ weights, x=x)


@pytest.mark.parametrize("hwc", [False, True])
@pytest.mark.parametrize(("node_type", "reduce"), [("MaxPooling", np.max), ("AveragePooling", np.mean)])
def test_old_pooling(check, node_type, reduce, hwc):
    net, x = Network(4), draw(2, 6, 7, 5)
    if hwc:
        expected = as_declared(reduce(hwc_windows(x, (2, 3), (2, 1), padded=False), axis=(4, 5)))
    else:
        expected = reduce(np.lib.stride_tricks.sliding_window_view(x, (2, 3), axis=(2, 3))[:, :, ::2], axis=(4, 5))
    check(net, net.image_pooling(node_type, net.input("x", 6, 7, 5), (2, 3), (2, 1), hwc), expected, x=x)


@pytest.mark.parametrize(("node_type", "reduce"), [("MaxPooling", np.max), ("AveragePooling", np.mean)])
def test_later_hwc_pooling_keeps_the_fault_that_it_was_trained_with(check, node_type, reduce):
    net, x = Network(5), draw(2, 6, 7, 5)
    windows = np.lib.stride_tricks.sliding_window_view(x.reshape(2, 5, 7, 6), 3, axis=2)[:, :, ::2]
    expected = reduce(windows, axis=4).reshape(2, -1)[:, :75].reshape(2, 5, 3, 5)
    check(net, net.image_pooling(node_type, net.input("x", 6, 7, 5), (2, 3), (1, 2), hwc=True), expected, x=x)


@pytest.mark.parametrize("version", [4, 31])
def test_chw_convolution_reads_kernels_end_to_end(check, version):
    net, x, weights = Network(version), draw(2, 3, 6, 7), draw(4, 3, 2, 3)
    matrix = net.parameter(weights.reshape(-1, 4))
    y = net.image_convolution(matrix, net.input("x", 3, 6, 7), (2, 3), (2, 1), 4, padded=False, hwc=False)
    windows = np.lib.stride_tricks.sliding_window_view(x, (2, 3), axis=(2, 3))[:, :, ::2]
    check(net, y, np.einsum("nchwij,kcij->nkhw", windows, weights), x=x)


def test_convolution_without_sharing(check):
    net, x, weights = Network(), draw(2, 3, 4, 5), draw(2, 3, 3, 3, 2, 3)
    matrix = net.parameter(weights.reshape(18, 18))
    y = net.convolution(matrix, net.input("x", 3, 4, 5), (3, 2, 3), (3, 1, 1), maps=2, shared=False)
    windows = np.lib.stride_tricks.sliding_window_view(x, (2, 3), axis=(2, 3))
    check(net, y, np.einsum("nchwij,khwcij->nkhw", windows, weights), x=x)


def test_groups_are_recovered_from_the_kernels(check):
    net, x, weights = Network(), draw(2, 6, 4), draw(4, 3, 1)
    y = net.convolution(net.parameter(weights), net.input("x", 6, 4), (3, 1), (6, 1), maps=4)
    check(net, y, (weights.reshape(2, 2, 3) @ x.reshape(2, 2, 3, 4)).reshape(2, 4, 4), x=x)


def test_transposed_convolution(check):
    net, x, weights = Network(), draw(2, 4, 3, 3), draw(4, 5, 2, 2)
    matrix = net.parameter(weights.reshape(-1, 4))
    y = net.convolution(matrix, net.input("x", 4, 3, 3), (5, 2, 2), (5, 2, 2), maps=4, transpose=True)
    check(net, y, np.einsum("nkhw,kcij->nchiwj", x, weights).reshape(2, 5, 6, 6), x=x)


def test_cast(run):
    net, x = Network(), draw(2, 3)
    y = net.node("Cast", net.input("x", 3))
    np.testing.assert_array_equal(run(net, y, x=[x])[0], x, strict=True)


def test_gaussian_mixture(check):
    net, scores, means, log_deviations, x = Network(), draw(2), draw(2, 3), draw(2, seed=1), draw(4, 3)
    parameters = map(net.parameter, (scores, means.ravel(), log_deviations))
    y = net.node("GMMLogLikelihood", *parameters, net.input("x", 3))
    variances = np.exp(2 * log_deviations)
    densities = -np.sum((x[:, None] - means) ** 2, axis=2) / variances / 2 - np.log(2 * np.pi * variances)
    check(net, y, logsumexp(log_softmax(scores) + densities, axis=1, keepdims=True), x=x)


@pytest.mark.parametrize(
    ("version", "node_type", "image"),
    [
        (2, "Reshape", pack("3Q", 3, 0, 2)),
        (2, "DeprecatedReshape", shape(2, 3, 2)),
        (31, "LegacyReshape", shape(2, 3, 2)),
    ],
)
def test_legacy_reshape_labels_a_column_as_an_image(check, version, node_type, image):
    net, x = Network(version), draw(4, 12, 1, 1)
    check(net, net.node(node_type, net.input("x", 12, 1, 1), payload=pack("Q", 12) + image), x.reshape(4, 2, 3, 2), x=x)


@pytest.mark.parametrize("rows", [2, 8])
def test_legacy_reshape_splits_and_joins_frames(run, rows):
    net, sequences = Network(), [draw(4, 4), draw(2, 4), draw(6, 4)]
    y = net.node("LegacyReshape", net.input("x", 4), payload=pack("Q", rows) + shape(1, rows, 1))
    for result, x in zip(run(net, y, x=sequences), sequences, strict=True):
        np.testing.assert_array_equal(result, x.reshape(-1, 1, rows, 1))


@pytest.mark.parametrize("cached", [False, True])
def test_time_reverse(run, cached):
    net, sequences = Network(2), [draw(4, 2, 1, 1), draw(1, 2, 1, 1), draw(3, 2, 1, 1)]
    y = net.node("TimeReverse", net.input("x", 2), payload=(b"\1" + net.matrix(draw(5, 2))) * cached)
    for result, x in zip(run(net, y, x=sequences), sequences, strict=True):
        np.testing.assert_array_equal(result, x[::-1])
