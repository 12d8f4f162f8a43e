"""Recurrent cells, and the small parts that layers are built from.

Each layer adds its terms in the order that CNTK does. That order decides the order of `parameters`, by which
`restore` matches them with those in a file.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from cntk import ops
from cntk._building.function import BlockFunction, Function
from cntk.default_options import default_override_or
from cntk.initializer import initializer_with_rank
from cntk.layers._options import GLOROT, NO, YES, ZERO, identity, layer, named
from cntk.variables import Constant, InferredDimension, Parameter, ShapeLike, Variable, as_shape
from cntk2onnx.errors import GraphError
from cntk2onnx.graph.edit import new_leaf
from cntk2onnx.graph.model import Kind

__all__ = ["GRU", "LSTM", "BlockFunction", "ForwardDeclaration", "RNNStep", "RNNUnit", "Stabilizer", "identity"]

_TANH: Any = default_override_or(ops.tanh)
_SIGMOID: Any = default_override_or(ops.sigmoid)


class ForwardDeclaration(Variable):
    """A value that is used before it is defined, which is how a loop is written. `resolve_to` closes the loop."""

    def __init__(self, name: str = "forward_declaration") -> None:
        self.node = new_leaf(Kind.PLACEHOLDER, name)

    def resolve_to(self, var: Variable | Function) -> None:
        ops.as_composite(var.owner).replace_placeholders({self: var})


@layer
def Stabilizer(steepness: float = 4, enable_self_stabilization: bool = YES, name: str = "") -> Function:
    """Multiplies by one learned, positive factor, which starts at 1."""
    if not enable_self_stabilization:
        return identity
    alpha = Parameter((), math.log(math.expm1(steepness)) / steepness, name="alpha")
    factor = ops.softplus(alpha, steepness)
    return BlockFunction("Stabilizer", name)(lambda x: factor * x)


class _Cell:
    """The weights that all cells have. W, H and b hold the columns of several gates side by side."""

    def __init__(self, shape: ShapeLike, cell_shape: ShapeLike | None, init: Any, stabilized: bool) -> None:
        outer, inner = as_shape(shape), as_shape(shape if cell_shape is None else cell_shape)
        if len(outer) != 1 or len(inner) != 1:
            raise GraphError(f"the shape and the cell_shape of a recurrent cell are vectors, not {outer} and {inner}")
        self.outputs, self.size = outer[0], inner[0]
        self._init, self._stabilized, self._projects = init, stabilized, cell_shape is not None

    def weight(self, name: str, *shape: int) -> Parameter:
        return Parameter(shape, self._init, name=name)

    def gate_weights(self, gates: int, state_gates: int, init_bias: Any) -> tuple[Parameter, Parameter, Parameter]:
        return (
            Parameter(gates * self.size, init_bias, name="b"),
            self.weight("W", InferredDimension, gates * self.size),
            self.weight("H", self.outputs, state_gates * self.size),
        )

    def gate(self, stacked: Function, place: int) -> Function:
        return ops.slice(stacked, -1, place * self.size, (place + 1) * self.size)

    def stabilized(self, x: Any, name: str) -> Any:
        return Stabilizer(enable_self_stabilization=True, name=f"{name}_stabilizer")(x) if self._stabilized else x

    def projected(self, h: Function) -> Function:
        return ops.times(self.stabilized(h, "P"), self.weight("P", self.size, self.outputs)) if self._projects else h


@layer
def LSTM(
    shape: ShapeLike,
    cell_shape: ShapeLike | None = None,
    activation: Callable[..., Any] = _TANH,
    use_peepholes: bool = NO,
    init: Any = GLOROT,
    init_bias: Any = ZERO,
    enable_self_stabilization: bool = NO,
    name: str = "",
) -> Function:
    """One step, `(h, c, x) -> (h, c)`. With a `cell_shape`, c has that shape and h is projected to `shape`."""
    cell = _Cell(shape, cell_shape, init, enable_self_stabilization)
    b, W, H = cell.gate_weights(4, 4, init_bias)

    def step(dh: Variable, dc: Variable, x: Variable) -> tuple[Function, Function]:
        gates = b + ops.times(x, W) + ops.times(cell.stabilized(dh, "dh"), H)
        to_input, candidate, to_forget, to_output = (cell.gate(gates, place) for place in range(4))
        if use_peepholes:
            seen = cell.stabilized(dc, "dc")
            to_input += cell.weight("Ci", cell.size) * seen
            to_forget += cell.weight("Cf", cell.size) * seen
        c = ops.sigmoid(to_forget) * dc + ops.sigmoid(to_input) * activation(candidate)
        if use_peepholes:
            to_output += cell.weight("Co", cell.size) * cell.stabilized(c, "c")
        return cell.projected(ops.sigmoid(to_output) * activation(c)), c

    return BlockFunction("LSTM", name)(step)


@layer
def GRU(
    shape: ShapeLike,
    cell_shape: ShapeLike | None = None,
    activation: Callable[..., Any] = _TANH,
    init: Any = GLOROT,
    init_bias: Any = ZERO,
    enable_self_stabilization: bool = NO,
    name: str = "",
) -> Function:
    """One step, `(h, x) -> h`. The reset gate acts before the product with H1, unlike in cuDNN."""
    cell = _Cell(shape, cell_shape, init, enable_self_stabilization)
    b, W, H = cell.gate_weights(3, 2, init_bias)

    def step(dh: Variable, x: Variable) -> Function:
        h = cell.stabilized(dh, "dh")
        of_input, of_state = b + ops.times(x, W), ops.times(h, H)
        update, reset = (ops.sigmoid(cell.gate(of_input, place) + cell.gate(of_state, place)) for place in range(2))
        candidate = cell.gate(of_input, 2) + ops.times(h * reset, cell.weight("H1", cell.outputs, cell.size))
        return cell.projected((1 - update) * activation(candidate) + update * h)

    return BlockFunction("GRU", name)(step)


@layer
def RNNStep(
    shape: ShapeLike,
    cell_shape: ShapeLike | None = None,
    activation: Callable[..., Any] = _SIGMOID,
    init: Any = GLOROT,
    init_bias: Any = ZERO,
    enable_self_stabilization: bool = NO,
    name: str = "",
) -> Function:
    """One step of a plain recurrence, `(h, x) -> activation(x @ W + h @ H + b)`."""
    cell = _Cell(shape, cell_shape, init, enable_self_stabilization)
    b, W, H = cell.gate_weights(1, 1, init_bias)

    def step(dh: Variable, x: Variable) -> Function:
        return cell.projected(activation(ops.times(x, W) + ops.times(cell.stabilized(dh, "dh"), H) + b))

    return BlockFunction("RNNStep", name)(step)


RNNUnit = RNNStep

# Scripts that define layers of their own import these helpers of CNTK's, as its examples do.
_INFERRED = (InferredDimension,)
_inject_name = named


def UntestedBranchError(name: str) -> NoReturn:
    """A function that raises, despite its name."""
    raise NotImplementedError(f"the layer does not support {name}")


def _initializer_for(init: Any, rank_params: dict[str, int] | None = None) -> Any:
    if init is None:
        raise GraphError("init is a number, an array or an initializer, and cannot be None")
    return initializer_with_rank(init, **rank_params or {})


def _get_initial_state_or_default(initial_state: Any) -> Any:
    if isinstance(initial_state, tuple):
        return tuple(map(_get_initial_state_or_default, initial_state))
    if initial_state is None:
        return Constant(0)
    return Constant(initial_state, 1) if isinstance(initial_state, int | float | np.number) else initial_state
