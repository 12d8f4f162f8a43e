"""Ways to run a loop over a segment of time steps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from cntk2onnx.core.costs import Costs
from cntk2onnx.core.emit import Emitter
from cntk2onnx.core.loop import Loop
from cntk2onnx.core.node import Dim, Node, as_node, loop_body, rebuild, size
from cntk2onnx.core.primitives.math import Cast, Elementwise
from cntk2onnx.core.primitives.move import Broadcast, Concat, Reshape, Slice, Transpose, broadcast
from cntk2onnx.core.primitives.reduce import MatMul, Reduce, Softmax, matmul
from cntk2onnx.core.primitives.sequences import Spread


@dataclass(frozen=True)
class Segment:
    steps: Dim
    rows: Dim
    scanned: list[Node]
    """[steps, rows, ...] each."""
    per_sequence: list[Node]
    states: list[Node]
    reverse: bool = False
    lengths: Node | None = None
    """How many of the steps are real for each row, if not all are."""


class Stepper(Protocol):
    scanned: list[Node]
    """What it reads for each frame."""
    per_sequence: list[Node]
    shared: list[Node]
    """What it reads whole."""
    heeds_lengths: bool
    """Whether each row of a segment can stop at its own length."""
    frame_cost: int | None
    """Roughly, in multiply-adds. None if that is unknown, or if frames that do not belong could make a step fail."""

    def run(self, op: Emitter, segment: Segment) -> tuple[list[Node], list[Node]]:
        """The states after the segment, and the wanted values as [steps, rows, ...]."""
        ...


_NEVER_FAIL = (Elementwise, Cast, MatMul, Reduce, Softmax, Reshape, Broadcast, Slice, Concat, Transpose)


def _frame_cost(body: Sequence[Node], costs: Costs) -> int | None:
    total = costs.elementwise_cell
    for node in body:
        cost = size((*node.shape[1:], node.inputs[0].shape[-1] if node.primitive == matmul else costs.elementwise_cell))
        if not isinstance(cost, int) or not isinstance(node.primitive, _NEVER_FAIL):
            return None
        total += cost
    return total


class ScanStepper:
    """Runs any body, as an ONNX Scan."""

    heeds_lengths = False

    def __init__(self, loop: Loop, wanted: Sequence[Node], costs: Costs) -> None:
        self._loop, self._results = loop, [*loop.updates, *wanted]
        carries = set(loop.carries)
        self._body = [node for node in loop_body(self._results) if node not in carries]
        outside = dict.fromkeys([*(x for node in self._body for x in node.inputs), *self._results])
        framed = dict.fromkeys(x for x in outside if not x.in_loop and x.shape[:1] == (loop.frames,))
        self._spreads = [x for x in framed if isinstance(x.primitive, Spread)]
        self._repeats = [
            x for x in framed if isinstance(x.primitive, Broadcast) and loop.frames not in x.inputs[0].shape
        ]
        unchanging = {*self._spreads, *self._repeats}
        self.scanned = [x for x in framed if x not in unchanging]
        self.scanned = self.scanned or [broadcast(as_node(0), [loop.frames])]  # Scan counts steps by its inputs.
        factors = dict.fromkeys(node.inputs[1] for node in self._body if node.primitive == matmul)
        self._weights = [x for x in factors if x.rank == 2 and not x.in_loop and x not in framed]
        self.frame_cost = _frame_cost(self._body, costs)
        self.per_sequence = [x.inputs[0] for x in self._spreads]
        self.shared = [x for x in outside if not x.in_loop and x not in framed] + [x.inputs[0] for x in self._repeats]

    def run(self, op: Emitter, segment: Segment) -> tuple[list[Node], list[Node]]:
        rows, step = as_node(segment.rows), op.subgraph()
        op.vector([rows])  # These are emitted here, so that no step computes them.
        for x in segment.per_sequence:
            op.name(x)
        named: dict[Dim, str] = {rows: op.shared.fresh("rows")}
        bound = {
            x: step.tensor_argument(x.dtype, (rows, *x.shape[1:]), named) for x in (*self._loop.carries, *self.scanned)
        }
        bound |= dict(zip(self._spreads, segment.per_sequence, strict=True))
        bound |= {x: broadcast(x.inputs[0], (rows, *x.shape[1:])) for x in self._repeats}
        bound |= {x: step.local(x) for x in self._weights}
        bound[as_node(self._loop.frames)] = rows
        copies = rebuild(self._body, bound)
        results = [copies.get(x, x) for x in self._results]

        count = len(segment.states)
        sides = {"scan_input_directions": len(segment.scanned), "scan_output_directions": len(results) - count}
        directions: dict[str, Any] = {key: [1] * n for key, n in sides.items() if segment.reverse and n}
        names = op.node(
            "Scan",
            [*segment.states, *segment.scanned],
            outputs=len(results),
            body=step.finish(results),
            num_scan_inputs=len(segment.scanned),
            **directions,
        )
        shapes = [x.shape for x in segment.states] + [(segment.steps, *x.shape) for x in results[count:]]
        values = [op.wrap(name, x.dtype, shape) for name, x, shape in zip(names, results, shapes, strict=True)]
        return values[:count], values[count:]
