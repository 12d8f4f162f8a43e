"""Convolution and pooling primitives, against loops over the definition and against finite differences."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cntk2onnx import core
from cntk2onnx.core.costs import Costs
from cntk2onnx.core.grad import gradients
from cntk2onnx.core.primitives.convolution import convolve, convolve_transposed
from cntk2onnx.core.primitives.normalization import Standardize, scale_channels
from cntk2onnx.core.primitives.pooling import average_pool, global_average, global_max, max_pool, unpool
from cntk2onnx.core.primitives.regions import RegionMax
from cntk2onnx.core.primitives.windows import Window, counts
from cntk2onnx.passes.rules.convolution import convolve_rows_apart
from tests.core_runs import assert_gradients_match_differences, run

DTYPES = st.sampled_from([np.float32, np.float64])


@st.composite
def geometries(draw, pooling=False):
    """Windows and an image that they fit. Those of a pool always hold a real cell."""
    windows, image = [], []
    for _ in range(draw(st.sampled_from([1, 2, 2, 3, 4]))):
        size, stride = draw(st.integers(1, 3)), draw(st.integers(1, 3))
        margins = st.integers(-1, size - 1 if pooling else 3)
        window = Window(size, stride, 1 if pooling else draw(st.integers(1, 2)), draw(margins), draw(margins))
        windows.append(window)
        image.append(max(window.span - window.before - window.after, 3) + draw(st.integers(0, 2)))
    return tuple(windows), tuple(image)


def covered(windows, image):
    """Each place, with the cells of the image under it by their place in the window."""
    for place in np.ndindex(counts(windows, image)):
        cells = {
            tap: tuple(p * w.stride + t * w.dilation - w.before for w, p, t in zip(windows, place, tap, strict=True))
            for tap in np.ndindex(*(w.size for w in windows))
        }
        yield place, {tap: c for tap, c in cells.items() if all(0 <= i < n for i, n in zip(c, image, strict=True))}


def fed(array, free=False):
    sizes = [core.symbol("size") if axis == 0 or (free and axis > 1) else n for axis, n in enumerate(array.shape)]
    return core.leaf("x", array.dtype, sizes)


def with_gradients(feed, y, seed):
    return run(feed, [y, *gradients(y, core.reshape(core.constant(seed), y.shape), list(feed))])


def assert_close(actual, expected, dtype):
    for a, b in zip(actual, expected, strict=True):
        assert (a.dtype, a.shape) == (dtype, b.shape)
        np.testing.assert_allclose(a, b, atol=1e-4 if dtype == np.float32 else 1e-11)


@given(geometries(), st.integers(1, 2), st.integers(1, 3), DTYPES, st.booleans())
def test_convolution_and_both_transposes_follow_the_definition(geometry, groups, channels, dtype, free):
    (windows, image), rng = geometry, np.random.default_rng(0)
    x = rng.normal(size=(2, groups * channels, *image)).astype(dtype)
    kernels = rng.normal(size=(groups * 2, channels, *(w.size for w in windows))).astype(dtype)
    g = rng.normal(size=(2, groups * 2, *counts(windows, image))).astype(dtype)
    y, to_x, to_kernels = np.zeros(g.shape), np.zeros(x.shape), np.zeros(kernels.shape)
    for place, cells in covered(windows, image):
        for tap, cell in cells.items():
            for i in range(groups):
                maps, sources = slice(2 * i, 2 * i + 2), slice(channels * i, channels * (i + 1))
                at_y, at_x, at_kernels = (..., maps, *place), (..., sources, *cell), (maps, ..., *tap)
                y[at_y] += x[at_x] @ kernels[at_kernels].T
                to_x[at_x] += g[at_y] @ kernels[at_kernels]
                to_kernels[at_kernels] += g[at_y].T @ x[at_x]

    a, b = fed(x, free), core.leaf("kernels", dtype, kernels.shape)
    assert_close(with_gradients({a: x, b: kernels}, convolve(a, b, windows, groups), g), [y, to_x, to_kernels], dtype)
    a = fed(g, free)
    transposed = convolve_transposed(a, b, windows, image, groups)
    assert_close(with_gradients({a: g, b: kernels}, transposed, x), [to_x, y, to_kernels], dtype)


@given(geometries(pooling=True), DTYPES, st.booleans())
def test_the_first_maximum_gets_the_gradient_and_the_last_unpooled_value(geometry, dtype, free):
    (windows, image), rng = geometry, np.random.default_rng(0)
    x = rng.integers(-4, 0, size=(2, 2, *image)).astype(dtype)
    g = rng.normal(size=(2, 2, *counts(windows, image))).astype(dtype)
    y, to_x, unpooled = np.zeros(g.shape), np.zeros(x.shape), np.zeros(x.shape)
    for place, cells in covered(windows, image):
        for plane in np.ndindex(2, 2):
            peak = max((plane + cell for cell in cells.values()), key=x.__getitem__)
            y[plane + place], unpooled[peak] = x[peak], g[plane + place]
            to_x[peak] += g[plane + place]
    a = fed(x, free)
    assert_close(with_gradients({a: x}, max_pool(a, windows), g), [y, to_x], dtype)
    assert_close(run({a: x}, [unpool(core.constant(g), a, windows)]), [unpooled], dtype)


@given(geometries(pooling=True), DTYPES, st.booleans(), st.booleans())
def test_averages_divide_by_the_real_cells_or_by_the_window(geometry, dtype, free, include_padding):
    (windows, image), rng = geometry, np.random.default_rng(0)
    x = rng.normal(size=(2, 2, *image)).astype(dtype)
    g = rng.normal(size=(2, 2, *counts(windows, image))).astype(dtype)
    y, to_x = np.zeros(g.shape), np.zeros(x.shape)
    for place, cells in covered(windows, image):
        divisor = np.prod([w.size for w in windows]) if include_padding else len(cells)
        for cell in cells.values():
            y[..., *place] += x[..., *cell] / divisor
            to_x[..., *cell] += g[..., *place] / divisor
    a = fed(x, free)
    assert_close(with_gradients({a: x}, average_pool(a, windows, include_padding=include_padding), g), [y, to_x], dtype)


WINDOWS = Window(3, 1, 1, 1, 1), Window(2, 2, 1, 0, 1)
EDGES = [core.constant([[edge]] * 2) for edge in ([0, 1], [2, 3], [0, 2, 2], [1, 2, 4])]


def channel_values(x):
    return core.reduce_sum(x, [0, 2, 3])


FUNCTIONS = {
    "convolve": lambda a, b: convolve(a, core.narrow(core.narrow(b, 2, 0, 3), 3, 0, 2), WINDOWS),
    "transposed": lambda a, b: convolve_transposed(a, core.narrow(core.narrow(b, 2, 0, 3), 3, 0, 2), WINDOWS, (4, 9)),
    "max_pool": lambda a, b: max_pool(a * b, WINDOWS),
    "average_pool": lambda a, b: average_pool(a * b, WINDOWS, include_padding=False),
    "global_average": lambda a, b: global_average(a * b),
    "global_max": lambda a, b: global_max(a * b),
    "unpool": lambda a, b: unpool(core.narrow(a * b, 3, 0, 3), b, WINDOWS),
    "region_max": lambda a, b: RegionMax()(a * b, *EDGES),
    "scale_channels": lambda a, b: scale_channels(a, channel_values(b), channel_values(b * b)),
    "standardize": lambda a, b: Standardize((0, 2, 3), 0.01)(a, channel_values(b), channel_values(b * b)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients_match_finite_differences(name):
    arrays = np.random.default_rng(1).normal(size=(2, 2, 2, 4, 5))
    feed = {core.leaf("x", np.float64, array.shape): array for array in arrays}
    assert_gradients_match_differences(feed, FUNCTIONS[name](*feed))


@given(st.integers(3, 5), st.integers(1, 2), st.integers(0, 6), st.integers(0, 6), st.integers(1, 2), st.integers(0, 2))
def test_a_layer_with_few_maps_is_the_same_row_by_row(size, dilation, before, after, stride, rows):
    rng, windows = np.random.default_rng(0), (Window(size, 1, dilation, before, after), Window(2, stride, before=1))
    x = core.leaf("x", np.float32, (core.symbol("rows"), 8, core.symbol("height"), 5))
    y = convolve(x, core.constant(rng.normal(size=(3, 8, size, 2)), np.float32), windows)
    apart = convolve_rows_apart(y, lambda _: True, Costs())
    np.testing.assert_allclose(*run({x: rng.normal(size=(rows, 8, 10, 5)).astype("f")}, [apart, y]), atol=1e-4)
