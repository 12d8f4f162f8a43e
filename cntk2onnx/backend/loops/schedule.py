"""Turns each group of loops into one node, which emits them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import ClassVar

from cntk2onnx.backend.loops.plans import Plan, run_loops
from cntk2onnx.backend.loops.steppers import ScanStepper
from cntk2onnx.backend.loops.tables import tabulate
from cntk2onnx.core.costs import Costs
from cntk2onnx.core.emit import Emitted, Emitter, Pick
from cntk2onnx.core.loop import EveryStep, FinalState, Loop, Recur
from cntk2onnx.core.node import BOOL, Node, Primitive, Type, as_nodes, depths_of, redirect, topological
from cntk2onnx.core.target import Target


def schedule_loops(roots: Sequence[Node], target: Target, *, fuse: bool = True) -> list[Node]:
    """Gathers all that is read from each loop, so that it runs once and keeps nothing else.

    Loops that lie equally many loops deep are independent. Over the same sequences, they share their index maps.
    """
    readers: defaultdict[Node, list[Node]] = defaultdict(list)
    depths = depths_of(topological(roots), lambda node: isinstance(node.primitive, Recur))
    for node in depths:
        if isinstance(node.primitive, EveryStep | FinalState):
            readers[node.inputs[0]].append(node)
    groups: defaultdict[tuple[Node, int], list[Node]] = defaultdict(list)
    for loop, nodes in readers.items():
        groups[Loop(loop).lengths, max(depths[node] for node in nodes)].append(loop)

    replaced: dict[Node, Node] = {}
    costs = target.costs
    spare_cells = costs.table_cells
    for group in groups.values():
        parts: list[_Part] = []
        inputs: list[Node] = []
        results: list[Node] = []
        for loop in group:
            finals = {node: node.primitive.index for node in readers[loop] if isinstance(node.primitive, FinalState)}
            every = [node for node in readers[loop] if node not in finals]
            wanted = [node.inputs[1] for node in every]
            table = tabulate(ScanStepper(Loop(loop), wanted, costs), costs) if fuse and target.cpu_kernels else None
            cells = table.cells if table and table.cells <= spare_cells else 0
            spare_cells -= cells
            parts.append(_Part(Loop(loop).reverse, len(loop.inputs), len(every), tuple(finals.values()), cells > 0))
            inputs += [*loop.inputs, *wanted]
            results += [*finals, *every]
        several = Run(tuple(parts), fuse)(*inputs)
        replaced |= {node: Pick(i, node.dtype)(several, *as_nodes(node.shape)) for i, node in enumerate(results)}
    return redirect(roots, replaced)


@dataclass(frozen=True)
class _Part:
    """One loop's share of the inputs of a `Run`: those of its `Recur`, and then the nodes wanted at every step."""

    reverse: bool
    inputs: int
    wanted: int
    finals: tuple[int, ...]
    tables: bool


@dataclass(frozen=True)
class Run(Primitive):
    """For each loop in turn, it emits the final states and then the wanted values."""

    parts: tuple[_Part, ...]
    fuse: bool
    binds_carries: ClassVar[bool] = True

    def infer(self, *inputs: Node) -> Type:
        return BOOL, ()

    def _plans(self, inputs: Iterator[Node], costs: Costs) -> Iterator[Plan]:
        for part in self.parts:
            loop = Loop(Recur(part.reverse)(*islice(inputs, part.inputs)))
            yield Plan.of(
                loop, list(islice(inputs, part.wanted)), part.finals, costs, fuse=self.fuse, tables=part.tables
            )

    def emit(self, op: Emitter, y: Node, *inputs: Node) -> Emitted:
        return tuple(map(op.name, run_loops(op, list(self._plans(iter(inputs), op.target.costs)))))
