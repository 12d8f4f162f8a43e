"""The list of sequences that `eval` gives."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray


class _RaggedList(list[NDArray[Any]]):
    """NumPy used to make an array of objects from sequences of unequal lengths, and scripts rely on that.

    It now refuses to do so for a plain list, so this one tells it how.
    """

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if dtype is None and len({np.shape(sequence) for sequence in self}) > 1:
            return np.fromiter(self, object, len(self))
        return np.array(list(self), dtype, copy=copy)


def as_list(sequences: Iterable[NDArray[Any]]) -> list[NDArray[Any]]:
    items = list(sequences)
    return _RaggedList(items) if len(items) > 1 and len(set(map(len, items))) > 1 else items
