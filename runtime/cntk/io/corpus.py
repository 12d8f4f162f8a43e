"""Data files as numbered sequences: which there are, and holding in memory only those that are still needed."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import numpy as np

from cntk.io.column import Column, join_streams
from cntk.io.streams import StreamInformation, sizing_stream
from cntk2onnx.errors import Error
from cntk2onnx_runtime.errors import DataError
from cntk2onnx_runtime.sparse import Array

CHUNK_SIZE = 32 << 20


class Deserializer:
    """Names a file and its streams. Each `MinibatchSource` opens it for itself."""

    def __init__(self, reader: type[CorpusFile], filename: str | os.PathLike[str], streams: Any) -> None:
        self.reader, self.path, self.streams = reader, os.fspath(filename), dict(dict.items(streams))
        self.options: dict[str, Any] = {"chunkSizeInBytes": CHUNK_SIZE, "cacheIndex": False, "keepDataInMemory": False}

    def __setitem__(self, option: str, value: Any) -> None:
        """In CNTK a deserializer is a dictionary of options, which some scripts add to."""
        if option not in self.options:
            raise Error(f"the deserializer has no option {option!r}; its options are {', '.join(self.options)}")
        self.options[option] = value

    @property
    def kind(self) -> str:
        return self.reader.kind

    def open(self) -> CorpusFile:
        return self.reader(self)


@dataclass
class Index:
    """What is known of a file without holding its data. Sequences are numbered from 0."""

    sizes: Array
    """How many samples each sequence counts as."""
    chunks: Array
    """The first sequence of each unit of shuffling, and last the number of sequences."""
    blocks: Array
    """The same for the units of loading."""
    keys: Array | None = None
    """The id of each sequence, if that was asked for."""
    loaded: dict[int, list[Column]] = field(default_factory=dict)
    """The blocks that are in memory."""


class CorpusFile:
    """An open file in one of CNTK's formats."""

    kind: str
    """CNTK's name for the deserializer of such a file."""
    streams: list[StreamInformation]
    decode: Callable[[Array, dict[int, str]], Array] | None = None
    """For images, whose first stream is loaded undecoded: makes a minibatch's pixels, and notes which ones failed."""

    def __init__(self, deserializer: Deserializer) -> None:
        self.path, self.chunk_size = deserializer.path, int(deserializer.options["chunkSizeInBytes"])
        self.file: BinaryIO = open(self.path, "rb")  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        self.size = os.fstat(self.file.fileno()).st_size
        if not self.size:
            raise DataError(f"{self.path} is empty")

    def index(self, *, keep: bool, keys: bool) -> Index:
        """With `keep`, all blocks will stay in memory, so a reader may as well load them now."""
        raise NotImplementedError

    def load(self, blocks: Sequence[int]) -> Iterable[list[Column]]:
        raise NotImplementedError

    def read(self, start: int, stop: int) -> bytes:
        self.file.seek(start)
        data = self.file.read(stop - start)
        if len(data) != stop - start:
            raise DataError(f"{self.path} has become shorter while it was being read")
        return data


class ChunkCutter:
    """Cuts a text file where CNTK does: a chunk takes whole sequences while they fit in `size` bytes."""

    def __init__(self, size: int) -> None:
        self._size, self._limit, self._count = size, -1, 0
        self._firsts: list[int] = []

    def add(self, starts: Array, ends: Array) -> None:
        """Takes the places in the file of the next sequences."""
        first = 0
        while (first := max(first, int(np.searchsorted(ends, self._limit, "right")))) < len(ends):
            self._firsts.append(self._count + first)
            self._limit = int(starts[first]) + self._size
            first += 1
        self._count += len(ends)

    def bounds(self) -> Array:
        return np.array([*self._firsts, self._count])


