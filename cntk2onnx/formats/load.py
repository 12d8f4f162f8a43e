"""Reads a model file of either format. Content tells them apart, because CNTK's files have no fixed extension."""

from __future__ import annotations

import io
import os
import re
from pathlib import Path
from typing import BinaryIO

from cntk2onnx.collector import paused_collection
from cntk2onnx.errors import FormatError
from cntk2onnx.formats.legacy import reader as legacy
from cntk2onnx.formats.v2 import reader as v2
from cntk2onnx.formats.v2.dictionary import read_dictionary
from cntk2onnx.formats.v2.dictionary_schema import LARGE_MAGIC
from cntk2onnx.graph.model import GraphFunction

ModelBytes = bytes | bytearray | memoryview
ModelSource = str | os.PathLike[str] | ModelBytes

_HEAD_BYTES = 4096

_LEGACY_MAGIC = "BCN\0".encode("utf-16-le")
# Both protobuf formats open with a version. A Dictionary goes on with an entry, whose first field is its key.
_DICTIONARY = re.compile(rb"\x08.\x12[\x80-\xff]{0,4}[\x00-\x7f]\n", re.DOTALL)
# ONNX goes on with the producer's name as text, or with a later field.
_ONNX = re.compile(rb"\x08[\x01-\x3f](\x12(\x00|[\x01-\x7f][ -~\xc2-\xf4])|[\x1a\x22\x28\x32\x3a\x42])")
_TEXT = re.compile(rb"\xff\xfe|\xfe\xff|[^\x00-\x08\x0e-\x1a]+\Z")
_OTHER_FILES = {
    re.compile(pattern, re.DOTALL): description
    for pattern, description in {
        rb"\Z": "an empty file",
        rb"(\xef\xbb\xbf)?version https://git-lfs": "a Git LFS pointer; `git lfs pull` fetches the real file",
        rb"PK\x03\x04": "a zip archive; unpack it first",
        rb"\x1f\x8b": "a gzip archive; unpack it first",
        rb"BZh[1-9]": "a bzip2 archive; unpack it first",
        rb"\xfd7zXZ\0": "an xz archive; unpack it first",
        rb"\x28\xb5\x2f\xfd": "a Zstandard archive; unpack it first",
        rb"7z\xbc\xaf": "a 7z archive; unpack it first",
        rb"Rar!\x1a": "a RAR archive; unpack it first",
        rb".{257}ustar": "a tar archive; unpack it first",
        rb"\x89HDF": "an HDF5 file",
        rb"\x93NUMPY": "a NumPy array",
        rb"(?i)\s*<(!doctype html|html)": "a web page, perhaps saved in place of a download",
        rb"B\0V\0e\0r\0s\0i\0o\0n\0|B\0C\0K\0P\0": (
            "a legacy trainer's checkpoint (.ckp); the model is the file of the same name without .ckp"
        ),
    }.items()
}


@paused_collection()
def read_model(source: ModelSource) -> GraphFunction:
    """Returns the root function of a CNTK model, given as a path or as the file's content, or raises FormatError."""
    try:
        with _open(source) as file:
            return _read(file)
    except FormatError as error:
        label = "the given bytes" if isinstance(source, ModelBytes) else os.fspath(source)
        raise FormatError(f"{label}: {error}") from None


def is_onnx(source: ModelSource) -> bool:
    """Whether it starts as an ONNX model does. Anything else is for `read_model` to load or explain."""
    if not isinstance(source, ModelBytes) and not Path(source).is_file():
        return False
    with _open(source) as file:
        return _ONNX.match(file.read(_HEAD_BYTES)) is not None


def _open(source: ModelSource) -> BinaryIO:
    if isinstance(source, ModelBytes):
        return io.BytesIO(source)
    path = Path(source)
    if path.exists() and not path.is_file():
        raise FormatError(f"not a CNTK model, but {'a directory' if path.is_dir() else 'a device or a pipe'}")
    return path.open("rb")


def _read(file: BinaryIO) -> GraphFunction:
    head = file.read(_HEAD_BYTES)
    file.seek(0)
    try:
        if head.startswith(_LEGACY_MAGIC):
            return legacy.read(file.read())
        if head.startswith(LARGE_MAGIC) or _DICTIONARY.match(head):
            return v2.build_graph(read_dictionary(file))
    except FormatError:
        _refuse_text_copy(head)
        raise
    if head.startswith((b"\x08\x01\x12", b"\x08\x02\x12")) and not _ONNX.match(head):
        _refuse_text_copy(head)
    raise FormatError(f"not a CNTK model, but {_describe(head)}")


def _refuse_text_copy(head: bytes) -> None:
    """Names the two ways in which a model is ruined by a tool that takes it for text."""
    if "\N{REPLACEMENT CHARACTER}".encode() in head:
        raise FormatError("the model was saved as text, which replaced the bytes that are not UTF-8; fetch it again")
    if head.count(b"\r\n") == head.count(b"\n") > 0:
        raise FormatError(
            "the model was copied as text, which turned each LF byte into CR LF; fetch it again in binary mode"
        )


def _describe(head: bytes) -> str:
    for pattern, description in _OTHER_FILES.items():
        if pattern.match(head):
            return description
    if _ONNX.match(head):
        return "an ONNX file"
    if _TEXT.match(head):
        return "a text file"
    return f"a file of unknown kind that starts with the bytes {head[:8].hex(' ')}"
