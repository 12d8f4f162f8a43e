"""Reads .npy and .npz files a few rows at a time. Nothing is ever unpickled."""

from __future__ import annotations

import math
import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import IO, Any, BinaryIO

import numpy as np

from cntk2onnx_runtime.data.batches import Batch
from cntk2onnx_runtime.data.stray_lengths import may_tell_lengths
from cntk2onnx_runtime.errors import DataError, InputError
from cntk2onnx_runtime.readings import Numbers, holds_ids, is_flat_sample, is_padded, is_sample
from cntk2onnx_runtime.signature import Entry
from cntk2onnx_runtime.sparse import Array, SparseRows
from cntk2onnx_runtime.values import PackedValue, as_lengths

NPY_NAME = "array"
"""What the one array of an .npy file is called."""

_LENGTHS_SUFFIXES = (".lengths", "_lengths")
_PIECE_SIZE = 1 << 16


@contextmanager
def _naming(place: str) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except Exception as error:  # On damage, zipfile and numpy raise errors of a dozen unrelated types.
        raise DataError(f"{place} cannot be read: {error}") from error


class _NotNumbers(DataError):
    """An array that is intact, but holds no real numbers."""


class _StoredArray:
    """An array in the .npy format, read from front to back."""

    def __init__(self, file: IO[bytes], size: int, place: str) -> None:
        self._file, self.place = file, place
        with _naming(place):
            npy = np.lib.format
            read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            self.shape, column_major, self.dtype = read_header(file)
        if self.dtype.hasobject:
            raise _NotNumbers(
                f"{place} holds Python objects, which are never unpickled. "
                "Save sequences in an .npz file, end to end as NAME with their lengths as NAME.lengths"
            )
        if self.dtype.kind not in "biuf":
            raise _NotNumbers(f"{place} holds {self.dtype}, not real numbers")
        if min(self.shape, default=1) <= 0:
            raise _NotNumbers(f"{place} is empty: its shape is {self.shape}")
        if math.prod(self.shape) * self.dtype.itemsize > size - file.tell():
            raise DataError(f"{place} is cut short: it has {size} bytes, too few for {self.shape} of {self.dtype}")
        # The rows of a column-major array are scattered over the whole file.
        self._unread = self._next(self.shape[::-1]).T.reshape(-1) if column_major else None

    def read(self, shape: tuple[int, ...]) -> Array:
        if self._unread is None:
            return self._next(shape)
        values, self._unread = np.split(self._unread, [math.prod(shape)])
        return values.reshape(shape)

    def pieces(self) -> Iterator[Array]:
        """All its numbers, flat, a few at a time."""
        size = math.prod(self.shape)
        for start in range(0, size, _PIECE_SIZE):
            yield self.read((min(_PIECE_SIZE, size - start),))

    def _next(self, shape: tuple[int, ...]) -> Array:
        with _naming(self.place):
            return np.frombuffer(self._file.read(math.prod(shape) * self.dtype.itemsize), self.dtype).reshape(shape)


class _Column:
    """One entry's values in a stored array: `count` samples or sequences."""

    def __init__(self, entry: Entry, array: _StoredArray, lengths: Array | None, numbers: Numbers) -> None:
        self._entry, self._array, self._lengths = entry, array, lengths
        self._shape = shape = array.shape
        self._padded = self._ids = False
        if lengths is not None:
            self._padded = is_padded(entry, shape, array.dtype, numbers, lengths)
        else:
            self._ids = holds_ids(entry, shape, array.dtype, numbers)
            leading = len(shape) if self._ids else _dynamic_axes(entry, shape)
            if leading == 0:
                self._shape = (1, *shape)
            elif leading == 2:
                self._lengths, self._padded = np.broadcast_to(shape[1], shape[:1]), True
            elif entry.keeps_sequences:
                self._lengths = np.array(shape[:1])
        self.count = self._shape[0] if self._lengths is None else len(self._lengths)

    @property
    def has_sequences(self) -> bool:
        return self._lengths is not None

    @property
    def dynamic_shape(self) -> tuple[int, ...]:
        """(sequences, time) if the array is padded, and otherwise (samples,)."""
        return self._shape[: 1 + self._padded]

    def read(self, start: int, stop: int) -> Any:
        if self._lengths is None:
            rows = self._rows(stop - start)
            if self._ids:  # A batch of plain integers could happen to have the shape of a sample.
                return SparseRows.one_hot(rows, self._entry.size or 0)
            return rows.astype(self._entry.dtype) if self._entry.encoding != "dense" else rows
        lengths = self._lengths[start:stop]
        if self._padded:
            return PackedValue.from_padded(self._rows(stop - start), lengths)
        return PackedValue(self._rows(int(lengths.sum())), lengths)

    def _rows(self, count: int) -> Array:
        leading = 1 + self._padded
        sample: tuple[Any, ...] = self._shape[leading:]
        if is_flat_sample(self._entry, sample):
            sample = self._entry.shape
        return self._array.read((count, *self._shape[1:leading], *sample))


