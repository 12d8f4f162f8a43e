"""`UserDeserializer`: a script's own format, a chunk at a time, with CNTK's shuffling and checkpoints."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from cntk.io.column import Column, join_streams
from cntk.io.shuffle import permutation
from cntk.io.streams import StreamInformation, sizing_stream
from cntk.io.timeline import Page, ReadingPlan, State
from cntk.variables import Record
from cntk2onnx.errors import Error
from cntk2onnx_runtime.sparse import SparseRows, is_sparse, offsets

# The names in CNTK's checkpoints.
_SWEEPS, _SAMPLES, _PLACE = "baseSweepCount", "baseSampleCount", "baseCurrentSequencePositionInWindow"
_SHUFFLED_WINDOW = ("chunkPosition", "sweepIndex")
_ORDERED_WINDOW = ("currentChunkPosition", "currentSequencePosition")


class UserDeserializer:
    """A subclass says what streams and how many chunks there are, and reads one chunk."""

    def stream_infos(self) -> Sequence[StreamInformation]:
        raise NotImplementedError("a UserDeserializer lists its streams in stream_infos()")

    def num_chunks(self) -> int:
        raise NotImplementedError("a UserDeserializer counts its chunks in num_chunks()")

    def get_chunk(self, chunk_id: int) -> Mapping[str, Any]:
        """By stream name: an array or CSR matrix with a row for each sample, or a list with one for each sequence."""
        raise NotImplementedError("a UserDeserializer reads a chunk in get_chunk()")

    @functools.cached_property
    def streams(self) -> Record:
        return Record(**{stream.name: stream for stream in self.stream_infos()})


def column_of(data: Any, stream: StreamInformation) -> Column:
    """A copy of the samples of an array or a sparse matrix, or of the sequences of a list of those."""
    size, is_list = math.prod(stream.sample_shape), isinstance(data, list | tuple)
    parts = data if is_list else [data]
    frames: Any
    if len(parts) and is_sparse(parts[0]):
        rows, lengths = SparseRows.stack(parts)
        if rows.shape[1] != size:
            raise Error(f"the sparse rows of stream {stream.name!r} are {rows.shape[1]} wide, not {size}")
        frames = SparseRows(rows.counts, rows.indices.copy(), rows.data.astype(stream.dtype), size)
        column = Column(frames, lengths if is_list else None)
    else:
        counts = np.array([np.size(part) for part in data]) if is_list else np.full(len(data), np.size(data[:1]))
        if (counts % size).any():
            raise Error(
                f"the data of stream {stream.name!r} does not make whole samples of shape {stream.sample_shape}"
            )
        frames = np.concatenate(
            [np.ravel(part) for part in parts] or [np.zeros(0)], dtype=stream.dtype, casting="unsafe"
        )
        column = Column(frames.reshape(-1, *stream.sample_shape), counts.astype(np.int64) // size)
    if not column.lengths.all():
        raise Error(f"sequence {column.lengths.argmin()} of stream {stream.name!r} is empty")
    return column


class UserTimeline:
    """Chunks are taken a window at a time, and the window's sequences are shuffled.

    Nothing is known of a chunk before it is read. So a checkpoint says where the window began and how many of its
    places have been passed, where the end of a sweep takes a place too.
    """

    def __init__(self, deserializer: UserDeserializer, plan: ReadingPlan) -> None:
        self._deserializer, self._plan = deserializer, plan
        self.streams, self._chunk_count = list(deserializer.stream_infos()), deserializer.num_chunks()
        if not self.streams or self._chunk_count < 1:
            raise Error("a UserDeserializer needs at least one stream and one chunk")
        self._sizing = sizing_stream(self.streams)
        self._window_keys = _SHUFFLED_WINDOW if plan.randomization else _ORDERED_WINDOW
        self.start: State = dict.fromkeys((_SWEEPS, _SAMPLES, _PLACE, *self._window_keys), 0)

    def pages(self, state: State, workers: int, rank: int) -> Iterator[Page]:
        plan, sweeps, samples, skip = self._plan, state[_SWEEPS], state[_SAMPLES], state[_PLACE]
        limit = min(plan.max_samples // workers + (rank < plan.max_samples % workers), 2**62)
        parts_of = self._shuffled if plan.randomization else self._ordered
        place, current, empty_sweeps = 0, None, 0
        parts = parts_of(state[self._window_keys[0]], state[self._window_keys[1]], workers, rank)
        while sweeps < plan.sweeps and samples < limit and empty_sweeps < 2:
            window, columns, ends_sweep = next(parts)
            if window is not current:
                place, current = 0, window
            sizes = self._sizes(columns) if columns else np.zeros(0, np.int64)
            empty_sweeps = 0 if len(sizes) else empty_sweeps + ends_sweep
            places = len(sizes) + ends_sweep
            if skip < places:
                before = offsets(sizes[skip:])
                count = int(np.searchsorted(before[:-1], limit - samples))
                before, ends_sweep = before[: count + 1], ends_sweep and samples + int(before[-1]) < limit
                first = {_SWEEPS: sweeps, _SAMPLES: samples, _PLACE: place + skip}
                first |= dict(zip(self._window_keys, window, strict=True))
                state_at = functools.partial(_state, first, before, ends_sweep)
                yield Page([each.cut(skip, skip + count) for each in columns], before, state_at, ends_sweep, True)
                sweeps, samples = sweeps + ends_sweep, samples + int(before[-1])
            place, skip = place + places, max(skip - places, 0)

    def _sizes(self, columns: Sequence[Column]) -> Any:
        if self._sizing is None:
            return np.max([column.lengths for column in columns], axis=0)
        return columns[self._sizing].lengths

    def _chunk(self, number: int) -> list[Column]:
        data = self._deserializer.get_chunk(chunk_id=number)
        if missing := [stream.name for stream in self.streams if stream.name not in data]:
            raise Error(f"chunk {number} has no stream {missing[0]!r}")
        columns = [column_of(data[stream.name], stream) for stream in self.streams]
        if len(counts := {len(column.lengths) for column in columns}) > 1:
            raise Error(f"the streams of chunk {number} have different numbers of sequences: {sorted(counts)}")
        return columns

    def _ordered(self, chunk: int, passed: int, workers: int, rank: int) -> Iterator[_Part]:
        """Each chunk is a window. The workers take its sequences in turn."""
        while True:
            columns = self._chunk(chunk)
            count, last = len(columns[0].lengths), chunk == self._chunk_count - 1
            if workers > 1:
                columns = [column.take(np.arange((rank - passed) % workers, count, workers)) for column in columns]
            yield [chunk, passed], columns, last
            chunk, passed = (0, 0) if last else (chunk + 1, passed + count * (workers > 1))

    def _shuffled(self, position: int, sweep: int, workers: int, rank: int) -> Iterator[_Part]:
        """The workers take the shuffled chunks in turn. A window may span sweeps, whose sequences do not mix."""
        shuffle, room = self._plan.randomization, 0
        assert shuffle is not None
        while True:
            if room <= 0:
                window, room = [position, sweep], shuffle.window
            order, seed = permutation(self._chunk_count, shuffle.seed + sweep), shuffle.seed + sweep + position
            chunks = []
            while room > 0 and position < self._chunk_count:
                if position % workers == rank:
                    chunks.append(self._chunk(int(order[position])))
                    room -= int(self._sizes(chunks[-1]).sum()) if shuffle.in_samples else 1
                position += 1
            columns = join_streams(chunks)
            if columns:
                mixed = permutation(len(columns[0].lengths), seed, forward_only=True)
                columns = [column.take(mixed) for column in columns]
            del chunks
            yield window, columns, position == self._chunk_count
            if position == self._chunk_count:
                position, sweep = 0, sweep + 1


_Part = tuple[list[int], list[Column], bool]
"""Of a window that lies in one sweep: where the window began (one list for all its parts), data, and a sweep's end."""


def _state(first: State, before: Any, ends_sweep: bool, place: int) -> State:
    count = len(before) - 1
    ended = ends_sweep and place > count
    passed = {_SWEEPS: ended, _SAMPLES: int(before[min(place, count)]), _PLACE: min(place, count) + ended}
    return {key: value + passed.get(key, 0) for key, value in first.items()}