class _Cache:
    """The loaded blocks of a file. Unless all are kept, a block goes once the sweep has passed all its sequences."""

    def __init__(self, file: CorpusFile, index: Index, numbers: Array | None, keep: bool) -> None:
        """`numbers` are the file's sequences that a sweep uses, or None for all."""
        self._file, self._bounds, self._loaded, self._numbers = file, index.blocks, index.loaded, numbers
        self._keep = keep or len(index.blocks) == 2
        self._uses = np.diff(self._bounds) if numbers is None else self._tally(numbers)
        self._left = self._uses.copy()

    def _blocks_of(self, numbers: Array) -> Array:
        return np.searchsorted(self._bounds, numbers, "right") - 1

    def _tally(self, numbers: Array) -> Array:
        return np.bincount(self._blocks_of(numbers), minlength=len(self._bounds) - 1)

    def _own(self, numbers: Array) -> Array:
        return numbers if self._numbers is None else self._numbers[numbers]

    def begin_sweep(self) -> None:
        self._left = self._uses.copy()
        if not self._keep:
            self._loaded.clear()

    def release(self, numbers: Array) -> None:
        if not self._keep:
            self._left -= self._tally(self._own(numbers))
            for block in [block for block in self._loaded if not self._left[block]]:
                del self._loaded[block]

    def fetch(self, numbers: Array) -> list[Column]:
        numbers = self._own(numbers)
        blocks = self._blocks_of(numbers)
        order = np.argsort(blocks.astype(np.min_scalar_type(len(self._bounds))), kind="stable")
        needed, firsts = np.unique(blocks[order], return_index=True)
        if missing := [block for block in needed.tolist() if block not in self._loaded]:
            self._loaded.update(zip(missing, self._file.load(missing), strict=True))
        places = np.split((numbers - self._bounds[blocks])[order], firsts[1:])
        parts = zip(needed.tolist(), places, strict=True)
        columns = join_streams([[column.take(some) for column in self._loaded[block]] for block, some in parts])
        if (order[1:] > order[:-1]).all():
            return columns
        inverse = np.empty_like(order)
        inverse[order] = np.arange(len(order))
        return [column.take(inverse) for column in columns]


class Corpus:
    """The sequences that all files have, matched by id, in the order and the chunks of the first file."""

    def __init__(self, files: Sequence[CorpusFile], kept_bytes: int) -> None:
        """A file of at most `kept_bytes` stays in memory from sweep to sweep."""
        keep = [file.size <= kept_bytes for file in files]
        indexes = [file.index(keep=kept, keys=len(files) > 1) for file, kept in zip(files, keep, strict=True)]
        for file, index in zip(files, indexes, strict=True):
            if not len(index.sizes):
                raise DataError(f"{file.path} holds no data")
        self.sizes, self.chunks = indexes[0].sizes, indexes[0].chunks
        numbers: Sequence[Array | None] = [None]
        if len(files) > 1:
            numbers = matches = _matches(files, indexes)
            self.chunks = np.unique(np.searchsorted(matches[0], self.chunks))
            sizes = [index.sizes[own] for index, own in zip(indexes, matches, strict=True)]
            defining = [own for file, own in zip(files, sizes, strict=True) if sizing_stream(file.streams) is not None]
            self.sizes = np.max(defining or sizes, axis=0)
        self.chunk_samples = np.add.reduceat(self.sizes, self.chunks[:-1], dtype=np.int64)
        self.total = int(self.chunk_samples.sum())
        self.bytes = sum(file.size for file in files)
        self._caches = [_Cache(*parts) for parts in zip(files, indexes, numbers, keep, strict=True)]

    def begin_sweep(self) -> None:
        for cache in self._caches:
            cache.begin_sweep()

    def fetch(self, numbers: Array) -> list[Column]:
        """A column for each stream, with these sequences in this order."""
        return [column for cache in self._caches for column in cache.fetch(numbers)]

    def release(self, numbers: Array) -> None:
        """Notes that this sweep has passed these sequences."""
        for cache in self._caches:
            cache.release(numbers)


def _matches(files: Sequence[CorpusFile], indexes: Sequence[Index]) -> list[Array]:
    """For each file, its sequences that go with those of the first. One that any file lacks is left out, as in CNTK."""
    keys = [np.asarray(index.keys, np.uint64) for index in indexes]
    numbers, found = [np.arange(len(keys[0]))], np.ones(len(keys[0]), bool)
    for own in keys[1:]:
        order = np.argsort(own, kind="stable")
        numbers.append(order.take(np.searchsorted(own[order], keys[0]), mode="clip"))
        found &= own[numbers[-1]] == keys[0]
    if not found.any():
        raise DataError(f"no sequence id is in all of {', '.join(file.path for file in files)}")
    return [own[found] for own in numbers]


def compact(sizes: Array) -> Array:
    """In the narrowest type. This is all that is remembered of each sequence, usually one byte."""
    return sizes.astype(np.min_scalar_type(sizes.max(initial=0)))
