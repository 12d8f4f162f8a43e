"""Batches of values, and cutting and joining them along the batch axis."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cntk2onnx_runtime.independence import given_by_caller
from cntk2onnx_runtime.session import Session
from cntk2onnx_runtime.signature import Entry
from cntk2onnx_runtime.sparse import Array, SparseRows
from cntk2onnx_runtime.values import PackedValue


@dataclass(frozen=True)
class Batch:
    values: dict[str, Any]
    """By input name, as `Session.run` takes them."""
    ids: Array
    """The file's id of each sequence, or else its position, counted from 0."""
    progress: float
    """How much of the file has been read, from 0 to 1."""

    def __len__(self) -> int:
        return len(self.ids)

    def sample_count(self, entry: Entry) -> int:
        """How many samples, the frames of all sequences together, the batch holds for one input."""
        value = self.values[entry.name]
        return int(value.lengths.sum()) if isinstance(value, PackedValue) else len(value)

    def run_on(self, session: Session) -> dict[str, Any]:
        """The outputs. For a model with a fixed batch size it is filled up, where that cannot change a result."""
        signature = session.signature
        inputs = {entry.name: self.values[entry.name] for entry in given_by_caller(signature.inputs)}
        missing = (signature.batch_size or 0) - len(self)
        if missing <= 0 or signature.mixes_batch:
            return session.run(inputs)
        for name in _batched(signature.inputs):
            inputs[name] = join([inputs[name], *[cut(inputs[name], 0, 1)] * missing])
        outputs = session.run(inputs)
        return outputs | {name: cut(outputs[name], 0, len(self)) for name in _batched(signature.outputs)}


def _batched(entries: tuple[Entry, ...]) -> list[str]:
    return [entry.name for entry in given_by_caller(entries) if entry.layout != "static"]


def cut(value: Any, start: int, stop: int) -> Any:
    """Samples or sequences `start` to `stop` of an array, sparse rows or a packed value."""
    if not isinstance(value, PackedValue):
        return value[start:stop]
    frames, lengths = value.frames_of(start, stop), value.lengths[start:stop]
    return PackedValue(frames, lengths, value.dynamic_axes)


def join(values: Sequence[Any]) -> Any:
    if len(values) == 1:
        return values[0]
    if isinstance(values[0], PackedValue):
        frames = join([value.frames_of(0, len(value)) for value in values])
        return PackedValue(frames, np.concatenate([value.lengths for value in values]))
    return SparseRows.stack(values)[0] if isinstance(values[0], SparseRows) else np.concatenate(values)


def rebatch(pieces: Iterable[Batch], size: int) -> Iterator[Batch]:
    """The same sequences in batches of `size`; only the last may be smaller."""
    waiting: list[Batch] = []
    missing = size
    for piece in pieces:
        start = 0
        while start < len(piece):
            stop = min(start + missing, len(piece))
            values = {name: cut(value, start, stop) for name, value in piece.values.items()}
            waiting.append(Batch(values, piece.ids[start:stop], piece.progress))
            missing -= stop - start
            start = stop
            if not missing:
                yield _joined(waiting)
                waiting, missing = [], size
    if waiting:
        yield _joined(waiting)


def _joined(batches: list[Batch]) -> Batch:
    values = {name: join([batch.values[name] for batch in batches]) for name in batches[0].values}
    return Batch(values, join([batch.ids for batch in batches]), batches[-1].progress)
