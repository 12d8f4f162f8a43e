"""A shortcut for a batch of one sparse sample or one-hot sequence, where preparing the call takes much of its time."""

from __future__ import annotations

from typing import Any

import numpy as np

from cntk2onnx_runtime.signature import Entry
from cntk2onnx_runtime.sparse import Array, SparseRows
from cntk2onnx_runtime.values import PackedValue

_MAX_ENTRIES = 128
"""Up to this size Python's lists are quicker than NumPy, whose code each model run evicts from the CPU's cache."""
_INT64 = np.dtype(np.int64)
_COUNTING = list(range(_MAX_ENTRIES + 1))
_LENGTHS = list(np.broadcast_to(np.array(_COUNTING, _INT64)[:, None], (len(_COUNTING), 1)))
"""The lengths tensor for one sequence of each length. They are read-only, so that all calls can share them."""


class LoneMatrix:
    """Feeds a small CSR matrix that needs no padding, because it has one row, or one entry in each row.

    It gives exactly what `Input` would. It declines everything else, faults included, and `Input` then deals with it.
    """

    def __init__(self, entry: Entry) -> None:
        self._names, self._width, self._dtype = entry.tensors, [entry.size], np.dtype(entry.dtype)
        self._padded = entry.layout in ("sequence", "uniform")
        self._bare, self._listed = entry.layout in ("batch", "frames"), entry.layout not in ("static", "batch")

    def encode(self, value: Any, tensors: dict[str, Any]) -> tuple[int, Array | None] | None:
        listed = self._listed and type(value) is list and len(value) == 1
        matrix = value[0] if listed else value
        if type(matrix) is PackedValue and not listed:
            matrix, listed = matrix.held()[0], self._listed
            if not (listed and type(matrix) is SparseRows and len(value.dynamic_axes) == 2 and len(value) == 1):
                return None
        elif not (listed or self._bare) or getattr(matrix, "format", None) != "csr":
            return None
        columns, values, (rows, *width) = matrix.indices, matrix.data, matrix.shape
        entries = len(columns)
        if not 0 < entries <= _MAX_ENTRIES or width != self._width or values.dtype != self._dtype:
            return None
        if matrix.indptr.tolist() != ([0, entries] if rows == 1 else _COUNTING[: entries + 1]):
            return None
        ordered = sorted(columns.tolist())
        if ordered[0] < 0 or ordered[-1] >= width[0]:
            return None

        names, shape = self._names, (1, rows, -1) if self._padded else (rows, -1)
        tensors[names["indices"]] = columns.astype(_INT64).reshape(shape)
        tensors[names["values"]] = values.reshape(shape)
        lengths = _LENGTHS[rows] if listed else None
        if "lengths" in names:
            tensors[names["lengths"]] = lengths
        return rows, lengths
