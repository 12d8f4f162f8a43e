"""Ops that rearrange or pick the cells of a sample."""

from __future__ import annotations

import math
from collections.abc import Sequence

from cntk._building.function import Function
from cntk._building.primitives import Tensor, block, known_shape, on_same_axes, operands, primitive
from cntk.axis import AxesLike, AxisLike, plain_axes, plain_axis
from cntk.ops.structure import combine
from cntk.variables import ShapeLike, Variable, as_ints, as_shape
from cntk2onnx.errors import GraphError
from cntk2onnx.graph.axis import AxisKind, GraphAxis
from cntk2onnx.graph.model import INFERRED

__all__ = [
    "CONSTANT_PAD", "REFLECT_PAD", "SYMMETRIC_PAD", "depth_to_space", "expand_dims", "flatten", "gather", "one_hot",
    "pad", "reshape", "slice", "space_to_depth", "splice", "squeeze", "swapaxes", "top_k", "transpose",
]  # fmt: skip

CONSTANT_PAD, REFLECT_PAD, SYMMETRIC_PAD = range(3)

_LAST = GraphAxis.static(-1)


def _before(bound: AxisLike) -> GraphAxis:
    """Reshape stores each bound of its range as the axis before it."""
    axis = plain_axis(bound)
    if bound is None or axis.kind == AxisKind.NEW_LEADING:
        return _LAST
    if axis.kind != AxisKind.STATIC:
        raise GraphError("only static axes can be reshaped")
    return GraphAxis(AxisKind.NEW_LEADING) if axis.index == 0 else GraphAxis.static(axis.index - 1)


def reshape(
    x: Tensor, shape: ShapeLike, begin_axis: AxisLike = None, end_axis: AxisLike = None, name: str = ""
) -> Function:
    """Replaces the axes [begin_axis, end_axis), by default all, with `shape`. One size may be -1."""
    begin = _before(0 if begin_axis is None else begin_axis)
    attributes = {"newShape": as_shape(shape), "beginAxis": _before(end_axis), "endAxis": begin}
    return primitive("Reshape", x, name=name, attributes=attributes)


def squeeze(x: Tensor, axes: AxesLike = None, name: str = "") -> Function:
    """Drops the given axes of size 1, or all of them."""
    return primitive("Squeeze", x, name=name, attributes={} if axes is None else {"axisVec": plain_axes(axes)})


def expand_dims(x: Tensor, axis: AxisLike, name: str = "") -> Function:
    """Adds an axis of size 1. As in CNTK, and unlike NumPy, it goes after an axis that is counted from the front."""
    attributes = {"newShape": (1,), "beginAxis": plain_axis(axis), "endAxis": plain_axis(axis)}
    return block("ExpandDims", lambda a: primitive("Reshape", a, attributes=attributes), x, name=name)


def flatten(x: Tensor, axis: AxisLike = None, name: str = "") -> Function:
    """A matrix whose rows span the axes before `axis`, and whose columns span the rest."""
    shape, index = known_shape(x, "flatten"), plain_axis(axis).index
    split = index + len(shape) + 1 if index < 0 else index
    if not 0 <= split <= len(shape):
        raise GraphError(f"Flatten: axis {index} does not exist in the shape {shape}")
    sizes = [math.prod(part) if min(part, default=1) > 0 else INFERRED for part in (shape[:split], shape[split:])]
    attributes = {"axis": GraphAxis.static(split - len(shape) - 1)}
    return block("Flatten", lambda a: reshape(a, sizes), x, name=name, attributes=attributes)


def transpose(x: Tensor, perm: Sequence[int], name: str = "") -> Function:
    """Permutes the axes, as in NumPy."""
    order = as_ints(perm)
    axes = [GraphAxis.static(i - len(order) if i >= 0 else i) for i in order]
    if sorted(axis.index for axis in axes) != list(range(-len(order), 0)) or max(order, default=0) >= len(order):
        raise GraphError(f"{perm} is not a permutation of axes; swapaxes exchanges two")
    return primitive("TransposeAxes", x, name=name, attributes={"axisVec": axes})


def swapaxes(x: Tensor, axis1: AxisLike = 0, axis2: AxisLike = 1, name: str = "") -> Function:
    """Exchanges two axes."""
    return primitive("TransposeAxes", x, name=name, attributes={"axis1": plain_axis(axis1), "axis2": plain_axis(axis2)})


