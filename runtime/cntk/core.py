"""`Value`: a batch of data that is not plain arrays."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from cntk.variables import ShapeLike, as_dtype, as_shape
from cntk2onnx.errors import Error
from cntk2onnx_runtime import PackedValue
from cntk2onnx_runtime.sparse import SparseRows
from cntk2onnx_runtime.values import to_array


class Value:
    """Holds anything that `eval` takes for one input."""

    ONE_HOT_SKIP = 2**64 - 1
    """An index that gives a row of zeros."""

    def __init__(self, batch: Any, seq_starts: Any = None, device: object = None) -> None:
        if seq_starts is not None and not all(seq_starts):
            raise Error("eval cannot continue sequences; convert with streaming=True and use Session.stream()")
        self.batch = batch

    @staticmethod
    def create(var: object, data: Any, seq_starts: Any = None, device: object = None, read_only: bool = False) -> Value:
        return Value(data, seq_starts)

    @staticmethod
    def one_hot(batch: Any, num_classes: ShapeLike, dtype: DTypeLike | None = None, device: object = None) -> Value:
        """Sparse one-hot rows, from a list of indices for each sequence or one index for each sample."""
        width = as_shape(num_classes)[-1]
        sequences = [list(np.ravel(np.asarray(each, object))) for each in batch]
        indices = [index for sequence in sequences for index in sequence]
        kept = [index for index in indices if index != Value.ONE_HOT_SKIP]
        if wrong := [index for index in kept if not 0 <= index < width or index != math.floor(index)]:
            raise Error(f"a one-hot index is a whole number from 0 to {width - 1}, not {wrong[0]}")
        counts = np.array([index != Value.ONE_HOT_SKIP for index in indices], np.int64)
        rows = SparseRows(counts, np.array(kept, np.int64), np.ones(len(kept), as_dtype(dtype)), width)
        return Value(PackedValue(rows, [len(sequence) for sequence in sequences]))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.asarray().shape

    def asarray(self) -> NDArray[Any]:
        """One dense array. Sequences are padded with zeros."""
        return self.batch.data if isinstance(self.batch, PackedValue) else to_array(self.batch)

    def as_sequences(self, variable: object = None) -> list[NDArray[Any]]:
        return [to_array(sequence) for sequence in self.batch]
