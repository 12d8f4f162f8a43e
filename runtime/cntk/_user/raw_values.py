"""What a user function gets if it sets `as_numpy=False`.

CNTK hands such a function the objects of its C++ bindings, whose `data` and `shape` are methods and not properties.
These take both spellings.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from cntk.core import NDArrayView, Value
from cntk2onnx_runtime import PackedValue


class _Shape(tuple[int, ...]):
    def __call__(self) -> Self:
        return self


class _RawView(NDArrayView):
    def __call__(self) -> Self:
        return self

    def as_shape(self, shape: Sequence[int]) -> NDArrayView:
        return _raw(super().as_shape([int(size) for size in shape]))


class _RawValue(Value):
    @property
    def data(self) -> NDArrayView:
        return _raw(super().data)

    @property
    def shape(self) -> tuple[int, ...]:
        return _Shape(super().shape)


def _raw(view: NDArrayView) -> NDArrayView:
    raw = object.__new__(_RawView)
    vars(raw).update(vars(view), shape=_Shape(view.shape))
    return raw


def as_value(data: Any) -> Value:
    """From an array, or a list with an array for each sequence."""
    if isinstance(data, list):
        data = PackedValue(np.concatenate(data), [len(sequence) for sequence in data])
    raw = object.__new__(_RawValue)
    vars(raw).update(vars(Value.holding(data)))
    return raw


def as_arrays(value: Any, has_sequences: bool) -> Any:
    """The inverse of `as_value`. Anything else is left for the checks on what a user function returns."""
    if isinstance(value, Value) and has_sequences:
        return value.as_sequences()
    return np.asarray(value) if isinstance(value, Value | NDArrayView) else value
