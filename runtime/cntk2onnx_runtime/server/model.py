"""A Session behind the tensors of its file: checks a request's tensors, and runs several requests as one call."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from cntk2onnx_runtime.data.batches import join
from cntk2onnx_runtime.errors import InputError
from cntk2onnx_runtime.independence import given_by_caller, obstacle_to_batching
from cntk2onnx_runtime.server.limits import Limits, RefusalError
from cntk2onnx_runtime.server.protocol import TensorSpec
from cntk2onnx_runtime.session import Session
from cntk2onnx_runtime.signature import Entry
from cntk2onnx_runtime.sparse import Array, SparseRows, largest
from cntk2onnx_runtime.values import PackedValue, pad, unpad

Tensors = dict[str, Array]
_LEADING_AXES = {"static": 0, "batch": 1, "frames": 1, "packed": 1, "sequence": 2, "uniform": 2}
_UNKNOWN_WIDTH = 2**63 - 1
# A padded file and sparse tables give every request the size of the largest, so large ones share a call with few.
_MAX_SHARED_FRAMES, _MAX_SHARED_SLOTS = 8192, 2**20


@dataclass(frozen=True)
class PreparedRequest:
    """The checked inputs of one request, with no padding."""

    values: dict[str, Any]
    counts: dict[str | None, int]
    """The rows on each axis in the `frames` layout, and under None the batch size."""
    kind: Hashable
    """The sizes of free dimensions, and of a portable file's time axes. Only jobs of one kind can be joined."""
    extent: Extent


@dataclass(frozen=True)
class Extent:
    """The size of inputs once they are padded: sequences, frames of the longest, and slots of a sparse sample."""

    count: int
    longest: int
    slots: int

    def __add__(self, other: Extent) -> Extent:
        return Extent(self.count + other.count, max(self.longest, other.longest), max(self.slots, other.slots))

    @property
    def frames(self) -> int:
        return self.count * self.longest


