"""Trigonometric and hyperbolic primitives. ONNX Runtime has double kernels only for Sin, Cos and Tanh."""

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
    from cntk2onnx.core.emit import Emitted


def _in_double(op_type: str, formula: Callable[[Node], Node]) -> Callable[..., Emitted]:
    return lambda op, x: formula(x) if x.dtype == FLOAT64 else op.node(op_type, [x])[0]


def _atan(x: Node) -> Node:
    """The float32 angle plus the tangent of what remains, which is too small to differ from its angle."""
    x = maximum(minimum(x, 1e300), -1e300)
    rough = cast(atan(cast(x, FLOAT32)), FLOAT64)
    return rough + (x * cos(rough) - sin(rough)) / (cos(rough) + x * sin(rough))


def _asinh(x: Node) -> Node:
    size = absolute(x)
    moderate = log1p(size + x * x / (1 + sqrt(1 + x * x)))
    return sign(x) * where(greater(size, 1e100), log(size) + float(np.log(2)), moderate)


sin: Elementwise = Elementwise("Sin", np.sin, lambda g, y, x: (g * cos(x),))
cos: Elementwise = Elementwise("Cos", np.cos, lambda g, y, x: (-g * sin(x),))
tan = Elementwise(_in_double("Tan", lambda x: sin(x) / cos(x)), np.tan, lambda g, y, x: (g * (1 + y * y),))
atan: Elementwise = Elementwise(_in_double("Atan", _atan), np.arctan, lambda g, y, x: (g / (1 + x * x),))
asin = Elementwise(
    _in_double("Asin", lambda x: atan(x / sqrt((1 - x) * (1 + x)))), np.arcsin, lambda g, y, x: (g / sqrt(1 - x * x),)
)
acos = Elementwise(
    _in_double("Acos", lambda x: 2 * atan(sqrt((1 - x) / (1 + x)))), np.arccos, lambda g, y, x: (-g / sqrt(1 - x * x),)
)
cosh: Elementwise = Elementwise(
    _in_double("Cosh", lambda x: (exp(x) + exp(-x)) / 2), np.cosh, lambda g, y, x: (g * sinh(x),)
)
sinh: Elementwise = Elementwise(
    _in_double("Sinh", lambda x: tanh(x) * cosh(x)), np.sinh, lambda g, y, x: (g * cosh(x),)
)
asinh = Elementwise(_in_double("Asinh", _asinh), np.arcsinh, lambda g, y, x: (g / sqrt(1 + x * x),))
atanh = Elementwise(
    _in_double("Atanh", lambda x: (log1p(x) - log1p(-x)) / 2), np.arctanh, lambda g, y, x: (g / (1 - x * x),)
)
