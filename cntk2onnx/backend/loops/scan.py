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
    as_node,
    loop_body,
    rebuild,
    symbol,
    topological,
)
from cntk2onnx.core.primitives.math import Elementwise, add, cast, logical_or
from cntk2onnx.core.primitives.move import full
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
        if op.target.any_runtime and set(loop_body(results)).isdisjoint(arguments[self.states :]):
            return op.results(self._reading_zeros(given, arguments, results))
        body, step = loop_body(results), op.subgraph()
        passed: list[Node] = []
        if op.target.cpu_kernels:
            bound = _bound_for_cpu(op, step, arguments, body)
        else:
            sizes, outer = _own_sizes(arguments, body, results)
            # OpenVINO lets a body read only constants from outside, so all else goes round as further states.
            passed = outer if op.target.any_runtime else []
            bound = dict(sizes)
            for x in (*passed, *arguments):
                bound[x] = step.tensor_argument(x.dtype, [bound.get(as_node(n), n) for n in x.shape])
            for x in (x for x in outer if x not in bound):
                bound[x] = step.wrap(op.name(x), x.dtype, [bound.get(as_node(n), n) for n in x.shape])
            body = topological(results, bound)
        copies = rebuild(body, bound)

        sides = {"scan_input_directions": self.scanned, "scan_output_directions": len(results) - self.states}
        directions: dict[str, Any] = {key: [1] * n for key, n in sides.items() if self.reverse and n}
        outputs = [copies.get(x, x) for x in (*passed, *results)]
        if (
            op.target.any_runtime
        ):  # tract adds an axis to a collected value, even for the nodes of the step that read it.
            kept = len(passed) + self.states
            outputs[kept:] = [step.wrap(step.Identity(x), x.dtype, x.shape) for x in outputs[kept:]]
        graph = step.finish(outputs)
        names = op.node("Scan", [*passed, *given], len(outputs), body=graph, num_scan_inputs=self.scanned, **directions)
        return names[len(passed) :]

    def _reading_zeros(self, given: Sequence[Node], arguments: Sequence[Node], results: Sequence[Node]) -> Node:
        """The same Scan with a zero added to each state. OpenVINO runs a body that reads no frames only once."""
        count, steps = self.states, given[self.states].shape[0]
        zero = carry(FLOAT32, [1])
        states = [(logical_or if x.dtype == BOOL else add)(x, cast(zero, x.dtype)) for x in results[:count]]
        return replace(self, scanned=1)(
            *given[:count], full((steps, 1), 0, FLOAT32), *arguments[:count], zero, *states, *results[count:]
        )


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
