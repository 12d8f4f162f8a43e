"""Computes values of very many axes through views of few, since CUDA's kernels for most ops stop at 8 axes."""

from __future__ import annotations

from dataclasses import replace

from cntk2onnx.core.node import Node, as_shape, size
from cntk2onnx.core.primitives.index import (
    ArgExtreme,
    CheckedIndices,
    Hardmax,
    ScatterAlong,
    ScatterInto,
    TakeAlong,
    TopIndices,
)
from cntk2onnx.core.primitives.math import Elementwise
from cntk2onnx.core.primitives.move import Broadcast, Pad, Slice, Transpose, broadcast, pad, reshape, resized, transpose
from cntk2onnx.core.primitives.reduce import Reduce, Softmax
from cntk2onnx.core.primitives.sequences import Edge, Unpack

MOST_AXES = 8


def with_few_axes(y: Node) -> Node | None:
    """A node that computes the same with at most `MOST_AXES` axes in each limited op, if `y` itself does not."""
    if len(y.shape) <= MOST_AXES:
        return None
    primitive, inputs = y.primitive, y.inputs
    match primitive:
        case Elementwise():
            result = primitive(*(_flat(x if size(x.shape) == 1 else broadcast(x, y.shape)) for x in inputs))
        case CheckedIndices():
            result = primitive(_flat(inputs[0]), inputs[1])
        case Slice() | TakeAlong() | ScatterAlong() | ScatterInto() | ArgExtreme() | TopIndices() | Softmax():
            result = replace(primitive, axis=1)(*(_around(x, primitive.axis) if x.rank else x for x in inputs))
        case Hardmax():
            result = primitive(reshape(inputs[0], (size(y.shape[:-1]), y.shape[-1])))
        case Unpack() | Edge():
            result = primitive(reshape(inputs[0], (inputs[0].shape[0], size(inputs[0].shape[1:]))), *inputs[1:])
        case Transpose():
            result = _transposed(inputs[0], primitive.order)
        case Broadcast() | Pad() | Reduce():
            result = _axis_by_axis(y)
        case _:
            return None
    return reshape(result, y.shape)


def _flat(x: Node) -> Node:
    return reshape(x, [size(x.shape)])


def _around(x: Node, axis: int) -> Node:
    return reshape(x, (size(x.shape[:axis]), x.shape[axis], size(x.shape[axis + 1 :])))


def _axis_by_axis(y: Node) -> Node:
    x, *sizes = y.inputs
    x = reshape(x, (1,) * (y.rank - x.rank) + x.shape)
    for axis, n in enumerate(y.shape):
        if x.shape[axis] != n:
            view = _around(x, axis)
            if isinstance(y.primitive, Reduce):
                view = y.primitive.kind(view, 1)
            elif isinstance(y.primitive, Pad):
                before, after = as_shape(sizes[axis :: y.rank])
                view = pad(view, {1: (before, after)}, y.primitive.value)
            else:
                view = broadcast(view, resized(view.shape, 1, n))
            x = reshape(view, resized(x.shape, axis, n))
    return x


def _transposed(x: Node, order: tuple[int, ...]) -> Node:
    """Brings each axis forward in turn, past those that belong behind it."""
    shape, waiting = x.shape, list(range(x.rank))
    for place, axis in enumerate(order):
        at = waiting.index(axis)
        groups = order[:place], waiting[:at], [axis], waiting[at + 1 :]
        x = transpose(reshape(x, [size(shape[i] for i in group) for group in groups]), (0, 2, 1, 3))
        waiting.remove(axis)
    return x
