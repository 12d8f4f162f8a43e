"""Sources that make their own minibatches: a script's, and the one for data in memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cntk.core import MinibatchData, Value
from cntk.device import use_default_device
from cntk.io.column import Column
from cntk.io.streams import FULL_DATA_SWEEP, INFINITELY_REPEAT, BaseMinibatchSource, StreamData, StreamInformation
from cntk.io.user_deserializer import column_of
from cntk2onnx.errors import Error
from cntk2onnx_runtime.sparse import SparseRows, is_sparse, offsets


class UserMinibatchSource(BaseMinibatchSource):
    """A subclass overrides `stream_infos` and `next_minibatch` and, to be resumable, the two checkpoint methods."""

    def next_minibatch(
        self, num_samples: int, number_of_workers: int, worker_rank: int, device: Any = None
    ) -> StreamData:
        raise NotImplementedError("a UserMinibatchSource makes its minibatches in next_minibatch()")

    def get_next_minibatch(self, size: int, workers: int = 1, rank: int = 0) -> StreamData:
        return self.next_minibatch(size, workers, rank, use_default_device()) or {}

    def get_checkpoint_state(self) -> dict[str, Any]:
        return {}

    def restore_from_checkpoint(self, state: Mapping[str, Any]) -> None:
        if state:
            raise NotImplementedError("a source that has get_checkpoint_state() also needs restore_from_checkpoint()")

    def is_infinite(self) -> bool:
        return False


class MinibatchSourceFromData(UserMinibatchSource):
    """Reads data that is in memory, in order. No minibatch goes past the end of a sweep.

    Each item of `data_streams` is an array, a CSR matrix or a `Value` with a row for each sample, or a pair of such
    data and its type. With a `Sequence` type it is a list with an array or a CSR matrix for each sequence.
    """

    def __init__(self, data_streams: Mapping[str, Any], max_samples: int = INFINITELY_REPEAT) -> None:
        if not data_streams:
            raise Error("give at least one stream, as {name: data} or {name: (data, type)}")
        self._data = dict(_stream(name, number, item) for number, (name, item) in enumerate(data_streams.items()))
        self._before = [
            offsets(data.lengths) if isinstance(data, Column) else np.arange(len(data) + 1)
            for data in self._data.values()
        ]
        counts = [len(before) - 1 for before in self._before]
        if len(set(counts)) > 1:
            raise TypeError(f"the streams {list(data_streams)} must be equally long, not {counts}")
        if not counts[0]:
            raise Error("the data is empty")
        self._count, self._max_samples = counts[0], max_samples
        self._cursor = self._total = 0

    def stream_infos(self) -> Sequence[StreamInformation]:
        return list(self._data)

    def next_minibatch(
        self, num_samples: int, number_of_workers: int = 1, worker_rank: int = 0, device: Any = None
    ) -> StreamData:
        start, left = self._cursor, self._max_samples - self._total
        if self._max_samples == FULL_DATA_SWEEP and self._total and not start:
            return {}
        stop = max(self._fitting(min(num_samples, left)), min(start + 1, self._fitting(left)))
        if stop <= start:
            return {}
        self._total += max(int(before[stop] - before[start]) for before in self._before)
        self._cursor = stop % self._count
        sweep_end = stop == self._count or self._total >= self._max_samples
        own, result = np.arange(start + worker_rank, stop, number_of_workers), {}
        for stream, data in self._data.items():
            column = data if isinstance(data, Column) else Column(data[start:stop])
            column = column.take(own if column is data else own - start)
            if isinstance(data, Column):
                value = column.as_value(stream.sample_shape)
            else:
                frames = column.frames
                value = Value(frames) if is_sparse(frames) else Value.holding(frames.astype(stream.dtype, copy=False))
            result[stream] = MinibatchData(value, len(own), len(column.frames), sweep_end)
        return result

    def _fitting(self, samples: int) -> int:
        """The end of the sequences from the cursor on that have at most this many samples in any stream."""
        limits = (min(int(before[self._cursor]) + samples, int(before[-1])) for before in self._before)
        return min(
            int(before.searchsorted(limit, "right")) - 1 for before, limit in zip(self._before, limits, strict=True)
        )

    def get_checkpoint_state(self) -> dict[str, Any]:
        return {"cursor": self._cursor, "total_num_samples": self._total}

    def restore_from_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        if not 0 <= checkpoint["cursor"] < self._count:
            raise Error(f"the checkpoint is at sequence {checkpoint['cursor']}, but the data has {self._count}")
        self._cursor, self._total = int(checkpoint["cursor"]), int(checkpoint["total_num_samples"])


def _stream(name: str, number: int, item: Any) -> tuple[StreamInformation, Any]:
    """The stream, and its data as a column of sequences or as the caller's own array or sparse rows."""
    data, kind = item if isinstance(item, tuple) else (item, None)
    if isinstance(data, Value):
        data = data.batch
    has_sequences = len(getattr(data if kind is None else kind, "dynamic_axes", None) or ()) > 1
    if isinstance(data, Sequence):
        data = list(data)
    first = data[0] if isinstance(data, list) and data else data
    if not isinstance(first, np.ndarray) and not is_sparse(first):
        raise TypeError(f"stream {name!r} takes an array, a CSR matrix or a list of those, not {type(first).__name__}")
    shape = first.shape[1 + (has_sequences and first is data and not is_sparse(data)) :]
    if first is not data and not has_sequences and not is_sparse(first):
        data, shape = np.stack(data), first.shape
    dtype = getattr(kind, "dtype", None) or (first.dtype if first.dtype.kind == "f" else np.float32)
    stream = StreamInformation(name, number, "sparse" if is_sparse(first) else "dense", dtype, shape)
    if has_sequences or isinstance(data, list):
        return stream, column_of(data, stream)
    return stream, SparseRows.of(data) if is_sparse(data) else data
