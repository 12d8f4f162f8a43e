"""Pooling and unpooling."""

from __future__ import annotations

import itertools

from cntk2onnx import core
from cntk2onnx.core import Dim, Node, Shape
from cntk2onnx.core.pooling import average_pool, global_average, global_max, max_pool, unpool
from cntk2onnx.core.windows import Window, Windows, counts
from cntk2onnx.errors import GraphError
from cntk2onnx.ops.context import Call
from cntk2onnx.ops.geometry import Sliding, per_axis, slidings, windows_over
from cntk2onnx.ops.operand import Operand, full_rows
from cntk2onnx.ops.registry import cntk_op

MAX, AVERAGE = range(2)
_UNKNOWN_SHAPE = (-2,)


def pool_axes(call: Call, rank: int) -> list[Sliding]:
    window = call["unpoolingWindowShape" if "unpoolingWindowShape" in call else "poolingWindowShape"]
    return slidings(call, tuple(per_axis(window, len(window), [1] * rank)), len(window))


def is_global(call: Call) -> bool:
    return tuple(call["poolingWindowShape"]) == _UNKNOWN_SHAPE


@cntk_op("Pooling")
def pooling(call: Call, x: Operand) -> Operand:
    """The maximum or the average of each window. A window of unknown shape covers all axes but the first."""
    if call["poolingType"] not in (MAX, AVERAGE):
        raise GraphError(f"the pooling type {call['poolingType']} is neither max nor average")
    if is_global(call):
        return x.map(global_max if call["poolingType"] == MAX else global_average) if x.rank > 1 else x
    axes = pool_axes(call, x.rank)
    shape = [axis.count(n) for axis, n in zip(axes, x.shape, strict=True)]
    windows = _moving(tuple(_inside(axis, n) for axis, n in zip(axes, x.shape, strict=True)))
    images = _as_images(x.value, len(windows))
    if call["poolingType"] == MAX:
        pooled = max_pool(images, windows)
    else:
        pooled = average_pool(images, windows, include_padding=call.get("includePad", False))
    return x.with_value(_with_empty_windows(pooled, axes[-len(windows) :], x.shape[-len(windows) :])).reshape(shape)


def _inside(axis: Sliding, length: Dim) -> Window:
    """The windows that hold a real cell. Rounding up can add one that starts past the end."""
    if not _may_overshoot(axis):
        return axis.window(length)
    starting_inside = (length + axis.before(length) + (axis.stride - 1)) // axis.stride
    return axis.window(length, core.as_dim(core.minimum(axis.count(length), starting_inside)))


def _may_overshoot(axis: Sliding) -> bool:
    return axis.round_up and axis.stride > 1 and (axis.automatic or axis.stride + axis.upper > axis.size)


def _with_empty_windows(pooled: Node, axes: list[Sliding], image: Shape) -> Node:
    """They give 0, where CNTK gives -inf or NaN."""
    missing = {
        i: (0, axis.count(n) - pooled.shape[i])
        for i, (axis, n) in enumerate(zip(axes, image, strict=True), 2)
        if _may_overshoot(axis)
    }
    return core.pad(pooled, missing)


def _moving(windows: Windows) -> Windows:
    """Without the leading axes that pooling leaves as they are. An image keeps two, for which kernels are fastest."""
    kept = 2 if len(windows) > 2 else 1
    return (*itertools.dropwhile(lambda window: window == Window(1), windows[:-kept]), *windows[-kept:])


def _as_images(x: Node, rank: int) -> Node:
    return core.reshape(x, (x.shape[0], core.size(x.shape[1:-rank]), *x.shape[-rank:]))


@cntk_op("Unpooling", guess=lambda call, pooled, x: x)
def unpooling(call: Call, pooled: Operand, x: Operand) -> Operand:
    """Writes each value where its window of the second operand has its first maximum. The last window wins."""
    if call["poolingType"] != MAX:
        raise GraphError("only max pooling can be undone")
    windows = windows_over(pool_axes(call, x.rank), x.shape)
    expected = counts(windows, x.shape)
    if pooled.rank != x.rank or not all(map(core.may_equal, pooled.shape, expected)):
        raise GraphError(f"pooling gives the shape {core.describe(expected)}, not {core.describe(pooled.shape)}")
    layout, values = full_rows(pooled, x)
    windows = _moving(windows)
    small, large = (_as_images(value, len(windows)) for value in values)
    return Operand.of(unpool(small, large, windows), layout).reshape(x.shape)
