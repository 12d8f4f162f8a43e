"""Ways to run a loop over a segment of time steps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from cntk2onnx.backend.loops.scan import Scan
from cntk2onnx.core.costs import Costs
from cntk2onnx.core.emit import Pick
from cntk2onnx.core.loop import Loop, carry
from cntk2onnx.core.node import Dim, Node, as_node, as_nodes, loop_body, rebuild, size
from cntk2onnx.core.primitives.math import Cast, Elementwise, where
from cntk2onnx.core.primitives.move import (
    Broadcast,
    Concat,
    Reshape,
    Slice,
    Transpose,
    broadcast,
    concat,
    narrow,
    reshape,
    squeeze,
)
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
    moving: Node | None = None
    """[steps, rows]. Where it is false, a Scan keeps the states that it had before the step."""


class Stepper(Protocol):
    scanned: list[Node]
    """What it reads for each frame."""
    per_sequence: list[Node]
    heeds_lengths: bool
    """Whether each row of a segment can stop at its own length."""
    frame_cost: int | None
    """Roughly, in multiply-adds. None if that is unknown, or if frames that do not belong could make a step fail."""

    @property
    def shared(self) -> list[Node]:
        """What it reads whole."""
        ...

    def run(self, segment: Segment) -> tuple[list[Node], list[Node]]:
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


def merged(x: Node) -> Node:
    """[steps, rows, ...] to [steps * rows, ...]."""
    return reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:]))


def by_row(column: Node, like: Node) -> Node:
    """One value for each row of `like`, in a shape that broadcasts over the row."""
    return reshape(column, like.shape[:1] + (1,) * (like.rank - 1))


class ScanStepper:
    """Runs any body, as an ONNX Scan or written out step by step."""

    heeds_lengths = False

    def __init__(self, loop: Loop, wanted: Sequence[Node], costs: Costs) -> None:
        self._loop, self._results = loop, [*loop.updates, *wanted]
        carries = set(loop.carries)
        self.body = [node for node in loop_body(self._results) if node not in carries]
        outside = dict.fromkeys([*(x for node in self.body for x in node.inputs), *self._results])
        framed = dict.fromkeys(x for x in outside if not x.in_loop and x.shape[:1] == (loop.frames,))
        self._spreads = [x for x in framed if isinstance(x.primitive, Spread)]
        self._repeats = [
            x for x in framed if isinstance(x.primitive, Broadcast) and loop.frames not in x.inputs[0].shape
        ]
        unchanging = {*self._spreads, *self._repeats}
        self.scanned = [x for x in framed if x not in unchanging]
        self.scanned = self.scanned or [broadcast(as_node(0), [loop.frames])]  # Scan counts steps by its inputs.
        self.frame_cost = _frame_cost(self.body, costs)
        self.per_sequence = [x.inputs[0] for x in self._spreads]
        self.shared = [x for x in outside if not x.in_loop and x not in framed] + [x.inputs[0] for x in self._repeats]

    def _step(self, segment: Segment, states: Sequence[Node], frames: Sequence[Node]) -> list[Node]:
        """The new states and the wanted values, from one row of everything for each sequence."""
        rows = as_node(segment.rows)
        bound = dict(zip([*self._loop.carries, *self.scanned], [*states, *frames], strict=True))
        bound |= dict(zip(self._spreads, segment.per_sequence, strict=True))
        bound |= {x: broadcast(x.inputs[0], (rows, *x.shape[1:])) for x in self._repeats}
        bound[as_node(self._loop.frames)] = rows
        copies = rebuild(self.body, bound)
        return [copies.get(x, x) for x in self._results]

    def run(self, segment: Segment) -> tuple[list[Node], list[Node]]:
        count = len(segment.states)
        arguments = [carry(x.dtype, (segment.rows, *x.shape[1:])) for x in (*self._loop.carries, *self.scanned)]
        results, scanned = self._step(segment, arguments[:count], arguments[count:]), segment.scanned
        if segment.moving is not None:
            moving = carry(segment.moving.dtype, [segment.rows])
            scanned, arguments = [*scanned, segment.moving], [*arguments, moving]
            for i, old in enumerate(arguments[:count]):
                results[i] = where(by_row(moving, old), results[i], old)
        scan = Scan(count, len(scanned), segment.reverse)(*segment.states, *scanned, *arguments, *results)
        shapes = [x.shape for x in segment.states] + [(segment.steps, *x.shape) for x in results[count:]]
        values = [Pick(i, x.dtype)(scan, *as_nodes(shapes[i])) for i, x in enumerate(results)]
        return values[:count], values[count:]

    def unroll(self, segment: Segment) -> tuple[list[Node], list[Node]]:
        """As `run`, in plain ops. The number of steps is known, and they go forward."""
        assert isinstance(segment.steps, int) and not segment.reverse
        states, rows, collected = segment.states, segment.rows, []
        for time in range(segment.steps):
            if isinstance(rows, int):
                frames = [narrow(merged(x), 0, time * rows, rows) for x in segment.scanned]
            else:
                frames = [squeeze(narrow(x, 0, time, 1), 0) for x in segment.scanned]
            results = self._step(segment, states, frames)
            states = results[: len(states)]
            collected.append(results[len(states) :])
        columns = zip(*collected, strict=True)
        return states, [reshape(concat(steps, 0), (segment.steps, *steps[0].shape)) for steps in columns]
