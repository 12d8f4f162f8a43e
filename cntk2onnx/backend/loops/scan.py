"""ONNX's Scan as a primitive, so that passes can go on working on a graph whose loops have been laid out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from cntk2onnx.core.emit import Emitted, Emitter
from cntk2onnx.core.loop import carry
from cntk2onnx.core.node import (
    BOOL,
    FLOAT32,
    INT64,
    Dim,
    Node,
    Primitive,
    Type,
    apply,
    as_node,
    loop_body,
    rebuild,
    symbol,
    topological,
)
from cntk2onnx.core.primitives.math import Elementwise, add, cast, logical_or, maximum, minimum, multiply
from cntk2onnx.core.primitives.move import full, narrow
from cntk2onnx.core.primitives.reduce import matmul


@dataclass(frozen=True)
class Scan(Primitive):
    """Its inputs are the states and the scanned values, then a carry that stands for each within a step, and then
    the step's results: the new states, followed by what is collected."""

    states: int
    scanned: int
    reverse: bool
    binds_carries: ClassVar[bool] = True

    def infer(self, *inputs: Node) -> Type:
        return BOOL, ()

    def emit(self, op: Emitter, y: Node, *inputs: Node) -> Emitted:
        count = self.states + self.scanned
        given, arguments, results = inputs[:count], inputs[count : 2 * count], inputs[2 * count :]
        portable, step = op.target.any_runtime, op.subgraph()
        if portable:
            if set(loop_body(results)).isdisjoint(arguments[self.states :]):
                return op.results(self._reading_zeros(given, arguments, results))
            given, results = self._apart_from_frames(given, arguments, results)

        body = loop_body(results)
        passed: list[Node] = []
        if op.target.cpu_kernels:
            bound = _bound_for_cpu(op, step, arguments, body)
        else:
            bound, outer = _own_sizes(arguments, body, results)
            # OpenVINO lets a body read only constants from outside, so all else goes round as further states.
            passed = outer if portable else []
            for x in (*passed, *arguments):
                bound[x] = step.tensor_argument(x.dtype, [bound.get(as_node(n), n) for n in x.shape])
            for x in (x for x in outer if x not in bound):
                bound[x] = step.wrap(op.name(x), x.dtype, [bound.get(as_node(n), n) for n in x.shape])
            body = topological(results, bound)
        copies = rebuild(body, bound)
        states, collected = ([copies.get(x, x) for x in xs] for xs in (results[: self.states], results[self.states :]))
        if portable:  # tract gives a collected value another axis, even for the nodes of the step that read it.
            collected = [step.wrap(step.Identity(x), x.dtype, x.shape) for x in collected]
        graph = step.finish([*map(bound.__getitem__, passed), *states, *collected])

        sides = {"scan_input_directions": self.scanned, "scan_output_directions": len(collected)}
        attributes: dict[str, Any] = {key: [1] * n for key, n in sides.items() if self.reverse and n}
        attributes |= {"body": graph, "num_scan_inputs": self.scanned}
        return op.node("Scan", [*passed, *given], len(graph.outputs), **attributes)[len(passed) :]

    def _reading_zeros(self, given: Sequence[Node], arguments: Sequence[Node], results: Sequence[Node]) -> Node:
        """The same Scan with a zero added to each state. OpenVINO runs a body that reads no frames only once."""
        count, zero = self.states, carry(FLOAT32, [1])
        zeros = full((given[count].shape[0], 1), 0, FLOAT32)
        states = [(logical_or if x.dtype == BOOL else add)(x, cast(zero, x.dtype)) for x in results[:count]]
        return replace(self, scanned=1)(*given[:count], zeros, *arguments[:count], zero, *states, *results[count:])

    def _apart_from_frames(
        self, given: Sequence[Node], arguments: Sequence[Node], results: Sequence[Node]
    ) -> tuple[tuple[Node, ...], tuple[Node, ...]]:
        """The inputs and results in a form that avoids a fault of OpenVINO's.

        If all shapes in a body are fixed, it computes in place, and loads the next frame over a new state that shares
        the frame's memory. So a known number of rows is hidden from it. And for callers who fix the shapes themselves,
        a frame is not the first operand where the order is free.
        """
        initials, frames, rows = given[: self.states], given[self.states :], given[0].shape[0]
        if isinstance(rows, int):
            one = minimum(frames[0].shape[0], 1)
            initials = [narrow(x, 0, 0, one * rows) for x in initials]
            frames = [narrow(x, 1, 0, one * x.shape[1]) for x in frames]
        stateful = set(arguments[: self.states])

        def state_first(old: Node, node: Node) -> Node:
            depends = [x in stateful for x in node.inputs]
            if depends == [False, True] and node.primitive in (add, multiply, maximum, minimum):
                node = apply(node.primitive, node.inputs[::-1])
            if any(depends):
                stateful.add(node)
            return node

        copies = rebuild(loop_body(results), {}, state_first)
        return (*initials, *frames), tuple(copies.get(x, x) for x in results)


def _bound_for_cpu(op: Emitter, step: Emitter, arguments: Sequence[Node], body: Sequence[Node]) -> dict[Node, Node]:
    """Leaves a step nothing to do that can be done before the first."""
    for size in dict.fromkeys(n for node in body for n in node.shape if isinstance(n, Node) and not n.in_loop):
        op.vector([size])
    rows: dict[Dim, str] = {arguments[0].shape[0]: op.shared.fresh("rows")}
    bound = {x: step.tensor_argument(x.dtype, x.shape, rows) for x in arguments}
    factors = dict.fromkeys(node.inputs[1] for node in body if node.primitive == matmul)
    return bound | {x: step.local(x) for x in factors if x.rank == 2 and not x.in_loop}


def _own_sizes(
    arguments: Sequence[Node], body: Sequence[Node], results: Sequence[Node]
) -> tuple[dict[Node, Node], list[Node]]:
    """New symbols for the sizes that a step can read from its own tensors, and the values that it needs from outside.

    On a GPU, a size from outside would come from the device's memory, and be copied to the host in every step.
    """
    read = dict.fromkeys([*(x for node in body for x in node.inputs), *results])
    outside = [x for x in read if not x.in_loop and x.array is None]
    outer = dict.fromkeys(x for x in outside if x.rank)
    sizes = {n: symbol("size") for x in (*arguments, *outer) for n in x.shape if isinstance(n, Node)}
    scalars, seen = [x for x in outside if not x.rank], set(sizes)
    for x in scalars:
        if x not in seen and x.array is None:
            seen.add(x)
            if x.dtype == INT64 and isinstance(x.primitive, Elementwise):
                scalars += x.inputs  # Arithmetic on sizes is done again inside.
            else:
                outer[x] = None
    return sizes, list(outer)
