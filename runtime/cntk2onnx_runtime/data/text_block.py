"""Finds the lines, streams and values in a block of CNTK Text Format, all at once."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from cntk2onnx_runtime.data.numbers import WIDEST, MalformedNumber, find, parse_integers, parse_reals
from cntk2onnx_runtime.errors import DataError
from cntk2onnx_runtime.sparse import Array, SparseRows, offsets

_COMMENT = ord("#")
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
        edges += 1
        self._bounds = edges.reshape(-1, 2)
        self._starts, self._ends = self._bounds.T

        self._names = np.flatnonzero(is_bar.take(self._starts - 1))  # The word that opens each field.
        if len(self._names) != np.count_nonzero(is_bar):
            bar = (is_bar[:-1] & ~in_word[1:]).argmax()
            raise self._error_at(bar, "a stream's name must follow '|' directly; in a comment, write '|#'")
        self._names_and_end = np.append(self._names, len(self._starts))
        self._initials = characters.take(self._starts[self._names])

        # The first word and the first field of each line, and of the one after the last.
        self._line_words = line_words = np.append(0, np.searchsorted(edges, self._line_ends, side="right") // 2)
        line_fields = np.searchsorted(self._names, line_words)
        self.field_lines = np.repeat(np.arange(self.line_count), np.diff(line_fields))

        # What comes before a line's first bar can only be its sequence id.
        leading = np.minimum(self._names_and_end[line_fields[:-1]], line_words[1:]) - line_words[:-1]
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

    def data_lines(self) -> Array:
        """The lines that hold more than blanks and comments."""
        holds_data = np.zeros(self.line_count, bool)
        holds_data[self.id_lines] = holds_data[self.field_lines[self._initials != _COMMENT]] = True
        return np.flatnonzero(holds_data)

    def stream_names(self) -> list[str]:
        bounds = self._bounds[self._names[self._initials != _COMMENT]].tolist()
        text = self._text.tobytes()
        return [_decode(name) for name in dict.fromkeys(text[start:end] for start, end in bounds)]

    def is_comment(self, fields: Array) -> Array:
        return np.asarray(self._initials[fields] == _COMMENT)

    def names_of(self, fields: Array) -> tuple[list[str], Array]:
        """The distinct names of the fields, cut off at `WIDEST` bytes, and which of them each field has."""
        starts, ends = self._bounds.take(self._names[fields], axis=0).T
        places = np.arange(min(int((ends - starts).max()), WIDEST))
        letters = self._text[starts[:, None] + places] * (places < (ends - starts)[:, None])
        names, numbers = np.unique(letters.view(f"S{len(places)}").ravel(), return_inverse=True)
        return [_decode(name) for name in names.tolist()], numbers

    def fields_of(self, stream: str, line_count: int) -> Array:
        """The stream's fields in the first `line_count` lines."""
        name = stream.encode(errors="surrogateescape")
        fields = np.flatnonzero(self._initials[: np.searchsorted(self.field_lines, line_count)] == name[0])
        fields = np.compress(self._spell(name, *self._bounds.take(self._names[fields], axis=0).T), fields)
        lines = self.field_lines[fields]
        if (repeated := lines[1:] == lines[:-1]).any():
            raise self.error(lines[repeated.argmax()], f"stream {stream!r} appears twice")
        return fields

    def fields_holding(self, word: str, fields: Array) -> Array:
        """Those of the fields that have the word among their values."""
        if not len(fields):
            return fields
        counts = self.counts(fields)
        matches = self._spell(word.encode(errors="surrogateescape"), *self._words(fields, counts))
        return np.compress(matches, np.repeat(fields, counts))

    def _spell(self, word: bytes, starts: Array, ends: Array) -> Array:
        matches: Array = ends - starts == len(word)
        for place, letter in enumerate(word):
            matches &= self._text.take(starts + place, mode="clip") == letter
        return matches

    def counts(self, fields: Array) -> Array:
        """How many words each field's sample has."""
        stops = np.minimum(self._names_and_end[fields + 1], self._line_words[self.field_lines[fields] + 1])
        return stops - self._names[fields] - 1  # type: ignore[no-any-return]

    def is_sparse(self, fields: Array) -> bool:
        """Going by the first value. Only sparse samples can be empty."""
        words = self._names[fields[self.counts(fields) > 0][:1]] + 1
        return all(ord(":") in self._text[self._starts[word] : self._ends[word]] for word in words)

    def dense(self, fields: Array, stream: str, width: int, dtype: str, *, pad: bool = False) -> Array:
        """With `pad`, a sample that is too short is filled up with zeros, as CNTK's reader does."""
        counts = self.counts(fields)
        values = self._reals(*self._words(fields, counts), dtype, f"a number in stream {stream!r}")
        if (wrong := counts > width if pad else counts != width).any():
            message = f"stream {stream!r} has {counts[wrong][0]} values, but a sample has {width}"
            raise self.error(self.field_lines[fields[wrong][0]], message)
        if len(values) == len(fields) * width:
            return values.reshape(len(fields), width)
        samples = np.zeros((len(fields), width), dtype)
        samples[np.arange(width) < counts[:, None]] = values
        return samples

    def sparse(self, fields: Array, stream: str, width: int, dtype: str) -> SparseRows:
        counts = self.counts(fields)
        starts, ends = self._words(fields, counts)
        wanted = f"index:value in the sparse stream {stream!r}"
        colons = find(self._text, starts, ends, ord(":"))
        if (wrong := (colons >= ends - 1) | (colons == starts)).any():
            raise self._unexpected(starts[wrong][0], ends[wrong][0], wanted)
        indices = self._parse(parse_integers, starts, colons, wanted)
        if (wrong := indices >= width).any():
            message = f"index {indices[wrong][0]} in stream {stream!r} is outside 0 to {width - 1}"
            raise self._error_at(starts[wrong][0], message)
        return SparseRows(counts, indices.view(np.int64), self._reals(colons + 1, ends, dtype, wanted), width)

    def _words(self, fields: Array, counts: Array) -> tuple[Array, Array]:
        """Where the words of the fields' samples start and end."""
        firsts = self._names[fields] + 1
        if (counts == counts[0]).all():
            words = (firsts[:, None] + np.arange(counts[0])).ravel()
        else:
            words = np.repeat(firsts - offsets(counts)[:-1], counts) + np.arange(counts.sum())
        starts, ends = self._bounds.take(words, axis=0).T
        return starts, ends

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
