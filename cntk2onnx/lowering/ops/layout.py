"""The dynamic axes of a value, as sizes and index maps."""

from __future__ import annotations

from dataclasses import dataclass

from cntk2onnx import core
from cntk2onnx.core import Dim, Node


@dataclass(frozen=True)
class Layout:
    """A batch of samples."""

    batch: Dim

    @property
    def rows(self) -> Dim:
        return self.batch


@dataclass(frozen=True)
class SequenceLayout(Layout):
    """A batch of sequences, packed: a row for each frame, one sequence after the other."""

    axis: str
    lengths: Node
    frames: Dim

    @staticmethod
    def of(axis: str, lengths: Node) -> SequenceLayout:
        return SequenceLayout(lengths.shape[0], axis, lengths, core.frame_count(lengths))

    @property
    def rows(self) -> Dim:
        return self.frames

    @property
    def per_sequence(self) -> Layout:
        return Layout(self.batch)

    @property
    def longest(self) -> Node:
        return core.longest(self.lengths)

    @property
    def starts(self) -> Node:
        return core.starts(self.lengths)

    @property
    def owners(self) -> Node:
        return core.owners(self.lengths, self.frames)

    @property
    def positions(self) -> Node:
        """Each frame's index within its sequence."""
        return core.arange(self.frames) - self.spread(self.starts)

    def spread(self, per_sequence: Node) -> Node:
        return core.spread(per_sequence, self.lengths, self.frames)

    def unpack(self, packed: Node, padding: float = 0) -> Node:
        """[batch, longest, ...]."""
        padded = core.unpack(packed, self.lengths, self.longest)
        if padding == 0:
            return padded
        real = core.reshape(core.mask(self.lengths, self.longest), padded.shape[:2] + (1,) * (padded.rank - 2))
        return core.where(real, padded, padding)
