"""Three ways to take a batch of packed sequences through a stepper. Each gives the final states, then the values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from onnx import helper

from cntk2onnx.backend.loops.segments import Segments
from cntk2onnx.backend.loops.steppers import Segment, Stepper, merged
from cntk2onnx.core.costs import Costs
from cntk2onnx.core.emit import Emitter, tensor_type
from cntk2onnx.core.loop import Loop
from cntk2onnx.core.node import BOOL, INT64, Node, as_node, symbol
from cntk2onnx.core.primitives.index import take
from cntk2onnx.core.primitives.math import maximum, minimum, modulo
from cntk2onnx.core.primitives.move import arange, concat, full, narrow, reshape, unsqueeze
from cntk2onnx.core.primitives.reduce import swap_last
from cntk2onnx.core.primitives.sequences import longest, pack, starts


@dataclass(frozen=True)
class Batching:
    loop: Loop
    stepper: Stepper
    finals: Sequence[int]
    """The carries whose final states are wanted."""
    costs: Costs

    def one_sequence(self, op: Emitter) -> list[Node]:
        loop, stepper = self.loop, self.stepper
        scanned = [unsqueeze(x, 1) for x in stepper.scanned]
        segment = Segment(
            loop.frames, loop.lengths.shape[0], scanned, stepper.per_sequence, loop.initials, loop.reverse
        )
        states, values = stepper.run(segment)
        return [*(states[i] for i in self.finals), *(reshape(x, (loop.frames, *x.shape[2:])) for x in values)]

    @property
    def spare_frames(self) -> int:
        """How much padding takes as long as starting one more segment. It is 0 if there must be none."""
        cost = None if self.finals and not self.stepper.heeds_lengths else self.stepper.frame_cost
        return self.costs.segment_start // cost if cost else 0

    def padded(self, op: Emitter) -> list[Node]:
        """One segment for all sequences. Past its end, each goes on over other frames, whose results are dropped."""
        loop, stepper = self.loop, self.stepper
        batch, steps = loop.lengths.shape[0], longest(loop.lengths)
        times = unsqueeze(arange(steps), 0)
        if loop.reverse and not stepper.heeds_lengths:
            times = maximum(unsqueeze(loop.lengths - 1, 1) - times, 0)  # It also gives the step of each frame.
        frames = minimum(swap_last(times) + starts(loop.lengths), loop.frames - 1)
        scanned = [take(x, frames) for x in stepper.scanned]
        segment = Segment(steps, batch, scanned, stepper.per_sequence, loop.initials)
        if stepper.heeds_lengths:
            segment = replace(segment, reverse=loop.reverse, lengths=loop.lengths)
        states, values = stepper.run(segment)
        cells = pack(unsqueeze(arange(batch), 1) + times * batch, loop.lengths, loop.frames)
        return [*(states[i] for i in self.finals), *(take(merged(x), cells) for x in values)]

    def ragged(self, op: Emitter) -> list[Node]:
        """A Loop over segments of ever fewer rows, so that next to no padding is computed."""
        loop, stepper, batch = self.loop, self.stepper, self.loop.lengths.shape[0]
        segments = Segments.of(op, loop.lengths, self.spare_frames)
        lengths, plan = take(loop.lengths, segments.order), (segments.rows, segments.begins, segments.steps)
        first_frames = take(starts(loop.lengths), segments.order) + (lengths - 1 if loop.reverse else 0)
        initials = [take(x, segments.order) for x in loop.initials]
        times = unsqueeze(arange(longest(loop.lengths)), 1) * (-1 if loop.reverse else 1)
        for node in (first_frames, times, *plan):
            op.name(node)

        body = op.subgraph()
        turn, again = body.tensor_argument(INT64, ()), body.tensor_argument(BOOL, ())
        states = [body.tensor_argument(x.dtype, x.shape) for x in initials]
        rows, begin, steps = (body.wrap_size(body.Gather(column, unsqueeze(turn, 0))) for column in plan)
        frames = narrow(times, 0, begin, steps) + narrow(first_frames, 0, 0, rows)
        scanned = [take(x, modulo(frames, loop.frames) if self.spare_frames else frames) for x in stepper.scanned]
        running = [take(x, narrow(segments.order, 0, 0, rows)) for x in stepper.per_sequence]
        segment = Segment(steps, rows, scanned, running, [narrow(x, 0, 0, rows) for x in states])
        if self.finals and self.spare_frames:
            segment = replace(segment, lengths=minimum(narrow(lengths, 0, 0, rows) - begin, steps))
        after, values = stepper.run(segment)
        for i in self.finals:  # The sequences that have ended keep their rows.
            after[i] = concat([after[i], narrow(states[i], 0, rows, batch - rows)], 0)
        pieces, grown = [merged(x) for x in values], []
        for piece in pieces:
            kind = helper.make_sequence_type_proto(tensor_type(piece.dtype, piece.shape))
            grown.append((body.SequenceInsert(body.argument(kind), piece), kind))

        empty = [op.SequenceConstruct(full((0, *x.shape[1:]), 0, x.dtype)) for x in pieces]
        names = op.node(
            "Loop",
            [as_node(segments.rows.shape[0]), None, *initials, *empty],
            outputs=len(initials) + len(pieces),
            body=body.finish([again, *after, *grown]),
        )
        finals = [op.wrap(names[i], initials[i].dtype, initials[i].shape) for i in self.finals]
        joined = [
            op.wrap(op.ConcatFromSequence(name, axis=0), x.dtype, (symbol("cells"), *x.shape[1:]))
            for name, x in zip(names[len(initials) :], pieces, strict=True)
        ]
        cells = segments.cell_of_frame(loop.frames, reverse=loop.reverse)
        return [*(take(x, segments.row_of_sequence) for x in finals), *(take(x, cells) for x in joined)]
