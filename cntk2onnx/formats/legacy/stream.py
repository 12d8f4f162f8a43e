"""The words of the legacy format: numbers, strings, markers, shapes and matrices, all little-endian."""

from __future__ import annotations

import re
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cntk2onnx.errors import FormatError

MAX_RANK = 12
"""The most axes that CNTK allows a shape."""
MAX_TEXT = 65_535

_WIDE_TEXT = re.compile(rb"((?:[^\0].|\0[^\0]){0,%d}+)\0\0" % MAX_TEXT, re.DOTALL)
_NARROW_TEXT = re.compile(rb"[^\0]{0,%d}+\0" % MAX_TEXT)


def _encode(marker: str) -> bytes:
    return (marker + "\0").encode("utf-16-le")


class ByteReader:
    """A cursor over a file. Nothing is allocated before the file is known to hold it."""

    def __init__(self, content: bytes | memoryview) -> None:
        self._content = content
        self._start = 0
        self.position = 0
        self.place = "the header"
        """What is being read, for messages."""

    def error(self, problem: str) -> FormatError:
        """An error about the word that was read last."""
        return FormatError(f"damaged legacy model: {problem} at byte {self._start}, in {self.place}")

    def _advance(self, size: int) -> int:
        self._start = self.position
        if size > len(self._content) - self.position:
            raise self.error(f"the file ends {len(self._content) - self.position} bytes into a field of {size}")
        self.position += size
        return self._start

    def unpack(self, layout: str) -> tuple[Any, ...]:
        """Fields in the notation of `struct`, with no padding between them."""
        layout = "<" + layout
        return struct.unpack_from(layout, self._content, self._advance(struct.calcsize(layout)))

    def number(self, code: str) -> Any:
        return self.unpack(code)[0]

    def count(self, code: str = "Q", most: int | None = None) -> int:
        """The length of a list whose items take a byte or more."""
        count: int = self.number(code)
        most = len(self._content) - self.position if most is None else most
        if not 0 <= count <= most:
            raise self.error(f"a count of {count} where at most {most} can be")
        return count

    def numbers(self, code: str, most: int | None = None) -> list[Any]:
        return list(self.unpack(f"{self.count(most=most)}{code}"))

    def _match(self, pattern: re.Pattern[bytes]) -> re.Match[bytes]:
        self._start = self.position
        match = pattern.match(self._content, self.position)
        if not match:
            raise self.error(f"a string runs past the end of the file or past {MAX_TEXT} characters")
        self.position = match.end()
        return match

    def text(self) -> str:
        try:
            return self._match(_WIDE_TEXT)[1].decode("utf-16-le")
        except UnicodeDecodeError:
            raise self.error("a string is not UTF-16") from None

    def skip_narrow_text(self) -> None:
        self._match(_NARROW_TEXT)

    def peek_text(self, ahead: int = 0) -> str:
        """What the bytes some way ahead would be as a string."""
        match = _WIDE_TEXT.match(self._content, self.position + ahead)
        return match[1].decode("utf-16-le", "replace") if match else ""

    def accept(self, marker: str) -> bool:
        return self.peek_text() == marker and bool(self.text())

    def expect(self, marker: str) -> None:
        start = self._advance(len(_encode(marker)))
        if self._content[start : self.position] != _encode(marker):
            raise self.error(f"the marker {marker} is missing")

    def shape(self, *, maybe_image: bool = False) -> tuple[int, ...]:
        """A row-major shape. The oldest files hold 64-bit width, height and channels where `maybe_image` is set."""
        if maybe_image:
            start = self.position
            width, high_half = self.unpack("II")
            # In the newer form this word is the first dimension, which is never zero. In the old form it always is.
            if not high_half:
                height, channels = self.unpack("QQ")
                return height, width, channels
            self.position = start
        return self.unpack(f"{self.count('I', MAX_RANK)}I")[::-1]

    def matrix(self, dtype: np.dtype[Any]) -> NDArray[Any]:
        """A matrix as [columns, rows], which is how its column-major elements lie."""
        storage = self.number("c")
        if storage != b"d":
            raise self.error("a sparse matrix, which no trained parameter is" if storage == b"s" else "no matrix")
        self.expect("BMAT")
        if (element_size := self.number("Q")) != dtype.itemsize:
            raise self.error(f"a {dtype} matrix has elements of {element_size} bytes")
        self.text()
        _storage_format, rows, columns = self.unpack("iQQ")
        if max(rows, columns) >> 32:
            raise self.error(f"a matrix of {rows} by {columns}")
        start = self._advance(rows * columns * element_size)
        self.expect("EMAT")
        return np.frombuffer(self._content, dtype, rows * columns, start).reshape(columns, rows).copy()

    def first_matrix_dtype(self) -> np.dtype[Any]:
        """The precision of a file that is too old to state it."""
        double = re.search(re.escape(b"d" + _encode("BMAT")) + rb"(\x08)?", self._content)
        return np.dtype(np.float64 if double and double[1] else np.float32)
