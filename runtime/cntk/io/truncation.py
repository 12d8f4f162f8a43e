"""Truncated backpropagation through time: long sequences are spread over several minibatches."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cntk.core import Value
from cntk.io.column import Column, join_streams
from cntk.io.streams import StreamInformation
from cntk.io.timeline import Cursor
from cntk2onnx.errors import Error


@dataclass
class _Waiting:
    """A sequence in a slot."""

    columns: Sequence[Column]
    ends_sweep: bool
    done: int = 0
    previous: int = -1
    """Which sequence of the previous minibatch held its last piece."""

    @property
    def left(self) -> int:
        return len(self.columns[0].frames) - self.done


class Slots:
    """Each slot is a queue of sequences, and gives every minibatch its next `length` frames."""

    def __init__(self, length: int, size: int, workers: int, rank: int) -> None:
        count = max(1, size // length)
        if workers > count:
            raise Error(f"{workers} workers need minibatches of at least {workers * length} samples, not {size}")
        self._length = length
        self._queues: list[deque[_Waiting]] = [deque() for _ in range(rank, count, workers)]

    def fill(self, cursor: Cursor) -> Cursor:
        for queue in self._queues:
            frames = sum(sequence.left for sequence in queue)
            while frames <= self._length:
                columns, ends_sweep, cursor = cursor.read(1)
                if not columns:
                    return cursor
                if len(lengths := {len(column.frames) for column in columns}) > 1:
                    raise Error(
                        f"truncation needs streams of equal length, but a sequence has {sorted(lengths)} samples"
                    )
                queue.append(_Waiting(columns, ends_sweep))
                frames += queue[-1].left
        return cursor

    def take(self, streams: Sequence[StreamInformation]) -> tuple[list[Value], int, bool]:
        """A value for each stream, the number of samples, and whether a sweep ended."""
        pieces, previous, sweep_ended = [], [], False
        for queue in self._queues:
            room = self._length
            while room and queue:
                sequence = queue[0]
                count = min(room, sequence.left)
                frames = slice(sequence.done, sequence.done + count)
                pieces.append([Column(column.frames[frames], np.array([count])) for column in sequence.columns])
                previous.append(sequence.previous)
                sequence.done, sequence.previous, room = frames.stop, len(pieces) - 1, room - count
                if not sequence.left:
                    sweep_ended |= queue.popleft().ends_sweep
        columns, continues, values = join_streams(pieces), np.array(previous), []
        for stream, column in zip(streams, columns, strict=False):
            values.append(column.as_value(stream.sample_shape, continues < 0))
            values[-1].continues = continues
        return values, len(columns[0].frames) if columns else 0, sweep_ended
