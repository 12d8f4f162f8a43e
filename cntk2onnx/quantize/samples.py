"""The data that quantization calibrates on, and on which it compares the two models."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from cntk2onnx.errors import Error
from cntk2onnx.quantize.report import Drift
from cntk2onnx_runtime import InputError, OrtBackend, RunError, Session
from cntk2onnx_runtime.data import Batch, match_streams, open_data
from cntk2onnx_runtime.independence import given_by_caller
from cntk2onnx_runtime.made_up import made_up_batches

MAX_SAMPLES = 1024
"""No more of the data is read. Ranges hardly grow after that, and time and memory stay bounded."""
_BATCH_SIZE = 8  # Calibration may hold all of a batch's activations at once.


class TappedBackend(OrtBackend):
    """Keeps the tensors of the last call, which is the form in which calibration takes its data."""

    def run(self, tensors: Mapping[str, Any], resident: Collection[str] = ()) -> dict[str, Any]:
        self.tensors = tensors
        if not all(np.isfinite(tensor).all() for tensor in tensors.values()):
            raise InputError("the data holds NaN or infinity, which cannot be calibrated on or compared")
        return super().run(tensors, resident)


@dataclass(frozen=True)
class Samples:
    path: Path
    streams: Mapping[str, str]
    session: Session

    def results(self) -> Iterator[tuple[Batch, dict[str, Any]]]:
        """The first batches of the file, each with the session's outputs."""
        if self.path.exists() and not self.path.is_file():
            raise Error(f"{self.path} is not a regular file, which calibration needs in order to read it twice")
        signature = self.session.signature
        inputs, size = given_by_caller(signature.inputs), signature.batch_size or _BATCH_SIZE
        self.session.restore_state({})
        empty = True
        with open_data(self.path) as file:
            batches = file.read(inputs, match_streams(file, inputs, self.streams), size)
            for batch in islice(batches, max(MAX_SAMPLES // size, 1)):
                if signature.batch_size not in (None, len(batch)):
                    break
                try:
                    outputs = self.session.run(batch.values)
                except (InputError, RunError) as error:
                    raise Error(f"{self.path}, in sequences {batch.ids[0]} to {batch.ids[-1]}: {error}") from None
                empty = False
                yield batch, outputs
        if empty:
            raise Error(f"{self.path} has too few samples: calibration needs at least {signature.batch_size or 1}")


def compare(exact: Session, rounded: Session, data: Samples | None) -> tuple[dict[str, Drift], int | None]:
    drifts: defaultdict[str, Drift] = defaultdict(Drift)

    def add(feed: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
        for name, value in rounded.run(feed).items():
            drifts[name].add(outputs[name], value)

    if data:
        samples = 0
        for batch, outputs in data.results():
            add(batch.values, outputs)
            samples += len(batch)
        return dict(drifts), samples
    for feed, _ in made_up_batches(exact.signature):
        try:
            outputs = exact.run(feed)
        except (InputError, RunError):
            continue
        add(feed, outputs)
        break
    return dict(drifts), None
