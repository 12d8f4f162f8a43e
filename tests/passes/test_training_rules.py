"""The rewrites that make a backward pass quicker on a CPU, against the forms that they replace."""

import platform
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cntk2onnx as C
from cntk2onnx import core
from cntk2onnx.core.grad import gradients
from cntk2onnx.core.primitives.convolution import convolve, convolve_transposed
from cntk2onnx.core.primitives.pooling import max_pool
from cntk2onnx.core.primitives.windows import Window, counts
from cntk2onnx.core.target import ONNXRUNTIME
from cntk2onnx.execution.processor import channel_block
from cntk2onnx.passes.order import PASSES, run_passes
from tests.core_runs import compile_graph, op_types, run, runner

windows = st.builds(Window, st.integers(2, 4), st.integers(1, 4), st.just(1), st.integers(0, 1), st.integers(0, 1))
dilated = st.builds(
    Window, st.integers(2, 3), st.integers(1, 3), st.integers(1, 2), st.integers(0, 2), st.integers(0, 2)
)
overlapping = st.builds(Window, st.integers(4, 6), st.integers(2, 3), st.just(1), st.integers(0, 4), st.integers(0, 4))


def optimized(roots, target=ONNXRUNTIME):
    return run_passes(roots, "after gradients", target, optimize=True, training=True)


def whole_numbers(leaves, rows):
    """Their sums are exact in any order."""
    rng = np.random.default_rng(rows)
    return {x: rng.integers(-3, 4, [n if isinstance(n, int) else rows for n in x.shape]).astype("f") for x in leaves}


def test_each_pass_follows_those_that_it_needs():
    order = [each.transform for each in PASSES]
    assert all(order.index(need) < order.index(each.transform) for each in PASSES for need in each.follows)


@given(st.lists(windows, min_size=1, max_size=3), st.integers(0, 3), st.booleans())
def test_a_pool_gives_each_gradient_to_the_first_of_tied_cells(windows, rows, rectified):
    x = core.leaf("x", np.float32, (core.symbol("rows"), 2, *(5, 6, 4)[: len(windows)]))
    y = max_pool(core.relu(x) if rectified else x, tuple(windows))
    g = core.leaf("g", np.float32, y.shape)
    rng = np.random.default_rng(rows)
    feed = {each: rng.integers(-1, 3, (rows, *each.shape[1:])).astype("f") for each in (x, g)}
    plain = gradients(y, g, [x])
    assert "ScatterElements" not in op_types(compile_graph(feed, optimized(plain)))
    np.testing.assert_array_equal(*run(feed, [*optimized(plain), *plain]))


@given(st.lists(windows, min_size=1, max_size=2), st.integers(1, 3))
def test_small_images_share_one_product(windows, rows):
    x = core.leaf("x", np.float32, (core.symbol("rows"), 3, *(4, 4)[: len(windows)]))
    kernels = core.leaf("kernels", np.float32, (5, 3, *(window.size for window in windows)))
    y = convolve(x, kernels, tuple(windows))
    rng = np.random.default_rng(rows)
    feed = {x: rng.normal(size=(rows, *x.shape[1:])).astype("f"), kernels: rng.normal(size=kernels.shape).astype("f")}
    plain = [y, *gradients(y, y, [x])]
    assert "Conv" not in op_types(compile_graph(feed, optimized(plain)))
    for found, wanted in zip(run(feed, optimized(plain)), run(feed, plain), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-3)


@given(st.lists(overlapping, min_size=2, max_size=2), st.integers(1, 3), st.integers(6, 9))
def test_a_transposed_convolution_gives_the_same_by_phases(windows, rows, height):
    image = height, 8
    x = core.leaf("x", np.float32, (core.symbol("rows"), 2, *counts(windows, image)))
    kernels = core.leaf("kernels", np.float32, (2, 3, *(window.size for window in windows)))
    plain, feed = [convolve_transposed(x, kernels, tuple(windows), image)], whole_numbers([x, kernels], rows)
    assert "ConvTranspose" not in op_types(compile_graph(feed, optimized(plain)))
    np.testing.assert_array_equal(run(feed, optimized(plain))[0], run(feed, plain)[0], strict=True)


@pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="the blocked kernels are x86's")
@given(
    st.lists(dilated, min_size=2, max_size=2),
    st.sampled_from([(1, 16, 1), (3, 30, 1), (16, 16, 1), (28, 30, 1), (32, 32, 32), (20, 20, 20)]),
    st.integers(0, 3),
)
def test_blocks_of_channels_give_the_same(windows, sizes, rows):
    channels, maps, groups = sizes
    x = core.leaf("x", np.float32, (core.symbol("rows"), channels, 7, 8))
    kernels = core.leaf("kernels", np.float32, (maps, channels // groups, *(window.size for window in windows)))
    bias, target = core.leaf("bias", np.float32, (1, maps, 1, 1)), replace(ONNXRUNTIME, channel_block=channel_block())
    y, feed = convolve(x, kernels, tuple(windows), groups) + bias, whole_numbers([x, kernels, bias], rows)
    plain = [y, *gradients(y, y, [x])]
    blocked = compile_graph(feed, optimized(plain, target), target=target)
    assert "ReorderOutput" in op_types(blocked)
    for found, wanted in zip(runner(blocked)(*feed.values()), run(feed, plain), strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)


def test_an_exported_step_has_no_op_that_depends_on_the_processor():
    y = C.layers.Convolution2D(3, 16)(C.input_variable((16, 8, 8)))
    step = C.Trainer(y, C.reduce_sum(y), C.sgd(y.parameters, 0.1)).export_step()
    assert {opset.domain for opset in step.opset_import} == {""}


@given(st.integers(1, 2), st.integers(0, 3))
def test_the_gradient_of_kernels_with_one_tap(groups, rows):
    x = core.leaf("x", np.float32, (core.symbol("rows"), 3 * groups, 4, 5))
    kernels, g = (
        core.leaf("kernels", np.float32, (2 * groups, 3, 1, 1)),
        core.leaf("g", np.float32, (x.shape[0], 2 * groups, 4, 5)),
    )
    feed = whole_numbers([x, kernels, g], rows)
    (found,) = run(feed, gradients(convolve(x, kernels, (Window(1), Window(1)), groups), g, [kernels]))
    wanted = np.einsum("ngmp,ngcp->gmc", feed[g].reshape(rows, groups, 2, 20), feed[x].reshape(rows, groups, 3, 20))
    np.testing.assert_array_equal(found, wanted.reshape(kernels.shape))


@pytest.mark.parametrize("layer", [C.relu, lambda x: C.pooling(C.abs(x + 1), C.MAX_POOLING, (2,), (2,))])
def test_an_infinite_slope_does_not_turn_a_closed_gradient_into_nan(layer):
    x = C.input_variable((1, 2), needs_gradient=True)
    assert C.sqrt(layer(x)).grad(np.full((1, 1, 2), -1, "f"))[0, 0, 1] == 0


def test_a_learner_does_not_keep_rectifiers_on_the_slow_form():
    x = C.input_variable(3)
    y = C.layers.Dense(1)(C.layers.Dense(4, activation=C.relu)(x))
    step = C.Trainer(y, C.square(y), C.adam(y.parameters, 0.1, 0.9)).export_step()
    assert "HardSigmoid" in op_types(step)
