"""Values as a reference holds them, and their way into and out of a Session."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from cntk2onnx_runtime import Entry, PackedValue, Session
from cntk2onnx_runtime.independence import given_by_caller
from cntk2onnx_runtime.sparse import Array
from cntk2onnx_runtime.values import pad, to_array


@dataclass(frozen=True)
class RecordedValue:
    """A dense array. With `lengths`, it holds the frames of sequences end to end."""

    array: Array
    lengths: Array | None = None
    dirty_padding: bool = False
    """Whether it came padded with something other than zeros."""

    @staticmethod
    def of(result: Any) -> RecordedValue:
        """From what a Session returns or a data file holds."""
        if not isinstance(result, PackedValue):
            return RecordedValue(to_array(result))
        frames, padded = to_array(result.frames_of(0, len(result))), result.held()[1]
        dirty = padded is not None and np.count_nonzero(padded) > np.count_nonzero(frames)
        return RecordedValue(frames, result.lengths, bool(dirty))

    @property
    def count(self) -> int:
        """The number of its sequences, or else of its samples."""
        return len(np.atleast_1d(self.array) if self.lengths is None else self.lengths)

    def take(self, samples: Array) -> RecordedValue:
        """The samples or sequences at these positions."""
        if self.lengths is None:
            return RecordedValue(self.array[samples])
        sequences = np.split(self.array, self.lengths.cumsum())
        return RecordedValue(np.concatenate([sequences[i] for i in samples]), self.lengths[samples])

    def as_input(self, entry: Entry, padding: float = np.nan) -> Any:
        """Padding is NaN by default, so that a model which reads it cannot pass."""
        if self.lengths is None:
            return self.array
        if entry.layout != "sequence" or entry.encoding != "dense" or self.array.dtype.kind != "f":
            return PackedValue(self.array, self.lengths)
        padded = pad(self.array, self.lengths).copy()
        padded[np.arange(padded.shape[1]) >= self.lengths[:, None]] = padding
        return PackedValue.from_padded(padded, self.lengths)


def with_role(entries: tuple[Entry, ...], *roles: str) -> list[Entry]:
    return [entry for entry in entries if entry.role in roles]


def fed_inputs(session: Session) -> list[Entry]:
    return given_by_caller(session.signature.inputs)


def run_afresh(session: Session, feed: Mapping[str, RecordedValue]) -> dict[str, RecordedValue]:
    """One call from the state that the model was saved with. Inputs and results are keyed by their entries' names."""
    session.restore_state({})
    results = session.run({entry.name: feed[entry.name].as_input(entry) for entry in fed_inputs(session)})
    return {name: RecordedValue.of(result) for name, result in results.items()}
