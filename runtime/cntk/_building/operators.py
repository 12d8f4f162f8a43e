"""Arithmetic and indexing on variables and functions."""

from __future__ import annotations

import numbers
import operator
import warnings
from typing import TYPE_CHECKING, Any

import cntk

if TYPE_CHECKING:
    from cntk._building.function import Function


class Operators:
    __array_ufunc__ = None  # Makes `array * variable` reach __rmul__.

    def __add__(self, other: Any) -> Function:
        return cntk.plus(self, other)

    def __radd__(self, other: Any) -> Function:
        return cntk.plus(other, self)

    def __sub__(self, other: Any) -> Function:
        return cntk.minus(self, other)

    def __rsub__(self, other: Any) -> Function:
        return cntk.minus(other, self)

    def __mul__(self, other: Any) -> Function:
        return cntk.element_times(self, other)

    def __rmul__(self, other: Any) -> Function:
        return cntk.element_times(other, self)

    def __truediv__(self, other: Any) -> Function:
        return cntk.element_divide(self, other)

    def __rtruediv__(self, other: Any) -> Function:
        return cntk.element_divide(other, self)

    def __matmul__(self, other: Any) -> Function:
        return cntk.times(self, other)

    def __rmatmul__(self, other: Any) -> Function:
        return cntk.times(other, self)

    def __pow__(self, other: Any) -> Function:
        return cntk.pow(self, other)

    def __rpow__(self, other: Any) -> Function:
        return cntk.pow(other, self)

    def __abs__(self) -> Function:
        return cntk.abs(self)

    def __neg__(self) -> Function:
        return cntk.negate(self)

    def __getitem__(self, index: Any) -> Any:
        """Slices the static axes. As in CNTK, an integer index keeps its axis, with size 1."""
        items = index if isinstance(index, tuple) else (index,)
        result, first_axis = self, 0
        for place, item in enumerate(items):
            if item is Ellipsis:
                first_axis = -len(items)
            else:
                result = _indexed(result, first_axis + place, item)
        return result

    def __iter__(self) -> Any:
        raise TypeError("a variable cannot be iterated over; index it or use sequence ops")


def _indexed(x: Operators, axis: int, item: Any) -> Operators:
    if isinstance(item, numbers.Integral):
        return cntk.slice(x, axis, int(item), int(item) + 1)
    if isinstance(item, list | tuple):
        return cntk.splice(*(_indexed(x, axis, operator.index(each)) for each in item), axis=axis)
    if not isinstance(item, slice):
        raise IndexError(f"an index is an integer, a slice, a list of integers or ..., not {type(item).__name__}")
    if item.start or item.stop:
        return cntk.slice(x, axis, item.start or 0, item.stop or 0, item.step)
    if item.step not in (None, 1):
        warnings.warn("as in CNTK, a step without bounds is ignored; use slice(x, axis, 0, 0, step)", stacklevel=3)
    return x
