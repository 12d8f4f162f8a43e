"""One stream's data for many sequences, and the operations that turn files into minibatches."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from cntk.core import Value
from cntk2onnx_runtime import PackedValue
from cntk2onnx_runtime.sparse import Array, SparseRows, offsets


def runs(starts: Array, counts: Array) -> Array:
    """`counts[i]` consecutive numbers from each `starts[i]`, end to end."""
    before = offsets(counts)
    return np.repeat(starts - before[:-1], counts) + np.arange(before[-1])  # type: ignore[no-any-return]


class Column:
    """Sequences end to end. `frames` is an array or sparse rows, and no sequence is empty."""

    def __init__(self, frames: Any, lengths: Array | None = None) -> None:
        self.frames = frames
        self.lengths = np.ones(len(frames), np.int64) if lengths is None else lengths

    @staticmethod
    def join(columns: Sequence[Column]) -> Column:
        if len(columns) == 1:
            return columns[0]
        frames, lengths = [each.frames for each in columns], np.concatenate([each.lengths for each in columns])
        return Column(SparseRows.stack(frames)[0] if type(frames[0]) is SparseRows else np.concatenate(frames), lengths)

    @functools.cached_property
    def _offsets(self) -> Array:
        return offsets(self.lengths)

    def cut(self, start: int, stop: int) -> Column:
        """Some consecutive sequences, without copying them."""
        return Column(self.frames[self._offsets[start] : self._offsets[stop]], self.lengths[start:stop])

    def take(self, numbers: Array) -> Column:
        lengths, frames = self.lengths[numbers], self.frames
        rows = numbers if len(frames) == len(self.lengths) else runs(self._offsets[numbers], lengths)
        if type(frames) is not SparseRows:
            return Column(frames.take(rows, axis=0), lengths)
        counts = frames.counts[rows]
        entries = runs(frames.indptr[rows], counts)
        return Column(SparseRows(counts, frames.indices[entries], frames.data[entries], frames.shape[1]), lengths)

    def as_value(self, sample_shape: tuple[int, ...], starts: Array | None = None) -> Value:
        """Dense frames have their own shape. Sparse ones are flat, and are shown with `sample_shape`."""
        shape = sample_shape if type(self.frames) is SparseRows else self.frames.shape[1:]
        return Value.holding(PackedValue(self.frames, self.lengths), starts, shape)


def join_streams(parts: Sequence[Sequence[Column]]) -> list[Column]:
    """Joins parts that each have a column for every stream."""
    return [Column.join(columns) for columns in zip(*parts, strict=True)]
