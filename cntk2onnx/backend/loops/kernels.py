"""Runs recognised cells on ONNX's LSTM, GRU and RNN."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from cntk2onnx.backend.loops.affine import as_dense, width
from cntk2onnx.backend.loops.cells import Equations
from cntk2onnx.backend.loops.steppers import Segment
from cntk2onnx.backend.loops.weights import is_diagonal, stacked
from cntk2onnx.core.costs import Costs
from cntk2onnx.core.emit import Emitted, Emitter, Pick
from cntk2onnx.core.loop import Loop
from cntk2onnx.core.node import BOOL, Node, Primitive, Type, as_nodes, constant, topological
from cntk2onnx.core.primitives.math import maximum, minimum
from cntk2onnx.core.primitives.move import Broadcast, Reshape, broadcast, concat, is_full_of, reshape
from cntk2onnx.core.primitives.reduce import matmul

_USUAL_ACTIVATIONS = {"LSTM": ("Sigmoid", "Tanh", "Tanh"), "GRU": ("Sigmoid", "Tanh"), "RNN": ("Tanh",)}
_INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
_LARGE = 2**14
"""Weights from which a second copy in the file is worth the nodes that avoid it."""
_PROBES = 16
_SATURATING = 1e30
"""It does to a gate what an infinity does, and stays finite when it is scaled."""


@dataclass(frozen=True)
class Kernel(Primitive):
    op_type: str
    activations: tuple[str, ...]
    resets_last: bool = False
    direction: str = "forward"
    given: tuple[str, ...] = ()
    """ONNX's names for the inputs."""

    def infer(self, *inputs: Node) -> Type:
        return BOOL, ()

    @property
    def is_usual(self) -> bool:
        return self.activations == _USUAL_ACTIVATIONS[self.op_type]

    def run(self, direction: str, inputs: dict[str, Node]) -> tuple[Node, list[Node]]:
        """The hidden states as [steps, directions, rows, size], and the final states without the first axis."""
        node = replace(self, direction=direction, given=tuple(inputs))(*inputs.values())
        x, (directions, _, size) = inputs["X"], inputs["R"].shape
        steps, *shape = as_nodes((x.shape[0], directions, x.shape[1], size))
        finals = [Pick(i, x.dtype)(node, *shape) for i in range(1, self._outputs)]
        return Pick(0, x.dtype)(node, steps, *shape), finals

    @property
    def _outputs(self) -> int:
        return 3 if self.op_type == "LSTM" else 2

    def emit(self, op: Emitter, y: Node, *nodes: Node) -> Emitted:
        given = dict(zip(self.given, nodes, strict=True))
        inputs: dict[str, Node | str] = dict(given)
        if op.is_subgraph:
            inputs |= {key: op.local(given[key]) for key in ("W", "R")}
        if "sequence_lens" in given:
            inputs["sequence_lens"] = op.cast(given["sequence_lens"], np.dtype(np.int32))
        attributes: dict[str, Any] = {"hidden_size": given["R"].shape[2], "direction": self.direction}
        if not self.is_usual:
            attributes["activations"] = list(self.activations) * (2 if self.direction == "bidirectional" else 1)
        if self.resets_last:
            attributes["linear_before_reset"] = 1
        used = _INPUTS[: 1 + max(map(_INPUTS.index, given))]
        return op.node(self.op_type, map(inputs.get, used), outputs=self._outputs, **attributes)


