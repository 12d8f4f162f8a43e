"""Writes a model's outputs batch by batch, in the forms that `open_data` reads."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np

from cntk2onnx_runtime.errors import DataError, quoted
from cntk2onnx_runtime.files import atomic_write
from cntk2onnx_runtime.signature import Entry
from cntk2onnx_runtime.sparse import Array
from cntk2onnx_runtime.values import PackedValue

# As many digits as it takes to read back the same number.
_TEXT_FORMATS = {"float16": "%.5g", "float32": "%.9g", "float64": "%.17g"}


class Writer(Protocol):
    def write(self, ids: Array, outputs: Mapping[str, Any]) -> None:
        """Adds what `Session.run` returned for the sequences `ids`."""


@contextmanager
def open_writer(path: str | os.PathLike[str], entries: Sequence[Entry]) -> Iterator[Writer]:
    """Writes the outputs `entries` in the format that the suffix names. The file appears once it is complete."""
    suffix = Path(path).suffix.lower()
    if suffix not in (".npz", ".npy", ".ctf", ".txt"):
        raise DataError(f"cannot tell a format from the name {os.fspath(path)}: end it in .npz, .npy, .ctf or .txt")
    if suffix == ".npy" and len(entries) != 1:
        raise DataError(f"an .npy file holds one output, not {quoted(entry.name for entry in entries)}; use .npz")
    with atomic_write(path) as file, ExitStack() as spools:
        if suffix in (".ctf", ".txt"):
            yield TextWriter(file, entries)
        else:
            writer = _ArrayWriter(entries, Path(path).resolve().parent, spools, zipped=suffix == ".npz")
            yield writer
            writer.finish(file)


def _frames_and_lengths(entry: Entry, value: Any) -> tuple[Array, Array | None]:
    """An output without dynamic axes has one value for each batch."""
    if isinstance(value, PackedValue):
        return value.frames_of(0, len(value)), value.lengths
    return value[None] if entry.layout == "static" else value, None


class TextWriter:
    """CNTK Text Format, with dense streams."""

    def __init__(self, file: IO[bytes], entries: Sequence[Entry]) -> None:
        self._file, self._entries = file, entries
        # Blanks and bars would end a name, and a leading # would make it a comment.
        self._names = [re.sub(r"^#|[\x00-\x20\x7f-\x9f|]", "_", entry.name) for entry in entries]

    def write(self, ids: Array, outputs: Mapping[str, Any]) -> None:
        lines: list[list[str]] = [[] for _ in ids]
        for name, entry in zip(self._names, self._entries, strict=True):
            frames, lengths = _frames_and_lengths(entry, outputs[entry.name])
            rows = frames.reshape(len(frames), -1 if len(frames) else 0)
            pattern = " ".join([_TEXT_FORMATS.get(rows.dtype.name, "%d")] * rows.shape[1])
            samples = (f" |{name} {pattern % tuple(row.tolist())}" for row in rows)
            sizes = [1] * len(rows) if lengths is None else lengths.tolist()
            for sequence, length in zip(lines, sizes, strict=False):
                sequence += [""] * (length - len(sequence))
                for step in range(length):
                    sequence[step] += next(samples)
        text = "".join(f"{key}{line}\n" for key, sequence in zip(ids.tolist(), lines, strict=True) for line in sequence)
        self._file.write(text.encode(errors="surrogateescape"))


class _ArrayWriter:
    """An .npy header needs the final shape, so each array waits in a temporary file beside the result."""

    def __init__(self, entries: Sequence[Entry], folder: Path, files: ExitStack, zipped: bool) -> None:
        self._entries, self._folder, self._files, self._zipped = entries, folder, files, zipped
        self._spools: dict[str, _Spool] = {}

    def write(self, ids: Array, outputs: Mapping[str, Any]) -> None:
        for entry in self._entries:
            frames, lengths = _frames_and_lengths(entry, outputs[entry.name])
            self._append(entry.name, frames)
            if lengths is not None and self._zipped:
                self._append(f"{entry.name}.lengths", lengths)
            elif lengths is not None and (lengths != 1).any():
                raise DataError(f"an .npy file cannot hold the lengths of the sequences in {entry.name!r}; use .npz")

    def finish(self, file: IO[bytes]) -> None:
        if not self._zipped:
            self._spools[self._entries[0].name].copy_to(file)
            return
        with zipfile.ZipFile(file, "w") as archive:
            for name, spool in self._spools.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    spool.copy_to(member)

    def _append(self, name: str, rows: Array) -> None:
        if name not in self._spools:
            file = self._files.enter_context(tempfile.TemporaryFile(dir=self._folder))  # noqa: SIM115
            self._spools[name] = _Spool(name, file, rows)
        self._spools[name].append(rows)


class _Spool:
    def __init__(self, name: str, file: IO[bytes], like: Array) -> None:
        self._name, self._file, self._dtype, self._row_shape = name, file, like.dtype, like.shape[1:]
        self._count = 0

    def append(self, rows: Array) -> None:
        if rows.shape[1:] != self._row_shape:
            raise DataError(
                f"samples of {self._name!r} have shape {self._row_shape} in one batch and {rows.shape[1:]} in another, "
                "which one array cannot hold; write to a .ctf file"
            )
        self._file.write(np.ascontiguousarray(rows).data)
        self._count += len(rows)

    def copy_to(self, file: IO[bytes]) -> None:
        header = {"descr": self._dtype.str, "fortran_order": False, "shape": (self._count, *self._row_shape)}
        np.lib.format.write_array_header_1_0(file, header)
        self._file.seek(0)
        shutil.copyfileobj(self._file, file)
