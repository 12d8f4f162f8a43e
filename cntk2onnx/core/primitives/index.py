"""Primitives that move values by index, and those that find indices."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from cntk2onnx.core.node import (
    BOOL,
    FLOAT32,
    INT64,
    Array,
    Dim,
    Gradients,
    Node,
    Primitive,
    Type,
    as_dim,
    as_node,
    known_size,
    size,
)
from cntk2onnx.core.primitives.checks import require
from cntk2onnx.core.primitives.math import cast, equal, greater, less, masked
from cntk2onnx.core.primitives.move import (
    Reshape,
    arange,
    broadcast,
    full,
    is_full_of,
    move_axis,
    narrow,
    pad,
    reshape,
    resized,
    unsqueeze,
)
from cntk2onnx.errors import GraphError

if TYPE_CHECKING:
    from cntk2onnx.core.emit import Emitted, Emitter

_REDUCING_SCATTER = 16
"""The opset from which ScatterElements can add."""
_MOST_PAIRS = 2**24
"""The most pairs of an index and a place that are compared for one row."""


@dataclass(frozen=True)
class Take(Primitive):
    axis: int

    def infer(self, x: Node, indices: Node) -> Type:
        return x.dtype, resized(x.shape, self.axis, *indices.shape)

    def fold(self, x: Array, indices: Array) -> ArrayLike:
        if ((indices < 0) | (indices >= x.shape[self.axis])).any():
            raise GraphError(f"an index lies outside the {x.shape[self.axis]} items that it selects from")
        return np.take(x, indices, self.axis)

    def grad(self, g: Node, y: Node, x: Node, indices: Node) -> Gradients:
        return (scatter_add(g, indices, x.shape[self.axis], self.axis),)

    def emit(self, op: Emitter, y: Node, x: Node, indices: Node) -> Emitted:
        return op.Gather(x, indices, axis=self.axis)


def take(x: Node, indices: Node, axis: int = 0) -> Node:
    return Take(axis % x.rank)(x, indices)


def flip(x: Node, axis: int) -> Node:
    return take(x, x.shape[axis] - 1 - arange(x.shape[axis]), axis)


@dataclass(frozen=True)
class TakeAlong(Primitive):
    axis: int

    def infer(self, x: Node, indices: Node) -> Type:
        return x.dtype, indices.shape

    def fold(self, x: Array, indices: Array) -> ArrayLike | None:
        inside = ((indices >= 0) & (indices < x.shape[self.axis])).all()
        return np.take_along_axis(x, indices, self.axis) if inside else None

    def grad(self, g: Node, y: Node, x: Node, indices: Node) -> Gradients:
        return (scatter_along(g, indices, x.shape[self.axis], self.axis),)

    def emit(self, op: Emitter, y: Node, x: Node, indices: Node) -> Emitted:
        if op.target.any_runtime and indices.primitive == TopIndices(self.axis) and indices.inputs[0] is x:
            return _top(op, x, indices.inputs[1], self.axis)[0]  # The order of ties does not show in the values.
        return op.GatherElements(x, indices, axis=self.axis)


def take_along(x: Node, indices: Node, axis: int) -> Node:
    """As numpy's take_along_axis, without broadcasting."""
    return TakeAlong(axis % x.rank)(x, indices)


@dataclass(frozen=True)
class ScatterAlong(Primitive):
    axis: int

    def infer(self, values: Node, indices: Node, length: Node) -> Type:
        return values.dtype, resized(values.shape, self.axis, length)

    def grad(self, g: Node, y: Node, values: Node, indices: Node, length: Node) -> Gradients:
        return (take_along(g, indices, self.axis),)

    def emit(self, op: Emitter, y: Node, values: Node, indices: Node, length: Node) -> Emitted:
        if _scatters_by_comparing(op, values, self.axis):
            return _compare_and_sum(op, values, indices, length, self.axis)
        return ScatterInto(self.axis)(full(y.shape, 0, y.dtype), values, indices)


@dataclass(frozen=True)
class ScatterInto(Primitive):
    """`ScatterAlong`, added to a base. It is made after differentiation, so it has no gradient."""

    axis: int

    def infer(self, base: Node, values: Node, indices: Node) -> Type:
        return base.dtype, base.shape

    def emit(self, op: Emitter, y: Node, base: Node, values: Node, indices: Node) -> Emitted:
        if _scatters_by_comparing(op, values, self.axis):
            return base + scatter_along(values, indices, base.shape[self.axis], self.axis)
        return op.ScatterElements(base, indices, values, axis=self.axis, reduction="add")


def _scatters_by_comparing(op: Emitter, values: Node, axis: int) -> bool:
    """Comparing takes the memory of the result for each slot, so it is a last resort unless there is only one."""
    return op.target.any_runtime and (op.target.opset < _REDUCING_SCATTER or values.shape[axis] == 1)