class CellStepper:
    heeds_lengths = True

    def __init__(self, loop: Loop, equations: Equations, wanted: Sequence[Node], costs: Costs) -> None:
        self.loop, self._equations, self._wanted = loop, equations, wanted
        self.kernel = Kernel(equations.op_type, equations.activations, equations.resets_last)
        self.order = equations.carries
        """The loop's carries, in the order of the kernel's states."""
        self._hidden, gates = loop.carries[self.order[0]], equations.gates
        self._sources = list(dict.fromkeys(x for gate in gates for x in gate.terms if x is not self._hidden))
        self.size = len(gates[0].bias)
        self.has_peepholes = any(weight.any() for weight in equations.peepholes)
        self.beside_scan = False
        """Whether the file also runs this loop as a Scan, and so holds its matrices already."""

        terms = [weight for gate in gates for x, weight in gate.terms.items() if x is not self._hidden]
        self.needs_identity = any(map(is_diagonal, terms))
        """Whether an input is at the gates already, so that the kernel's product only passes it on."""
        widths = [width(x) or 0 for x in self._sources]
        self.recurrent_weights = len(gates) * self.size * self.size
        self._input_weights = len(gates) * self.size * sum(widths)
        self.largest_matrix = max(self._input_weights, self.recurrent_weights)
        self.shares_matrices = self._input_weights + self.recurrent_weights >= _LARGE
        """Whether, beside a Scan, it would make its weights from those of the Scan instead of storing them."""
        self.wasted = self._input_weights - sum(weight.size for weight in terms if weight.ndim == 2)
        """The multiply-adds for each frame that the equations do not have."""
        self.frame_cost: int | None = self._input_weights + self.recurrent_weights + costs.cell_activations * self.size
        columns = zip(map(self._as_input, self._sources), widths, strict=True)
        self.scanned = [concat([broadcast(reshape(x, (x.shape[0], n)), (loop.frames, n)) for x, n in columns], 1)]
        self.per_sequence: list[Node] = []

    def _as_input(self, source: Node) -> Node:
        """A value that is at the gates already goes through a diagonal matrix, whose zeros make NaN of an infinity."""
        if not all(is_diagonal(gate.terms[source]) for gate in self._equations.gates if source in gate.terms):
            return source
        above = maximum(source, -_SATURATING)
        return above if "Relu" in self.kernel.activations else minimum(above, _SATURATING)

    @property
    def shared(self) -> list[Node]:
        return list(self.weights.values())

    @cached_property
    def weights(self) -> dict[str, Node]:
        """By ONNX's names."""
        equations, dtype, stored = self._equations, self._hidden.dtype, []
        if self.beside_scan and self.shares_matrices:
            products = (x for x in topological(self.loop.updates, self._sources) if x.primitive == matmul)
            stored = [x.inputs[1] for x in products if x.inputs[1].array is not None and x.inputs[1].rank == 2]
        recurrent_bias = np.zeros((len(equations.gates), self.size))
        if equations.recurrent_bias is not None:
            recurrent_bias[-1] = equations.recurrent_bias
        vectors = {"B": [*(gate.bias for gate in equations.gates), *recurrent_bias]}
        if self.has_peepholes:
            vectors["P"] = equations.peepholes
        return {
            key: stacked(equations.gates, sources, dtype, f"{equations.op_type}_{key}", stored)
            for key, sources in (("W", self._sources), ("R", [self._hidden]))
        } | {key: constant(np.concatenate(x)[None], dtype, f"{equations.op_type}_{key}") for key, x in vectors.items()}

    @cached_property
    def probes(self) -> Node:
        """[inputs, a few]: the input weights of some units, spread evenly over the gates."""
        gates = self._equations.gates
        units = np.unique(np.linspace(0, len(gates) * self.size - 1, _PROBES).astype(int))

        def column(source: Node, gate: int, unit: int) -> Any:
            weight = gates[gate].terms.get(source)
            if weight is None:
                return np.zeros(width(source) or 0)
            return weight * (np.arange(self.size) == unit) if is_diagonal(weight) else as_dense(weight)[:, unit]

        columns = [np.concatenate([column(x, *divmod(unit, self.size)) for x in self._sources]) for unit in units]
        return constant(np.stack(columns, 1), self._hidden.dtype, "NaN_probes")

    def pairs_with(self, other: CellStepper) -> bool:
        """Whether the two are the directions of one bidirectional layer. That would store shared weights twice."""
        ours, theirs = ((x.kernel, x.size, x.scanned, x.has_peepholes) for x in (self, other))
        if ours != theirs or self.loop.reverse == other.loop.reverse:
            return False
        first, second = (x.weights["R"].array for x in (self, other))
        return first is None or second is None or first.size < _LARGE or not np.array_equal(first, second)

    def run(self, segment: Segment) -> tuple[list[Node], list[Node]]:
        direction = "reverse" if segment.reverse else "forward"
        hidden, finals = run_cells([self], direction, segment.scanned[0], [segment.states], segment.lengths)
        after = [reshape(finals[self.order.index(i)], x.shape) for i, x in enumerate(segment.states)]
        return after, [reshape(hidden, (segment.steps, segment.rows, *x.shape[1:])) for x in self._wanted]


def run_cells(
    cells: Sequence[CellStepper], direction: str, x: Node, states: Sequence[Sequence[Node]], lengths: Node | None
) -> tuple[Node, list[Node]]:
    """One kernel for a cell in each direction. `states` has the initial values of each one's carries."""
    first = cells[0]
    inputs = {"X": x} | {key: concat([cell.weights[key] for cell in cells], 0) for key in first.weights}
    if lengths is not None:
        inputs["sequence_lens"] = lengths
    for i, key in enumerate(("initial_h", "initial_c")[: len(first.order)]):
        parts = [given[cell.order[i]] for cell, given in zip(cells, states, strict=True)]
        if not all(is_full_of(part, 0) for part in parts):
            inputs[key] = _joined([reshape(part, (1, x.shape[1], first.size)) for part in parts])
    return first.kernel.run(direction, inputs)


def _joined(states: Sequence[Node]) -> Node:
    """Most layers start from one number everywhere, which takes a single node to say."""
    source = states[0]
    while isinstance(source.primitive, Broadcast | Reshape):
        source = source.inputs[0]
    if source.array is not None and all(is_full_of(x, source.array.flat[0]) for x in states):
        return broadcast(constant(source.array.flat[0], source.dtype), (len(states), *states[0].shape[1:]))
    return concat(states, 0)
