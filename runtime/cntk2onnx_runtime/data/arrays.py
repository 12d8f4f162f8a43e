"""Reads .npy and .npz files a few rows at a time. Nothing is ever unpickled."""

from __future__ import annotations

import math
import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import IO, Any, BinaryIO

import numpy as np

from cntk2onnx_runtime.data.batches import Batch
from cntk2onnx_runtime.errors import DataError
from cntk2onnx_runtime.signature import Entry
from cntk2onnx_runtime.sparse import Array
from cntk2onnx_runtime.values import PackedValue, as_lengths

NPY_NAME = "array"
"""What the one array of an .npy file is called."""

_LENGTHS_SUFFIXES = (".lengths", "_lengths")


@contextmanager
def _naming(place: str) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except Exception as error:  # On damage, zipfile and numpy raise errors of a dozen unrelated types.
        raise DataError(f"{place} cannot be read: {error}") from error


class _StoredArray:
    """An array in the .npy format, read from front to back."""

    def __init__(self, file: IO[bytes], size: int, place: str) -> None:
        self._file, self.place = file, place
        with _naming(place):
            npy = np.lib.format
            read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            self.shape, column_major, self.dtype = read_header(file)
        if self.dtype.hasobject:
            raise DataError(
                f"{place} holds Python objects, which are never unpickled. "
                "Save sequences in an .npz file, end to end as NAME with their lengths as NAME.lengths"
            )
        if self.dtype.kind not in "biuf":
            raise DataError(f"{place} holds {self.dtype}, not real numbers")
        if min(self.shape, default=1) <= 0:
            raise DataError(f"{place} is empty: its shape is {self.shape}")
        if math.prod(self.shape) * self.dtype.itemsize > size - file.tell():
            raise DataError(f"{place} is cut short: it has {size} bytes, too few for {self.shape} of {self.dtype}")
        # The rows of a column-major array are scattered over the whole file.
        self._unread = self._next(self.shape[::-1]).T.reshape(-1) if column_major else None

    def read(self, shape: tuple[int, ...]) -> Array:
        if self._unread is None:
            return self._next(shape)
        values, self._unread = np.split(self._unread, [math.prod(shape)])
        return values.reshape(shape)

    def _next(self, shape: tuple[int, ...]) -> Array:
        with _naming(self.place):
            return np.frombuffer(self._file.read(math.prod(shape) * self.dtype.itemsize), self.dtype).reshape(shape)


class _Column:
    """One entry's values in a stored array: `count` samples or sequences."""

    def __init__(self, entry: Entry, array: _StoredArray, lengths: Array | None) -> None:
        self._entry, self._array, self._lengths = entry, array, lengths
        self._shape = shape = array.shape
        self._padded = False
        if lengths is not None:
            end_to_end = shape[:1] == (sum(lengths.tolist()),)
            self._padded = len(shape) > 1 and shape[0] == len(lengths) and shape[1] >= lengths.max()
            if end_to_end and self._is_sample(shape[1:]):
                self._padded = False
            if not (end_to_end or self._padded):
                raise DataError(
                    f"{array.place} has shape {shape}, which does not fit {len(lengths)} sequences "
                    f"of {sum(lengths.tolist())} frames in all, the longest of {lengths.max()}"
                )
        elif not shape or (self._is_sample(shape) and not self._is_sample(shape[1:])):
            self._shape = (1, *shape)
        elif entry.layout in ("sequence", "packed") and self._is_sample(shape[1:]):
            self._lengths = np.array(shape[:1])
        elif entry.layout != "batch" and not self._is_sample(shape[1:]) and len(shape) > 1:
            self._lengths, self._padded = np.broadcast_to(shape[1], shape[:1]), True
        self.count = self._shape[0] if self._lengths is None else len(self._lengths)

    def read(self, start: int, stop: int) -> Any:
        if self._lengths is None:
            return self._rows(stop - start)
        lengths = self._lengths[start:stop]
        if self._padded:
            return PackedValue.from_padded(self._rows(stop - start), lengths)
        return PackedValue(self._rows(int(lengths.sum())), lengths)

    def _rows(self, count: int) -> Array:
        leading = 1 + self._padded
        sample: tuple[Any, ...] = self._shape[leading:]
        if self._is_flat_sample(sample):
            sample = self._entry.shape
        return self._array.read((count, *self._shape[1:leading], *sample))

    def _is_sample(self, shape: tuple[int, ...]) -> bool:
        entry = self._entry
        if not shape and (entry.shape == (1,) or (entry.encoding != "dense" and self._array.dtype.kind in "iu")):
            return True
        return entry.fits(shape) or self._is_flat_sample(shape)

    def _is_flat_sample(self, shape: tuple[int, ...]) -> bool:
        return len(self._entry.shape) > 1 and shape == (self._entry.size,)


class ArrayFile:
    def __init__(self, file: BinaryIO, path: str, zipped: bool) -> None:
        self.path, self._file = path, file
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
            for entry in entries:
                array = self._open(streams[entry.name], files)
                if entry.layout == "static":
                    constants[entry.name] = array.read(array.shape)
                else:
                    columns[entry.name] = _Column(entry, array, self._lengths(streams[entry.name], entry, files))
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
            return _StoredArray(self._file, os.fstat(self._file.fileno()).st_size, self.path)
        place = f"{self.path}, array {name!r}"
        member = self._archive.getinfo(f"{name}.npy")
        with _naming(place):
            return _StoredArray(files.enter_context(self._archive.open(member)), member.file_size, place)

    def _lengths(self, stream: str, entry: Entry, files: ExitStack) -> Array | None:
        names = [stream + suffix for suffix in _LENGTHS_SUFFIXES]
        if entry.layout != "batch":
            names += [entry.tensors.get("lengths", "lengths"), "lengths"]
        name = next((name for name in names if name in self._members and name != stream), None)
        if name is None:
            return None
        array = self._open(name, files)
        with _naming(array.place):
            return as_lengths(array.read(array.shape))
