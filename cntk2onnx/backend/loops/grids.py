"""Two ways to lay the packed frames of a whole batch out as one segment of [steps, rows, ...], and back."""

from __future__ import annotations

from dataclasses import dataclass

from cntk2onnx.backend.loops.steppers import by_row, merged
from cntk2onnx.core.node import Dim, Node, as_dim, as_node
from cntk2onnx.core.primitives.index import flip, take
from cntk2onnx.core.primitives.math import equal, greater, less, maximum, minimum, where
from cntk2onnx.core.primitives.move import arange, concat, full, move_axis, narrow, pad, reshape, unsqueeze
from cntk2onnx.core.primitives.sequences import longest, pack, starts


@dataclass(frozen=True)
class EvenGrid:
    """For sequences of one length, where that is only a transposition."""

    rows: Dim
    length: Dim
    frames: Dim
    may_be_empty: bool
    needs_a_step: bool = True
    """Whether empty sequences get a step of zeros, since a Scan cannot run on none."""
    backwards: bool = False
    """Whether the first step is the last frame."""

    @property
    def steps(self) -> Dim:
        return as_dim(maximum(self.length, 1)) if self.may_be_empty and self.needs_a_step else self.length

    def by_step(self, x: Node) -> Node:
        x = move_axis(reshape(x, (self.rows, self.length, *x.shape[1:])), 0, 1)
        if self.steps != self.length:
            x = reshape(pad(x, {0: (0, self.steps - self.length)}), (self.steps, *x.shape[1:]))
        return self._ordered(x)

    def packed(self, by_step: Node) -> Node:
        by_sequence = move_axis(narrow(self._ordered(by_step), 0, 0, self.length), 0, 1)
        return reshape(by_sequence, (self.frames, *by_step.shape[2:]))

    def _ordered(self, by_step: Node) -> Node:
        return flip(by_step, 0) if self.backwards and self.steps != 1 else by_step

    def per_row(self, x: Node) -> Node:
        return x

    def final(self, state: Node, initial: Node) -> Node:
        """The state of each sequence, from that of each row."""
        return where(greater(self.length, 0), state, initial) if self.may_be_empty else state


@dataclass(frozen=True)
class PaddedGrid:
    """For any batch. Past its end a sequence repeats the frame of its last step, so that it never sees another's.

    The segment is never empty: a Scan fails on no steps, and ONNX Runtime's cells end the process on no rows.
    """

    lengths: Node
    frames: Dim
    backwards: bool = False

    @property
    def rows(self) -> Dim:
        return as_dim(maximum(self.lengths.shape[0], 1))

    @property
    def steps(self) -> Dim:
        return maximum(longest(self.lengths), 1)

    @property
    def row_steps(self) -> Node:
        """The real steps of each row. An empty sequence takes one, over zeros."""
        return maximum(self.per_row(self.lengths), 1)

    @property
    def moving(self) -> Node:
        """[steps, rows]: whether another real step follows."""
        return less(unsqueeze(arange(self.steps), 1), self.row_steps - 1)

    @property
    def _times(self) -> Node:
        """[steps, rows]: the frame of each step. On the real steps it is also the step of each frame."""
        steps, last = unsqueeze(arange(self.steps), 1), self.row_steps - 1
        return maximum(last - steps, 0) if self.backwards else minimum(steps, last)

    def by_step(self, x: Node) -> Node:
        lengths = self.per_row(self.lengths)
        firsts = where(equal(lengths, 0), as_node(self.frames), starts(lengths))
        return take(_with_row_of_zeros(x), firsts + self._times)

    def packed(self, by_step: Node) -> Node:
        cells = move_axis(self._times * self.rows + arange(self.rows), 0, 1)
        return take(merged(by_step), pack(cells, self.per_row(self.lengths), self.frames))

    def per_row(self, x: Node) -> Node:
        return x if isinstance(self.rows, int) else narrow(_with_row_of_zeros(x), 0, 0, self.rows)

    def last_step(self, by_step: Node) -> Node:
        return take(merged(by_step), (self.row_steps - 1) * self.rows + arange(self.rows))

    def final(self, state: Node, initial: Node) -> Node:
        has_frames = by_row(greater(self.lengths, 0), initial)
        return where(has_frames, narrow(state, 0, 0, self.lengths.shape[0]), initial)


Grid = EvenGrid | PaddedGrid


def _with_row_of_zeros(x: Node) -> Node:
    return concat([x, full((1, *x.shape[1:]), 0, x.dtype)], 0)  # CUDA cannot pad integers.
