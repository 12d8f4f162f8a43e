"""Pooling and unpooling."""

from __future__ import annotations

import itertools

from cntk2onnx import core
from cntk2onnx.core import Node
from cntk2onnx.core.primitives.pooling import average_pool, global_average, global_max, max_pool, real_cells, unpool
from cntk2onnx.core.primitives.windows import Window, Windows, counts
from cntk2onnx.errors import GraphError
from cntk2onnx.lowering.ops.context import Call
from cntk2onnx.lowering.ops.geometry import Sliding, per_axis, slidings, windows_over
from cntk2onnx.lowering.ops.operand import Operand, full_rows
from cntk2onnx.lowering.ops.registry import cntk_op

MAX, AVERAGE = range(2)
UNKNOWN_SHAPE = (-2,)


def pool_axes(call: Call, rank: int) -> list[Sliding]:
    window = call["unpoolingWindowShape" if "unpoolingWindowShape" in call else "poolingWindowShape"]
    return slidings(call, tuple(per_axis(window, len(window), [1] * rank)), len(window))


def is_global(call: Call) -> bool:
    return tuple(call["poolingWindowShape"]) == UNKNOWN_SHAPE


@cntk_op("Pooling")
def pooling(call: Call, x: Operand) -> Operand:
    """The maximum or the average of each window. A window of unknown shape covers all axes but the first."""
    if call["poolingType"] not in (MAX, AVERAGE):
        raise GraphError(f"the pooling type {call['poolingType']} is neither max nor average")
    if is_global(call):
        return x.map(global_max if call["poolingType"] == MAX else global_average) if x.rank > 1 else x
    axes = pool_axes(call, x.rank)
    moving = _moving(windows_over(axes, x.shape))
    images = _as_images(x.value, len(moving))
    if call["poolingType"] == AVERAGE:
        pooled = average_pool(images, moving, include_padding=call.get("includePad", False))
    else:
        pooled = max_pool(images, moving)
        if any(map(_may_be_empty, axes)):  # Such a window gives 0, like the average, where CNTK gives -inf.
            filled = core.greater(real_cells(moving, images.shape[2:], x.dtype), 0)
            if not core.is_full_of(filled, True):
                pooled = core.masked(pooled, core.reshape(filled, pooled.shape[2:]))
    return x.with_value(pooled).reshape((*x.shape[: -len(moving)], *pooled.shape[2:]))


def _may_be_empty(axis: Sliding) -> bool:
    """Rounding up can add a window that lies outside the image."""
    overshoot = axis.stride - 1 if axis.round_up else 0
    return overshoot > 0 if axis.automatic else max(axis.lower, axis.upper + overshoot) >= axis.size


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
