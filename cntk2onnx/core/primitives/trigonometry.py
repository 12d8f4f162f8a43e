"""Trigonometric and hyperbolic primitives. Most lack a kernel for doubles and on CUDA, and have a formula instead."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from cntk2onnx.core.node import FLOAT32, FLOAT64, Node
from cntk2onnx.core.primitives.math import (
    Elementwise,
    absolute,
    cast,
    exp,
    greater,
    log,
    log1p,
    maximum,
    minimum,
    sign,
    sqrt,
    tanh,
    where,
)

if TYPE_CHECKING:
    from cntk2onnx.core.emit import Emitted, Emitter

_RIGHT_ANGLE_TANGENT = 1e18
"""From here on, the angle rounds to a right one even in a double."""


def _or_else(op_type: str, formula: Callable[[Node], Node]) -> Callable[..., Emitted]:
    """The op where it has a kernel, and otherwise the formula."""
    return lambda op, x: formula(x) if x.dtype == FLOAT64 or op.target.cuda_kernels else op.node(op_type, [x])[0]


def _cos(op: Emitter, x: Node) -> Emitted:
    if x.dtype != FLOAT64:
        return op.Cos(x)
    # ONNX Runtime 1.23 has no double Cos. Near a zero, the quotient keeps digits that the difference loses.
    half = sin(x / 2)
    return where(greater(absolute(sin(x)), 0.5), sin(2 * x) / (2 * sin(x)), 1 - 2 * half * half)


def _atan(x: Node) -> Node:
    """A rough angle plus the tangent of what remains, which is too small to differ from its angle."""
    x = maximum(minimum(x, _RIGHT_ANGLE_TANGENT), -_RIGHT_ANGLE_TANGENT)
    if x.dtype == FLOAT64:
        rough = cast(atan(cast(x, FLOAT32)), FLOAT64)
    else:  # A rational function that is within 0.005 of the angle.
        rough = where(greater(absolute(x), 1), sign(x) * (np.pi / 2) - x / (x * x + 0.28), x / (1 + 0.28 * x * x))
    return rough + (x * cos(rough) - sin(rough)) / (cos(rough) + x * sin(rough))


def _asinh(x: Node) -> Node:
    size = absolute(x)
    moderate = log1p(size + x * x / (1 + sqrt(1 + x * x)))
    return sign(x) * where(greater(size, 1e9), log(size) + float(np.log(2)), moderate)


sin: Elementwise = Elementwise("Sin", np.sin, lambda g, y, x: (g * cos(x),))
cos: Elementwise = Elementwise(_cos, np.cos, lambda g, y, x: (-g * sin(x),))
tan = Elementwise(_or_else("Tan", lambda x: sin(x) / cos(x)), np.tan, lambda g, y, x: (g * (1 + y * y),))
atan: Elementwise = Elementwise(_or_else("Atan", _atan), np.arctan, lambda g, y, x: (g / (1 + x * x),))
asin = Elementwise(
    _or_else("Asin", lambda x: atan(x / sqrt((1 - x) * (1 + x)))), np.arcsin, lambda g, y, x: (g / sqrt(1 - x * x),)
)
acos = Elementwise(
    _or_else("Acos", lambda x: 2 * atan(sqrt((1 - x) / (1 + x)))), np.arccos, lambda g, y, x: (-g / sqrt(1 - x * x),)
)
cosh: Elementwise = Elementwise(
    _or_else("Cosh", lambda x: (exp(x) + exp(-x)) / 2), np.cosh, lambda g, y, x: (g * sinh(x),)
)
sinh: Elementwise = Elementwise(_or_else("Sinh", lambda x: tanh(x) * cosh(x)), np.sinh, lambda g, y, x: (g * cosh(x),))
asinh = Elementwise(_or_else("Asinh", _asinh), np.arcsinh, lambda g, y, x: (g / sqrt(1 + x * x),))
atanh = Elementwise(
    _or_else("Atanh", lambda x: (log1p(x) - log1p(-x)) / 2), np.arctanh, lambda g, y, x: (g / (1 - x * x),)
)