def _compare_and_sum(op: Emitter, values: Node, indices: Node, length: Node, axis: int) -> Emitted:
    slots, cells = values.shape[axis], as_dim(length)
    places = reshape(arange(cells), (cells,) + (1,) * (values.rank - axis - 1))
    if slots == 1:
        hits = equal(indices, places)
        return cast(hits, values.dtype) if is_full_of(values, 1) else masked(values, hits)
    if (isinstance(slots, Node) and isinstance(cells, Node)) or known_size([slots, cells]) > _MOST_PAIRS:
        raise op.refusal("a ScatterElements that adds")
    each_slot = masked(unsqueeze(values, axis + 1), equal(unsqueeze(indices, axis + 1), places))
    return op.ReduceSum(each_slot, op.vector([axis]), keepdims=0)


def scatter_along(values: Node, indices: Node, length: Dim, axis: int = -1) -> Node:
    """The transpose of `take_along`. On the last axis it is the dense form of sparse data."""
    return ScatterAlong(axis % values.rank)(values, indices, as_node(length))


def one_hot(indices: Node, classes: Dim, dtype: DTypeLike) -> Node:
    """Adds a last axis. Products with the result become gathers."""
    slots = unsqueeze(indices, -1)
    return scatter_along(full(slots.shape, 1, dtype), slots, classes)


def scatter_add(values: Node, indices: Node, length: Dim, axis: int = 0) -> Node:
    """The transpose of `take`: adds the slices of `values` into `length` slices of zeros."""
    count, trailing = size(indices.shape), values.shape[axis + indices.rank :]
    values = reshape(values, (*values.shape[:axis], count, *trailing))
    if axis == 0 and trailing:
        return _ScatterRows()(values, reshape(indices, [count]), as_node(length))
    return scatter_along(values, _for_each_cell(indices, values, axis), length, axis)


def _for_each_cell(indices: Node, values: Node, axis: int) -> Node:
    return broadcast(reshape(indices, (values.shape[axis],) + (1,) * (values.rank - axis - 1)), values.shape)


@dataclass(frozen=True)
class _ScatterRows(Primitive):
    """Adds whole rows at their indices. ScatterElements is slow on a CPU, so wide rows are mostly gathered instead.

    Each index collects its rows in the last one that has it. Only the earlier rows are scattered, into that one.

    ScatterND would be quicker, but its threads race on repeated indices.
    """

    def infer(self, values: Node, indices: Node, length: Node) -> Type:
        return values.dtype, resized(values.shape, 0, length)

    def grad(self, g: Node, y: Node, values: Node, indices: Node, length: Node) -> Gradients:
        return (take(g, indices),)

    def emit(self, op: Emitter, y: Node, values: Node, indices: Node, length: Node) -> Emitted:
        width = size(values.shape[1:])
        if not (op.target.cpu_kernels and isinstance(width, int) and width >= op.target.costs.wide_row):
            return scatter_along(values, _for_each_cell(indices, values, 0), length, 0)
        last = LastWriter()(indices, length)
        collector = take(last, indices)
        repeats = non_zero(op, collector - arange(indices.shape[0]))
        extra, with_zeros = take(values, repeats), pad(values, {0: (0, 1)})
        return take(ScatterInto(0)(with_zeros, extra, _for_each_cell(take(collector, repeats), extra, 0)), last)


@dataclass(frozen=True)
class LastWriter(Primitive):
    """For each of `length` cells, the last place along the last axis that holds its index, or -1."""

    def infer(self, indices: Node, length: Node) -> Type:
        return INT64, (*indices.shape[:-1], as_dim(length))

    def emit(self, op: Emitter, y: Node, indices: Node, length: Node) -> Emitted:
        # The CUDA kernel reads any 8 bytes as a double, which keeps the order of integers only if none is negative.
        places = broadcast(arange(indices.shape[-1]) + 1, indices.shape)
        last = op.ScatterElements(full(y.shape, 0, INT64), indices, places, axis=-1, reduction="max")
        return op.wrap(last, INT64, y.shape) - 1


@dataclass(frozen=True)
class ArgExtreme(Primitive):
    """The first of tied values wins."""

    op_type: str
    axis: int

    def infer(self, x: Node) -> Type:
        return INT64, resized(x.shape, self.axis, 1)

    def fold(self, x: Array) -> ArrayLike | None:
        if not x.size or np.isnan(x).any():  # numpy and the kernels disagree about NaN.
            return None
        return np.asarray((np.argmax if self.op_type == "ArgMax" else np.argmin)(x, self.axis, keepdims=True))

    def emit(self, op: Emitter, y: Node, x: Node) -> Emitted:
        return op.node(self.op_type, [x], axis=self.axis)[0]


def argmax(x: Node, axis: int) -> Node:
    """Keeps the axis, with size 1."""
    return ArgExtreme("ArgMax", axis % x.rank)(x)


def argmin(x: Node, axis: int) -> Node:
    return ArgExtreme("ArgMin", axis % x.rank)(x)


