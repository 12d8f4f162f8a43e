"""Primitives that rearrange values by position: reshape, broadcast, transpose, slice, pad and concatenate."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from cntk2onnx.core.node import (
    FLOAT64,
    INT64,
    Array,
    Dim,
    Gradients,
    Node,
    Primitive,
    Shape,
    Type,
    as_dim,
    as_node,
    as_nodes,
    as_shape,
    constant,
    describe,
    may_equal,
    size,
)
from cntk2onnx.core.primitives.math import broadcast_shapes
from cntk2onnx.core.target import Target
from cntk2onnx.errors import GraphError

if TYPE_CHECKING:
    from cntk2onnx.core.emit import Emitted, Emitter


def resized(shape: Shape, axis: int, *dims: Dim) -> Shape:
    """`shape` with `dims` in the place of `axis`."""
    return (*shape[:axis], *as_shape(dims), *shape[axis + 1 :])


@dataclass(frozen=True)
class Reshape(Primitive):
    def infer(self, x: Node, *dims: Node) -> Type:
        shape = as_shape(dims)
        if not may_equal(size(x.shape), size(shape)):
            raise GraphError(f"cannot reshape {describe(x.shape)} to {describe(shape)}")
        return x.dtype, shape

    def simplify(self, x: Node, *dims: Node) -> Node | None:
        if x.shape == as_shape(dims):
            return x
        return self(x.inputs[0], *dims) if x.primitive == self else None

    def fold(self, x: Array, *dims: Array) -> ArrayLike:
        return x.reshape([int(n) for n in dims])

    def grad(self, g: Node, y: Node, x: Node, *dims: Node) -> Gradients:
        return (reshape(g, x.shape),)

    def emit(self, op: Emitter, y: Node, x: Node, *dims: Node) -> Emitted:
        if 0 in y.shape:
            return op.Reshape(x, op.vector(y.shape), allowzero=1)
        # Reshape reads 0 as "this axis stays" and -1 as "the rest", which spares computing the sizes.
        short = [0 if isinstance(n, Node) and x.shape[i : i + 1] == (n,) else n for i, n in enumerate(y.shape)]
        computed = [n for n in short if isinstance(n, Node)]
        if not computed:
            return op.Reshape(x, op.vector(short))
        if len(computed) == 1 and 0 not in short:
            return op.Reshape(x, op.vector([-1 if isinstance(n, Node) else n for n in short]))
        if [n for n in x.shape if n != 1] == [n for n in y.shape if n != 1]:
            had, wanted = _unmatched_ones(x.shape, y.shape), _unmatched_ones(y.shape, x.shape)
            bare = op.Squeeze(x, op.vector(had)) if had else x
            return op.Unsqueeze(bare, op.vector(wanted)) if wanted else bare
        return op.Reshape(x, op.vector(y.shape), allowzero=1)


def _unmatched_ones(shape: Shape, other: Shape) -> list[int]:
    """The axes of size 1 that `other`, which has the same wider axes, lacks between the same two of those."""
    gaps, other_gaps = (list(accumulate(int(n != 1) for n in each)) for each in (shape, other))
    spare = Counter(gap for gap, n in zip(other_gaps, other, strict=True) if n == 1)
    unmatched = []
    for axis, (gap, n) in enumerate(zip(gaps, shape, strict=True)):
        spare[gap] -= n == 1
        if n == 1 and spare[gap] < 0:
            unmatched.append(axis)
    return unmatched


def reshape(x: Node, shape: Sequence[Dim]) -> Node:
    return x if x.shape == shape else Reshape()(x, *as_nodes(shape))


def unsqueeze(x: Node, axis: int) -> Node:
    axis %= x.rank + 1
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def squeeze(x: Node, axis: int) -> Node:
    return reshape(x, resized(x.shape, axis % x.rank))


@dataclass(frozen=True)
class Broadcast(Primitive):
    def infer(self, x: Node, *dims: Node) -> Type:
        shape = as_shape(dims)
        widened = broadcast_shapes(x.shape, shape)
        if len(widened) != len(shape) or not all(map(may_equal, widened, shape)):
            raise GraphError(f"cannot broadcast {describe(x.shape)} to {describe(shape)}")
        return x.dtype, shape

    def simplify(self, x: Node, *dims: Node) -> Node | None:
        if x.shape == as_shape(dims):
            return x
        return self(x.inputs[0], *dims) if x.primitive == self else None

    def fold(self, x: Array, *dims: Array) -> ArrayLike:
        return np.broadcast_to(x, [int(n) for n in dims])

    def grad(self, g: Node, y: Node, x: Node, *dims: Node) -> Gradients:
        return (g,)

    def emit(self, op: Emitter, y: Node, x: Node, *dims: Node) -> Emitted:
        if x.array is not None and x.array.size == 1:
            return op.ConstantOfShape(op.vector(y.shape), value=x.array.reshape(1))
        had = (1,) * (y.rank - x.rank) + x.shape
        return op.Expand(x, op.vector([1 if m is n else n for m, n in zip(had, y.shape, strict=True)]))


def broadcast(x: Node, shape: Sequence[Dim]) -> Node:
    return Broadcast()(x, *as_nodes(shape))


def full(shape: Sequence[Dim], value: float, dtype: DTypeLike) -> Node:
    return broadcast(constant(value, dtype), shape)


def is_full_of(x: Node, value: float) -> bool:
    while isinstance(x.primitive, Broadcast | Reshape):
        x = x.inputs[0]
    return x.array is not None and bool((x.array == value).all())


@dataclass(frozen=True)
class Transpose(Primitive):
    order: tuple[int, ...]

    def infer(self, x: Node) -> Type:
        if sorted(self.order) != list(range(x.rank)):
            raise GraphError(f"the axes to transpose do not fit the shape {describe(x.shape)}")
        return x.dtype, tuple(x.shape[i] for i in self.order)

    def simplify(self, x: Node) -> Node | None:
        if isinstance(x.primitive, Transpose):
            return transpose(x.inputs[0], [x.primitive.order[i] for i in self.order])
        moved = [i for i in self.order if x.shape[i] != 1]
        return reshape(x, self.infer(x)[1]) if moved == sorted(moved) else None

    def fold(self, x: Array) -> ArrayLike:
        return x.transpose(self.order)

    def grad(self, g: Node, y: Node, x: Node) -> Gradients:
        return (transpose(g, np.argsort(self.order).tolist()),)

    def emit(self, op: Emitter, y: Node, x: Node) -> Emitted:
        *others, last = moved = [i for i in self.order if x.shape[i] != 1]
        final = max(moved)
        is_fast = last == final or any(rest == sorted(rest) for rest in (others, [i for i in moved if i != final]))
        if is_fast or not op.target.cpu_kernels:
            return op.Transpose(x, perm=self.order)
        # ONNX Runtime is fast if one axis moves, or the last stays.
        first = [*(i for i in range(x.rank) if i != last), last]
        half = op.unfused(op.Transpose(x, perm=first), x.rank)
        return op.Transpose(half, perm=[first.index(i) for i in self.order])


def transpose(x: Node, order: Sequence[int]) -> Node:
    return Transpose(tuple(order))(x)


def move_axis(x: Node, source: int, destination: int) -> Node:
    order = list(range(x.rank))
    order.insert(destination % x.rank, order.pop(source))
    return transpose(x, order)


@dataclass(frozen=True)
class Slice(Primitive):
    axis: int

    def infer(self, x: Node, start: Node, length: Node) -> Type:
        return x.dtype, resized(x.shape, self.axis, length)

    def simplify(self, x: Node, start: Node, length: Node) -> Node | None:
        if as_dim(start) == 0 and as_dim(length) == x.shape[self.axis]:
            return x
        return self(x.inputs[0], x.inputs[1] + start, length) if x.primitive == self else None

    def fold(self, x: Array, start: Array, length: Array) -> ArrayLike:
        return x[(slice(None),) * self.axis + (slice(start, start + length),)]

    def grad(self, g: Node, y: Node, x: Node, start: Node, length: Node) -> Gradients:
        return (pad(g, {self.axis: (start, x.shape[self.axis] - start - length)}),)

    def emit(self, op: Emitter, y: Node, x: Node, start: Node, length: Node) -> Emitted:
        if op.target.opset < 10 and (start.array is None or length.array is None):
            return op.Gather(x, arange(as_dim(length)) + start, axis=self.axis)
        return op.Slice(x, op.vector([start]), op.vector([start + length]), op.vector([self.axis]))


def narrow(x: Node, axis: int, start: Dim, length: Dim) -> Node:
    return Slice(axis % x.rank)(x, as_node(start), as_node(length))


def split(x: Node, axis: int, parts: int) -> list[Node]:
    length = x.shape[axis] // parts
    return [narrow(x, axis, i * length, length) for i in range(parts)]


@dataclass(frozen=True)
class Pad(Primitive):
    """Its inputs after the first are the amounts before each axis, and then the amounts after each."""

    value: float

    def infer(self, x: Node, *amounts: Node) -> Type:
        return x.dtype, as_shape(amounts[i] + amounts[x.rank + i] + n for i, n in enumerate(x.shape))

    def simplify(self, x: Node, *amounts: Node) -> Node | None:
        return x if all(n == 0 for n in as_shape(amounts)) else None

    def fold(self, x: Array, *amounts: Array) -> ArrayLike:
        return np.pad(x, np.reshape(amounts, (2, -1)).T, constant_values=self.value)

    def grad(self, g: Node, y: Node, x: Node, *amounts: Node) -> Gradients:
        for axis, n in enumerate(x.shape):
            g = narrow(g, axis, amounts[axis], n)
        return (g,)

    def emit(self, op: Emitter, y: Node, x: Node, *amounts: Node) -> Emitted:
        if self._has_op(op.target, x, amounts):
            return op.Pad(x, op.vector(amounts), constant(self.value, x.dtype))
        for axis in range(x.rank):
            before, after = (full(resized(x.shape, axis, n), self.value, x.dtype) for n in amounts[axis :: x.rank])
            x = concat([part for part in (before, x, after) if part is x or part.shape[axis] != 0], axis)
        return x

    def _has_op(self, target: Target, x: Node, amounts: Sequence[Node]) -> bool:
        """Only the CPU pads integers. The older opsets take fixed amounts, and OpenVINO then takes no infinite fill."""
        if not target.any_runtime:
            return x.dtype.kind == "f" or target.cpu_kernels
        fills = target.opset >= 11 or math.isfinite(self.value)
        return x.dtype.kind == "f" and fills and all(n.array is not None for n in amounts)


def pad(x: Node, amounts: dict[int, tuple[Dim, Dim]], value: float = 0) -> Node:
    """Adds (before, after) cells on the given axes. The amounts are not negative."""
    before, after = zip(*(amounts.get(axis, (0, 0)) for axis in range(x.rank)), strict=True)
    return Pad(value)(x, *as_nodes(before), *as_nodes(after))


@dataclass(frozen=True)
class Concat(Primitive):
    axis: int

    def infer(self, *parts: Node) -> Type:
        return parts[0].dtype, resized(parts[0].shape, self.axis, sum(x.shape[self.axis] for x in parts))

    def simplify(self, *parts: Node) -> Node | None:
        return parts[0] if len(parts) == 1 else None

    def fold(self, *parts: Array) -> ArrayLike:
        return np.concatenate(parts, self.axis)

    def grad(self, g: Node, y: Node, *parts: Node) -> Gradients:
        start: Dim = 0
        pieces = []
        for part in parts:
            pieces.append(narrow(g, self.axis, start, part.shape[self.axis]))
            start = start + part.shape[self.axis]
        return pieces

    def emit(self, op: Emitter, y: Node, *parts: Node) -> Emitted:
        if op.target.any_runtime and len(parts) == 2 and y.dtype.kind == "f":
            return self._as_padding(op.target.opset, *parts) or op.Concat(*parts, axis=self.axis)
        return op.Concat(*parts, axis=self.axis)

    def _as_padding(self, opset: int, first: Node, last: Node) -> Node | None:
        """OpenCV 4 cannot repeat a constant for a free batch, and leaves garbage where it joins one to a single row."""
        for x, margin in (first, last), (last, first):
            source, width = margin, margin.shape[self.axis]
            while isinstance(source.primitive, Broadcast | Reshape):
                source = source.inputs[0]
            values = source.array
            if values is None or not values.size or not np.isfinite(values).all() or not isinstance(width, int):
                continue
            amounts: dict[int, tuple[Dim, Dim]] = {self.axis: (0, width) if margin is last else (width, 0)}
            if (values == values.flat[0]).all():
                is_exact = opset >= 11 or values.dtype != FLOAT64  # The older Pad holds its fill as a float32.
                return pad(x, amounts, float(values.flat[0])) if is_exact else None
            if size(x.shape[: self.axis]) == 1 and isinstance(length := x.shape[self.axis], int):
                return pad(x, amounts) + pad(margin, {self.axis: (length, 0) if margin is last else (0, length)})
        return None


def concat(parts: Sequence[Node], axis: int) -> Node:
    return Concat(axis % parts[0].rank)(*parts)


@dataclass(frozen=True)
class Range(Primitive):
    def infer(self, count: Node) -> Type:
        return INT64, (as_dim(count),)

    def fold(self, count: Array) -> ArrayLike:
        return np.arange(int(count))

    def emit(self, op: Emitter, y: Node, count: Node) -> Emitted:
        return op.Range(as_node(0), count, as_node(1))


def arange(count: Dim) -> Node:
    return Range()(as_node(count))
