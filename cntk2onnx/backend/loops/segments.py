"""Cuts a ragged batch into segments of steps. The sequences are sorted by length, and a segment runs the first few."""

from __future__ import annotations

from dataclasses import dataclass

from cntk2onnx.core.emit import Emitter
from cntk2onnx.core.node import FLOAT32, INT64, Dim, Node
from cntk2onnx.core.primitives.index import flip, non_zero, scatter_along, take, top_indices
from cntk2onnx.core.primitives.math import cast, sqrt
from cntk2onnx.core.primitives.move import arange, concat, full, narrow
from cntk2onnx.core.primitives.reduce import cumulative_sum
from cntk2onnx.core.primitives.sequences import longest, owners, starts

_MAX_SPARE = 32
"""A cap on `spare_frames`, because in the worst case a joined segment pads four times its square in frames."""


@dataclass(frozen=True)
class Segments:
    lengths: Node
    order: Node
    """The sequence in each row."""
    rows: Node
    """For each segment, as are `begins` and `steps`."""
    begins: Node
    steps: Node

    @staticmethod
    def of(op: Emitter, lengths: Node, spare_frames: int) -> Segments:
        """A segment ends wherever a sequence does, unless going on takes only about `spare_frames` of padding."""
        order = top_indices(lengths, lengths.shape[0])
        ends = take(lengths, order)
        begins = _following(ends, full([1], 0, INT64))
        last_rows = flip(non_zero(op, ends - begins), 0)
        rows, begins, steps = last_rows + 1, take(begins, last_rows), take(ends - begins, last_rows)
        if spare_frames:
            # Joining neighbouring segments pads the staircase between them. Its area is about half the square of the
            # sum of the square roots of each stair's area. So a running sum of those roots tells where to cut.
            padding = (_preceding(rows, narrow(rows, 0, 0, 1)) - rows) * steps
            group = cast(cumulative_sum(sqrt(cast(padding, FLOAT32) / (2 * min(spare_frames, _MAX_SPARE)))), INT64)
            kept = non_zero(op, group - _preceding(group, full([1], -1, INT64)))
            rows, begins = take(rows, kept), take(begins, kept)
            steps = _following(begins, narrow(ends, 0, 0, 1)) - begins
        return Segments(lengths, order, rows, begins, steps)

    @property
    def row_of_sequence(self) -> Node:
        return scatter_along(arange(self.order.shape[0]), self.order, self.order.shape[0])

    def cell_of_frame(self, frames: Dim, *, reverse: bool) -> Node:
        """Where each frame is when the rows of all steps lie end to end."""
        owner = owners(self.lengths, frames)
        time = arange(frames) - take(starts(self.lengths), owner)
        time = take(self.lengths - 1, owner) - time if reverse else time
        rows_of_step = take(self.rows, owners(self.steps, longest(self.lengths)))
        return take(starts(rows_of_step), time) + take(self.row_of_sequence, owner)


def _preceding(x: Node, first: Node) -> Node:
    return narrow(concat([first, x], 0), 0, 0, x.shape[0])


def _following(x: Node, last: Node) -> Node:
    return narrow(concat([x, last], 0), 0, 1, x.shape[0])
