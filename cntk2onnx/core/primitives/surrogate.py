"""For criteria whose gradient in CNTK is not the derivative of their value."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from cntk2onnx.core.node import Gradients, Node, Primitive, Type
from cntk2onnx.core.primitives.math import identity

if TYPE_CHECKING:
    from cntk2onnx.core.emit import Emitted, Emitter


@dataclass(frozen=True)
class Surrogate(Primitive):
    scaled: bool

    def infer(self, value: Node, x: Node, slope: Node) -> Type:
        return value.dtype, value.shape

    def grad(self, g: Node, y: Node, value: Node, x: Node, slope: Node) -> Gradients:
        return g, g * slope if self.scaled else slope

    def emit(self, op: Emitter, y: Node, value: Node, x: Node, slope: Node) -> Emitted:
        return identity(value)


def with_slope(value: Node, x: Node, slope: Node, *, scaled: bool = True) -> Node:
    """The scalar `value`, whose gradient also gives `slope` to `x`, times the incoming gradient if `scaled`.

    An export without gradients does not compute `slope`.
    """
    return Surrogate(scaled)(value, x, slope)
