"""The rewrites that make a backward pass quicker on a CPU, against the forms that they replace."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cntk2onnx as C
from cntk2onnx import core
from cntk2onnx.core.grad import gradients
from cntk2onnx.core.primitives.convolution import convolve
from cntk2onnx.core.primitives.pooling import max_pool
from cntk2onnx.core.primitives.windows import Window
from cntk2onnx.core.target import ONNXRUNTIME
from cntk2onnx.passes.order import PASSES, run_passes
from tests.core_runs import compile_graph, op_types, run

windows = st.builds(Window, st.integers(2, 4), st.integers(1, 4), st.just(1), st.integers(0, 1), st.integers(0, 1))


def optimized(roots):
    return run_passes(roots, "after gradients", ONNXRUNTIME, optimize=True, training=True)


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


@pytest.mark.parametrize("layer", [C.relu, lambda x: C.pooling(C.abs(x + 1), C.MAX_POOLING, (2,), (2,))])
def test_an_infinite_slope_does_not_turn_a_closed_gradient_into_nan(layer):
    x = C.input_variable((1, 2), needs_gradient=True)
    assert C.sqrt(layer(x)).grad(np.full((1, 1, 2), -1, "f"))[0, 0, 1] == 0


def test_a_learner_does_not_keep_rectifiers_on_the_slow_form():
    x = C.input_variable(3)
    y = C.layers.Dense(1)(C.layers.Dense(4, activation=C.relu)(x))
    step = C.Trainer(y, C.square(y), C.adam(y.parameters, 0.1, 0.9)).export_step()
    assert "HardSigmoid" in op_types(step)
