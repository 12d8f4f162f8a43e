"""Making a run fail on bad input. A target without assertions leaves these checks out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from cntk2onnx.core.node import (
    BOOL,
    INT64,
    DType,
    Gradients,
    Node,
    Primitive,
    Type,
    computed_as,
    constant,
)
from cntk2onnx.errors import GraphError

if TYPE_CHECKING:
    from cntk2onnx.core.emit import Argument, Emitted, Emitter


def _zero_or_failure(op: Emitter, count: Argument, dtype: DType, message: str) -> str:
    """A scalar zero if the int64 vector `count` is [1]. For a larger count the run fails with `message`.

    ONNX has no assertion. Gather is no substitute, because on CUDA it gives zeros for a bad index. A Reshape that
    cannot fit fails on every provider, and the error quotes its name. Optimizers merge it with the next Reshape, and
    replace a single unknown size by -1. So this one gives a constant two unknown sizes, and feeds arithmetic.
    """
    kind = INT64 if dtype == BOOL else computed_as(dtype)
    zero = op.ReduceSum(op.Reshape(constant([[0]], kind), op.Concat(count, count, axis=0), name=message), keepdims=0)
    return op.cast(zero, BOOL) if dtype == BOOL else zero


@dataclass(frozen=True)
class Require(Primitive):
    message: str

    def infer(self, x: Node, holds: Node) -> Type:
        return x.dtype, x.shape

    def simplify(self, x: Node, holds: Node) -> Node | None:
        if holds.array is not None and not holds.array:
            raise GraphError(self.message)
        return None if holds.array is None else x

    def grad(self, g: Node, y: Node, x: Node, holds: Node) -> Gradients:
        return (g,)

    def emit(self, op: Emitter, y: Node, x: Node, holds: Node) -> Emitted:
        if not op.target.assertions:
            return x
        zero = _zero_or_failure(op, op.Where(holds, op.vector([1]), op.vector([2])), x.dtype, self.message)
        return op.Or(x, zero) if x.dtype == BOOL else op.Sub(x, zero)


def require(x: Node, holds: Node, message: str) -> Node:
    """`x`, but the run fails with `message` unless the boolean scalar `holds` is true."""
    return Require(message)(x, holds)
