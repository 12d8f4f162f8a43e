"""Cuts a recorded batch into the calls that a file takes, where its batch size or its sequence lengths are not free."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from cntk2onnx_conformance.cases import Case, Feed
from cntk2onnx_conformance.values import RecordedValue, with_role
from cntk2onnx_runtime import DataError, Entry, Signature
from cntk2onnx_runtime.grouping import chunk_length
from cntk2onnx_runtime.independence import given_by_caller
from cntk2onnx_runtime.sparse import Array


@dataclass(frozen=True)
class CaseCall:
    feed: Feed
    signature: Signature
    samples: Array | None = None
    """Which of the batch's samples or sequences it takes. None is the batch as it was recorded."""

    def inputs(self) -> dict[str, RecordedValue]:
        entries = given_by_caller(self.signature.inputs)
        values = self.feed.inputs(entries)
        return {entry.name: self._part(entry, values[entry.name]) for entry in entries}

    def expected(self, entry: Entry, key: str) -> RecordedValue:
        return self._part(entry, self.feed.value(key))

    def _part(self, entry: Entry, value: RecordedValue) -> RecordedValue:
        if self.samples is None or entry.layout == "static":
            return value
        value = _as_samples(value, self.signature)
        if self.samples.max() >= value.count:
            raise DataError(f"{self.feed.case.folder}: the values of batch {self.feed.index} differ in their number")
        return value.take(self.samples)


def calls(case: Case, signature: Signature) -> Iterator[CaseCall]:
    """A sequence of another length than the file was fixed to is left out, but some must remain."""
    found = False
    for feed in case.feeds():
        for samples in _selections(feed, signature):
            found = True
            yield CaseCall(feed, signature, samples)
    if not found:
        raise DataError("the case has no batch or sequence of a size that the file takes")


def _selections(feed: Feed, signature: Signature) -> list[Array | None]:
    entries = [entry for entry in given_by_caller(signature.inputs) if entry.layout != "static"]
    values = [_as_samples(value, signature) for value in feed.inputs(entries).values()]
    if len({value.count for value in values}) != 1:
        return [None]
    count = values[0].count
    limited = [
        (entry.sequence_length, value.lengths)
        for entry, value in zip(entries, values, strict=True)
        if (entry.layout == "uniform" or entry.sequence_length) and value.lengths is not None
    ]
    chunk = chunk_length(signature)
    by_lengths: dict[tuple[int, ...], list[int]] = {}
    for sample in range(count):
        if all(
            lengths[sample] % chunk == 0 if chunk else fixed in (None, lengths[sample]) for fixed, lengths in limited
        ):
            by_lengths.setdefault(tuple(lengths[sample] for _, lengths in limited), []).append(sample)
    if list(map(len, by_lengths.values())) == [count] and signature.batch_size in (None, count):
        return [None]
    sums_samples = any(entry.layout == "static" for entry in with_role(signature.outputs, "gradient"))
    if signature.mixes_batch or sums_samples:
        return []
    # A call that is short of a fixed batch size repeats its samples.
    return [
        np.resize(group[start : start + size], size)
        for group in by_lengths.values()
        for size in [signature.batch_size or len(group)]
        for start in range(0, len(group), size)
    ]


def _as_samples(value: RecordedValue, signature: Signature) -> RecordedValue:
    """Where each frame is a row, a fixed batch size counts frames."""
    layouts = {entry.layout for entry in given_by_caller(signature.inputs + signature.outputs)}
    counts_frames = signature.batch_size and layouts <= {"frames", "static"}
    return RecordedValue(value.array) if counts_frames else value
