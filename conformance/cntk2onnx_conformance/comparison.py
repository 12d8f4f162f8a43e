"""How far a computed value is from its reference."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from cntk2onnx_conformance.values import RecordedValue
from cntk2onnx_runtime.sparse import Array

Kind = Literal["output", "gradient", "node"]
Verdict = Literal["ok", "mismatch", "skipped", "error"]

DEFAULT_RTOL = {"float16": 1e-2, "float32": 1e-4, "float64": 1e-6}
DECADES = range(-6, 7)
"""Errors are counted by the power of ten of their share of the tolerance, within this range."""


@dataclass(frozen=True)
class Tolerance:
    """A number passes if it is within `atol + rtol * |expected|`. None stands for the default."""

    rtol: float | None = None
    atol: float | None = None
    default_rtol: float = 0.0
    reference_atol: float = 0.0
    reference_rtol: float = 0.0

    def for_reference(self, dtypes: Iterable[str], rtol: float = 0.0, atol: float = 0.0) -> Tolerance:
        """The default follows the coarsest of `dtypes`, unless the reference says it is less exact than that."""
        default = max(DEFAULT_RTOL.get(dtype, 0.0) for dtype in dtypes)
        return replace(self, default_rtol=default, reference_rtol=rtol, reference_atol=atol)

    def bounds(self, expected: Array) -> tuple[float, float]:
        """(rtol, atol). Rounding errors grow with a tensor's largest values, also where others cancel to zero."""
        scale = min(max(float(_finite_size(expected).max(initial=0)), 0.1), 1e3)
        base = self.default_rtol if self.rtol is None else self.rtol
        rtol = max(base, self.reference_rtol) if self.rtol is None else base
        return rtol, max(base * scale, self.reference_atol) if self.atol is None else self.atol


def _finite_size(array: Array) -> Array:
    return np.where(np.isfinite(array), np.abs(array), 0)


@dataclass
class Row:
    """The errors of one output, gradient or inner node, gathered over all batches."""

    kind: Kind
    id: str
    name: str = ""
    op: str = ""
    operands: tuple[str, ...] = ()
    """For an inner node, the ids of the nodes it reads."""
    has_namesake: bool = False
    """Whether another row has the same name, as the weights of all layers do."""
    skipped: str = ""
    """Why it was not compared."""
    fault: str = ""
    """The first difference."""
    count: int = 0
    wrong: int = 0
    absolute: float = 0.0
    relative: float = 0.0
    shares: list[Array] = field(default_factory=list)
    """For each batch, the largest share of the tolerance that each sample or frame uses."""
    histogram: Array = field(default_factory=lambda: np.zeros(len(DECADES) - 1, np.int64))

    @property
    def label(self) -> str:
        return f"{self.name} ({self.id})" if self.has_namesake else self.name or self.id

    @property
    def verdict(self) -> Verdict:
        return "skipped" if self.skipped else "mismatch" if self.fault else "ok"

    @property
    def worst(self) -> float:
        """The largest share of the tolerance; above 1 is a mismatch."""
        return max((float(shares.max(initial=0)) for shares in self.shares), default=0.0)

    def add(
        self, computed: RecordedValue, expected: RecordedValue, tolerance: Tolerance, batch: int | None = None
    ) -> None:
        place = f"batch {len(self.shares) if batch is None else batch}"
        if fault := _difference_in_form(computed, expected):
            self.fault = self.fault or f"{place}: {fault}"
            self.absolute = self.relative = np.inf
            self.shares.append(np.array([np.inf]))
            return
        ours, theirs = (np.atleast_1d(value.array).astype(np.float64) for value in (computed, expected))
        rtol, atol = tolerance.bounds(theirs)
        with np.errstate(all="ignore"):
            same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
            error = np.where(same, 0, np.nan_to_num(np.abs(ours - theirs), nan=np.inf, posinf=np.inf))
            share = np.where(same, 0, error / (atol + rtol * _finite_size(theirs)))
            relative = np.where(np.isinf(error), np.inf, np.where(same | (theirs == 0), 0, error / np.abs(theirs)))
            decades = np.clip(np.ceil(np.log10(share)) - 1, DECADES[0], DECADES[-2])
        wrong = share > 1
        if wrong.any() and not self.fault:
            index = np.unravel_index(wrong.argmax(), wrong.shape)
            self.fault = f"{place}, at {[int(i) for i in index]}: {ours[index]:.7g}, expected {theirs[index]:.7g}"
        self.count += share.size
        self.wrong += int(wrong.sum())
        self.absolute = max(self.absolute, float(error.max(initial=0)))
        self.relative = max(self.relative, float(relative.max(initial=0)))
        self.shares.append(share.max(axis=tuple(range(1, share.ndim)), initial=0))
        self.histogram += np.histogram(decades, DECADES)[0]


def tell_apart(rows: Sequence[Row]) -> None:
    counts = Counter(row.name for row in rows)
    for row in rows:
        row.has_namesake = row.name not in ("", row.id) and counts[row.name] > 1


def _difference_in_form(computed: RecordedValue, expected: RecordedValue) -> str:
    ours, theirs = computed.lengths, expected.lengths
    if ours is not None and theirs is not None and not np.array_equal(ours, theirs):
        return f"lengths {np.array2string(ours, threshold=16)}, expected {np.array2string(theirs, threshold=16)}"
    if computed.array.shape != expected.array.shape:
        return f"shape {computed.array.shape}, expected {expected.array.shape}"
    if computed.array.dtype != expected.array.dtype:
        return f"type {computed.array.dtype}, expected {expected.array.dtype}"
    return "the padding is not zero" if computed.dirty_padding else ""
