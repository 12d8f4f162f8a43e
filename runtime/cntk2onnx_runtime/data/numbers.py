"""Parses many numbers at once, given where each starts and ends in a text.

Numpy's own text parsers convert one number at a time, at a fraction of the speed of CNTK's reader. Here the numbers
are the columns of a matrix of characters, and every step works on whole rows of it.
"""

from __future__ import annotations

import re

import numpy as np

from cntk2onnx_runtime.sparse import Array

WIDEST = 32
"""Longer numbers take the slow path. A text needs this many spare bytes at its end."""

_LARGEST_INTEGER = b"%d" % (2**64 - 1)
_NUMBER = re.compile(rb"[+-]?((\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?|nan|inf|infinity)", re.IGNORECASE)
_POWERS_OF_TEN = np.array([float(10**power) for power in range(256)])


class MalformedNumber(ValueError):
    def __init__(self, position: int) -> None:
        super().__init__(f"number {position} is malformed")
        self.position = position


def find(text: Array, starts: Array, ends: Array, character: int) -> Array:
    """Where each word first has the character, among its first WIDEST; its start if it has none there."""
    characters, inside, _ = _characters(text, starts, ends)
    first = np.where((characters == character) & inside, _places(characters), np.uint8(WIDEST)).min(0)
    return starts + first % WIDEST  # type: ignore[no-any-return]


def parse_integers(text: Array, starts: Array, ends: Array) -> Array:
    """Runs of digits, exactly, as uint64."""
    characters, inside, sizes = _characters(text, starts, ends)
    digits = characters - ord("0")
    wrong = ((digits > 9) & inside).any(0) | (sizes < 1) | (sizes > len(_LARGEST_INTEGER))
    if len(characters) >= len(_LARGEST_INTEGER):
        words = np.ascontiguousarray(characters[: len(_LARGEST_INTEGER)].T).view(f"S{len(_LARGEST_INTEGER)}").ravel()
        wrong |= (sizes == len(_LARGEST_INTEGER)) & (words > _LARGEST_INTEGER)
    if wrong.any():
        raise MalformedNumber(int(wrong.argmax()))
    return _value(digits, inside).astype(np.uint64)


def parse_reals(text: Array, starts: Array, ends: Array) -> Array:
    """Decimal numbers, in a dtype that holds them: exact up to 15 digits, and within two ulps of a double beyond."""
    characters, inside, sizes = _characters(text, starts, ends)
    digits = characters - ord("0")
    is_digit = (digits <= 9) & inside
    if (is_digit == inside).all() and sizes.min(initial=1) > 0 and len(characters) < len(_LARGEST_INTEGER):
        return _value(digits, inside)

    characters *= inside.view(np.uint8)
    place = _places(characters)
    is_point, is_mark = characters == ord("."), characters | 0x20 == ord("e")
    is_minus = characters == ord("-")
    is_sign = is_minus | (characters == ord("+"))
    points, marks = _count(is_point), _count(is_mark)
    mark = np.where(marks, _count(is_mark.view(np.uint8) * place), np.uint8(WIDEST))
    point = np.where(points, _count(is_point.view(np.uint8) * place), mark)
    in_mantissa = is_digit & (place < mark)
    mantissa_digits = _count(in_mantissa)
    known = _count(is_digit) + points + marks + is_sign[0] + _count(is_sign[1:] & is_mark[:-1])
    regular = (known == sizes) & (points <= 1) & (marks <= 1) & (point <= mark) & (mantissa_digits > 0)

    values = _value(digits, in_mantissa, np.float64).astype(np.float64, copy=False)
    decimals = _count(in_mantissa & (place > point))
    if marks.any():
        in_exponent = is_digit & (place > mark)
        exponent = np.minimum(_value(digits, in_exponent, np.float64).astype(np.float64), 999).astype(np.int64)
        exponent = np.where((is_minus[1:] & is_mark[:-1]).any(0), -exponent, exponent) - decimals
        regular &= (in_exponent.any(0) == marks) & (np.abs(exponent) < len(_POWERS_OF_TEN))
        values *= _POWERS_OF_TEN.take(exponent, mode="clip")
        values /= _POWERS_OF_TEN.take(-exponent, mode="clip")
    else:
        values /= _POWERS_OF_TEN.take(decimals)
    values *= 1 - 2 * is_minus[0].view(np.int8)

    for position in np.flatnonzero(~regular).tolist():
        word = text[starts[position] : ends[position]].tobytes()
        if not _NUMBER.fullmatch(word):
            raise MalformedNumber(position)
        values[position] = float(word)
    return values


def _characters(text: Array, starts: Array, ends: Array) -> tuple[Array, Array, Array]:
    """[place, word] characters, which of them belong to their word, and the words' sizes, cut off above WIDEST."""
    starts = np.ascontiguousarray(starts)
    sizes = ends - starts
    longest = int(sizes.max(initial=1))
    if longest > WIDEST:
        sizes = np.minimum(sizes, WIDEST + 1)
    sizes = sizes.astype(np.uint8)
    characters = np.empty((min(longest, WIDEST), len(starts)), np.uint8)
    for place, row in enumerate(characters):
        text[place:].take(starts, out=row, mode="clip")
    return characters, _places(characters) < sizes, sizes


def _places(characters: Array) -> Array:
    return np.arange(len(characters), dtype=np.uint8)[:, None]


def _count(rows: Array) -> Array:
    return rows.view(np.uint8).sum(0, dtype=np.uint8)  # type: ignore[no-any-return]


def _value(digits: Array, counted: Array, widest: type = np.uint64) -> Array:
    """The number that the counted digits of each column spell. Rows merge in pairs, in the narrowest type that fits."""
    used = np.flatnonzero(counted.any(1))
    rows = slice(used[0], used[-1] + 1) if len(used) else slice(1)
    ones = counted[rows].view(np.uint8)
    values, scales = digits[rows] * ones, ones * np.uint8(9)
    scales += np.uint8(1)
    dtypes = iter((np.uint8, np.uint16, np.uint32, np.uint64))
    while len(values) > 1:
        dtype = next(dtypes, widest)
        pairs = len(values) // 2
        merged: Array = values[::2].astype(dtype, copy=False)
        merged[:pairs] *= scales[1::2]
        merged[:pairs] += values[1::2]
        values = merged
        if len(values) > 1:  # The first row's scale is never used.
            merged = scales[::2].astype(dtype, copy=False)
            merged[1:pairs] *= scales[3::2]
            scales = merged
    return values[0]  # type: ignore[no-any-return]
