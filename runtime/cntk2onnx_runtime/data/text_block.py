"""Finds the lines, streams and values in a block of CNTK Text Format, all at once."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from cntk2onnx_runtime.data.numbers import WIDEST, MalformedNumber, parse_integers, parse_reals
from cntk2onnx_runtime.errors import DataError
from cntk2onnx_runtime.sparse import Array, SparseRows, offsets

_LONGEST_QUOTE = 40


class TextBlock:
    """Whole lines of a file. A *word* is a run of characters between blanks and bars; a *field* is a stream's name,
    behind a bar, and the words of one sample. Lines are numbered from 0 within the block.
    """

    def __init__(self, text: bytes, path: str, first_line: int) -> None:
        self._path, self._first_line = path, first_line
        self._text = characters = np.frombuffer(b"".join((b" ", text, b" " * WIDEST)), np.uint8)
        self._line_ends = np.flatnonzero(characters == ord("\n"))
        self.line_count = len(self._line_ends)
        if b"\0" in text:
            raise self._error_at(text.index(b"\0") + 1, "this is not .npz, .npy or CNTK Text Format saved as UTF-8")
        is_bar = characters == ord("|")
        in_word = (characters > ord(" ")) ^ is_bar
        edges = np.flatnonzero(in_word[1:] != in_word[:-1])
        self._starts, self._ends = edges[::2] + 1, edges[1::2] + 1

        bars = np.flatnonzero(is_bar)
        if (nameless := ~in_word[bars + 1]).any():
            raise self._error_at(
                bars[nameless][0], "a stream's name must follow '|' directly; in a comment, write '|#'"
            )
        names = np.flatnonzero(is_bar[edges[::2]])
        lines = np.searchsorted(self._line_ends, bars)
        line_words = np.concatenate(([0], np.searchsorted(self._starts, self._line_ends)))
        stops = np.minimum(np.append(names[1:], len(self._starts)), line_words[lines + 1])
        is_data = characters[bars + 1] != ord("#")
        self._names, self._stops, self.field_lines = names[is_data], stops[is_data], lines[is_data]

        first_bar = line_words[1:].copy()
        first_bar[lines[::-1]] = names[::-1]
        leading = first_bar - line_words[:-1]
        self.id_lines = np.flatnonzero(leading)
        words = line_words[self.id_lines]
        self.ids = self._parse(parse_integers, self._starts[words], self._ends[words], "a sequence id or '|name'")
        if (leading > 1).any():
            word = line_words[(leading > 1).argmax()] + 1
            raise self._unexpected(self._starts[word], self._ends[word], "'|name' after the sequence id")

    def error(self, line: int, message: str) -> DataError:
        return DataError(f"{self._path}, line {self._first_line + line}: {message}")

    def offset_of(self, line: int) -> int:
        """Where a line starts in the text that the block was given."""
        return int(self._line_ends[line - 1]) if line else 0

    def stream_names(self) -> list[str]:
        bounds = zip(self._starts[self._names].tolist(), self._ends[self._names].tolist(), strict=True)
        text = self._text.tobytes()
        return [_decode(name) for name in dict.fromkeys(text[start:end] for start, end in bounds)]

    def fields_of(self, stream: str, line_count: int) -> Array:
        """The stream's fields in the first `line_count` lines."""
        name = stream.encode(errors="surrogateescape")
        names = self._names[: np.searchsorted(self.field_lines, line_count)]
        starts = self._starts[names]
        fields = np.flatnonzero(self._ends[names] - starts == len(name))
        for place, character in enumerate(name):
            fields = fields[self._text[starts[fields] + place] == character]
        lines = self.field_lines[fields]
        if (repeated := lines[1:] == lines[:-1]).any():
            raise self.error(lines[repeated.argmax()], f"stream {stream!r} appears twice")
        return fields

    def counts(self, fields: Array) -> Array:
        """How many words each field's sample has."""
        return self._stops[fields] - self._names[fields] - 1  # type: ignore[no-any-return]

    def is_sparse(self, fields: Array) -> bool:
        """Going by the first value. Only sparse samples can be empty."""
        words = self._names[fields[self.counts(fields) > 0][:1]] + 1
        return all(ord(":") in self._text[self._starts[word] : self._ends[word]] for word in words)

    def dense(self, fields: Array, stream: str, width: int, dtype: str) -> Array:
        values = self._reals(*self._words(fields), dtype, f"a number in stream {stream!r}")
        counts = self.counts(fields)
        if (wrong := counts != width).any():
            message = f"stream {stream!r} has {counts[wrong][0]} values, but a sample has {width}"
            raise self.error(self.field_lines[fields[wrong][0]], message)
        return values.reshape(len(fields), width)

    def sparse(self, fields: Array, stream: str, width: int, dtype: str) -> SparseRows:
        starts, ends = self._words(fields)
        wanted = f"index:value in the sparse stream {stream!r}"
        colons = np.append(np.flatnonzero(self._text == ord(":")), len(self._text))
        colons = colons[np.searchsorted(colons, starts)]
        if (wrong := (colons >= ends - 1) | (colons == starts)).any():
            raise self._unexpected(starts[wrong][0], ends[wrong][0], wanted)
        indices = self._parse(parse_integers, starts, colons, wanted)
        if (wrong := indices >= width).any():
            message = f"index {indices[wrong][0]} in stream {stream!r} is outside 0 to {width - 1}"
            raise self._error_at(starts[wrong][0], message)
        values = self._reals(colons + 1, ends, dtype, wanted)
        return SparseRows(self.counts(fields), indices.view(np.int64), values, width)

    def _words(self, fields: Array) -> tuple[Array, Array]:
        counts = self.counts(fields)
        first = offsets(counts)
        words = np.repeat(self._names[fields] + 1 - first[:-1], counts)
        words += np.arange(first[-1])
        return self._starts.take(words), self._ends.take(words)

    def _reals(self, starts: Array, ends: Array, dtype: str, wanted: str) -> Array:
        exact = self._parse(parse_reals, starts, ends, wanted)
        with np.errstate(over="ignore"):
            return exact.astype(dtype)

    def _parse(self, parse: Callable[[Array, Array, Array], Array], starts: Array, ends: Array, wanted: str) -> Array:
        try:
            return parse(self._text, starts, ends)
        except MalformedNumber as error:
            raise self._unexpected(starts[error.position], ends[error.position], wanted) from None

    def _unexpected(self, start: int, end: int, wanted: str) -> DataError:
        word = _decode(self._text[start : min(end, start + _LONGEST_QUOTE)].tobytes())
        return self._error_at(start, f"expected {wanted}, found {word!r}")

    def _error_at(self, position: int, message: str) -> DataError:
        return self.error(int(np.searchsorted(self._line_ends, position)), message)


def _decode(text: bytes) -> str:
    return text.decode(errors="surrogateescape")
