"""Arithmetic, comparisons and activations."""

from __future__ import annotations

from collections.abc import Callable

from cntk2onnx import core
from cntk2onnx.core import Node
from cntk2onnx.errors import GraphError
from cntk2onnx.lowering.ops.context import Call
from cntk2onnx.lowering.ops.operand import Level, Operand, elementwise, level_of
from cntk2onnx.lowering.ops.registry import cntk_op


def _as_number(compare: Callable[[Node, Node], Node]) -> Callable[[Node, Node], Node]:
    return lambda a, b: core.cast(compare(a, b), a.dtype)


def _log_plus(a: Node, b: Node) -> Node:
    for x, other in ((a, b), (b, a)):
        if core.is_full_of(other, 0) and core.size(other.shape) == 1:
            return core.softplus(x)
    return core.log_add_exp(a, b)


def _clip(x: Node, low: Node, high: Node) -> Node:
    inside = core.where(core.greater(x, high), core.stop_gradient(high), x)
    return core.where(core.less(x, low), core.stop_gradient(low), inside)


def straight_through(x: Node) -> Node:
    passed = core.masked(x, core.less_equal(core.absolute(x), 1))
    return 2 * core.cast(core.greater(x, 0), x.dtype) - 1 + (passed - core.stop_gradient(passed))


_Table = dict[str, tuple[Callable[..., Node], str]]
_BINARY: _Table = {
    "Plus": (core.add, "a + b."),
    "Minus": (core.subtract, "a - b."),
    "ElementTimes": (core.multiply, "a * b."),
    "Pow": (core.guarded_power, "a ** b, where 0 to a negative power is 0."),
    "LogPlus": (_log_plus, "log(exp(a) + exp(b))."),
    "Equal": (_as_number(core.equal), "1 where a == b, else 0."),
    "NotEqual": (_as_number(lambda a, b: core.logical_not(core.equal(a, b))), "1 where a != b, else 0."),
    "Less": (_as_number(core.less), "1 where a < b, else 0."),
    "LessEqual": (_as_number(core.less_equal), "1 where a <= b, else 0."),
    "Greater": (_as_number(core.greater), "1 where a > b, else 0."),
    "GreaterEqual": (_as_number(core.greater_equal), "1 where a >= b, else 0."),
}
_TERNARY: _Table = {
    "Select": (lambda c, a, b: core.where(core.cast(c, core.BOOL), a, b), "a where the condition is not 0, else b."),
    "Clip": (_clip, "Tests the lower bound first. The bounds get no gradient."),
}
_UNARY: _Table = {
    "Negate": (core.negate, "-x."),
    "Abs": (core.absolute, "The absolute value."),
    "Floor": (core.floor, "Rounds down."),
    "Reciprocal": (core.guarded_reciprocal, "1 / x, and 0 at 0."),
    "Sqrt": (core.guarded_sqrt, "The square root, and 0 below 0."),
    "Exp": (core.exp, "The exponential."),
    "Log": (core.guarded_log, "The logarithm, and -85.1 below 1e-37."),
    "Sigmoid": (core.sigmoid, "The logistic function."),
    "StableSigmoid": (core.sigmoid, "The logistic function."),
    "Tanh": (core.tanh, "The hyperbolic tangent."),
    "ReLU": (core.relu, "max(x, 0)."),
    "ELU": (core.elu, "x, and exp(x) - 1 below 0."),
    "StraightThrough": (straight_through, "1 above 0, else -1. The gradient passes within [-1, 1]."),
    "Sin": (core.sin, "The sine."),
    "Cos": (core.cos, "The cosine."),
    "Tan": (core.tan, "The tangent."),
    "Asin": (core.asin, "The inverse sine."),
    "Acos": (core.acos, "The inverse cosine."),
    "Atan": (core.atan, "The inverse tangent."),
    "Sinh": (core.sinh, "The hyperbolic sine."),
    "Cosh": (core.cosh, "The hyperbolic cosine."),
    "Asinh": (core.asinh, "The inverse hyperbolic sine."),
    "Atanh": (core.atanh, "The inverse hyperbolic tangent."),
    "Pass": (lambda x: x, "The identity."),
    "NoOp": (lambda x: x, "The identity."),
    "StopGradient": (core.stop_gradient, "The identity, with no gradient."),
}


def _register(name: str, arity: int, function: Callable[..., Node], summary: str) -> None:
    def translate(call: Call, *operands: Operand) -> Operand:
        return elementwise(function, *operands)

    translate.__doc__ = summary
    cntk_op(name, broadcasts=True, arity=arity)(translate)


for _arity, _table in enumerate((_UNARY, _BINARY, _TERNARY), 1):
    for _name, _entry in _table.items():
        _register(_name, _arity, *_entry)


@cntk_op("Cast")
def cast(call: Call, x: Operand) -> Operand:
    """Changes the floating-point type."""
    dtype = call["newDataType"]
    if dtype is None or dtype.kind != "f":
        raise GraphError(f"it casts to {dtype}, which is not a floating-point type")
    return x.map(lambda value: core.cast(value, dtype))


@cntk_op("ConstantOp")
def constant_like(call: Call, x: Operand) -> Operand:
    """One number in the shape of the operand."""
    return Operand(core.full((1, *x.shape), call["fillValue"], x.dtype), x.layout, Level.STATIC)


@cntk_op("EyeLikeOp")
def eye_like(call: Call, x: Operand) -> Operand:
    """The identity matrix in the shape of the operand, whose two axes may include the batch."""
    if x.rank + level_of(x.layout) != 2 or level_of(x.layout) == Level.FRAME:
        raise GraphError("the operand must have two axes, of which one may be the batch")
    rows, columns = x.shape if x.layout is None else (x.layout.rows, *x.shape)
    eye = core.cast(core.equal(core.unsqueeze(core.arange(rows), 1), core.arange(columns)), x.dtype)
    call.context.mixes_batch |= x.layout is not None
    return Operand.static(eye) if x.layout is None else Operand.of(eye, x.layout)


@cntk_op("Assign", assigns=(0,))
def assign(call: Call, variable: Operand, value: Operand) -> Operand:
    """Returns the value, which the variable holds from the next call on."""
    if value.rank != variable.rank or not all(map(core.may_equal, value.shape, variable.shape)):
        raise GraphError(f"cannot assign {core.describe(value.shape)} to {core.describe(variable.shape)}")
    call.context.assigned[call.input_ids[0]] = value.reshape(variable.shape).only_row()
    return value
