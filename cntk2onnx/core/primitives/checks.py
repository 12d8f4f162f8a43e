"""Making a run fail on bad input. A target without assertions leaves these checks out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from cntk2onnx.core.node import (
    BOOL,
    DType,
    Gradients,
    Node,
    Primitive,
    Type,
    as_node,
    computed_as,
    constant,
)
from cntk2onnx.errors import GraphError

if TYPE_CHECKING:
    from cntk2onnx.core.emit import Argument, Emitted, Emitter


def zero_or_failure(op: Emitter, count: Argument, dtype: DType, message: str) -> str:
    """A scalar zero if the int64 vector `count` is [1]. For a larger count the run fails with `message`.

    ONNX has no assertion. Gather is no substitute, because on CUDA it gives zeros for a bad index. A Reshape that
    cannot fit fails on every provider, and the error quotes its name. Optimizers merge reshapes and drop those whose
    result they can infer, so this one reshapes a constant, and its value is then used in arithmetic.
    """
    zero = op.Reshape(constant([0], computed_as(dtype)), count, name=message)
    return op.Gather(zero, as_node(0))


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
        zero = zero_or_failure(op, op.Where(holds, op.vector([1]), op.vector([2])), x.dtype, self.message)
        return op.Or(x, zero) if x.dtype == BOOL else op.Sub(x, zero)


def require(x: Node, holds: Node, message: str) -> Node:
    """`x`, but the run fails with `message` unless the boolean scalar `holds` is true."""
    return Require(message)(x, holds)