def pad(
    x: Tensor, pattern: Sequence[Sequence[int]], mode: int = CONSTANT_PAD, constant_value: float = 0, name: str = ""
) -> Function:
    """Extends each axis by a pair of counts, before and after, with a constant or a mirror image."""
    pairs = [as_ints(pair) for pair in pattern]
    if any(len(pair) != 2 or min(pair) < 0 for pair in pairs):
        raise GraphError(f"Pad: the pattern needs two counts for each axis, but is {pattern}")
    sides = {"paddingHead": [head for head, _ in pairs], "paddingFoot": [foot for _, foot in pairs]}
    attributes = {**sides, "paddingMode": mode, "paddingConstantValue": float(constant_value)}
    return primitive("Pad", x, name=name, attributes=attributes)


def slice(
    x: Tensor,
    axis: AxesLike,
    begin_index: ShapeLike,
    end_index: ShapeLike,
    strides: ShapeLike | None = None,
    name: str = "",
) -> Function:
    """Cuts [begin, end) from one axis or several. An end of 0 is the end of the axis."""
    axes = plain_axes(axis)
    steps = [1] * len(axes) if strides is None else strides
    bounds = {"beginIndex": as_ints(begin_index), "endIndex": as_ints(end_index), "sliceStrides": as_ints(steps)}
    if any(len(values) != len(axes) for values in bounds.values()):
        raise GraphError(f"Slice: each of the {len(axes)} axes needs one begin, one end and one stride")
    lists: dict[str, Sequence[object]] = {"axis": axes, **bounds}
    attributes = dict((key, v[0]) if len(axes) == 1 else (f"{key}Vec", list(v)) for key, v in lists.items())
    return primitive("Slice", x, name=name, attributes=attributes)


def splice(*inputs: Tensor, axis: AxisLike = -1, name: str = "") -> Function:
    """Concatenates along an axis, which may be a new one."""
    if len(inputs) < 2:
        return combine(operands(*inputs), name=name)
    return primitive("Splice", *on_same_axes(*operands(*inputs)), name=name, attributes={"axis": plain_axis(axis)})


def one_hot(x: Tensor, num_classes: int, sparse_output: bool = False, axis: AxisLike = -1, name: str = "") -> Function:
    """Turns each index into a vector with a single 1, along a new axis."""
    attributes = {"numClass": int(num_classes), "oneHotOutputSparse": sparse_output, "onehotAxis": plain_axis(axis)}
    return primitive("OneHot", x, name=name, attributes=attributes)


def gather(reference: Tensor, indices: Tensor, axis: AxisLike = None, name: str = "") -> Function:
    """Looks indices up along an axis of `reference`, by default the first."""
    reference, indices = operands(reference, indices, keep_precision=True)
    attributes = {} if axis is None else {"axis": plain_axis(axis)}
    if axis is None or plain_axis(axis) == GraphAxis.static(0):
        return primitive("Gather", indices, reference, name=name, attributes=attributes)

    def inside(table: Variable, at: Variable) -> Function:
        return swapaxes(gather(swapaxes(table, 0, axis), at), 0, axis)

    return block("GatherOp", inside, reference, indices, name=name, attributes=attributes)


def top_k(x: Tensor, k: int, axis: AxisLike = -1, name: str = "") -> Function:
    """Two outputs: the k largest values along an axis, in falling order, and their indices."""
    attributes = {"axis": plain_axis(axis), "numItems": int(k)}
    if attributes["axis"] == _LAST:
        return primitive("TopK", x, name=name, attributes=attributes, outputs=2)

    def inside(a: Variable) -> Function:
        return combine([swapaxes(output, -1, axis) for output in top_k(swapaxes(a, -1, axis), k).outputs])

    return block("TopK", inside, x, name=name, attributes=attributes)


def depth_to_space(operand: Tensor, block_size: int, name: str = "") -> Function:
    """Spreads the channels of a [channels, height, width] sample over squares of pixels."""
    size = _block_size(block_size)

    def inside(a: Variable) -> Function:
        cells = transpose(reshape(a, (size, size, -1), 0, 1), (2, 3, 0, 4, 1))
        return reshape(reshape(cells, -1, 1, 3), -1, 2)

    return block("DepthToSpace", inside, operand, name=name, attributes={"blockSize": size})


def space_to_depth(operand: Tensor, block_size: int, name: str = "") -> Function:
    """Stacks squares of pixels as channels: the inverse of `depth_to_space`."""
    size = _block_size(block_size)

    def inside(a: Variable) -> Function:
        cells = reshape(reshape(a, (-1, size), 2), (-1, size), 1, 2)
        return reshape(transpose(cells, (2, 4, 0, 1, 3)), -1, 0, 3)

    return block("SpaceToDepth", inside, operand, name=name, attributes={"blockSize": size})


def _block_size(size: float) -> int:
    if size < 1 or size != int(size):
        raise GraphError(f"the block size must be a positive whole number, not {size}")
    return int(size)
