"""Recognizes an array that seems to say where sequences end, under a name that the reader does not know.

Passing over it would make frames of the padding, or one sequence of many. It is not used on a guess either: the reader
refuses the file. Small whole numbers can be many things, so the words of the array's name count as well.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache

import numpy as np

from cntk2onnx_runtime.sparse import Array

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_ABOUT_ENDS = re.compile(r"(seq)?len(s|gths?)?|masks?|sizes?|pad(s|ding)?|offsets?|starts?|ends?|splits?|reset|done")
_ABOUT_OTHERS = re.compile(r"y|labels?|targets?|class(es)?|tags?|ratings?|weights?|means?|std")
_ABOUT_NUMBERING = re.compile(r"ind(ex|ices)|ids?")
_ABOUT_SEQUENCES = re.compile(r"seq(s|id|ids|uences?)?|utt(erances?)?|segments?")


def may_tell_lengths(name: str, shape: tuple[int, ...], read: Callable[[], Array], data: tuple[int, ...]) -> bool:
    """Whether an array could be the lengths, mask or offsets of `data`, which is (sequences, time) or (frames,)."""
    read = cache(read)
    words = [word.lower() for word in _WORD.findall(name)]
    named_so, names_other, names_numbering, names_sequences = (
        any(map(pattern.fullmatch, words))
        for pattern in (_ABOUT_ENDS, _ABOUT_OTHERS, _ABOUT_NUMBERING, _ABOUT_SEQUENCES)
    )
    vector = tuple(size for size in shape if size != 1)
    if vector == data and len(data) == 1:
        if named_so or names_sequences:
            return _marks_frames(read().ravel())
        if not names_other and _groups_frames(read().ravel()):
            return True
    if (names_other or names_numbering) and not named_so:
        return False
    if len(data) == 2 and shape[:2] == data and (named_so or set(shape[2:]) <= {1}):
        return _is_mask(read().reshape(*data, -1), named_so)
    if len(vector) > 1 or max(vector, default=1) > data[0] + 1:
        return False
    numbers = read().ravel()
    if numbers.dtype.kind == "b" or not _are_whole(numbers):
        return False
    least = 0 if named_so else 1  # Under another name, numbers from 0 are more likely classes or positions.
    if len(data) == 2:
        return len(numbers) == data[0] and bool(least <= numbers.min() < data[1] and numbers.max() <= data[1])
    return _splits(numbers.astype(np.float64), data[0], least, named_so)


def _are_whole(numbers: Array) -> bool:
    return bool((np.isfinite(numbers) & (numbers == np.floor(numbers))).all())


def _is_mask(flags: Array, named_so: bool) -> bool:
    """Whether `flags`, as [sequences, time, any], leave out some frames.

    CNTK's own masks have a 2 where a sequence starts. Unless the name tells, the gaps must all lie at one end.
    """
    present = flags != 0
    changes = np.count_nonzero(present[:, 1:] != present[:, :-1], axis=1).max()
    if named_so:
        return bool(changes)
    return bool(changes == 1 and np.isin(flags[:, 0], (0, 1, 2)).all() and np.isin(flags[:, 1:], (0, 1)).all())


def _marks_frames(numbers: Array) -> bool:
    """Whether a number for each frame could be the id of its sequence, or a flag on the first frame of each."""
    only_first_is_flagged = numbers[0] == 1 and not numbers[1:].any()
    return _are_whole(numbers) and bool((numbers != numbers[0]).any()) and not only_first_is_flagged


def _groups_frames(numbers: Array) -> bool:
    """Whether a number for each frame goes through ids that never come back, or counts from 0 or 1 over and over."""
    if numbers.dtype.kind == "b" or not _are_whole(numbers):
        return False
    steps = np.diff(numbers.astype(np.float64))
    runs, restarts = 1 + np.count_nonzero(steps), numbers[1:][steps != 1]
    if 1 < runs < len(numbers) and runs == len(np.unique(numbers)):
        return True
    return bool(numbers[0] in (0, 1) and 0 < len(restarts) < len(steps) / 2 and (restarts == numbers[0]).all())


def _splits(numbers: Array, frames: int, least: int, named_so: bool) -> bool:
    """Whether they are lengths of at least `least`, or the places where sequences start or end."""
    are_lengths = numbers.min() >= least and numbers.sum() == frames
    are_bounds = (np.diff(numbers) > 0).all() and (named_so or numbers[0] == 0 or numbers[-1] == frames)
    inner = np.count_nonzero((numbers > 0) & (numbers < frames))
    # As many rising numbers as frames are the frames' own numbers, or their times.
    return bool(inner and (are_lengths or (are_bounds and len(numbers) < frames and numbers[-1] <= frames)))
