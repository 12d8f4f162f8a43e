"""Elementwise primitives. Where CNTK departs from calculus or from IEEE arithmetic, its rule is here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from cntk2onnx.core.node import (
    ARITHMETIC,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT64,
    Array,
    Dim,
    DType,
    Gradients,
    Node,
    Primitive,
    Shape,
    Type,
    apply,
    computed_as,
    constant,
    describe,
    known_size,
)
from cntk2onnx.errors import GraphError

if TYPE_CHECKING:
    from cntk2onnx.core.emit import Emitted, Emitter


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result: list[Dim] = [1] * rank
    for shape in shapes:
        for i, n in enumerate(shape, rank - len(shape)):
            m = result[i]
            if n == m or n == 1:
                continue
            if m == 1 or (isinstance(n, int) and isinstance(m, Node)):
                result[i] = n
            elif isinstance(n, int):
                raise GraphError(f"shapes {' and '.join(map(describe, shapes))} do not broadcast")
            elif isinstance(m, Node):
                result[i] = maximum(m, n)
    return tuple(result)


@dataclass(frozen=True, eq=False)
class Elementwise(Primitive):
    """Broadcasts its inputs. Python numbers take the type of the last node among them."""

    emission: str | Callable[..., Emitted]
    """An ONNX op, or a function of the emitter and the inputs."""
    compute: Callable[..., Any]
    slopes: Callable[..., Gradients] = lambda *_: ()
    dtype: DType | None = None
    neutral: tuple[float | None, ...] = ()
    """For each input of a binary op, the value with which it returns the other."""
    decisive: bool | None = None
    """The value of one input that is the result whatever the other is. Known conditions leave no dead branch."""

    def __call__(self, *inputs: Node | float) -> Node:
        dtype = next((x.dtype for x in reversed(inputs) if isinstance(x, Node)), INT64)
        return apply(self, [x if isinstance(x, Node) else constant(x, dtype) for x in inputs])

    def infer(self, *inputs: Node) -> Type:
        return self.dtype or inputs[-1].dtype, broadcast_shapes(*(x.shape for x in inputs))

    def simplify(self, *inputs: Node) -> Node | None:
        if self.decisive is not None and not any(x.rank for x in inputs):
            for x in inputs:
                if x.array is not None and x.array.item() == self.decisive:
                    return x
        for neutral, x, other in zip(self.neutral, inputs, reversed(inputs), strict=False):
            if x.array is not None and x.array.size == 1 and x.rank <= other.rank and x.array.item() == neutral:
                return other
        return None

    def fold(self, *arrays: Array) -> ArrayLike:
        return np.asarray(self.compute(*arrays))

    def grad(self, g: Node, y: Node, *inputs: Node) -> Gradients:
        return self.slopes(g, y, *inputs)

    def emit(self, op: Emitter, y: Node, *inputs: Node) -> Emitted:
        if isinstance(self.emission, str):
            return _broadcasting(op, self.emission, *inputs)
        return self.emission(op, *inputs)


def _broadcasting(op: Emitter, op_type: str, *inputs: Node) -> str:
    """Beside a number with fewer axes, ONNX Runtime works along the last axis, even if that has a single cell."""
    widest = max(inputs, key=lambda x: known_size(x.shape)).shape
    if not (op.target.cpu_kernels and widest[-1:] == (1,) and known_size(widest) > op.target.costs.short_column):
        return op.node(op_type, inputs)[0]
    ones = (1,) * len(widest)
    widened = (op.Reshape(x, op.vector(ones)) if {*x.shape} <= {1} and x.rank < len(ones) else x for x in inputs)
    return op.node(op_type, widened)[0]


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else np.sign(a) * np.sign(b) * (abs(a) // abs(b))


def _select(op: Emitter, condition: Node, a: Node, b: Node) -> Emitted:
    if b.dtype == BOOL:  # Where has no bool kernel.
        return logical_or(logical_and(condition, a), logical_and(logical_not(condition), b))
    return _broadcasting(op, "Where", condition, a, b)


def masked(x: Node, condition: Node) -> Node:
    return where(condition, x, 0)


add: Elementwise = Elementwise("Add", np.add, lambda g, y, a, b: (g, g), neutral=(0, 0))
subtract: Elementwise = Elementwise("Sub", np.subtract, lambda g, y, a, b: (g, -g), neutral=(None, 0))
multiply: Elementwise = Elementwise("Mul", np.multiply, lambda g, y, a, b: (g * b, g * a), neutral=(1, 1))
divide: Elementwise = Elementwise("Div", _divide, lambda g, y, a, b: (g / b, -g * y / b), neutral=(None, 1))
negate: Elementwise = Elementwise("Neg", np.negative, lambda g, y, x: (-g,))
modulo = Elementwise("Mod", np.mod)

equal = Elementwise("Equal", np.equal, dtype=BOOL)
less = Elementwise("Less", np.less, dtype=BOOL)
less_equal = Elementwise("LessOrEqual", np.less_equal, dtype=BOOL)
greater = Elementwise("Greater", np.greater, dtype=BOOL)
greater_equal = Elementwise("GreaterOrEqual", np.greater_equal, dtype=BOOL)
logical_not = Elementwise("Not", np.logical_not)
logical_and = Elementwise("And", np.logical_and, neutral=(True, True), decisive=False)
logical_or = Elementwise("Or", np.logical_or, neutral=(False, False), decisive=True)
where: Elementwise = Elementwise(_select, np.where, lambda g, y, c, a, b: (None, masked(g, c), where(c, 0, g)))

maximum: Elementwise = Elementwise(
    "Max", np.maximum, lambda g, y, a, b: (masked(g, greater(a, b)), masked(g, less_equal(a, b)))
)
minimum: Elementwise = Elementwise(
    "Min", np.minimum, lambda g, y, a, b: (masked(g, less(a, b)), masked(g, greater_equal(a, b)))
)
floor = Elementwise("Floor", np.floor)
ceil = Elementwise("Ceil", np.ceil)
sign = Elementwise("Sign", np.sign)
absolute = Elementwise("Abs", np.abs, lambda g, y, x: (g * sign(x),))
stop_gradient = Elementwise(lambda op, x: x, np.asarray)
identity = Elementwise(lambda op, x: x, np.asarray, lambda g, y, x: (g,))

exp = Elementwise("Exp", np.exp, lambda g, y, x: (g * y,))
log = Elementwise("Log", np.log, lambda g, y, x: (g / x,))
sqrt = Elementwise("Sqrt", np.sqrt, lambda g, y, x: (g / (2 * y),))
tanh = Elementwise("Tanh", np.tanh, lambda g, y, x: (g * (1 - y * y),))
gate = Elementwise(lambda op, g, y: masked(g, greater(y, 0)), lambda g, y: np.where(y > 0, g, 0))
"""The gradient of a ReLU, from the gradient of its result and that result."""
relu = Elementwise(
    # A double Relu that ONNX Runtime finds before a Clip makes the model fail to load.
    lambda op, x: maximum(x, 0) if x.dtype == FLOAT64 else op.Relu(x),
    lambda x: np.maximum(x, 0),
    lambda g, y, x: (gate(g, y),),
)
elu = Elementwise(
    lambda op, x: where(less(x, 0), exp(x) - 1, x) if x.dtype == FLOAT64 else op.Elu(x),
    lambda x: np.where(x < 0, np.expm1(x), x),
    lambda g, y, x: (g * (1 + minimum(y, 0)),),
)


def _logistic(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def _logistic_slope(g: Node, y: Node, x: Node) -> Gradients:
    return (g * (y * (1 - y)),)


precise_sigmoid = Elementwise(lambda op, x: 1 / (1 + exp(-x)), _logistic, _logistic_slope)
sigmoid = Elementwise(
    lambda op, x: precise_sigmoid(x) if x.dtype == FLOAT64 else op.Sigmoid(x), _logistic, _logistic_slope
)
"""ONNX Runtime's kernel is right to 1e-7, absolutely. `precise_sigmoid` keeps the lower tail too."""


