"""Ops that rearrange the cells of a sample."""

from __future__ import annotations

from cntk2onnx import core
from cntk2onnx.core import Dim, Node
from cntk2onnx.errors import GraphError
from cntk2onnx.graph.axis import GraphAxis
from cntk2onnx.lowering.ops.context import Call
from cntk2onnx.lowering.ops.operand import Operand, align, position
from cntk2onnx.lowering.ops.registry import cntk_op


def existing_axis(axis: GraphAxis, x: Operand) -> int:
    """The axis of `x.value`."""
    index = position(axis, x.rank)
    if index < 0:
        raise GraphError(f"axis {axis.index} does not exist in the shape {core.describe(x.shape)}")
    return index + 1


@cntk_op("Reshape")
def reshape(call: Call, x: Operand) -> Operand:
    """Replaces a range of axes. One new size may be inferred."""
    # CNTK's range of axes is column-major and excludes its end. So its end gives our beginning, and vice versa.
    begin = position(call["endAxis"], x.rank) + 1 if "endAxis" in call else 0
    end = position(call["beginAxis"], x.rank) + 1 if "beginAxis" in call else x.rank
    if not 0 <= begin <= end <= x.rank:
        raise GraphError(f"the axes to reshape do not fit the shape {core.describe(x.shape)}")
    wanted, count = call["newShape"], core.size(x.shape[begin:end])
    known = core.size(n for n in wanted if n > 0)
    shape = [n if n > 0 else count // known for n in wanted]
    if sum(n <= 0 for n in wanted) > 1 or not core.may_equal(core.size(shape), count):
        raise GraphError(f"cannot reshape {core.describe(x.shape[begin:end])} to {tuple(wanted)}")
    return x.reshape((*x.shape[:begin], *shape, *x.shape[end:]))


@cntk_op("Squeeze")
def squeeze(call: Call, x: Operand) -> Operand:
    """Drops the given axes of size 1, or all of them."""
    if "axisVec" not in call:
        return x.reshape([n for n in x.shape if n != 1])
    dropped = {existing_axis(axis, x) for axis in call["axisVec"]}
    return x.reshape([n for axis, n in enumerate(x.shape, 1) if axis not in dropped])


@cntk_op("TransposeAxes")
def transpose(call: Call, x: Operand) -> Operand:
    """Permutes the axes, or swaps two."""
    if "axisVec" in call:
        x = x.with_rank(len(call["axisVec"]))
        moved = [existing_axis(axis, x) for axis in call["axisVec"]]
        order = [*range(x.value.rank - len(moved)), *moved]
    else:
        places = [position(call[key], x.rank) for key in ("axis1", "axis2")]
        added = -min(0, *places)
        x, (a, b) = x.with_rank(x.rank + added), (place + added + 1 for place in places)
        order = [b if axis == a else a if axis == b else axis for axis in range(x.value.rank)]
    return x.map(lambda value: core.transpose(value, order))


@cntk_op("Slice")
def slice_(call: Call, x: Operand) -> Operand:
    """Cuts [begin, end) from some axes. A negative stride walks the same range from its far end."""
    if "axisVec" in call:
        strides = call.get("sliceStridesVec", [1] * len(call["axisVec"]))
        cuts = list(zip(call["axisVec"], call["beginIndexVec"], call["endIndexVec"], strides, strict=True))
    else:
        cuts = [(call["axis"], call["beginIndex"], call["endIndex"], call.get("sliceStrides", 1))]
    for axis, begin, end, stride in cuts:
        x = x.with_value(_cut(x.value, existing_axis(axis, x), begin, end, stride))
    return x


def _an_axis(size: Dim) -> str:
    return f"an axis of size {size}" if isinstance(size, int) else "a free axis of the size that was fed"


def _cut(value: Node, axis: int, begin: int, end: int, stride: int) -> Node:
    whole = value.shape[axis]
    start, stop = begin if begin >= 0 else whole + begin, end if end > 0 else whole + end
    length = end - begin if (begin >= 0) == (end > 0) else stop - start
    misfit = f"[{begin}:{end}:{stride}] does not fit {_an_axis(whole)}"
    if stride == 0:
        raise GraphError(misfit)
    spare = core.minimum(core.minimum(start, length), whole - stop)
    value = core.require(value, core.greater_equal(spare, 0), misfit)
    if stride == 1:
        return core.narrow(value, axis, start, length)
    count = (length + abs(stride) - 1) // abs(stride)
    return core.take(value, core.arange(count) * stride + (start if stride > 0 else stop - 1), axis)


@cntk_op("Splice")
def splice(call: Call, first: Operand, *others: Operand) -> Operand:
    """Concatenates along an axis, which may be new, and broadcasts along the others."""
    parts = first, *others
    rank = max(x.rank for x in parts)
    place = position(call["axis"], rank)
    rank, axis = rank - min(place, 0), max(place, 0) + 1
    aligned = align(*(x.with_rank(rank) for x in parts))
    try:
        shape = core.broadcast_shapes(*(core.resized(x.value.shape, axis, 1) for x in aligned))
    except GraphError:
        raise GraphError(f"shapes {' and '.join(core.describe(x.shape) for x in parts)} do not match") from None
    values = [core.broadcast(x.value, core.resized(shape, axis, x.value.shape[axis])) for x in aligned]
    return aligned[0].with_value(core.concat(values, axis))


_CONSTANT, _REFLECT, _SYMMETRIC = range(3)


@cntk_op("Pad")
def pad(call: Call, x: Operand) -> Operand:
    """Pads with a constant, or with a mirror image that does or does not repeat the edge."""
    mode, value = call["paddingMode"], x.value
    amounts = dict(enumerate(zip(call["paddingHead"], call["paddingFoot"], strict=True), 1))
    if len(amounts) != x.rank or mode not in (_CONSTANT, _REFLECT, _SYMMETRIC):
        raise GraphError(f"the padding does not fit the shape {core.describe(x.shape)}")
    if mode == _CONSTANT:
        return x.with_value(core.pad(value, amounts, call.get("paddingConstantValue", 0)))
    edge = int(mode == _REFLECT)
    for axis, (head, foot) in amounts.items():
        if widest := max(head, foot):
            n = value.shape[axis]
            misfit = f"cannot mirror {widest} cells of {_an_axis(n)}"
            value = core.require(value, core.less_equal(widest + edge, n), misfit)
            cells = [head - 1 + edge - core.arange(head), core.arange(n), n - 1 - edge - core.arange(foot)]
            value = core.take(value, core.concat(cells, 0), axis)
    return x.with_value(value)


@cntk_op("OneHot")
def one_hot(call: Call, x: Operand) -> Operand:
    """Truncates each index. One outside the classes gives zeros."""
    classes = call["numClass"]
    inside = core.logical_and(core.greater_equal(x.value, 0), core.less(x.value, classes))
    indices = core.unsqueeze(core.masked(core.cast(x.value, core.INT64), inside), -1)
    dense = x.with_value(core.scatter_along(core.unsqueeze(core.cast(inside, x.dtype), -1), indices, classes))
    return dense.map(lambda value: core.move_axis(value, -1, existing_axis(call["onehotAxis"], dense)))


@cntk_op("Gather")
def gather(call: Call, indices: Operand, table: Operand) -> Operand:
    """Looks truncated indices up along the table's first axis. One outside the table fails the run."""
    if table.rank == 0:
        raise GraphError("the table is a scalar")
    whole = core.checked_indices(core.cast(indices.value, core.INT64), table.shape[0], "a Gather")
    return indices.with_value(core.take(table.only_row(), whole))


@cntk_op("TopK")
def top_k(call: Call, x: Operand) -> tuple[Operand, Operand]:
    """The largest values along the last axis, and their indices. Ties keep their order."""
    value, count = x.with_rank(1).value, call["numItems"]
    if isinstance(value.shape[-1], int) and not 0 < count <= value.shape[-1]:
        raise GraphError(f"cannot take {count} items from the shape {core.describe(x.shape)}")
    indices = core.top_indices(value, count)
    shape: tuple[Dim, ...] = indices.shape[1:] if x.rank else ()
    found = x.with_value(core.take_along(value, indices, -1))
    return found.reshape(shape), x.with_value(core.cast(indices, x.dtype)).reshape(shape)
