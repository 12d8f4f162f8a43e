"""Recognizes an array that seems to say where sequences end, under a name that the reader does not know.

Passing over it would make frames of the padding, or one sequence of many. It is not used on a guess either: the reader
refuses the file.
"""

from __future__ import annotations

import re
from collections.abc import Callable

import numpy as np

from cntk2onnx_runtime.sparse import Array

_LABELS = re.compile(r"(^|[_.])(y|labels?|targets?|class(es)?)($|_(?!len|mask|size))", re.IGNORECASE)


def may_tell_lengths(name: str, shape: tuple[int, ...], read: Callable[[], Array], data: tuple[int, ...]) -> bool:
    """Whether an array could be the lengths, mask or offsets of `data`, which is (sequences, time) or (frames,)."""
    if _LABELS.search(name):  # Class numbers look just like lengths.
        return False
    sizes = tuple(size for size in shape if size != 1)
    if len(data) == 2 and shape[:2] == data and set(shape[2:]) <= {1}:
        return _is_mask(read().reshape(data))
    if len(sizes) > 1 or max(sizes, default=1) > data[0] + 1:
        return False
    numbers = read().ravel()
    if numbers.dtype.kind == "b" or not (np.isfinite(numbers) & (numbers == np.floor(numbers))).all():
        return False
    if len(data) == 2:
        return len(numbers) == data[0] and bool(0 < numbers.min() < data[1] and numbers.max() <= data[1])
    return _splits(numbers.astype(np.float64), data[0])


def _is_mask(flags: Array) -> bool:
    """Zeros and ones that change at most once along each sequence, and do so somewhere."""
    changes = np.count_nonzero(flags[:, 1:] != flags[:, :-1], axis=1)
    return bool(((flags == 0) | (flags == 1)).all() and changes.max() == 1)


def _splits(numbers: Array, frames: int) -> bool:
    """Lengths, or the places where sequences start or end."""
    are_lengths = numbers.min() > 0 and numbers.sum() == frames
    are_bounds = (np.diff(numbers) > 0).all() and (numbers[0] == 0 or numbers[-1] == frames)
    inner = np.count_nonzero((numbers > 0) & (numbers < frames))
    # As many rising numbers as frames are the frames' own numbers, or their times.
    return bool(inner and (are_lengths or (are_bounds and len(numbers) < frames and numbers[-1] <= frames)))
