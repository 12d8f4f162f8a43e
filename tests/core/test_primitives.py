import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from scipy import special

from cntk2onnx import core
from cntk2onnx.core.grad import gradients
from cntk2onnx.core.primitives.math import precise_sigmoid
from cntk2onnx.errors import GraphError
from tests.core_runs import assert_gradients_match_differences, run

RNG = np.random.default_rng(1)
ROWS = np.array([[2, 0], [2, 3]])
ALONG = np.array([[[0, 0], [3, 1], [2, 2]]] * 2)

# Each is a core function of [2, 3, 4] values in (0.1, 0.9), and the same in numpy.
FUNCTIONS = {
    "add": (lambda a, b: a + core.reduce_sum(b, 1), lambda a, b: a + b.sum(1, keepdims=True)),
    "subtract": (lambda a, b: a - b, np.subtract),
    "multiply": (lambda a, b: a * b, np.multiply),
    "divide": (lambda a, b: a / b, np.divide),
    "maximum": (core.maximum, np.maximum),
    "minimum": (core.minimum, np.minimum),
    "where": (lambda a, b: core.where(core.less(a, 0.5), a, b), lambda a, b: np.where(a < 0.5, a, b)),
    "power": (core.guarded_power, np.power),
    "log_add_exp": (core.log_add_exp, np.logaddexp),
    "matmul_stacks": (lambda a, b: core.matmul(a, core.swap_last(b)), lambda a, b: a @ b.swapaxes(1, 2)),
    "matmul_matrix": (lambda a, b: core.matmul(a, core.reshape(b, (4, 6))), lambda a, b: a @ b.reshape(4, 6)),
    "concat": (lambda a, b: core.concat([a, b, a], 1), lambda a, b: np.concatenate([a, b, a], 1)),
    "negate": (core.negate, np.negative),
    "absolute": (lambda x: core.absolute(x - 0.5), lambda x: abs(x - 0.5)),
    "relu": (lambda x: core.relu(x - 0.5), lambda x: np.maximum(x - 0.5, 0)),
    "elu": (lambda x: core.elu(x - 0.5), lambda x: np.where(x < 0.5, np.expm1(x - 0.5), x - 0.5)),
    "identity": (core.identity, np.asarray),
    "exp": (core.exp, np.exp),
    "log": (core.log, np.log),
    "log1p": (core.log1p, np.log1p),
    "sqrt": (core.sqrt, np.sqrt),
    "guarded_log": (core.guarded_log, np.log),
    "guarded_sqrt": (core.guarded_sqrt, np.sqrt),
    "guarded_reciprocal": (core.guarded_reciprocal, np.reciprocal),
    "sigmoid": (core.sigmoid, special.expit),
    "precise_sigmoid": (precise_sigmoid, special.expit),
    "softplus": (core.softplus, lambda x: np.logaddexp(x, 0)),
    **{name: (getattr(core, name), getattr(np, name)) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"a{n}": (getattr(core, f"a{n}"), getattr(np, f"arc{n}")) for n in ("sin", "cos", "tan", "sinh", "tanh")},
    "reshape": (lambda x: core.reshape(x, (4, 6)), lambda x: x.reshape(4, 6)),
    "broadcast": (lambda x: core.broadcast(x, (5, 2, 3, 4)), lambda x: np.broadcast_to(x, (5, 2, 3, 4))),
    "transpose": (lambda x: core.transpose(x, (2, 0, 1)), lambda x: x.transpose(2, 0, 1)),
    "narrow": (lambda x: core.narrow(x, 2, 1, 2), lambda x: x[:, :, 1:3]),
    "split": (lambda x: core.multiply(*core.split(x, 2, 2)), lambda x: x[..., :2] * x[..., 2:]),
    "pad": (lambda x: core.pad(x, {1: (2, 1)}, 7), lambda x: np.pad(x, [(0, 0), (2, 1), (0, 0)], constant_values=7)),
    "flip": (lambda x: core.flip(x, 1), lambda x: x[:, ::-1]),
    "take": (lambda x: core.take(x, core.constant(ROWS), 2), lambda x: x.take(ROWS, 2)),
    "take_along": (lambda x: core.take_along(x, core.constant(ALONG), 2), lambda x: np.take_along_axis(x, ALONG, 2)),
    "scatter_add": (
        lambda x: core.scatter_add(x, core.constant([1, 1]), 3),
        lambda x: np.stack([0 * x[0], x.sum(0), 0 * x[0]]),
    ),
    "sum": (lambda x: core.reduce_sum(x, (0, 2)), lambda x: x.sum((0, 2), keepdims=True)),
    "mean": (lambda x: core.reduce_mean(x, [1]), lambda x: x.mean(1, keepdims=True)),
    "max": (lambda x: core.reduce_max(x, 1), lambda x: x.max(1, keepdims=True)),
    "min": (lambda x: core.reduce_min(x, 2), lambda x: x.min(2, keepdims=True)),
    "prod": (lambda x: core.reduce_prod(x, 1), lambda x: x.prod(1, keepdims=True)),
    "log_sum_exp": (lambda x: core.reduce_log_sum_exp(x, 2), lambda x: special.logsumexp(x, 2, keepdims=True)),
    "cumulative_sum": (lambda x: core.cumulative_sum(x, 1, exclusive=True), lambda x: x.cumsum(1) - x),
    "softmax": (lambda x: core.softmax(x, 1), lambda x: special.softmax(x, 1)),
    "log_softmax": (core.log_softmax, lambda x: special.log_softmax(x, -1)),
}


