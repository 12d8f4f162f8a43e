"""Three ways to take a batch of packed sequences through a stepper. Each gives the final states, then the values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from onnx import helper

from cntk2onnx.core.emit import Emitter, tensor_type
from cntk2onnx.core.index import flip, non_zero, scatter_along, take, top_indices
from cntk2onnx.core.loop import Loop
from cntk2onnx.core.math import maximum, minimum
from cntk2onnx.core.move import arange, concat, full, narrow, reshape, unsqueeze
from cntk2onnx.core.node import BOOL, INT64, Node, as_node
from cntk2onnx.core.reduce import swap_last
from cntk2onnx.core.sequences import longest, pack, starts
from cntk2onnx.core.steps import Block, Stepper


@dataclass(frozen=True)
class Batching:
    loop: Loop
    stepper: Stepper
    finals: Sequence[int]
    """The carries whose final states are wanted."""

    def one_sequence(self, op: Emitter) -> list[Node]:
        loop, stepper = self.loop, self.stepper
        scanned = [unsqueeze(x, 1) for x in stepper.scanned]
        block = Block(loop.frames, loop.lengths.shape[0], scanned, stepper.per_sequence, loop.initials, loop.reverse)
        states, values = stepper.run(op, block)
        return [*(states[i] for i in self.finals), *(reshape(x, (loop.frames, *x.shape[2:])) for x in values)]

    @property
    def padded_frame_cost(self) -> int | None:
        """None if it cannot be padded."""
        return None if self.finals and not self.stepper.heeds_lengths else self.stepper.frame_cost

    def padded(self, op: Emitter) -> list[Node]:
        """One block for all sequences. Past its end, each goes on over other frames, and those results are dropped."""
        loop, stepper = self.loop, self.stepper
        batch, steps = loop.lengths.shape[0], longest(loop.lengths)
        times = unsqueeze(arange(steps), 0)
        if loop.reverse and not stepper.heeds_lengths:
            times = maximum(unsqueeze(loop.lengths - 1, 1) - times, 0)  # This order is its own inverse.
        frames = minimum(swap_last(times) + starts(loop.lengths), loop.frames - 1)
        scanned = [take(x, frames) for x in stepper.scanned]
        block = Block(steps, batch, scanned, stepper.per_sequence, loop.initials)
        if stepper.heeds_lengths:
            block = replace(block, reverse=loop.reverse, lengths=loop.lengths)
        states, values = stepper.run(op, block)
        cells = pack(unsqueeze(arange(batch), 1) + times * batch, loop.lengths, loop.frames)
        return [*(states[i] for i in self.finals), *(take(_merged(x), cells) for x in values)]

    def ragged(self, op: Emitter) -> list[Node]:
        """Sorts by length and starts a new block wherever a sequence ends, so that no padding is computed."""
        loop, stepper, batch = self.loop, self.stepper, self.loop.lengths.shape[0]
        order = top_indices(loop.lengths, batch)
        lengths = take(loop.lengths, order)
        first_frames = take(starts(loop.lengths), order) + (lengths - 1 if loop.reverse else 0)
        shorter = narrow(concat([lengths, full([1], 0, INT64)], 0), 0, 1, batch)
        last_rows = flip(non_zero(op, lengths - shorter), 0)
        plan = [last_rows + 1, take(shorter, last_rows), take(lengths - shorter, last_rows)]
        initials = [take(x, order) for x in loop.initials]
        times = unsqueeze(arange(longest(loop.lengths)), 1) * (-1 if loop.reverse else 1)
        for node in (first_frames, times, *plan):
            op.name(node)

        body = op.subgraph()
        turn, again = body.tensor_argument(INT64, ()), body.tensor_argument(BOOL, ())
        states = [body.tensor_argument(x.dtype, x.shape) for x in initials]
        rows, begin, steps = (body.wrap_size(body.Gather(column, unsqueeze(turn, 0))) for column in plan)
        frames = narrow(times, 0, begin, steps) + narrow(first_frames, 0, 0, rows)
        scanned = [take(x, frames) for x in stepper.scanned]
        running = [take(x, narrow(order, 0, 0, rows)) for x in stepper.per_sequence]
        before = [narrow(x, 0, 0, rows) for x in states]
        after, values = stepper.run(body, Block(steps, rows, scanned, running, before))
        for i in self.finals:  # The sequences that have ended keep their rows.
            after[i] = concat([after[i], narrow(states[i], 0, rows, batch - rows)], 0)
        pieces = [_merged(x) for x in ([frames, *values] if values else [])]
        grown = []
        for piece in pieces:
            kind = helper.make_sequence_type_proto(tensor_type(piece.dtype, piece.shape))
            grown.append((body.SequenceInsert(body.argument(kind), piece), kind))

        empty = [op.SequenceConstruct(full((0, *x.shape[1:]), 0, x.dtype)) for x in pieces]
        names = op.node(
            "Loop",
            [as_node(last_rows.shape[0]), None, *initials, *empty],
            outputs=len(initials) + len(pieces),
            body=body.finish([again, *after, *grown]),
        )
        finals = [take(op.wrap(names[i], initials[i].dtype, initials[i].shape), _inverse(order)) for i in self.finals]
        joined = [
            op.wrap(op.ConcatFromSequence(name, axis=0), x.dtype, (loop.frames, *x.shape[1:]))
            for name, x in zip(names[len(initials) :], pieces, strict=True)
        ]
        return [*finals, *(take(x, _inverse(joined[0])) for x in joined[1:])]


def _merged(x: Node) -> Node:
    """[steps, rows, ...] to [steps * rows, ...]."""
    return reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:]))


def _inverse(permutation: Node) -> Node:
    return scatter_along(arange(permutation.shape[0]), permutation, permutation.shape[0])
