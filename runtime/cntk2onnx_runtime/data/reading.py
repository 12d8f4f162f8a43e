"""Opens a data file of any kind, and finds the stream that feeds each input."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Protocol

from cntk2onnx_runtime.data.arrays import ArrayFile
from cntk2onnx_runtime.data.batches import Batch
from cntk2onnx_runtime.data.text import TextFile
from cntk2onnx_runtime.errors import DataError, quoted
from cntk2onnx_runtime.signature import Entry

_ZIP_MAGIC, _NPY_MAGIC = (b"PK\x03\x04", b"PK\x05\x06"), b"\x93NUMPY"


class DataFile(Protocol):
    path: str
    names: tuple[str, ...]
    """The file's streams or arrays."""

    def read(self, entries: Sequence[Entry], streams: Mapping[str, str], batch_size: int) -> Iterator[Batch]:
        """Goes through the file once. `streams` gives, by each entry's name, the stream that holds its values."""


@contextmanager
def open_data(path: str | os.PathLike[str]) -> Iterator[DataFile]:
    """An .npz, .npy or CNTK Text Format file, told apart by content."""
    with open(path, "rb") as file:
        start = file.peek(len(_NPY_MAGIC))
        if start.startswith((*_ZIP_MAGIC, _NPY_MAGIC)):
            yield ArrayFile(file, os.fspath(path), zipped=start.startswith(_ZIP_MAGIC))
        else:
            yield TextFile(file, os.fspath(path))


def match_streams(data: DataFile, entries: Sequence[Entry], aliases: Mapping[str, str] | None = None) -> dict[str, str]:
    """The stream for each entry, by the entry's name. `aliases` gives streams by an entry's name or id.

    Other entries take the stream with their name or id. A model's only input takes a file's only stream.
    An alias for `NAME.lengths` names the array that holds an input's lengths, and is passed on under that key.
    """
    aliases = aliases or {}
    known = {key for entry in entries for key in (entry.name, entry.id)}
    lengths_keys = {f"{entry.name}.lengths" for entry in entries if isinstance(data, ArrayFile)} - known
    inputs = quoted(entry.name for entry in entries)
    for target, stream in aliases.items():
        if target not in known | lengths_keys:
            raise DataError(f"there is no input {target!r} for the stream {stream!r}; the model takes {inputs}")
        if stream not in data.names:
            raise DataError(f"{data.path} has no stream {stream!r}; it has {quoted(data.names)}")
    streams = {key: stream for key, stream in aliases.items() if key in lengths_keys}
    others = [name for name in data.names if name not in streams.values()]
    if len(entries) == len(others) == 1:
        return streams | {entries[0].name: others[0]}
    for entry in entries:
        candidates = (aliases.get(entry.name), aliases.get(entry.id), entry.name, entry.id)
        if found := next((name for name in candidates if name in data.names), None):
            streams[entry.name] = found
    if missing := [entry.name for entry in entries if entry.name not in streams]:
        raise DataError(
            f"{data.path} has nothing for the input {quoted(missing)}; it has {quoted(data.names)}. "
            f"Say which to use with --stream STREAM={missing[0]}"
        )
    return streams
