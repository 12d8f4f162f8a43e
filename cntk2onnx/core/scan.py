"""Emission of loops, with no work spent on padding.

One sequence runs as a single block of steps. A batch is sorted by length and cut wherever a sequence ends, so that
each block has a fixed number of rows. The file chooses between the two at run time.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from onnx import helper

from cntk2onnx.core.cells import fuse_cell
from cntk2onnx.core.emit import Emitted, Emitter, Graph, Pick, tensor_type
from cntk2onnx.core.index import flip, scatter_along, take, top_indices
from cntk2onnx.core.loop import EveryStep, FinalState, Loop, Recur
from cntk2onnx.core.math import equal, greater, logical_and
from cntk2onnx.core.move import arange, concat, full, narrow, reshape, unsqueeze
from cntk2onnx.core.node import BOOL, INT64, Node, Primitive, Type, as_node, as_nodes, redirect, topological
from cntk2onnx.core.sequences import starts
from cntk2onnx.core.steps import Block, ScanStepper, Stepper


def schedule_loops(roots: Sequence[Node], *, fuse: bool = True) -> list[Node]:
    """Gathers all that is read from each loop, so that it runs once and keeps nothing else."""
    readers: defaultdict[Node, list[Node]] = defaultdict(list)
    for node in topological(roots):
        if isinstance(node.primitive, EveryStep | FinalState):
            readers[node.inputs[0]].append(node)
    replaced = {}
    for loop, nodes in readers.items():
        finals = {node: node.primitive.index for node in nodes if isinstance(node.primitive, FinalState)}
        every = [node for node in nodes if node not in finals]
        run = Run(Loop(loop).reverse, tuple(finals.values()), len(every), fuse)
        several = run(*loop.inputs, *(node.inputs[1] for node in every))
        for i, node in enumerate([*finals, *every]):
            replaced[node] = Pick(i, node.dtype)(several, *as_nodes(node.shape))
    return redirect(roots, replaced) if replaced else list(roots)


@dataclass(frozen=True)
class Run(Primitive):
    """Its inputs are those of `Recur` and then the wanted nodes. It emits the final states and then their values."""

    reverse: bool
    finals: tuple[int, ...]
    wanted: int
    fuse: bool
    binds_carries: ClassVar[bool] = True

    def infer(self, *inputs: Node) -> Type:
        return BOOL, ()

    def emit(self, op: Emitter, y: Node, *inputs: Node) -> Emitted:
        split = len(inputs) - self.wanted
        loop, wanted = Loop(Recur(self.reverse)(*inputs[:split])), inputs[split:]
        stepper: Stepper = (fuse_cell(loop, wanted) if self.fuse else None) or ScanStepper(loop, wanted)
        for node in (*stepper.scanned, *stepper.per_sequence, *stepper.shared):
            op.name(node)
        single = logical_and(equal(as_node(loop.lengths.shape[0]), 1), greater(as_node(loop.frames), 0))
        return op.node(
            "If",
            [single],
            outputs=len(self.finals) + self.wanted,
            then_branch=self._one_sequence(op.subgraph(), loop, stepper),
            else_branch=self._batch(op.subgraph(), loop, stepper, wanted),
        )

    def _one_sequence(self, op: Emitter, loop: Loop, stepper: Stepper) -> Graph:
        steps = reshape(loop.lengths, ())
        scanned = [reshape(x, (steps, 1, *x.shape[1:])) for x in stepper.scanned]
        block = Block(steps, loop.lengths.shape[0], scanned, stepper.per_sequence, loop.initials, self.reverse)
        states, values = stepper.run(op, block)
        return op.finish(
            [*(states[i] for i in self.finals), *(reshape(x, (loop.frames, *x.shape[2:])) for x in values)]
        )

    def _batch(self, op: Emitter, loop: Loop, stepper: Stepper, wanted: Sequence[Node]) -> Graph:
        batch = loop.lengths.shape[0]
        order = top_indices(loop.lengths, batch)
        lengths = take(loop.lengths, order)
        first_frames = take(starts(loop.lengths), order) + (lengths - 1 if self.reverse else 0)
        shorter = narrow(concat([lengths, full([1], 0, INT64)], 0), 0, 1, batch)
        last_rows = flip(_non_zero(op, lengths - shorter), 0)
        plan = [last_rows + 1, take(shorter, last_rows), take(lengths, last_rows)]
        per_sequence = [take(x, order) for x in stepper.per_sequence]
        initials = [take(x, order) for x in loop.initials]
        for node in (first_frames, *plan, *per_sequence):
            op.name(node)

        body = op.subgraph()
        turn, again = body.tensor_argument(INT64, ()), body.tensor_argument(BOOL, ())
        states = [body.tensor_argument(x.dtype, x.shape) for x in initials]
        rows, begin, end = (take(column, turn) for column in plan)
        times = unsqueeze(begin + arange(end - begin), 1)
        frames = narrow(first_frames, 0, 0, rows) + (-times if self.reverse else times)
        running = [[narrow(x, 0, 0, rows) for x in group] for group in (per_sequence, states)]
        after, values = stepper.run(
            body, Block(end - begin, rows, [take(x, frames) for x in stepper.scanned], *running)
        )
        for i in self.finals:  # The sequences that have ended keep their rows.
            after[i] = concat([after[i], narrow(states[i], 0, rows, batch - rows)], 0)
        count = (end - begin) * rows
        pieces = [reshape(x, (count, *x.shape[2:])) for x in ([frames, *values] if values else [])]
        grown = []
        for piece in pieces:
            kind = helper.make_sequence_type_proto(tensor_type(piece.dtype, piece.shape))
            grown.append((body.SequenceInsert(body.argument(kind), piece), kind))

        empty = [full((0, *x.shape[1:]), 0, x.dtype) for x in pieces]
        names = op.node(
            "Loop",
            [as_node(last_rows.shape[0]), None, *initials, *(op.SequenceConstruct(x) for x in empty)],
            outputs=len(initials) + len(pieces),
            body=body.finish([again, *after, *grown]),
        )
        unsorted = _inverse(order)
        results = [take(op.wrap(names[i], initials[i].dtype, initials[i].shape), unsorted) for i in self.finals]
        joined = [
            op.wrap(op.ConcatFromSequence(name, axis=0), x.dtype, (loop.frames, *x.shape[1:]))
            for name, x in zip(names[len(initials) :], pieces, strict=True)
        ]
        return op.finish([*results, *(take(x, _inverse(joined[0])) for x in joined[1:])])


def _non_zero(op: Emitter, x: Node) -> Node:
    found = op.Reshape(op.NonZero(x), op.vector([-1]))
    return op.wrap(found, INT64, [op.wrap(op.Size(found), INT64, ())])


def _inverse(permutation: Node) -> Node:
    return scatter_along(arange(permutation.shape[0]), permutation, permutation.shape[0])