@dataclass(frozen=True)
class CheckedIndices(Primitive):
    """Unlike `Require`, it has no input that combines the rows, so it can be part of a loop's body."""

    message: str

    def infer(self, indices: Node, count: Node) -> Type:
        return INT64, indices.shape

    def simplify(self, indices: Node, count: Node) -> Node | None:
        found = indices.inputs[0] if isinstance(indices.primitive, Reshape) else indices
        if isinstance(found.primitive, ArgExtreme):
            choices, limit = found.inputs[0].shape[found.primitive.axis], as_dim(count)
            if isinstance(choices, int) and isinstance(limit, int) and choices <= limit:
                return indices
        return None

    def fold(self, indices: Array, count: Array) -> ArrayLike:
        if ((indices < 0) | (indices >= count)).any():
            raise GraphError(self.message)
        return indices

    def emit(self, op: Emitter, y: Node, indices: Node, count: Node) -> Emitted:
        if not op.target.assertions:
            return indices
        inside = op.Equal(op.Clip(indices, as_node(0), count - 1), indices)
        if indices.rank == 0:
            return require(indices, op.wrap(inside, BOOL, ()), self.message)
        # Every call pays for this, so it has few nodes: Tile fails on a negative number of copies.
        faults = op.ReduceSum(op.Where(inside, as_node(0), as_node(-2)), keepdims=0)
        return op.Tile(indices, op.Add(faults, op.vector([1] * indices.rank)), name=self.message)


def checked_indices(indices: Node, count: Dim, what: str) -> Node:
    """`indices`, but the run fails unless each is in [0, count). ONNX would count a negative one from the end."""
    bounds = f"from 0 to {count - 1}" if isinstance(count, int) else "within the table"
    return CheckedIndices(f"every index of {what} must be {bounds}")(indices, as_node(count))


@dataclass(frozen=True)
class TopIndices(Primitive):
    axis: int

    def infer(self, x: Node, count: Node) -> Type:
        return INT64, resized(x.shape, self.axis, count)

    def emit(self, op: Emitter, y: Node, x: Node, count: Node) -> Emitted:
        if not op.target.any_runtime:
            return _top(op, x, count, self.axis)[1]
        return move_axis(_top_with_ordered_ties(op, move_axis(x, self.axis, -1), count), -1, self.axis)


def _top(op: Emitter, x: Node, count: Node, axis: int = -1) -> tuple[Node, Node]:
    values, indices = op.node("TopK", [x, op.vector([count])], outputs=2, axis=axis)
    shape = resized(x.shape, axis % x.rank, count)
    return op.wrap(values, x.dtype, shape), op.wrap(indices, INT64, shape)


def _top_with_ordered_ties(op: Emitter, x: Node, count: Node) -> Node:
    """OpenVINO puts ties in any order. So the winners are chosen, and then sorted, by keys that are never tied."""
    length, few = as_node(x.shape[-1]), as_dim(count)
    exact_in_float = isinstance(few, int) and max(few * few, 2 * known_size(x.shape[-1:])) <= 2**24
    dtype = FLOAT32 if exact_in_float else INT64
    least = narrow(_top(op, x, count)[0], -1, count - 1, 1)
    classes = cast(greater(x, least), dtype) - cast(less(x, least), dtype)
    winners = _top(op, classes * cast(length, dtype) - cast(arange(length), dtype), count)[1]
    values = take_along(x, winners, -1)
    beaten = cast(less(unsqueeze(values, -1), unsqueeze(values, -2)), dtype)
    defeats = op.wrap(op.ReduceSum(beaten, op.vector([x.rank]), keepdims=0), dtype, winners.shape)
    return take_along(winners, _top(op, defeats * cast(-count, dtype) - cast(arange(count), dtype), count)[1], -1)


def top_indices(x: Node, count: Dim, axis: int = -1) -> Node:
    """Where the `count` largest values are, largest first. Ties keep their order."""
    return TopIndices(axis % x.rank)(x, as_node(count))


def non_zero(op: Emitter, x: Node) -> Node:
    """Where a vector is not zero. Only the run tells how many places those are, so this emits at once."""
    found = op.Reshape(op.NonZero(x), op.vector([-1]))
    return op.wrap(found, INT64, [op.wrap_size(op.Shape(found))])


@dataclass(frozen=True)
class Hardmax(Primitive):
    def infer(self, x: Node) -> Type:
        return x.dtype, x.shape

    def fold(self, x: Array) -> ArrayLike | None:
        best = ArgExtreme("ArgMax", x.ndim - 1).fold(x)
        return None if best is None else np.asarray(np.arange(x.shape[-1]) == best)

    def grad(self, g: Node, y: Node, x: Node) -> Gradients:
        return ()

    def emit(self, op: Emitter, y: Node, x: Node) -> Emitted:
        if op.target.any_runtime:
            return scatter_along(full(resized(x.shape, x.rank - 1, 1), 1, x.dtype), argmax(x, -1), x.shape[-1])
        return op.custom("hardmax", "Hardmax", x)


hardmax = Hardmax()
"""Marks the first maximum along the last axis."""
