"""Small core graphs with what numpy makes of them, on the inputs where runtimes and opsets are known to differ."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from cntk2onnx import core
from cntk2onnx.core.primitives.math import precise_sigmoid
from cntk2onnx.core.primitives.pooling import average_pool, max_pool, unpool
from cntk2onnx.core.primitives.windows import Window

_rng = np.random.default_rng(0)
BLOCK = _rng.normal(size=(3, 4, 5)).astype(np.float32)
IMAGE = _rng.normal(size=(3, 2, 4, 6)).astype(np.float32)
WIDE = np.array([[-300, -90, -20, -1, 0], [0.5, 20, 90, 300, 1e4], [-1e4, -1e4, -2e4, -3e4, -1e4]], np.float32)
TIED = np.array([[1, 3, 3, 0, 3], [2, 2, 2, 2, 2], [0, -1, 0, -1, 0]], np.float32)
HALVES = np.array([[0.3, -4099, 2049, 2051], [65519, 3e-5, -1e-9, 0], [1023.99, 0.24999, 7.0019, -8.004]], np.float32)
PLACES = np.array([[4, 0, 0], [1, 2, 3], [2, 2, 2]])


@dataclass
class Expression:
    build: object
    expect: object
    arrays: tuple
    since: int = 9
    """The lowest opset that can hold it."""

    def leaves(self, fixed=False):
        """The first axis is free, unless it is `fixed`."""
        rows = core.symbol("rows")
        return [core.leaf("x", a.dtype, a.shape if fixed else (rows, *a.shape[1:])) for a in self.arrays]

    def expected(self):
        return self.expect(*(a.astype(np.float64) if a.dtype.kind == "f" else a for a in self.arrays))


def _floats(x):
    return core.cast(x, np.float32)


def _scattered(values, places):
    return np.einsum("rk,rkn->rn", values, np.eye(5)[places])


def _windows(x, fill):
    padded = np.pad(x, [(0, 0), (0, 0), (1, 0), (0, 1)], constant_values=fill)
    return np.lib.stride_tricks.sliding_window_view(padded, (2, 3), (2, 3))[:, :, ::2]


def _peaks_only(x):
    blocks = x.reshape(3, 2, 2, 2, 3, 2)
    return np.where(blocks == blocks.max((3, 5), keepdims=True), blocks, 0).reshape(x.shape)


_UNEVEN, _TILES = (Window(2, 2, before=1), Window(3, after=1)), (Window(2, 2), Window(2, 2))

EXPRESSIONS = {
    "softmax inside": Expression(lambda x: core.softmax(x, 1), lambda x: special.softmax(x, 1), (BLOCK,)),
    "softmax of rows": Expression(lambda x: core.softmax(x, 0), lambda x: special.softmax(x, 0), (BLOCK,)),
    "wide softmax": Expression(core.softmax, lambda x: special.softmax(x, -1), (WIDE,)),
    "wide log softmax": Expression(core.log_softmax, lambda x: special.log_softmax(x, -1), (WIDE,)),
    "wide log sum": Expression(
        lambda x: core.reduce_log_sum_exp(x, 1), lambda x: special.logsumexp(x, 1, keepdims=True), (WIDE,)
    ),
    "wide softplus": Expression(core.softplus, lambda x: np.logaddexp(x, 0), (WIDE,)),
    "wide log add": Expression(lambda x: core.log_add_exp(x, -x), lambda x: np.logaddexp(x, -x), (WIDE,)),
    "wide sigmoid": Expression(core.sigmoid, special.expit, (WIDE,)),
    "wide precise sigmoid": Expression(precise_sigmoid, special.expit, (WIDE,)),
    "wide tanh": Expression(core.tanh, np.tanh, (WIDE,)),
    "wide elu": Expression(core.elu, lambda x: np.where(x < 0, np.expm1(np.minimum(x, 0)), x), (WIDE,)),
    "wide asinh": Expression(core.asinh, np.arcsinh, (WIDE,)),
    "reciprocal": Expression(lambda x: 1 / x, lambda x: 1 / x, (IMAGE,)),
    "scaled rows": Expression(
        lambda x: x * (1 / core.reduce_sum(x * x, [1, 2, 3])),
        lambda x: x / (x * x).sum((1, 2, 3), keepdims=True),
        (IMAGE,),
    ),
    "cube": Expression(lambda x: core.guarded_power(x, 3), lambda x: x**3, (BLOCK,)),
    "equal": Expression(lambda x: _floats(core.equal(x, 3)), lambda x: x == 3, (TIED,)),
    "unequal": Expression(
        lambda x: _floats(core.logical_not(core.equal(x, _floats(core.equal(x, 0))))), lambda x: x != (x == 0), (TIED,)
    ),
    "at most": Expression(lambda x: _floats(core.less_equal(x, 2)), lambda x: x <= 2, (TIED,)),
    "at least": Expression(lambda x: _floats(core.greater_equal(x, 2)), lambda x: x >= 2, (TIED,)),
    "truncation": Expression(lambda x: _floats(core.cast(x * 3, np.int64)), lambda x: np.trunc(x * 3), (BLOCK,)),
    "rounded to half": Expression(
        lambda x: _floats(core.cast(x, np.float16)), lambda x: x.astype(np.float16), (HALVES,)
    ),
    "integer maximum": Expression(lambda i: _floats(core.maximum(i, 2)), lambda i: np.maximum(i, 2), (PLACES,)),
    "remainder": Expression(lambda i: _floats(core.modulo(i - 2, 3)), lambda i: (i - 2) % 3, (PLACES,)),
    "quotient": Expression(lambda i: _floats(i // 3), lambda i: i // 3, (PLACES,)),
    "sum of samples": Expression(
        lambda x: core.reduce_sum(x, [1, 2, 3]), lambda x: x.sum((1, 2, 3), keepdims=True), (IMAGE,)
    ),
    "sum apart": Expression(lambda x: core.reduce_sum(x, [0, 2]), lambda x: x.sum((0, 2), keepdims=True), (IMAGE,)),
    "negative maximum": Expression(lambda x: core.reduce_max(x, 1), lambda x: x.max(1, keepdims=True), (WIDE,)),
    "product": Expression(lambda x: core.reduce_prod(x, 1), lambda x: x.prod(1, keepdims=True), (BLOCK,)),
    "mean of rows": Expression(lambda x: core.reduce_mean(x, [0]), lambda x: x.mean(0, keepdims=True), (BLOCK,)),
    "first maximum": Expression(lambda x: _floats(core.argmax(x, 1)), lambda x: x.argmax(1, keepdims=True), (TIED,)),
    "first minimum": Expression(lambda x: _floats(core.argmin(x, 1)), lambda x: x.argmin(1, keepdims=True), (TIED,)),
    "hardmax": Expression(core.hardmax, lambda x: np.eye(5)[x.argmax(1)], (TIED,)),
    "tied top": Expression(
        lambda x: _floats(core.top_indices(x, 3)), lambda x: np.argsort(-x, kind="stable")[:, :3], (TIED,)
    ),
    "running sum": Expression(lambda x: core.cumulative_sum(x, 1), lambda x: x.cumsum(1), (BLOCK,)),
    "sum of later": Expression(
        lambda x: core.cumulative_sum(x, 1, exclusive=True, reverse=True),
        lambda x: x.sum(1, keepdims=True) - x.cumsum(1),
        (BLOCK,),
    ),
    "running sum of rows": Expression(core.cumulative_sum, lambda x: x.cumsum(0), (BLOCK,), since=11),
    "take along": Expression(
        lambda x, i: core.take_along(x, i, 1), lambda x, i: np.take_along_axis(x, i, 1), (WIDE, PLACES)
    ),
    "one hot": Expression(lambda i: core.one_hot(i, 5, np.float32), lambda i: np.eye(5)[i], (PLACES,)),
    "repeated indices": Expression(lambda x, i: core.scatter_along(x, i, 5), _scattered, (TIED[:, :3], PLACES)),
    "flipped rows": Expression(lambda x: core.flip(x, 0), lambda x: x[::-1], (BLOCK,)),
    "all rows but one": Expression(lambda x: core.narrow(x, 0, 1, x.shape[0] - 1), lambda x: x[1:], (BLOCK,)),
    "padded": Expression(
        lambda x: core.pad(x, {1: (1, 2)}, 7),
        lambda x: np.pad(x, [(0, 0), (1, 2), (0, 0)], constant_values=7),
        (BLOCK,),
    ),
    "padded by rows": Expression(
        lambda x: core.pad(x, {1: (x.shape[0], 0)}), lambda x: np.pad(x, [(0, 0), (3, 0), (0, 0)]), (BLOCK,)
    ),
    "padded integers": Expression(
        lambda i: _floats(core.pad(i, {1: (0, 1)}, 9)), lambda i: np.c_[i, [9, 9, 9]], (PLACES,)
    ),
    "joined to a fill": Expression(
        lambda x: core.concat([core.full((x.shape[0], 2), 7, np.float32), x], 1),
        lambda x: np.c_[np.full((3, 2), 7), x],
        (TIED,),
    ),
    "one row joined to a constant": Expression(
        lambda x: core.concat([core.narrow(x, 0, 0, 1), core.constant([[5, 6]], np.float32)], 1),
        lambda x: np.c_[x[:1], [[5, 6]]],
        (TIED,),
    ),
    "transposed": Expression(lambda x: core.transpose(x, (0, 3, 1, 2)), lambda x: x.transpose(0, 3, 1, 2), (IMAGE,)),
    "uneven maximum": Expression(lambda x: max_pool(x, _UNEVEN), lambda x: _windows(x, -np.inf).max((4, 5)), (IMAGE,)),
    "average with padding": Expression(
        lambda x: average_pool(x, _UNEVEN, include_padding=True), lambda x: _windows(x, 0).mean((4, 5)), (IMAGE,)
    ),
    "average without padding": Expression(
        lambda x: average_pool(x, _UNEVEN, include_padding=False),
        lambda x: np.nanmean(_windows(x, np.nan), (4, 5)),
        (IMAGE,),
    ),
    "unpooled": Expression(lambda x: unpool(max_pool(x, _TILES), x, _TILES), _peaks_only, (IMAGE,)),
}
