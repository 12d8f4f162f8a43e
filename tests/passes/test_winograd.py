"""Gradients of convolutions in tiles, against the sums that define them."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cntk2onnx as C
from cntk2onnx import core
from cntk2onnx.core.grad import gradients
from cntk2onnx.core.primitives.convolution import convolve
from cntk2onnx.core.primitives.windows import Window
from cntk2onnx.core.target import ONNXRUNTIME
from cntk2onnx.passes.rules.tiles import tile_gradients
from tests.core_runs import compile_graph, op_types, runner

CHANNELS, MAPS = 72, 80


def backward(windows, image, dtype=np.float32, groups=1, channels=CHANNELS):
    """The leaves (images, kernels, the result's gradient) and the gradients of the first two."""
    x = core.leaf("x", dtype, (core.symbol("rows"), channels, *image))
    kernels = core.leaf("w", dtype, (MAPS, channels // groups, *(window.size for window in windows)))
    y = convolve(x, kernels, windows, groups)
    g = core.leaf("g", dtype, y.shape)
    return [x, kernels, g], gradients(y, g, [x, kernels])


def by_definition(windows, x, kernels, g):
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, 0), *((w.before, w.after) for w in windows)])
    to_x, to_kernels = np.zeros_like(padded), np.zeros(kernels.shape)
    for i, j in np.ndindex(kernels.shape[2:]):
        cells = np.s_[:, :, i : i + g.shape[2], j : j + g.shape[3]]
        to_kernels[:, :, i, j] = np.einsum("nkyx,ncyx->kc", g, padded[cells])
        to_x[cells] += np.einsum("nkyx,kc->ncyx", g, kernels[:, :, i, j].astype(np.float64))
    (top, left), (height, width) = (w.before for w in windows), x.shape[2:]
    return to_x[:, :, top : top + height, left : left + width], to_kernels


axes = st.builds(Window, st.integers(3, 5), before=st.integers(0, 2), after=st.integers(0, 2))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.tuples(axes, axes), st.tuples(st.integers(13, 18), st.integers(13, 18)), st.integers(0, 3))
def test_tiled_gradients_equal_their_definition(windows, image, rows):
    leaves, plain = backward(windows, image)
    model = compile_graph(leaves, tile_gradients(plain, ONNXRUNTIME))
    assert not {"Conv", "Gather", "Pad"} & set(op_types(model))
    assert op_types(model).count("MatMul") == 10  # Two for each of three images, two products, two for the kernels.
    rng = np.random.default_rng(0)
    arrays = [rng.normal(1, 1, [n if isinstance(n, int) else rows for n in x.shape]).astype("f") for x in leaves]
    for found, expected in zip(runner(model)(*arrays), by_definition(windows, *arrays), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5 * np.abs(expected).max(initial=0))


@pytest.mark.parametrize(
    "arguments",
    [
        {"windows": (Window(3, stride=2), Window(3))},
        {"windows": (Window(3), Window(3, dilation=2))},
        {"windows": (Window(1), Window(1))},
        {"windows": (Window(7), Window(7))},
        {"groups": 2},
        {"channels": 8},
        {"dtype": np.float64},
        {"image": (3, 3)},
        {"image": (500, 500)},
        {"image": (core.symbol("height"), 16)},
    ],
)
def test_other_convolutions_keep_their_plain_gradients(arguments):
    plain = backward(**{"windows": (Window(3), Window(3)), "image": (16, 16)} | arguments)[1]
    assert tile_gradients(plain, ONNXRUNTIME) == plain


@pytest.mark.parametrize("layer", [C.convolution, C.convolution_transpose])
def test_an_export_tiles_the_backward_pass_and_keeps_the_zeros_of_the_forward_pass(layer):
    rng, x = np.random.default_rng(0), C.input_variable((CHANNELS, 8, 8), name="x")
    kernels = C.parameter(init=rng.normal(size=(CHANNELS, CHANNELS, 3, 3)).astype("f"))
    y = C.relu(layer(kernels, x, auto_padding=[False, True, True]) + C.parameter((CHANNELS, 1, 1), init=0))
    loss = C.reduce_sum(y, C.Axis.all_axes())
    plain, tiled = (C.convert(loss, gradients=[x, *y.parameters], optimize=on) for on in (False, True))
    assert [op_types(model).count("Conv") for model in (plain, tiled)] == [2, 1]

    images = np.zeros((2, CHANNELS, 8, 8), "f")
    images[:, :, 1, 2] = rng.normal(size=(2, CHANNELS))
    sessions = [C.Session(model, threads=1) for model in (plain, tiled)]
    feed = {entry.name: images if entry.role == "data" else 1.0 for entry in sessions[0].signature.inputs}
    for expected, found in zip(*(session.run(feed).values() for session in sessions), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5 * np.abs(expected).max())
