"""Arithmetic, comparisons, logic and functions of one number. Operands broadcast as in NumPy."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from numpy.typing import DTypeLike

from cntk._building.function import Function
from cntk._building.naming import name_functions
from cntk._building.primitives import Tensor, alike, binary, block, on_same_axes, operands, primitive
from cntk.ops.structure import unfolded
from cntk.variables import as_dtype
from cntk2onnx.errors import GraphError
from cntk2onnx.lowering.ops.registry import all_ops

__all__ = [
    "abs", "acos", "asin", "asinh", "atan", "atanh", "cast", "ceil", "clip", "cos", "cosh", "element_and",
    "element_divide", "element_max", "element_min", "element_not", "element_or", "element_select", "element_times",
    "element_xor", "equal", "exp", "eye_like", "floor", "greater", "greater_equal", "less", "less_equal", "log",
    "log_add_exp", "mean", "minus", "negate", "not_equal", "ones_like", "plus", "pow", "reciprocal", "round", "sin",
    "sinh", "sqrt", "square", "sum", "tan", "zeros_like",
]  # fmt: skip


class Unary(Protocol):
    def __call__(self, x: Tensor, name: str = "") -> Function: ...


class Binary(Protocol):
    def __call__(self, left: Tensor, right: Tensor, name: str = "") -> Function: ...


class Associative(Protocol):
    def __call__(self, arg1: Tensor, arg2: Tensor, *more_args: Tensor, name: str = "") -> Function: ...


def unary(op: str) -> Unary:
    def build(x: Tensor, name: str = "") -> Function:
        return primitive(op, x, name=name)

    build.__doc__ = all_ops()[op].translate.__doc__
    return build


def _binary(op: str) -> Binary:
    def build(left: Tensor, right: Tensor, name: str = "") -> Function:
        return binary(op, left, right, name)

    build.__doc__ = all_ops()[op].translate.__doc__
    return build


def _associative(pair: Binary) -> Associative:
    """Extends an op to any number of operands, as a balanced tree. A string after them is the name."""

    def tree(items: Sequence[Any], name: str = "") -> Any:
        half = len(items) // 2
        return pair(tree(items[:half]), tree(items[half:]), name) if half else items[0]

    def build(arg1: Tensor, arg2: Tensor, *more_args: Tensor, name: str = "") -> Function:
        if more_args and isinstance(last := more_args[-1], str):
            more_args, name = more_args[:-1], last
        result: Function = tree((arg1, arg2, *more_args), name)
        return result

    build.__doc__ = pair.__doc__
    return build


plus = _associative(_binary("Plus"))
element_times = _associative(_binary("ElementTimes"))
log_add_exp = _associative(_binary("LogPlus"))
minus = _binary("Minus")
equal = _binary("Equal")
not_equal = _binary("NotEqual")
less = _binary("Less")
less_equal = _binary("LessEqual")
greater = _binary("Greater")
greater_equal = _binary("GreaterEqual")

negate = unary("Negate")
abs = unary("Abs")
reciprocal = unary("Reciprocal")
sqrt = unary("Sqrt")
exp = unary("Exp")
log = unary("Log")
sin = unary("Sin")
cos = unary("Cos")
tan = unary("Tan")
asin = unary("Asin")
acos = unary("Acos")
atan = unary("Atan")
sinh = unary("Sinh")
cosh = unary("Cosh")
asinh = unary("Asinh")
atanh = unary("Atanh")


def pow(base: Tensor, exponent: Tensor, name: str = "") -> Function:
    """base ** exponent."""
    return binary("Pow", base, exponent, name)


def square(x: Tensor, name: str = "") -> Function:
    """x * x."""
    (x,) = operands(x)
    return element_times(x, x, name=name)


def element_divide(left: Tensor, right: Tensor, name: str = "") -> Function:
    """left / right, and 0 where right is 0."""
    return block("ElementDivide", lambda a, b: a * reciprocal(b), *on_same_axes(left, right), name=name)


@_associative
def element_max(left: Tensor, right: Tensor, name: str = "") -> Function:
    """The larger operand. In a tie the gradient goes to the later one."""
    return block("ElementMax", lambda a, b: element_select(greater(a, b), a, b), *on_same_axes(left, right), name=name)


@_associative
def element_min(left: Tensor, right: Tensor, name: str = "") -> Function:
    """The smaller operand. In a tie the gradient goes to the later one."""
    return block("ElementMin", lambda a, b: element_select(less(a, b), a, b), *on_same_axes(left, right), name=name)


def element_select(flag: Tensor, value_if_true: Tensor, value_if_false: Tensor, name: str = "") -> Function:
    """The first value where the flag is not 0, else the second."""
    return primitive("Select", *on_same_axes(*operands(flag, value_if_true, value_if_false)), name=name)


def clip(x: Tensor, min_value: Tensor, max_value: Tensor, name: str = "") -> Function:
    """Limits x to a range."""
    return primitive("Clip", *on_same_axes(x, min_value, max_value), name=name)


def floor(arg: Tensor, name: str = "") -> Function:
    """Rounds down."""
    return primitive("Floor", *alike(arg), name=name)


def ceil(arg: Tensor, name: str = "") -> Function:
    """Rounds up."""
    return negate(floor(-alike(arg)[0]), name)


def round(arg: Tensor, name: str = "") -> Function:
    """Rounds to the nearest whole number, and halves up."""
    return floor(alike(arg)[0] + 0.5, name)


def _logic(op_name: str, join: Callable[[Function, Function], Function], x: Tensor, y: Tensor, name: str) -> Function:
    return block(op_name, lambda a, b: join(greater(a, 0), greater(b, 0)), *on_same_axes(*operands(x, y)), name=name)


def element_and(x: Tensor, y: Tensor, name: str = "") -> Function:
    """1 where both are positive, else 0."""
    return _logic("And", lambda a, b: greater(a * b, 0), x, y, name)


def element_or(x: Tensor, y: Tensor, name: str = "") -> Function:
    """1 where either is positive, else 0."""
    return _logic("Or", lambda a, b: greater(a + b, 0), x, y, name)


def element_xor(x: Tensor, y: Tensor, name: str = "") -> Function:
    """1 where exactly one is positive, else 0."""
    return _logic("Xor", not_equal, x, y, name)


def element_not(x: Tensor, name: str = "") -> Function:
    """0 where x is positive, else 1."""
    return block("Not", lambda a: -greater(a, 0) + 1, x, name=name)


def _terms(items: Sequence[Any]) -> list[Tensor]:
    if not (terms := unfolded(items)):
        raise GraphError("at least one operand is needed")
    return on_same_axes(*terms)


def sum(*operands: Any, name: str = "") -> Function:
    """The elementwise sum of several operands, or of a list of them."""
    return block("Sum", lambda *xs: functools.reduce(plus, xs), *_terms(operands), name=name)


def mean(*operands: Any, name: str = "") -> Function:
    """The elementwise mean of several operands, or of a list of them."""
    return block("Mean", lambda *xs: functools.reduce(plus, xs) / len(xs), *_terms(operands), name=name)


def zeros_like(x: Tensor, name: str = "") -> Function:
    """Zeros with the shape and dynamic axes of x."""
    return primitive("ConstantOp", x, name=name, attributes={"fillValue": 0.0})


def ones_like(x: Tensor, name: str = "") -> Function:
    """Ones with the shape and dynamic axes of x."""
    return primitive("ConstantOp", x, name=name, attributes={"fillValue": 1.0})


def eye_like(x: Tensor, sparse_output: bool = True, name: str = "") -> Function:
    """The identity matrix in the shape of x, whose first axis may be the batch. The result is always dense."""
    return primitive("EyeLikeOp", x, name=name, attributes={"OutputSparse": sparse_output})


def cast(node_input: Tensor, dtype: DTypeLike, name: str = "") -> Function:
    """Converts to another floating-point type."""
    return primitive("Cast", *alike(node_input), name=name, attributes={"newDataType": as_dtype(dtype)})


name_functions(globals())