def _feed(name, dtype):
    count = 2 if list(FUNCTIONS).index(name) <= list(FUNCTIONS).index("concat") else 1
    return {core.leaf("x", dtype, (2, 3, 4)): RNG.uniform(0.1, 0.9, (2, 3, 4)).astype(dtype) for _ in range(count)}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-13)])
def test_emitted_and_folded_values_equal_numpy(name, dtype, tolerance):
    (ours, reference), feed = FUNCTIONS[name], _feed(name, dtype)
    expected = reference(*(a.astype(np.float64) for a in feed.values()))
    for result in run(feed, [ours(*feed), ours(*map(core.constant, feed.values()))]):
        assert result.dtype == dtype
        np.testing.assert_allclose(result, expected, rtol=tolerance, atol=tolerance / 10)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients_equal_finite_differences(name):
    feed = _feed(name, np.float64)
    assert_gradients_match_differences(feed, FUNCTIONS[name][0](*feed))


@pytest.mark.parametrize("name", ["atan", "asinh", "softplus", "log1p", "sinh"])
def test_doubles_stay_accurate_at_extremes(name):
    values = np.array([0, 1e-300, 1e-20, 1e-8, 1, 40, 700, 1e200, np.inf])
    values = values if name == "log1p" else np.concatenate([values, -values])
    x = core.leaf("x", np.float64, values.shape)
    with np.errstate(over="ignore"):
        expected = FUNCTIONS[name][1](values)
    np.testing.assert_allclose(run({x: values}, [FUNCTIONS[name][0](x)])[0], expected, rtol=1e-13)


@given(arrays.mutually_broadcastable_shapes(num_shapes=2, max_dims=4, max_side=3))
def test_broadcasting_follows_numpy_and_its_gradient_counts_the_copies(shapes):
    a, b = (core.leaf("x", np.float64, shape) for shape in shapes.input_shapes)
    assert (a + b).shape == shapes.result_shape
    (slope,) = gradients(a + b, core.full(shapes.result_shape, 1, np.float64), [a])
    (result,) = run({a: np.zeros(a.shape), b: np.zeros(b.shape)}, [slope])
    np.testing.assert_array_equal(result, np.full(a.shape, np.prod(shapes.result_shape) / np.prod(a.shape)))


@given(st.integers(0, 3), st.integers(0, 3))
def test_free_sizes_reshape_even_when_empty(rows, columns):
    x = core.leaf("x", np.float32, (core.symbol("rows"), core.symbol("columns"), 2))
    value = RNG.normal(size=(rows, columns, 2)).astype(np.float32)
    merged = core.reshape(x, (x.shape[0] * x.shape[1], 2))
    flat, back, kept = run({x: value}, [merged, core.reshape(-merged, x.shape), core.unsqueeze(x, 2)])
    np.testing.assert_array_equal(flat, value.reshape(rows * columns, 2))
    np.testing.assert_array_equal(back, -value)
    np.testing.assert_array_equal(kept, value[:, :, None])


