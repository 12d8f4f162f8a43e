"""CNTK's binary format, CBF. All numbers are little-endian.

The file is a magic number, a version, the chunks, a header, and last the header's offset. The header is the magic
number, the counts of chunks and streams, the streams, and each chunk's offset and counts of sequences and samples.
A chunk is the size of each sequence and then, stream after stream, a record for each sequence. A dense record is
the number of samples and their values. A sparse one is the numbers of samples and entries, the entries' values and
indices, and how many entries each sample has.
"""

from __future__ import annotations

import os
import struct
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from cntk.io.column import Column, runs
from cntk.io.corpus import CorpusFile, Deserializer, Index, compact
from cntk.io.streams import StreamInformation
from cntk2onnx_runtime.errors import DataError
from cntk2onnx_runtime.sparse import Array, SparseRows, offsets

_MAGIC, _VERSION = 0x636E746B5F62696E, 1
_CHUNK = np.dtype([("offset", "<i8"), ("sequences", "<u4"), ("samples", "<u4")])
_WORD = np.dtype("<u4")


def CBFDeserializer(filename: str | os.PathLike[str], streams: Mapping[str, Any] | None = None) -> Deserializer:
    """A file in CNTK's binary format. All its streams are read; a `StreamDef` renames the one that is its `field`."""
    return Deserializer(_BinaryFile, filename, streams or {})


class _BinaryFile(CorpusFile):
    kind = "CNTKBinaryFormatDeserializer"

    def __init__(self, deserializer: Deserializer) -> None:
        super().__init__(deserializer)
        if self._fields("<QI") != (_MAGIC, _VERSION):
            raise DataError(f"{self.path} is not in version {_VERSION} of CNTK's binary format")
        self.file.seek(self.size - 8)
        (header,) = self._fields("<q")
        self._require(12 <= header < self.size, "the offset of its header is outside it")
        self.file.seek(header)
        magic, chunk_count, stream_count = self._fields("<QII")
        self._require(magic == _MAGIC, "its header is missing")
        names = {stream.stream_alias: name for name, stream in deserializer.streams.items()}
        self.streams, self._dtypes = [], []
        for _ in range(stream_count):
            sparse, length = self._fields("<BI")
            text, double, width = self._fields(f"<{length}sBI")
            self._require(sparse < 2 and double < 2 and width > 0, "a stream has an unknown type")
            name = text.decode(errors="replace")
            kind = "sparse" if sparse else "dense"
            self.streams.append(StreamInformation(names.get(name, name), 0, kind, np.float32, (width,)))
            self._dtypes.append(np.dtype("<f8" if double else "<f4"))
        table = np.frombuffer(self._fields(f"{chunk_count * _CHUNK.itemsize}s")[0], _CHUNK)
        table = table[table["sequences"] > 0]
        self._offsets, self._counts = np.append(table["offset"], header), table["sequences"].astype(np.int64)
        fits = (np.diff(self._offsets) >= self._counts * _WORD.itemsize).all() and self._offsets[0] >= 12
        self._require(fits, "its chunks overlap")
        for name, stream in deserializer.streams.items():
            if name not in [each.name for each in self.streams]:
                raise DataError(f"{self.path} has no stream {stream.stream_alias!r}; it has {self.streams}")
            if stream.defines_mb_size:
                warnings.warn("as in CNTK, defines_mb_size has no effect on a binary file", stacklevel=4)

    def _fields(self, layout: str) -> tuple[Any, ...]:
        size = struct.calcsize(layout)
        self._require(size <= self.size - self.file.tell(), "it ends too early")
        return struct.unpack(layout, self.file.read(size))

    def _require(self, condition: Any, fault: str) -> None:
        if not condition:
            raise DataError(f"{self.path} is damaged or not in CNTK's binary format: {fault}")

    def index(self, *, keep: bool, keys: bool) -> Index:
        sizes = [np.zeros(0, np.uint8)]
        for start, count in zip(self._offsets.tolist(), self._counts.tolist(), strict=False):
            sizes.append(compact(np.frombuffer(self.read(start, start + count * _WORD.itemsize), _WORD)))
            self._require(sizes[-1].all(), "a sequence is empty")
        bounds = offsets(self._counts)
        return Index(np.concatenate(sizes), bounds, bounds, np.arange(bounds[-1]) if keys else None)

    def load(self, blocks: Sequence[int]) -> Iterator[list[Column]]:
        for block in blocks:
            data, count = self.read(*self._offsets[block : block + 2].tolist()), int(self._counts[block])
            words, columns = np.frombuffer(data, _WORD, len(data) // _WORD.itemsize)[count:], []
            for stream, dtype in zip(self.streams, self._dtypes, strict=True):
                read = self._sparse if stream.storage_format == "sparse" else self._dense
                column, used = read(words, count, stream.sample_shape[0], dtype)
                self._require(column.lengths.all(), "a sequence is empty")
                columns.append(column)
                words = words[used:]
            yield columns

    def _dense(self, words: Array, count: int, width: int, dtype: np.dtype[Any]) -> tuple[Column, int]:
        starts = self._records(words, count, 1, width * dtype.itemsize // _WORD.itemsize, 0)
        values = np.delete(words[: starts[-1]], starts[:-1]).view(dtype).astype(np.float32, copy=False)
        return Column(values.reshape(-1, width), words[starts[:-1]].astype(np.int64)), starts[-1]

    def _sparse(self, words: Array, count: int, width: int, dtype: np.dtype[Any]) -> tuple[Column, int]:
        value_words = dtype.itemsize // _WORD.itemsize
        starts = self._records(words, count, 2, 1, value_words + 1)
        lengths, entries = (words[starts[:-1] + field].astype(np.int64) for field in (0, 1))
        values = words[runs(starts[:-1] + 2, entries * value_words)].view(dtype).astype(np.float32, copy=False)
        indices = words[runs(starts[1:] - lengths - entries, entries)].astype(np.int64)
        counts = words[runs(starts[1:] - lengths, lengths)].astype(np.int64)
        adds_up = np.array_equal(offsets(counts)[offsets(lengths)], offsets(entries))
        self._require(adds_up and (indices < width).all(), "a sparse sample is malformed")
        return Column(SparseRows(counts, indices, values, width), lengths), starts[-1]

    def _records(self, words: Array, count: int, head: int, per_sample: int, per_entry: int) -> Array:
        """The word at which each of `count` records starts, and where the last one ends."""
        view, starts = words.astype(np.uint32, copy=False).data, [0]
        for number in range(count):
            start = starts[-1]
            self._require(start + head <= len(words), "a chunk ends too early")
            size = head + view[start] * per_sample + view[start + head - 1] * per_entry
            if not number and count * size <= len(words):  # Usually all records are alike, and need no search.
                heads = words[: count * size].reshape(count, size)[:, :head]
                if (heads == heads[0]).all():
                    return np.arange(count + 1) * size
            starts.append(start + size)
        self._require(starts[-1] <= len(words), "a chunk ends too early")
        return np.array(starts)