def _dynamic_axes(entry: Entry, shape: tuple[int, ...]) -> int:
    """How many axes of an array of samples come before the sample's own. What fits nothing fails in the session."""
    if shape and is_sample(entry, shape[1:]):
        return 1
    if not shape or is_sample(entry, shape):
        return 0
    return min(len(shape), entry.dynamic_rank)


class ArrayFile:
    def __init__(self, file: BinaryIO, path: str, zipped: bool) -> None:
        self.path = path
        with _naming(path):
            self._archive = zipfile.ZipFile(file) if zipped else None
        members = self._archive.namelist() if self._archive else [f"{NPY_NAME}.npy"]
        self._members = dict.fromkeys(name.removesuffix(".npy") for name in members if name.endswith(".npy"))
        lengths = {name + suffix for name in self._members for suffix in _LENGTHS_SUFFIXES}
        self.names = tuple(name for name in self._members if name not in lengths)
        if not self.names:
            raise DataError(f"{path} is a zip archive with no arrays in it")

    def read(self, entries: Sequence[Entry], streams: Mapping[str, str], batch_size: int) -> Iterator[Batch]:
        with ExitStack() as files:
            columns, constants = {}, {}
            lengths_names = self._lengths_names(entries, streams)
            unused = [name for name in self._members if name not in {*streams.values(), *lengths_names.values()}]
            for entry in entries:
                stream, lengths_name = streams[entry.name], lengths_names.get(entry.name)
                if entry.layout == "static":
                    array = self._open(stream, files)
                    constants[entry.name] = array.read(array.shape)
                    continue
                columns[entry.name] = column = self._column(entry, stream, lengths_name, files)
                if column.has_sequences and lengths_name is None:
                    self._refuse_stray_lengths(entry, stream, column.dynamic_shape, unused)
            counts = {streams[name]: column.count for name, column in columns.items()}
            if len(set(counts.values())) > 1:
                raise DataError(f"{self.path}: the arrays hold different numbers of samples or sequences: {counts}")
            count = max(counts.values(), default=1)
            for start in range(0, count, batch_size):
                stop = min(start + batch_size, count)
                values = {name: column.read(start, stop) for name, column in columns.items()}
                yield Batch(constants | values, np.arange(start, stop), stop / count)

    def _open(self, name: str, files: ExitStack) -> _StoredArray:
        if self._archive is None:
            file = files.enter_context(open(self.path, "rb"))  # noqa: SIM115
            return _StoredArray(file, os.fstat(file.fileno()).st_size, self.path)
        place = f"{self.path}, array {name!r}"
        member = self._archive.getinfo(f"{name}.npy")
        with _naming(place):
            return _StoredArray(files.enter_context(self._archive.open(member)), member.file_size, place)

    def _pieces(self, name: str) -> Iterator[Array]:
        with ExitStack() as files:
            yield from self._open(name, files).pieces()

    def _column(self, entry: Entry, stream: str, lengths_name: str | None, files: ExitStack) -> _Column:
        array, lengths = self._open(stream, files), None
        if lengths_name is not None:
            stored = self._open(lengths_name, files)
            with _naming(stored.place):
                lengths = as_lengths(stored.read(stored.shape))
        try:
            return _Column(entry, array, lengths, partial(self._pieces, stream))
        except InputError as error:
            raise DataError(f"{array.place}: {error}") from None

    def _lengths_names(self, entries: Sequence[Entry], streams: Mapping[str, str]) -> dict[str, str]:
        """The array of lengths for each entry that has one. Entries on one axis may share it."""
        found = {}
        for entry in entries:
            stream = streams[entry.name]
            names = [streams.get(f"{entry.name}.lengths"), *(stream + suffix for suffix in _LENGTHS_SUFFIXES)]
            if entry.dynamic_rank == 2:
                names += [entry.tensors.get("lengths"), "lengths"]
            if name := next((name for name in names if name in self._members and name != stream), None):
                found[entry.name] = name
        by_axis = {entry.axis: found[entry.name] for entry in entries if entry.axis and entry.name in found}
        return {entry.name: by_axis[entry.axis] for entry in entries if entry.axis in by_axis} | found

    def _refuse_stray_lengths(self, entry: Entry, stream: str, shape: tuple[int, ...], unused: list[str]) -> None:
        for name in unused:
            with ExitStack() as files, suppress(_NotNumbers):
                array = self._open(name, files)
                if may_tell_lengths(name, array.shape, partial(array.read, array.shape), shape):
                    raise DataError(
                        f"{self.path}: {stream!r} has no lengths, but the array {name!r} looks as if it says where "
                        f"its sequences end. If it holds their lengths, add --stream {name}={entry.name}.lengths; "
                        f"otherwise save the lengths as '{stream}.lengths', even if they are all equal"
                    )
