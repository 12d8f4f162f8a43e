"""Where is several times slower than arithmetic, and CNTK spells many activations with it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from cntk2onnx.core.emit import Emitted, Emitter
from cntk2onnx.core.loop import Recur
from cntk2onnx.core.node import FLOAT64, Gradients, Node, redirect, topological
from cntk2onnx.core.primitives.math import (
    Elementwise,
    cast,
    gate,
    greater,
    guarded_power,
    guarded_sqrt,
    less,
    minimum,
    multiply,
    relu,
    where,
)
from cntk2onnx.core.primitives.move import is_full_of
from cntk2onnx.core.primitives.trigonometry import acos, asin, atanh
from cntk2onnx.core.target import Target


def leaky_relu(node: Node, sole: Callable[[Node], bool]) -> Node | None:
    """`slope * x if x < 0 else x`."""
    if node.primitive is not where:
        return None
    condition, below, x = node.inputs
    if condition.primitive is not less or condition.inputs[0] is not x or not is_full_of(condition.inputs[1], 0):
        return None
    if below.primitive is not multiply or x not in below.inputs or node.shape != x.shape or x.dtype == FLOAT64:
        return None
    return _prelu(x, below.inputs[below.inputs[0] is x])


def _emit_prelu(op: Emitter, x: Node, slope: Node) -> Emitted:
    if slope.array is not None and slope.array.size == 1:
        return op.LeakyRelu(x, alpha=slope.array.item())
    return relu(x) + slope * minimum(x, 0)  # PRelu is five times slower.


def _prelu_slopes(g: Node, y: Node, x: Node, slope: Node) -> Gradients:
    below = cast(less(x, 0), x.dtype)
    return g * ((1 - below) + slope * below), gate(g, -x) * minimum(x, 0)


_prelu = Elementwise(_emit_prelu, lambda x, slope: np.where(x < 0, slope * x, x), _prelu_slopes)
_STEEP = (guarded_sqrt, guarded_power, asin, acos, atanh)


def has_finite_gradient(order: Sequence[Node]) -> Callable[[Node], bool]:
    """Tells whether a value feeds no op whose slope can be infinite.

    Only then may its gradient be multiplied by 0 or 1 instead of being selected, because 0 * inf is NaN.
    """
    feeding = set(topological(node for node in order if node.primitive in _STEEP))
    # A loop hands out its values through other nodes than those of its body, so they cannot be told apart.
    through_loop = any(node.in_loop or isinstance(node.primitive, Recur) for node in feeding)
    return lambda value: not through_loop and value not in feeding


def multiply_gates(roots: Sequence[Node], target: Target) -> list[Node]:
    """The gradient of a ReLU becomes a product with 0 or 1, which is quicker than selecting."""
    order = topological(roots)
    is_safe = has_finite_gradient(order)
    gates = [node for node in order if node.primitive is gate and is_safe(node.inputs[1])]
    return redirect(roots, {x: x.inputs[0] * _is_open(x.inputs[1]) for x in gates})


def _emit_is_open(op: Emitter, y: Node) -> Emitted:
    if y.dtype == FLOAT64:
        return cast(greater(y, 0), y.dtype)
    return op.HardSigmoid(y, alpha=float(np.finfo(np.float32).max), beta=0.0)  # One pass, and 1 for any normal number.


_is_open = Elementwise(_emit_is_open, lambda y: y > 0)
