"""A minibatch source together with the inputs that its streams feed."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from cntk import io
from cntk2onnx.errors import Error


@dataclass(frozen=True)
class MappedSource:
    source: Any
    streams: Mapping[Any, Any]
    """The stream for each input."""

    def like(self, training: MappedSource) -> MappedSource:
        """A source of test data that has no mapping of its own uses that of the training data."""
        return self if self.streams else replace(self, streams=training.streams)

    def limit(self, max_samples: int | None, purpose: str) -> int:
        if max_samples is not None and max_samples < sys.maxsize:
            return max_samples
        if self.source.is_infinite():
            raise Error(
                f"{purpose} minibatch source must have a limited number of samples or sweeps: "
                "give it max_samples or max_sweeps"
            )
        return sys.maxsize

    def next(self, size: int, processes: int = 1, rank: int = 0) -> dict[Any, Any]:
        """This process's part of a minibatch, by input. It is empty once the data has ended."""
        data = self.source.get_next_minibatch(size, processes, rank) if size > 0 else {}
        by_name = {stream.name: part for stream, part in data.items()}
        if missing := [stream.name for stream in self.streams.values() if data and stream.name not in by_name]:
            raise Error(f"the minibatch source has no stream {missing[0]!r}")
        return {x: by_name[stream.name] for x, stream in self.streams.items()} if data else {}

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Afterwards the source is where it was before."""
        state = self.source.get_checkpoint_state()
        yield
        self.source.restore_from_checkpoint(state)


def is_source(given: Any) -> bool:
    return isinstance(given, io.MinibatchSource | io.UserMinibatchSource)


def _parts(data: Any, criterion: Any) -> Sequence[Any]:
    """The data for each argument. A list that has not one item for each is the sequences of a lone argument."""
    is_split = isinstance(data, tuple) or (isinstance(data, list) and len(data) == len(criterion.arguments))
    return data if is_split else (data,)


def count_of(data: Any, criterion: Any) -> int:
    """The number of samples or sequences for the first argument."""
    first = _parts(data, criterion)[0]
    return int(first.shape[0]) if hasattr(first, "shape") else len(first)


def feed_of(given: Any, streams: Mapping[Any, Any] | None, criterion: Any, *, repeat: bool) -> MappedSource:
    """From a minibatch source, or from the data for each argument of `criterion`."""
    if is_source(given):
        return MappedSource(given, streams or {})
    if criterion is None or streams is not None:
        raise Error("data in place of a minibatch source needs the criterion, and no model_inputs_to_streams")
    parts, inputs = _parts(given, criterion), criterion.arguments
    if len(parts) != len(inputs):
        raise Error(
            f"the criterion has {len(inputs)} arguments, so its data is a tuple of as many, not of {len(parts)}"
        )
    data = {f"stream_{i}": pair for i, pair in enumerate(zip(parts, inputs, strict=True))}
    source = io.MinibatchSourceFromData(data, max_samples=io.INFINITELY_REPEAT if repeat else io.FULL_DATA_SWEEP)
    return MappedSource(source, {x: source.streams[name] for name, (_, x) in data.items()})
