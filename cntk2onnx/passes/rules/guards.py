"""CNTK guards its logarithm, root and reciprocal. In a normalisation the guard is idle, and costs more than the op."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from cntk2onnx.core.node import Node, Primitive, redirect, topological
from cntk2onnx.core.primitives.convolution import Convolve
from cntk2onnx.core.primitives.math import (
    add,
    divide,
    exp,
    guarded_log,
    guarded_reciprocal,
    guarded_sqrt,
    log,
    multiply,
    relu,
    sqrt,
)
from cntk2onnx.core.primitives.move import Broadcast, Reshape, Slice, Transpose
from cntk2onnx.core.primitives.reduce import Reduce, reduce_sum
from cntk2onnx.core.target import Target

_TINY = 1e-30
_UNGUARDED: dict[Primitive, tuple[float, Callable[[Node], Node]]] = {
    guarded_log: (_TINY, log),
    guarded_reciprocal: (_TINY, lambda x: 1 / x),
    guarded_sqrt: (0, sqrt),
}
"""The floor of the input from which each op needs no guard, and the plain op."""


def drop_idle_guards(roots: Sequence[Node], target: Target) -> list[Node]:
    floors: dict[Node, float] = {}

    def floor(x: Node, depth: int = 16) -> float:
        if x not in floors:
            known = depth and x.dtype.kind == "f"
            floors[x] = _floor(x, lambda inner: floor(inner, depth - 1)) if known else -math.inf
        return floors[x]

    guarded = [(node, *_UNGUARDED[node.primitive]) for node in topological(roots) if node.primitive in _UNGUARDED]
    return redirect(
        roots, {node: plain(*node.inputs) for node, least, plain in guarded if floor(node.inputs[0]) >= least}
    )


def _floor(x: Node, of: Callable[[Node], float]) -> float:
    """What no cell of `x` is below, even after rounding. It is -inf unless `x` is known not to be negative."""
    primitive, inputs = x.primitive, x.inputs
    if x.array is not None:
        least = float(x.array.min(initial=1))
        return least if least >= 0 else -math.inf
    if primitive in (relu, guarded_sqrt) or (primitive is multiply and inputs[0] is inputs[1]):
        return 0
    if primitive is exp:
        return 0.5 if of(inputs[0]) >= 0 else 0
    if primitive is guarded_log:
        return 0 if of(inputs[0]) >= 1 else -math.inf
    if primitive is add:
        return max(map(of, inputs)) if min(map(of, inputs)) >= 0 else -math.inf
    if isinstance(primitive, Broadcast | Reshape | Slice | Transpose):
        return of(inputs[0])
    is_sum = isinstance(primitive, Convolve) or (isinstance(primitive, Reduce) and primitive.kind is reduce_sum)
    if is_sum or primitive is multiply or (primitive is divide and of(inputs[1]) > 0):
        return 0 if min(map(of, inputs)) >= 0 else -math.inf
    return -math.inf
