"""A shortcut for a batch of one sparse sample or one-hot sequence, whose call is so short that every step shows."""

from __future__ import annotations

from typing import Any

import numpy as np

from cntk2onnx_runtime.signature import Entry
from cntk2onnx_runtime.sparse import Array

_MAX_ENTRIES = 128
"""Up to here, Python's lists are quicker than NumPy's functions, which the last call has pushed out of the cache."""


class LoneMatrix:
    """Feeds a small CSR matrix that is a table already: it has one row, or one entry in each.

    It gives exactly what `Input` would. It declines everything else, faults included, and `Input` then deals with it.
    """

    def __init__(self, entry: Entry) -> None:
        self._names, self._width, self._dtype = entry.tensors, entry.size, np.dtype(entry.dtype)
        self._padded = entry.layout == "sequence"
        self._bare, self._listed = entry.layout in ("batch", "frames"), entry.layout not in ("static", "batch")

    def encode(self, value: Any, tensors: dict[str, Any]) -> tuple[int, Array | None] | None:
        listed = self._listed and type(value) is list and len(value) == 1
        matrix = value[0] if listed else value
        if not (listed or self._bare) or getattr(matrix, "format", None) != "csr":
            return None
        indices, values, pointers = matrix.indices, matrix.data, matrix.indptr
        rows, entries = len(pointers) - 1, len(indices)
        if not 0 < entries <= _MAX_ENTRIES or matrix.shape != (rows, self._width) or values.dtype != self._dtype:
            return None
        if pointers.tolist() != ([0, entries] if rows == 1 else list(range(entries + 1))):
            return None
        columns = sorted(indices.tolist())
        if columns[0] < 0 or columns[-1] >= self._width:
            return None

        names, shape = self._names, (1, rows, -1) if self._padded else (rows, -1)
        tensors[names["indices"]] = indices.astype(np.int64).reshape(shape)
        tensors[names["values"]] = values.reshape(shape)
        lengths = np.array([rows], np.int64) if listed else None
        if "lengths" in names:
            tensors[names["lengths"]] = lengths
        return rows, lengths