class ServedModel:
    def __init__(self, session: Session, limits: Limits) -> None:
        self._session, self._limits = session, limits
        signature = session.signature
        self._inputs, self._outputs = given_by_caller(signature.inputs), given_by_caller(signature.outputs)
        self.inputs = {spec.name: spec for spec in _specs(self._inputs, signature.batch_size)}
        self.outputs = {spec.name: spec for spec in _specs(self._outputs, signature.batch_size)}
        self.max_batch_size = 1 if obstacle_to_batching(signature) else limits.max_batch_size

    def prepare(self, tensors: Mapping[str, Array]) -> PreparedRequest:
        """Each request is checked alone, because faults of two could cancel out once they are joined."""
        values = {entry.name: self._value(entry, tensors) for entry in self._inputs}
        counts = {_axis(entry): len(values[entry.name]) for entry in self._inputs if entry.layout != "static"}
        extent = Extent(
            max(counts.values(), default=1),
            max((largest(value.lengths) for value in values.values() if isinstance(value, PackedValue)), default=1),
            max((tensors[e.tensors["values"]].shape[-1] for e in self._inputs if e.encoding == "sparse"), default=1),
        )
        if extent.longest > (limit := self._limits.max_sequence_length):
            raise RefusalError(f"a sequence has {extent.longest} frames, over the limit of {limit}", 413)
        if extent.frames > (limit := self._limits.max_frames):
            raise RefusalError(f"the request has {extent.frames} frames with padding, over the limit of {limit}", 413)
        try:
            self._session.check(values)
        except InputError as error:
            raise RefusalError(str(error)) from None
        kind = tuple(
            tensors[entry.tensors["values"]].shape[_LEADING_AXES[entry.layout] :]
            for entry in self._inputs
            if entry.encoding == "dense"
        )
        times = tuple(values[entry.name].shape[1] for entry in self._inputs if entry.layout == "uniform")
        return PreparedRequest(values, counts, (kind, times), extent)

    def fits_one_call(self, extent: Extent) -> bool:
        return (
            extent.count <= self.max_batch_size
            and extent.frames <= min(_MAX_SHARED_FRAMES, self._limits.max_frames)
            and extent.frames * extent.slots <= _MAX_SHARED_SLOTS
        )

    def run(self, jobs: Sequence[PreparedRequest]) -> list[Tensors]:
        """The output tensors of each job."""
        outputs = self._session.run({name: join([job.values[name] for job in jobs]) for name in jobs[0].values})
        answers: list[Tensors] = [{} for _ in jobs]
        for entry in self._outputs:
            value = outputs[entry.name]
            if len(jobs) == 1 and not isinstance(value, PackedValue):
                answers[0][entry.tensors["values"]] = value
                continue
            ends = [len(value)] if len(jobs) == 1 else list(accumulate(job.counts[_axis(entry)] for job in jobs))
            if ends[-1] != len(value):
                raise RuntimeError(f"output {entry.name!r} has {len(value)} rows for a batch of {ends[-1]}")
            for answer, (start, stop) in zip(answers, pairwise([0, *ends]), strict=True):
                answer.update(_tensors(entry, value, start, stop))
        return answers

    def _value(self, entry: Entry, tensors: Mapping[str, Array]) -> Any:
        parts = {key: tensors[name] for key, name in entry.tensors.items()}
        lengths = parts.pop("lengths", None)
        try:
            if len({part.shape for part in parts.values()}) > 1:
                raise ValueError("its values and indices differ in shape")
            if entry.layout == "uniform":
                batch, time = next(iter(parts.values())).shape[:2]
                lengths = np.broadcast_to(time, batch)
                if not time:
                    raise ValueError("its sequences are empty")
            if lengths is not None and _LEADING_AXES[entry.layout] == 2:
                parts = {key: _without_padding(part, lengths) for key, part in parts.items()}
            rows: Array | SparseRows
            if entry.encoding == "sparse":
                rows = _sparse_rows(parts["indices"], parts["values"], entry.size or _UNKNOWN_WIDTH)
            elif entry.encoding == "ids":  # Plain integers could happen to have the shape of a sample.
                rows = SparseRows.one_hot(parts["indices"], entry.size or _UNKNOWN_WIDTH)
            else:
                rows = parts["values"]
            return rows if lengths is None else PackedValue(rows, lengths)
        except ValueError as error:
            raise RefusalError(f"input {entry.name!r}: {error}") from None


def _axis(entry: Entry) -> str | None:
    return entry.axis if entry.layout == "frames" else None


def _specs(entries: Iterable[Entry], batch_size: int | None) -> Iterator[TensorSpec]:
    for entry in entries:
        leading = (None if entry.layout == "packed" else batch_size, entry.sequence_length)[
            : _LEADING_AXES[entry.layout]
        ]
        sample = {"dense": entry.shape, "sparse": (None,), "ids": ()}[entry.encoding]
        for key, name in entry.tensors.items():
            shape = (batch_size,) if key == "lengths" else (*leading, *sample)
            yield TensorSpec(name, entry.dtype if key == "values" else "int64", shape)


def _without_padding(padded: Array, lengths: Array) -> Array:
    return unpad(padded, PackedValue.from_padded(padded, lengths).lengths)


def _sparse_rows(indices: Array, values: Array, width: int) -> SparseRows:
    used = values != 0
    return SparseRows(used.sum(axis=-1).reshape(-1), indices[used], values[used], width)


def _tensors(entry: Entry, value: Any, start: int, stop: int) -> Tensors:
    """Part of an output, padded to its own longest sequence so that its shape tells nothing of the other parts."""
    if not isinstance(value, PackedValue):
        return {entry.tensors["values"]: value[start:stop]}
    frames, lengths = value.frames_of(start, stop), np.array(value.lengths[start:stop])
    parts = {"values": pad(frames, lengths) if _LEADING_AXES[entry.layout] == 2 else frames, "lengths": lengths}
    return {name: parts[key] for key, name in entry.tensors.items()}
