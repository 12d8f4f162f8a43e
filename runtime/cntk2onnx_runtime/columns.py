"""Arrow columns to and from the values of a Session, with no Python loop over their rows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cntk2onnx_runtime.errors import InputError
from cntk2onnx_runtime.readings import can_be_ids, holds_ids
from cntk2onnx_runtime.signature import Entry
from cntk2onnx_runtime.sparse import Array, SparseRows, offsets
from cntk2onnx_runtime.values import PackedValue


@dataclass(frozen=True)
class InputColumn:
    """A column that feeds an input. Its type alone decides how it is read, so every partition reads it alike."""

    name: str
    entry: Entry
    holds_sequences: bool
    holds_ids: bool = False

    @staticmethod
    def of(name: str, column_type: pa.DataType, entry: Entry) -> InputColumn:
        depth, leaf = 0, column_type
        while pa.types.is_list(leaf):
            depth, leaf = depth + 1, leaf.value_type
        # The rows are one dynamic axis. What the sizes leave in doubt is refused in `check`.
        if pa.types.is_integer(leaf) and can_be_ids(entry, depth + (entry.layout != "static"), np.dtype(np.int64)):
            if depth or not entry.keeps_sequences:
                return InputColumn(name, entry, holds_sequences=depth > 0, holds_ids=True)
            sample_depths = set()
        elif _is_vector(leaf):
            sample_depths = {0}
        elif pa.types.is_integer(leaf) or pa.types.is_floating(leaf) or pa.types.is_boolean(leaf):
            # A sample is nested like its shape, or flat, or a lone number.
            sample_depths = {len(entry.shape), *([1] if entry.size else []), *([0] if entry.size == 1 else [])}
            sample_depths -= set() if entry.shape else {1}
        else:
            sample_depths = set()
        if not entry.keeps_sequences and depth in sample_depths:
            return InputColumn(name, entry, False)
        if entry.dynamic_rank == 2 and depth - 1 in sample_depths:
            return InputColumn(name, entry, True)
        wanted = "a sequence of samples" if entry.keeps_sequences else "a sample"
        raise InputError(
            f"column {name!r} has the type {column_type}, but input {entry.name!r} takes {wanted} of shape "
            f"{entry.shape}{'' if entry.encoding == 'dense' else ', or a token id in place of each sample'}"
        )

    def check(self, column: pa.Array) -> None:
        """Refuses ids that could be samples as well. The more rows it sees, the sooner one of them ends the doubt."""
        if self.holds_ids and self.holds_sequences and len(column):
            with self._naming():
                items, lengths = _unnest(column)
                if lengths.min() == lengths.max():
                    ids = _numbers(items)
                    holds_ids(self.entry, (len(column), int(lengths[0])), ids.dtype, lambda: [ids], known_axes=1)

    def read(self, column: pa.Array) -> Any:
        with self._naming():
            if not self.holds_sequences:
                samples = self._samples(column)
                return samples if self.entry.layout != "static" or isinstance(samples, SparseRows) else samples[0]
            frames, lengths = _unnest(column)
            if not lengths.all():
                raise ValueError("a sequence is empty; filter such rows out, or make them null")
            return PackedValue(self._samples(frames), lengths)

    @contextmanager
    def _naming(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise InputError(f"column {self.name!r}, for input {self.entry.name!r}: {error}") from None

    def _samples(self, column: pa.Array) -> Array | SparseRows:
        entry, count = self.entry, len(column)
        if _is_vector(column.type):
            return _vectors(column, entry)
        if self.holds_ids:
            return SparseRows.one_hot(_numbers(column), entry.size or 0)
        shape = []
        while pa.types.is_list(column.type):
            column, sizes = _unnest(column)
            if len(distinct := np.unique(sizes)) != 1:
                raise ValueError(f"the samples differ in size: {np.array2string(distinct, threshold=8)}")
            shape.append(int(distinct[0]))
        numbers = _numbers(column)
        if entry.encoding != "dense":
            numbers = numbers.astype(entry.dtype, copy=False)  # So that the session cannot take them for ids.
        if len(shape) <= 1 and math.prod(shape) == entry.size:
            return numbers.reshape(count, *(size or 0 for size in entry.shape))
        if not entry.fits(tuple(shape)):
            raise ValueError(f"a sample has shape {tuple(shape)}, not {entry.shape}")
        return numbers.reshape(count, *shape)


@dataclass(frozen=True)
class OutputColumn:
    name: str
    entry: Entry
    holds_sequences: bool

    @property
    def type(self) -> pa.DataType:
        nested = pa.from_numpy_dtype(self._dtype)
        for _ in range(len(self.entry.shape) + self.holds_sequences):
            nested = pa.list_(nested)
        return nested

    def write(self, value: Any) -> pa.Array:
        if self.holds_sequences:
            return _nest(self._samples(value.frames_of(0, len(value))), value.lengths)
        return self._samples(value[None] if self.entry.layout == "static" else value)

    @property
    def _dtype(self) -> np.dtype[Any]:
        return np.promote_types(self.entry.dtype, np.float32)  # Spark has no float16.

    def _samples(self, samples: Array) -> pa.Array:
        column = pa.array(samples.astype(self._dtype, copy=False).ravel())
        for axis in reversed(range(1, samples.ndim)):
            column = _nest(column, np.full(math.prod(samples.shape[:axis]), samples.shape[axis]))
        return column


def _is_vector(column_type: pa.DataType) -> bool:
    return bool(pa.types.is_struct(column_type)) and {"indices", "values"} <= {field.name for field in column_type}


def _vectors(column: pa.StructArray, entry: Entry) -> SparseRows:
    """As Spark ML stores them: a vector without indices is dense."""
    if entry.size is None:
        raise ValueError("a vector does not tell the size of a free dimension")
    fields = dict(zip((field.name for field in column.type), column.flatten(), strict=True))
    values, counts = _unnest(fields["values"])
    dense = _numbers(fields["indices"].is_null())
    stated = _numbers(fields["size"].drop_null()) if "size" in fields else counts[:0]
    if len(wrong := np.setdiff1d(np.concatenate([counts[dense], stated]), entry.size)):
        raise ValueError(f"a vector has size {wrong[0]}, not {entry.size}")
    given, given_counts = _unnest(fields["indices"].drop_null())
    if not pa.types.is_integer(given.type) or (given_counts != counts[~dense]).any():
        raise ValueError("a vector needs one integer index for each of its values")
    indices = np.arange(len(values)) - np.repeat(offsets(counts)[:-1], counts)
    indices[np.repeat(~dense, counts)] = _numbers(given)
    return SparseRows(counts, indices, _numbers(values), entry.size)


def _unnest(column: pa.Array) -> tuple[pa.Array, Array]:
    """The items of all the lists end to end, and how many each has."""
    return column.flatten(), _numbers(pc.list_value_length(column)).astype(np.int64)


def _nest(items: pa.Array, counts: Array) -> pa.Array:
    return pa.ListArray.from_arrays(pa.array(offsets(counts), pa.int32()), items)


def _numbers(column: pa.Array) -> Array:
    if column.null_count:  # Arrow would turn it into NaN.
        raise ValueError("a value has a null inside")
    return np.asarray(column.to_numpy(zero_copy_only=False))
