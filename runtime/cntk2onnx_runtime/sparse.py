"""Sparse rows, without SciPy."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]


def is_sparse(value: object) -> bool:
    """Whether this is SparseRows or any SciPy sparse matrix."""
    return hasattr(value, "tocsr")


def largest(numbers: Array) -> int:
    """The maximum, or 0 of none. On the short arrays of one call it is several times as fast as `max`."""
    return numbers.item(numbers.argmax()) if len(numbers) else 0


def offsets(counts: Array) -> Array:
    """Where each run of `counts` items starts, and where the last one ends."""
    result = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=result[1:])
    return result


class SparseRows:
    """A [rows, width] matrix whose row i holds the next `counts[i]` entries of `indices` and `data`.

    It has the attributes of a SciPy CSR matrix that describe one. Entries with the same index add up.
    """

    def __init__(self, counts: Array, indices: Array, data: Array, width: int) -> None:
        self.counts = counts
        self.indices = indices
        self.data = data
        self.shape = (len(counts), width)

    @staticmethod
    def stack(matrices: Sequence[Any]) -> tuple[SparseRows, Array]:
        """The rows of equally wide sparse matrices end to end, and how many rows each matrix has."""
        if len(matrices) == 1:
            rows = SparseRows.of(matrices[0])
            return rows, np.array(rows.shape[:1], np.int64)
        try:
            matrices = [matrix.tocsr() for matrix in matrices]
        except AttributeError:
            raise ValueError("the batch mixes sparse and dense data") from None
        widths = {matrix.shape[-1] for matrix in matrices}
        if len(widths) > 1:
            raise ValueError(f"the sparse matrices have different widths, {sorted(widths)}")
        pointers = [matrix.indptr for matrix in matrices]
        joined = np.concatenate(pointers)
        # Each matrix counts its pointers from 0 again, so a negative difference marks a border and is no row.
        # After a matrix with no entries that difference is 0, which the comparison below notices.
        counts = joined[1:] - joined[:-1]
        counts = counts[counts >= 0]
        if len(counts) != len(joined) - len(pointers):
            counts = np.concatenate([np.diff(each) for each in pointers])
        sizes = np.array([len(each) - 1 for each in pointers], np.int64)
        indices = np.concatenate([matrix.indices for matrix in matrices])
        data = np.concatenate([matrix.data for matrix in matrices])
        return SparseRows(counts, indices, data, widths.pop()), sizes

    @staticmethod
    def of(matrix: Any) -> SparseRows:
        if isinstance(matrix, SparseRows):
            return matrix
        matrix = matrix.tocsr()
        pointers = matrix.indptr
        return SparseRows(pointers[1:] - pointers[:-1], matrix.indices, matrix.data, matrix.shape[-1])

    @staticmethod
    def from_dense(matrix: Array) -> SparseRows:
        rows, columns = np.nonzero(matrix)
        return SparseRows(np.bincount(rows, minlength=len(matrix)), columns, matrix[rows, columns], matrix.shape[1])

    @staticmethod
    def one_hot(ids: ArrayLike, width: int) -> SparseRows:
        """A row for each token id."""
        indices = np.asarray(ids)
        if indices.ndim != 1 or indices.dtype.kind not in "iu":
            raise ValueError(f"token ids are a flat list of integers, not {indices.dtype} of shape {indices.shape}")
        return SparseRows(np.ones(len(indices), np.int64), indices, np.ones(len(indices), np.float32), width)

    @cached_property
    def indptr(self) -> Array:
        return offsets(self.counts)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.data.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> SparseRows:
        start, stop, step = rows.indices(len(self))
        if step != 1:
            raise IndexError("sparse rows are sliced without a step")
        entries = slice(self.indptr[start], self.indptr[stop])
        return SparseRows(self.counts[start:stop], self.indices[entries], self.data[entries], self.shape[1])

    def tocsr(self) -> SparseRows:
        return self

    def copy(self) -> SparseRows:
        return SparseRows(self.counts.copy(), self.indices.copy(), self.data.copy(), self.shape[1])

    def toarray(self) -> Array:
        dense = np.zeros(self.shape, self.dtype)
        np.add.at(dense, (self._row_of_entry(), self.indices), self.data)
        return dense

    def join_rows(self, group: int) -> SparseRows:
        """Every `group` rows laid side by side as one."""
        indices = self.indices + self._row_of_entry() % group * self.shape[1]
        return SparseRows(self.counts.reshape(-1, group).sum(1), indices, self.data, self.shape[1] * group)

    def tables(self) -> tuple[Array, Array]:
        """Indices and values as [rows, k] tables, as the `sparse` encoding has them. Unused slots hold zeros."""
        shape = rows, slots = self.shape[0], largest(self.counts) or 1
        if rows * slots == len(self.indices):  # One-hot rows, or a single row.
            return self.indices.astype(np.int64).reshape(shape), self.data.reshape(shape)
        narrow = np.min_scalar_type(slots)  # Several times as fast to compare.
        used = np.arange(slots, dtype=narrow) < self.counts.astype(narrow)[:, None]
        indices, values = np.zeros(shape, np.int64), np.zeros(shape, self.dtype)
        indices[used], values[used] = self.indices, self.data
        return indices, values

    def _row_of_entry(self) -> Array:
        return np.repeat(np.arange(len(self)), self.counts)
