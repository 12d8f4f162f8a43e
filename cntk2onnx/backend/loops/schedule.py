"""Turns each group of loops over a ragged batch into one node, which emits the ways to run them on a CPU."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import ClassVar

from cntk2onnx.backend.loops.jobs import Job, find_jobs
from cntk2onnx.backend.loops.plans import Plan, run_loops
from cntk2onnx.backend.loops.steppers import ScanStepper
from cntk2onnx.backend.loops.tables import tabulate
from cntk2onnx.core.emit import Emitted, Emitter, Pick
from cntk2onnx.core.loop import Loop, Recur
from cntk2onnx.core.node import BOOL, Node, Primitive, Type, as_nodes, depths_of, redirect, topological
from cntk2onnx.core.target import Target


def schedule_loops(
    roots: Sequence[Node], target: Target, *, fuse: bool = True, seeds: Collection[Node] = ()
) -> list[Node]:
    """Each group of loops becomes one `Run`, so that they share their index maps and their branches.

    Args:
        seeds: The inputs of a backward pass. Loops that need them stay apart, since the forward pass can run alone.
    """
    replaced: dict[Node, Node] = {}
    costs = target.costs
    spare_cells = costs.table_cells if fuse and target.cpu_kernels and target.precision != "float16" else 0
    for group in _groups(roots, seeds):
        parts: list[_Part] = []
        for job in group:
            table = tabulate(ScanStepper(job.loop, job.wanted, costs), costs) if spare_cells else None
            cells = table.cells if table and table.cells <= spare_cells else 0
            spare_cells -= cells
            parts.append(_Part(job.loop.reverse, len(job.loop.node.inputs), len(job.wanted), job.finals, cells > 0))
        several = Run(tuple(parts), fuse)(*(x for job in group for x in (*job.loop.node.inputs, *job.wanted)))
        readers = (node for job in group for node in job.readers)
        replaced |= {node: Pick(i, node.dtype)(several, *as_nodes(node.shape)) for i, node in enumerate(readers)}
    return redirect(roots, replaced)


def _groups(roots: Sequence[Node], seeds: Collection[Node]) -> Iterator[list[Job]]:
    seeded = depths_of(topological(roots), lambda node: node in seeds) if seeds else {}
    for group in find_jobs(roots):
        backward = [job for job in group if any(seeded.get(node) for node in job.readers)]
        yield from filter(None, ([job for job in group if job not in backward], backward))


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

    def _plans(self, inputs: Iterator[Node], target: Target) -> Iterator[Plan]:
        for part in self.parts:
            loop = Loop(Recur(part.reverse)(*islice(inputs, part.inputs)))
            yield Plan.of(
                loop, list(islice(inputs, part.wanted)), part.finals, target, fuse=self.fuse, tables=part.tables
            )

    def emit(self, op: Emitter, y: Node, *inputs: Node) -> Emitted:
        return tuple(map(op.name, run_loops(op, list(self._plans(iter(inputs), op.target)))))
