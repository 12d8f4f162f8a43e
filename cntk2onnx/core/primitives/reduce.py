"""Primitives that sum or compare along axes: reductions, softmax and matrix products."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from cntk2onnx.core.node import (
    FLOAT64,
    INT64,
    Array,
    Gradients,
    Node,
    Primitive,
    Shape,
    Type,
    as_node,
    computed_as,
    constant,
    describe,
    may_equal,
    size,
)
from cntk2onnx.core.primitives.math import (
    broadcast_shapes,
    cast,
    equal,
    exp,
    greater,
    guarded_reciprocal,
    log,
    masked,
    maximum,
    minimum,
)
from cntk2onnx.core.primitives.move import Transpose, broadcast, move_axis, narrow, reshape, resized
from cntk2onnx.errors import GraphError

if TYPE_CHECKING:
    from cntk2onnx.core.emit import Emitted, Emitter


@dataclass(frozen=True, eq=False)
class Reduction:
    """Called with a node and axes (all by default), it reduces each of them to size 1."""

    op_type: str
    compute: Callable[..., Any]
    slope: Callable[[Node, Node, Node], Node]

    def __call__(self, x: Node, axes: int | Iterable[int] | None = None) -> Node:
        chosen = range(x.rank) if axes is None else [axes] if isinstance(axes, int) else axes
        wide = tuple(sorted({axis % x.rank for axis in chosen if x.shape[axis] != 1}))
        return Reduce(self, wide)(x) if wide else x


@dataclass(frozen=True)
class Reduce(Primitive):
    kind: Reduction
    axes: tuple[int, ...]

    def infer(self, x: Node) -> Type:
        return x.dtype, tuple(1 if axis in self.axes else n for axis, n in enumerate(x.shape))

    def fold(self, x: Array) -> ArrayLike | None:
        return np.asarray(self.kind.compute(x, axis=self.axes, keepdims=True)) if x.size else None

    def grad(self, g: Node, y: Node, x: Node) -> Gradients:
        return (self.kind.slope(g, y, x),)

    def emit(self, op: Emitter, y: Node, x: Node) -> Emitted:
        if op.target.any_runtime and self.kind is reduce_log_sum_exp:  # Some runtimes let the exponentials overflow.
            finite = float(np.finfo(computed_as(x.dtype)).max)
            shift = minimum(maximum(reduce_max(x, self.axes), -finite), finite)
            return shift + log(reduce_sum(exp(x - shift), self.axes))
        if op.target.any_runtime and y.rank == 3 and y.shape[1] != 1:
            # With exactly three axes, OpenVINO applies a following scale or bias for the middle one to the wrong cells.
            reduced = op.node(self.kind.op_type, [op.Reshape(x, op.vector([0, 0, 0, 1])), op.vector(self.axes)])[0]
            return op.unfused(reduced, 3)
        return op.node(self.kind.op_type, [x, op.vector(self.axes)])[0]


def _to_every_tie(g: Node, y: Node, x: Node) -> Node:
    return masked(g, equal(x, y))  # ReduceElementsNode gives each tied extreme the whole gradient.


reduce_sum = Reduction("ReduceSum", np.sum, lambda g, y, x: broadcast(g, x.shape))
reduce_max = Reduction("ReduceMax", np.max, _to_every_tie)
reduce_min = Reduction("ReduceMin", np.min, _to_every_tie)
reduce_prod = Reduction("ReduceProd", np.prod, lambda g, y, x: g * y * guarded_reciprocal(x))
reduce_log_sum_exp = Reduction("ReduceLogSumExp", np.logaddexp.reduce, lambda g, y, x: g * exp(x - y))


def reduce_mean(x: Node, axes: Iterable[int]) -> Node:
    axes = list(axes)
    return reduce_sum(x, axes) / cast(as_node(size(x.shape[axis] for axis in axes)), x.dtype)


def sum_all(x: Node) -> Node:
    return reshape(reduce_sum(x), ())


def all_true(x: Node) -> Node:
    return equal(sum_all(1 - cast(x, INT64)), 0)


@dataclass(frozen=True)
class _SumIfSingle(Primitive):
    """Sums an axis if a free size turns out to be 1. Otherwise the axis has that size already."""

    axis: int

    def infer(self, x: Node, length: Node) -> Type:
        return x.dtype, resized(x.shape, self.axis, length)

    def emit(self, op: Emitter, y: Node, x: Node, length: Node) -> Emitted:
        axes = narrow(constant([self.axis], INT64), 0, 0, cast(equal(length, 1), INT64))
        return op.ReduceSum(x, axes, noop_with_empty_axes=1)


def sum_to(x: Node, shape: Shape, *, free_sizes_too: bool) -> Node:
    """Undoes a broadcast."""
    padded = (1,) * (x.rank - len(shape)) + shape
    for axis, n in enumerate(padded):
        if free_sizes_too and isinstance(n, Node) and x.shape[axis] is not n:
            x = _SumIfSingle(axis)(x, n)
    return reshape(reduce_sum(x, [axis for axis, n in enumerate(padded) if n == 1]), shape)


@dataclass(frozen=True)
class CumulativeSum(Primitive):
    axis: int
    exclusive: bool
    reverse: bool

    def infer(self, x: Node) -> Type:
        return x.dtype, x.shape

    def fold(self, x: Array) -> ArrayLike:
        axis = self.axis
        sums = np.cumsum(np.flip(x, axis) if self.reverse else x, axis)
        if self.exclusive:
            sums = np.delete(np.insert(sums, 0, 0, axis), -1, axis)
        return np.flip(sums, axis) if self.reverse else sums

    def grad(self, g: Node, y: Node, x: Node) -> Gradients:
        return (cumulative_sum(g, self.axis, exclusive=self.exclusive, reverse=not self.reverse),)

    def emit(self, op: Emitter, y: Node, x: Node) -> Emitted:
        return op.CumSum(x, as_node(self.axis), exclusive=int(self.exclusive), reverse=int(self.reverse))


def cumulative_sum(x: Node, axis: int = 0, *, exclusive: bool = False, reverse: bool = False) -> Node:
    return CumulativeSum(axis % x.rank, exclusive, reverse)(x)


@dataclass(frozen=True)
class Softmax(Primitive):
    axis: int
    logarithm: bool

    def infer(self, x: Node) -> Type:
        return x.dtype, x.shape

    def fold(self, x: Array) -> ArrayLike | None:
        if not x.size:
            return None
        shifted = x.astype(np.float64) - x.max(self.axis, keepdims=True)
        logarithms: Array = shifted - np.log(np.exp(shifted).sum(self.axis, keepdims=True))
        return logarithms if self.logarithm else np.exp(logarithms)

    def grad(self, g: Node, y: Node, x: Node) -> Gradients:
        if self.logarithm:
            return (g - exp(y) * reduce_sum(g, self.axis),)
        return (y * (g - reduce_sum(g * y, self.axis)),)

    def emit(self, op: Emitter, y: Node, x: Node) -> Emitted:
        if self.logarithm and op.target.any_runtime:  # Some runtimes take the logarithm of a softmax that is 0.
            shifted = x - reduce_max(x, self.axis)
            return shifted + -log(reduce_sum(exp(shifted), self.axis))  # OpenCV would fuse a subtraction back.
        return op.node("LogSoftmax" if self.logarithm else "Softmax", [x], axis=self.axis)[0]


def softmax(x: Node, axis: int = -1) -> Node:
    return Softmax(axis % x.rank, logarithm=False)(x)


def log_softmax(x: Node, axis: int = -1) -> Node:
    return Softmax(axis % x.rank, logarithm=True)(x)


def swap_last(x: Node) -> Node:
    return move_axis(x, -1, -2)


def as_matrix(x: Node) -> Node:
    return reshape(x, (size(x.shape[:-1]), x.shape[-1]))


@dataclass(frozen=True)
class MatMul(Primitive):
    """The second operand is one matrix, or a stack with the rank of the first."""

    def infer(self, a: Node, b: Node) -> Type:
        if not may_equal(a.shape[-1], b.shape[-2]):
            raise GraphError(f"cannot multiply {describe(a.shape)} by {describe(b.shape)}")
        return a.dtype, (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])

    def fold(self, a: Array, b: Array) -> ArrayLike:
        # BLAS sums in an order that depends on the machine; doubles keep that out of the exported bytes.
        return np.asarray(np.matmul(a, b, dtype=np.float64))

    def grad(self, g: Node, y: Node, a: Node, b: Node) -> Gradients:
        left, right = (as_matrix(a), as_matrix(g)) if b.rank == 2 else (a, g)
        return matmul(g, swap_last(b)), matmul(swap_last(left), right)

    def emit(self, op: Emitter, y: Node, a: Node, b: Node) -> Emitted:
        is_transposed = [isinstance(x.primitive, Transpose) for x in (a, b)]
        if y.dtype == FLOAT64 and (any(is_transposed) or not op.target.any_runtime):
            # ONNX Runtime 1.23 merges a Transpose into a MatMul, even past a plain Reshape, and then has no double
            # kernel for the result. It leaves a Flatten where it is.
            kept_apart = (op.Reshape(op.Flatten(x), op.Shape(x), allowzero=1) if x.array is None else x for x in (a, b))
            return op.MatMul(*kept_apart)
        if op.target.cpu_kernels and a.rank > 2 and any(is_transposed) and not isinstance(a.shape[-1], int):
            # Before 1.32, that merged product zeroes only the first matrix of a stack when it sums over nothing.
            return op.Where(greater(as_node(a.shape[-1]), 0), op.MatMul(a, b), constant(np.zeros((), y.dtype)))
        wide = b.rank == 2 and isinstance(b.shape[1], int) and b.shape[1] >= op.target.costs.wide_product
        if op.target.cpu_kernels and wide and is_transposed[0]:
            return op.MatMul(op.unfused(a, a.rank), b)
        return op.MatMul(a, b)


matmul = MatMul()
