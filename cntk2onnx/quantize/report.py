"""What quantizing did, and how far it moved the outputs."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from cntk2onnx.core.node import Array
from cntk2onnx_runtime import PackedValue

_KINDS = {
    "Conv": "convolutions",
    "ConvTranspose": "transposed convolutions",
    "MatMul": "matrix products",
    "LSTM": "LSTMs",
    "GRU": "GRUs",
    "RNN": "plain recurrences",
    "Gather": "embedding tables",
}


@dataclass
class Drift:
    """How one output of the quantized model differs from the float model's, over several batches."""

    largest: float = 0.0
    vectors: int = 0
    """The samples or frames that were compared, if each is a vector."""
    other_winner: int = 0
    """Of those, how many have their maximum in another place."""
    other_sizes: int = 0
    """Batches that could not be compared, as when a decoder stops at another step."""
    _squared_error: float = 0.0
    _squared_size: float = 0.0

    @property
    def relative(self) -> float:
        """The norm of the difference over the norm of the float result."""
        if not self._squared_size:
            return math.inf if self._squared_error else 0.0
        return math.sqrt(self._squared_error / self._squared_size)

    def add(self, exact: Any, rounded: Any) -> None:
        """Takes results as a Session gives them."""
        a, b = _frames(exact), _frames(rounded)
        if a.shape != b.shape or (isinstance(exact, PackedValue) and (exact.lengths != rounded.lengths).any()):
            self.other_sizes += 1
            return
        finite = np.isfinite(a)
        wanted, found = a[finite].astype(np.float64), b[finite]
        error = np.where(np.isfinite(found), np.abs(found - wanted), np.inf)
        self.largest = max(self.largest, float(error.max(initial=0)))
        self._squared_error += float(error @ error)
        self._squared_size += float(wanted @ wanted)
        if a.ndim == 2 and a.shape[1] > 1:
            self.vectors += len(a)
            self.other_winner += int((a.argmax(1) != b.argmax(1)).sum())

    def __str__(self) -> str:
        parts = []
        if self._squared_size or not self.other_sizes:
            parts.append(f"{self.relative:.2%} in norm, {self.largest:.2g} at most")
        if self.vectors:
            parts.append(f"the argmax changed in {self.other_winner} of {self.vectors}")
        if self.other_sizes:
            parts.append(f"batches with results of other sizes: {self.other_sizes}")
        return "; ".join(parts)


def _frames(result: Any) -> Array:
    return np.asarray(result.frames_of(0, len(result)) if isinstance(result, PackedValue) else result)


@dataclass(frozen=True)
class Report:
    layers: Mapping[str, int]
    """How many were quantized, by their ONNX op type in the float model."""
    warnings: list[str]
    """What stayed in float, and why."""
    drifts: Mapping[str, Drift]
    """By output name. It is empty if nothing changed, or if made-up data does not suit the model."""
    samples: int | None
    """How many of the user's samples or sequences were compared. None stands for made-up data."""
    precision: str

    def lines(self) -> list[str]:
        if not self.layers:
            return self.warnings
        layers = ", ".join(f"{kind} ({self.layers[key]})" for key, kind in _KINDS.items() if key in self.layers)
        if not self.drifts:
            heading = "The outputs were not compared: made-up data does not suit the model. Give --calibrate DATA."
        elif self.samples is None:
            heading = "How far the outputs moved on made-up data (--calibrate DATA measures it on yours):"
        else:
            heading = f"How far the outputs moved on the first {self.samples} samples or sequences of the data:"
        return [
            f"In {self.precision}: {layers}",
            *self.warnings,
            heading,
            *(f"  {k}: {v}" for k, v in self.drifts.items()),
        ]