def log1p(x: Node) -> Node:
    """Corrects for the rounding of 1 + x, which ONNX has no op for."""
    rounded = 1 + x
    unchanged = logical_or(equal(rounded, 1), equal(x, np.inf))
    return where(unchanged, x, log(rounded) * (x / (rounded - 1)))


def _softplus(op: Emitter, x: Node) -> Emitted:
    if x.dtype == FLOAT64:
        return maximum(x, 0) + log1p(exp(-absolute(x)))
    if op.target.any_runtime:  # Some runtimes compute log(1 + exp(x)), which overflows.
        return op.Add(relu(x), op.Softplus(-absolute(x)))
    return op.Softplus(x)


softplus: Elementwise = Elementwise(
    _softplus,
    lambda x: np.logaddexp(x, 0),
    lambda g, y, x: (g * precise_sigmoid(x),),
)
log_add_exp = Elementwise(
    lambda op, a, b: maximum(a, b) + masked(softplus(-absolute(a - b)), greater(minimum(a, b), -np.inf)),
    np.logaddexp,
    lambda g, y, a, b: (g * precise_sigmoid(a - b), g * precise_sigmoid(b - a)),
)

# CNTK has these as float32 in every precision, and the slope below the floor magnifies the difference.
_LOG_FLOOR, _LOG_OF_FLOOR = float(np.float32(1e-37)), float(np.float32(-85.1))
guarded_log = Elementwise(
    lambda op, x: where(less(x, _LOG_FLOOR), _LOG_OF_FLOOR, log(x)),
    lambda x: np.where(x < _LOG_FLOOR, _LOG_OF_FLOOR, np.log(x)),
    lambda g, y, x: (g * exp(-y),),  # LogNode differentiates from its output.
)
guarded_sqrt = Elementwise(lambda op, x: sqrt(maximum(x, 0)), lambda x: np.sqrt(np.maximum(x, 0)), sqrt.slopes)
guarded_reciprocal = Elementwise(
    lambda op, x: where(equal(x, 0), 0, 1 / x), lambda x: np.where(x == 0, 0, 1 / x), lambda g, y, x: (-g * (y * y),)
)


