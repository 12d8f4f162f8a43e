"""Chooses the slower, exact sigmoid wherever a tiny probability matters."""

from __future__ import annotations

from collections.abc import Sequence

from cntk2onnx.core.node import BOOL, Node, redirect, topological
from cntk2onnx.core.primitives.convolution import Convolve
from cntk2onnx.core.primitives.index import ArgExtreme, TopIndices
from cntk2onnx.core.primitives.math import (
    divide,
    guarded_log,
    guarded_power,
    guarded_reciprocal,
    guarded_sqrt,
    log,
    precise_sigmoid,
    sigmoid,
    sqrt,
)
from cntk2onnx.core.primitives.reduce import MatMul
from cntk2onnx.core.target import Target

_MAGNIFYING = (guarded_log, log, guarded_reciprocal, divide, guarded_power, guarded_sqrt, sqrt)


def keep_sigmoid_tails(roots: Sequence[Node], target: Target) -> list[Node]:
    """ONNX Runtime's Sigmoid is 0 below -18. A weighted sum hides that; a result, a logarithm or a ranking does not."""
    order, exposed = topological(roots), set(roots)
    for node in reversed(order):
        primitive = node.primitive
        magnifies = primitive in _MAGNIFYING or node.dtype == BOOL or isinstance(primitive, ArgExtreme | TopIndices)
        hides = primitive is sigmoid or isinstance(primitive, MatMul | Convolve) or primitive.binds_carries
        if magnifies or (node in exposed and not hides):
            exposed.update(node.inputs)
    return redirect(roots, {x: precise_sigmoid(*x.inputs) for x in order if x.primitive is sigmoid and x in exposed})
