"""Nodes that rearrange the elements of a sample."""

from __future__ import annotations

import math

import numpy as np

from cntk2onnx.formats.legacy.mapping.builder import Builder, Tensor, broadcast, padded, rule
from cntk2onnx.graph.axis import GraphAxis

MAX_REPEATS = 65_536


@rule("Reshape")
def _reshape(b: Builder, x: Tensor) -> Tensor:
    """Replaces a range of axes. Zero stands for the innermost or outermost bound, and for a size to infer."""
    begin, end, new = max(b.settings["begin"] - 1, 0), b.settings["end"] - 1, b.settings["shape"]
    sizes = b.with_axes(x, max(begin, end, 1)).shape if max(begin, end) > x.rank else x.shape
    end = len(sizes) if end < 0 else end
    outer, replaced, inner = sizes[: len(sizes) - end], sizes[::-1][begin:end], sizes[len(sizes) - begin :]
    inferred = math.prod(replaced) // math.prod(filter(None, new))
    shape = (*outer, *(size or inferred for size in new), *inner)
    return b.apply("Reshape", [x], shape, newShape=shape)


@rule("LegacyReshape")
def _legacy_reshape(b: Builder, x: Tensor) -> Tensor:
    """Gives the minibatch matrix another number of rows, which joins or splits the frames of a sequence."""
    rows, image = b.settings["rows"], b.settings["image"]
    b.require(rows, "has no rows")
    inferred = rows // math.prod(filter(None, image))
    shape = tuple(size or inferred for size in image) if any(image) else (1, rows, 1)
    b.require(math.prod(shape) == rows, f"has {rows} rows for the shape {image}")
    if x.size == rows:
        return b.reshape(x, shape)
    b.require(not x.size % rows or (x.dynamic and not rows % x.size), f"cannot make {rows} rows of {x.size}")
    if not x.dynamic:
        return b.reshape(x, (x.size // rows, rows))
    return b.apply("LegacyReshape", [x], shape, newShape=shape)


@rule("TransposeDimensions")
def _transpose(b: Builder, x: Tensor) -> Tensor:
    if "permutation" in b.settings:
        permutation = b.settings["permutation"]
        b.require(sorted(permutation) == list(range(x.rank)), f"has no permutation for the shape {x.shape}")
        return b.transpose(x, [x.rank - 1 - axis for axis in reversed(permutation)])
    first, second = b.settings["axes"]
    x = b.with_axes(x, first, second)
    shape = list(x.shape)
    shape[-first], shape[-second] = shape[-second], shape[-first]
    return b.apply("TransposeAxes", [x], tuple(shape), axis1=GraphAxis.static(-first), axis2=GraphAxis.static(-second))


@rule("Slice")
def _slice(b: Builder, x: Tensor) -> Tensor:
    # Before version 3, a slice counted through the flattened sample instead of along one axis.
    whole_sample = b.node.version < 3 and x.dynamic and not x.is_column
    return b.slice(b.flatten(x) if whole_sample else x, b.settings["ranges"])


@rule("Diagonal")
def _diagonal(b: Builder, x: Tensor) -> Tensor:
    side = padded(x.shape, 1)[-1]
    b.require(x.size == side * side, f"has an input of shape {x.shape}, which is not square")
    return b.reshape(b.slice(b.flatten(x), [(1, 0, x.size, side + 1)]), (side, 1))


@rule("RowStack")
def _row_stack(b: Builder, first: Tensor, *others: Tensor) -> Tensor:
    parts, axis = [first, *others], b.settings["axis"]
    # Before version 3, the node joined flattened samples end to end instead of along one axis.
    if b.node.version < 3 and not all(x.is_column for x in parts):
        if any(x.shape[1:] != first.shape[1:] for x in others):
            parts = [b.flatten(x) for x in parts]
        axis = max(parts[0].rank, 1)
    parts = [b.with_axes(x, axis) for x in parts]
    shape = list(broadcast(*(x.shape for x in parts)))
    shape[-axis] = sum(x.shape[-axis] for x in parts)
    return b.apply("Splice", parts, tuple(shape), axis=GraphAxis.static(-axis))


@rule("RowRepeat")
def _row_repeat(b: Builder, x: Tensor) -> Tensor:
    repeats, shape = b.settings["repeats"], padded(x.shape, 1)
    b.require(repeats <= MAX_REPEATS, f"repeats {repeats} times, and the limit is {MAX_REPEATS}")
    ones = b.constant(np.broadcast_to(b.node.dtype.type(1), (repeats, 1)))
    return b.reshape(b.elementwise("ElementTimes", b.flatten(x), ones), (shape[0] * repeats, *shape[1:]))


@rule("Gather")
def _gather(b: Builder, indices: Tensor, table: Tensor) -> Tensor:
    return b.apply("Gather", [indices, table], indices.shape + table.shape[1:])