def test_equal_expressions_are_one_node_and_leaves_are_not():
    a, b = (core.leaf("x", np.float32, (3,)) for _ in range(2))
    assert a is not b
    assert core.tanh(a + 2) is core.tanh(a + 2)
    assert a * 1 + 0 is a


def test_a_broadcast_constant_is_not_stored_in_full():
    assert core.full((1000, 1000), 1, np.float32).array is None


def test_absurd_shapes_are_refused_before_anything_is_allocated():
    with pytest.raises(GraphError, match="impossible shape"):
        core.full((2**30, 2**30), 0, np.float32)


def test_a_failed_requirement_names_itself_at_run_time():
    x = core.leaf("x", np.float32, (2,))
    checked = core.require(x, core.all_true(core.greater(x, 0)), "x must be positive")
    np.testing.assert_array_equal(run({x: np.float32([1, 2])}, [checked])[0], [1, 2])
    with pytest.raises(Exception, match="x must be positive"):
        run({x: np.float32([1, -2])}, [checked])


@given(st.lists(st.integers(0, 3), min_size=2, max_size=6), st.randoms(use_true_random=False))
def test_any_transposition_equals_numpys(shape, random):
    order, array = random.sample(range(len(shape)), len(shape)), np.arange(np.prod(shape), dtype="f").reshape(shape)
    x = core.leaf("x", np.float32, (core.symbol("rows"), *shape[1:]))
    np.testing.assert_array_equal(run({x: array}, [core.transpose(x, order)])[0], array.transpose(order), strict=True)


@given(st.lists(st.integers(0, 2), min_size=3, max_size=3), *[st.lists(st.integers(0, 3), max_size=3)] * 2)
def test_axes_of_one_come_and_go_between_free_sizes(sizes, before, after):
    def with_ones(dims, places):
        dims = list(dims)
        for place in places:
            dims.insert(place, 1)
        return dims

    free, array = [core.symbol(name) for name in "abc"], np.arange(np.prod(sizes), dtype="f")
    x = core.leaf("x", np.float32, with_ones(free, before))
    (found,) = run({x: array.reshape(with_ones(sizes, before))}, [core.reshape(x, with_ones(free, after))])
    np.testing.assert_array_equal(found, array.reshape(with_ones(sizes, after)), strict=True)


@given(st.lists(st.integers(0, 4), max_size=12), st.integers(0, 2), st.sampled_from([(3,), (40,), (2, 16)]))
def test_scattered_rows_add_up_and_keep_their_nans_to_themselves(indices, spare, row):
    count, length = core.symbol("count"), core.leaf("length", np.int64, ())
    values, places = core.leaf("values", np.float32, (count, *row)), core.leaf("places", np.int64, [count])
    array = np.random.default_rng(0).normal(size=(len(indices), *row)).astype("f")
    array[:1, 0] = np.nan
    expected = np.zeros((max(indices, default=-1) + 1 + spare, *row), "f")
    np.add.at(expected, np.int64(indices), array)
    feed = {values: array, places: np.int64(indices), length: np.int64(len(expected))}
    np.testing.assert_allclose(
        run(feed, [core.scatter_add(values, places, length)])[0], expected, atol=1e-6, strict=True
    )


@given(st.lists(st.integers(0, 4), max_size=5), st.sampled_from([(3,), (40,), (130,), (2, None)]))
def test_the_frames_of_each_sequence_add_up(lengths, row):
    x = core.leaf("x", np.float32, (core.symbol("frames"), *(n or core.symbol("free") for n in row)))
    n = core.leaf("n", np.int64, [core.symbol("batch")])
    array = np.random.default_rng(0).normal(size=(sum(lengths), *(n or 3 for n in row))).astype("f")
    expected = np.zeros((len(lengths), *array.shape[1:]), "f")
    np.add.at(expected, np.repeat(np.arange(len(lengths)), lengths), array)
    (found,) = run({x: array, n: np.int64(lengths)}, [core.sum_frames(x, n)])
    np.testing.assert_allclose(found, expected, atol=1e-6, strict=True)


def test_the_gradient_of_scattering_wide_rows_equals_finite_differences():
    x = core.leaf("x", np.float64, (4, 40))
    scattered = core.scatter_add(x * x, core.constant([2, 0, 2, 2], np.int64), 5)
    assert_gradients_match_differences({x: np.random.default_rng(0).normal(size=(4, 40))}, scattered)
