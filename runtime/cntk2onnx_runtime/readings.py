"""How an array is read where its shape allows several readings. Session, data files and Spark all ask here.

Whatever has two readings is refused with an InputError, to which the caller adds the input's name.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from cntk2onnx_runtime.errors import InputError
from cntk2onnx_runtime.signature import Entry
from cntk2onnx_runtime.sparse import Array, largest

Shape = tuple[int, ...]
Numbers = Callable[[], Iterable[Array]]
"""Gives an array's numbers in pieces. It is called only where the shape leaves a doubt."""
_LISTS, _PLAIN_NUMBERS = (list, tuple), (int, float)


def is_sample(entry: Entry, shape: Shape) -> bool:
    """Whether one sample written out in full can have this shape: its own, flattened, or a lone number."""
    return entry.fits(shape) or is_flat_sample(entry, shape) or (not shape and entry.shape == (1,))


def is_flat_sample(entry: Entry, shape: Shape) -> bool:
    return len(entry.shape) > 1 and shape == (entry.size,)


def can_be_ids(entry: Entry, rank: int, dtype: np.dtype[Any]) -> bool:
    """Token ids are integers, for an input that is not dense, in an array with nothing but dynamic axes."""
    return entry.encoding != "dense" and dtype.kind in "iu" and rank <= entry.dynamic_rank


def holds_ids(entry: Entry, shape: Shape, dtype: np.dtype[Any], numbers: Numbers, *, known_axes: int = 0) -> bool:
    """Whether an array holds token ids, as opposed to samples written out in full.

    `known_axes` is the number of leading axes that are certainly dynamic, as the rows of a table are.
    """
    if not can_be_ids(entry, len(shape), dtype):
        return False
    if len(entry.shape) == 1 and entry.shape not in (shape[-1:], (None,), (1,)):
        return True  # The usual case, settled without the search below: the last axis is not the vocabulary's size.
    if any(is_sample(entry, shape[leading:]) for leading in range(known_axes, len(shape) + 1)):
        _refuse_if_samples_are_possible(entry, shape, numbers)
    return True


def is_padded(entry: Entry, shape: Shape, dtype: np.dtype[Any], numbers: Numbers, lengths: Array) -> bool:
    """Whether sequences of these lengths lie padded as [batch, time, ...], as opposed to end to end."""
    frame_count, longest = sum(lengths.tolist()), largest(lengths)
    fits_end_to_end = shape[:1] == (frame_count,)
    fits_padded = len(shape) > 1 and shape[0] == len(lengths) and shape[1] >= longest
    if not (fits_end_to_end or fits_padded):
        raise InputError(
            f"the shape {shape} does not fit {len(lengths)} sequences of {frame_count} frames in all, "
            f"the longest of {longest}, neither padded nor end to end"
        )
    if not (fits_end_to_end and is_sample(entry, shape[1:])):
        return fits_padded
    if fits_padded and can_be_ids(entry, len(shape), dtype):
        _refuse_if_samples_are_possible(entry, shape, numbers)
        return True
    return False


def _refuse_if_samples_are_possible(entry: Entry, shape: Shape, numbers: Numbers) -> None:
    """Any integers can be counts, but a file that was exported to take ids takes only one-hot samples."""
    if entry.encoding == "sparse" or all(((piece == 0) | (piece == 1)).all() for piece in numbers()):
        raise InputError(
            f"integers of shape {shape} could be token ids, or samples of shape {entry.shape} that are one-hot or "
            "hold counts; give samples as floats, and ids end to end with their lengths, or as sparse rows"
        )


def refuse_masked(value: Any) -> None:
    """NumPy drops a mask without a word when it converts or joins arrays, so this has to come first."""
    if isinstance(value, np.ndarray):
        if type(value) is not np.ndarray and np.ma.is_masked(value):
            raise InputError(
                "a masked value could be padding or a missing reading; "
                "give each sequence at its own length, or fill the gaps with .filled(np.nan)"
            )
        if not value.dtype.hasobject:
            return
        value = value.ravel()
    elif not isinstance(value, _LISTS) or not value or type(value[0]) in _PLAIN_NUMBERS:
        return
    for item in value:
        if type(item) is not np.ndarray:
            refuse_masked(item)
