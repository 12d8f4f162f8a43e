"""Activation functions."""

from __future__ import annotations

from cntk._building.function import Function
from cntk._building.naming import name_functions
from cntk._building.primitives import Tensor, block, operands, primitive
from cntk.axis import AxisLike, plain_axis
from cntk.ops import elementwise
from cntk.ops.elementwise import element_select, exp, greater, less, log, log_add_exp, unary
from cntk.ops.reductions import reduce_axis
from cntk.variables import Variable
from cntk2onnx.formats.v2.dictionary_schema import Single
from cntk2onnx.graph.axis import AxisKind, GraphAxis

__all__ = [
    "elu", "hard_sigmoid", "hardmax", "leaky_relu", "log_softmax", "param_relu", "relu", "selu", "sigmoid", "softmax",
    "softplus", "softsign", "straight_through_impl", "tanh",
]  # fmt: skip

relu = unary("ReLU")
sigmoid = unary("StableSigmoid")
tanh = unary("Tanh")
hardmax = unary("Hardmax")
straight_through_impl = unary("StraightThrough")


def _below_zero(x: Variable, value: Function) -> Function:
    return element_select(less(x, 0), value, x)


def _elu(x: Variable, alpha: float) -> Function:
    return _below_zero(x, alpha * primitive("ELU", x))


def elu(x: Tensor, alpha: float = 1.0, name: str = "") -> Function:
    """x, and alpha * (exp(x) - 1) below 0."""
    return block("ELU", lambda a: _elu(a, alpha), x, name=name, attributes={"alpha": float(alpha)})


def selu(x: Tensor, scale: float = 1.0507009873554805, alpha: float = 1.6732632423543772, name: str = "") -> Function:
    """scale * elu(x, alpha)."""
    attributes = {"gamma": float(scale), "alpha": float(alpha)}
    return block("SELU", lambda a: scale * _elu(a, alpha), x, name=name, attributes=attributes)


def leaky_relu(x: Tensor, alpha: float = 0.01, name: str = "") -> Function:
    """x, and alpha * x below 0."""
    return block("LeakyReLU", lambda a: _below_zero(a, alpha * a), x, name=name, attributes={"alpha": float(alpha)})


def param_relu(alpha: Tensor, x: Tensor, name: str = "") -> Function:
    """Like `leaky_relu`, with a slope that can be learned."""
    return block("PReLU", lambda a, slope: _below_zero(a, slope * a), x, alpha, name=name)


def softplus(x: Tensor, steepness: float = 1, name: str = "") -> Function:
    """log(1 + exp(steepness * x)) / steepness."""
    if steepness == 1:
        return block("Softplus", lambda a: log_add_exp(a, 0), x, name=name)
    return block("softplus", lambda a: softplus(steepness * a) / steepness, x, name=name)


def softsign(x: Tensor, steepness: float = 1, name: str = "") -> Function:
    """x / (1 + |x|). As in CNTK, the steepness has no effect."""
    return block("Softsign", lambda a: a / (elementwise.abs(a) + 1), x, name=name)


def hard_sigmoid(x: Tensor, alpha: float, beta: float, name: str = "") -> Function:
    """alpha * x + beta, limited to [0, 1]."""

    def inside(a: Variable) -> Function:
        line = a * alpha + beta
        capped = element_select(less(line, 1), line, 1)
        return element_select(greater(capped, 0), capped, 0)

    return block("HardSigmoid", inside, x, name=name, attributes={"alpha": Single(alpha), "beta": Single(beta)})


def softmax(x: Tensor, axis: AxisLike = None, name: str = "") -> Function:
    """Normalises exp(x) to sum to 1 along an axis, by default over the whole sample."""
    (variable,), along = operands(x), plain_axis(axis)
    attributes = {} if axis is None else {"axis": along}
    if along.kind == AxisKind.ALL_STATIC or (along == GraphAxis.static(-1) and len(variable.node.shape or ()) == 1):
        return primitive("Softmax", variable, name=name, attributes=attributes)

    def inside(a: Variable) -> Function:
        powers = exp(a - reduce_axis("Max", a, axis))
        return powers / reduce_axis("Sum", powers, axis)

    return block("Softmax", inside, variable, name=name, attributes=attributes)


def log_softmax(x: Tensor, axis: AxisLike = None, name: str = "") -> Function:
    """The logarithm of the softmax along an axis, by default the last."""
    along = -1 if axis is None else axis

    def inside(a: Variable) -> Function:
        shifted = a - reduce_axis("Max", a, along)
        return shifted - log(reduce_axis("Sum", exp(shifted), along))

    return block("LogSoftmax", inside, x, name=name, attributes={"axis": plain_axis(along)})


name_functions(globals())
