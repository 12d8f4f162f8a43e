"""Inputs for a model when there is no data."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from cntk2onnx_runtime.grouping import has_uniform_layout
from cntk2onnx_runtime.independence import given_by_caller
from cntk2onnx_runtime.signature import Entry, Signature
from cntk2onnx_runtime.sparse import Array
from cntk2onnx_runtime.values import PackedValue


@dataclass(frozen=True)
class _Attempt:
    lengths: tuple[int, ...]
    free_size: int
    low: float
    high: float


_ATTEMPTS = (
    _Attempt((5, 1, 3), 32, 0.05, 0.95),  # Such values are valid as an index (0), a weight or a probability.
    _Attempt((9, 12, 10), 64, 1.0, 1.0),  # Long enough for slices and windows, and valid as a length or a flag.
    _Attempt((40, 33, 35), 224, 0.05, 0.95),
)


def made_up_batches(signature: Signature) -> Iterator[tuple[dict[str, Array | PackedValue], int]]:
    """Batches to try in turn, with their sizes. The signature does not say which of them suits the model."""
    for attempt in _ATTEMPTS:
        rng = np.random.default_rng(0)
        lengths = np.resize(attempt.lengths, signature.batch_size or len(attempt.lengths))
        if has_uniform_layout(signature):
            lengths = np.full_like(lengths, lengths[0])  # Otherwise the batch would not run as one call.
        feed = {entry.name: _made_up(entry, lengths, attempt, rng) for entry in given_by_caller(signature.inputs)}
        yield feed, len(lengths)


def _made_up(entry: Entry, lengths: Array, attempt: _Attempt, rng: np.random.Generator) -> Array | PackedValue:
    has_time = entry.dynamic_rank == 2
    if entry.layout == "frames":  # Each frame is a sample of its own, and may be a large image.
        lengths = np.ones_like(lengths)
    elif entry.sequence_length:
        lengths = np.full_like(lengths, entry.sequence_length)
    rows = () if entry.layout == "static" else (int(lengths.sum()) if has_time else len(lengths),)
    shape = (*rows, *(attempt.free_size if size is None else size for size in entry.shape))
    if entry.encoding == "dense":
        array = rng.uniform(attempt.low, attempt.high, shape)
    else:
        array = np.zeros(shape, entry.dtype)
        samples = array.reshape(*rows or (1,), -1)
        samples[np.arange(len(samples)), rng.integers(samples.shape[1], size=len(samples))] = 1
    array = array.astype(entry.dtype)
    return PackedValue(array, lengths) if has_time else array