def _power(op: Emitter, base: Node, exponent: Node) -> Emitted:
    plain = op.Pow(base, exponent)
    if exponent.array is not None and (exponent.array >= 0).all():
        return plain
    return op.Where(logical_and(equal(base, 0), less(exponent, 0)), constant(0, base.dtype), plain)


guarded_power: Elementwise = Elementwise(
    _power,
    lambda a, b: np.where((a == 0) & (b < 0), 0, a**b),
    lambda g, y, a, b: (g * b * guarded_power(a, b - 1), masked(g * y * log(a), greater(a, 0))),
)


@dataclass(frozen=True)
class Cast(Primitive):
    dtype: DType

    def infer(self, x: Node) -> Type:
        return self.dtype, x.shape

    def simplify(self, x: Node) -> Node | None:
        if x.dtype == self.dtype:
            return x
        # CNTK passes conditions and indices between ops as floats, which would round the large indices.
        round_trip = isinstance(x.primitive, Cast) and x.dtype.kind == "f" and x.inputs[0].dtype == self.dtype
        return x.inputs[0] if round_trip and self.dtype in (BOOL, INT64) else None

    def _rounds(self, source: DType) -> bool:
        return self.dtype == FLOAT16 and source.kind == "f"

    def fold(self, x: Array) -> ArrayLike:
        return x.astype(self.dtype if self._rounds(x.dtype) else computed_as(self.dtype))

    def grad(self, g: Node, y: Node, x: Node) -> Gradients:
        return (cast(g, x.dtype),)

    def emit(self, op: Emitter, y: Node, x: Node) -> Emitted:
        if self._rounds(x.dtype) and op.target.any_runtime:
            return _rounded_to_half(op, cast(x, FLOAT32))
        if self._rounds(x.dtype):
            return op.cast(op.cast(x, FLOAT16), FLOAT32)
        if op.target.any_runtime and self.dtype == INT64 and computed_as(x.dtype) == FLOAT32:
            # OpenCV 4 keeps integers in floats, so its Cast drops no fraction.
            return op.cast(x if x.primitive in (floor, ceil) else sign(x) * floor(absolute(x)), INT64)
        return x if computed_as(x.dtype) == computed_as(self.dtype) else op.cast(x, computed_as(self.dtype))


def _rounded_to_half(op: Emitter, x: Node) -> Node:
    """OpenVINO drops a Cast to float16. Adding and removing a large enough number rounds the same bits away."""
    smallest, fits = 2.0**-14, less(absolute(x), 65520)
    magnitude = maximum(masked(absolute(x), fits), smallest)
    octave = cast(floor(absolute(log(magnitude / smallest)) * float(1 / np.log(2))), INT64)
    large = op.wrap(op.Gather(constant(1.5 * 2.0 ** np.arange(-1, 30), FLOAT32), octave), FLOAT32, x.shape)
    return where(fits, (x + large) - large, x * np.inf)


def cast(x: Node, dtype: DTypeLike) -> Node:
    """Floats become integers by truncation, and booleans by being non-zero."""
    return Cast(np.dtype(dtype))(x)


def total(terms: Sequence[Node]) -> Node:
    return sum(terms[1:], terms[0])


ARITHMETIC.update(add=add, subtract=subtract, multiply=multiply, divide=divide, negate=negate)
