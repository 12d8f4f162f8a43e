"""The common base of variables and functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from cntk._building.function import Function


class Operators:
    """Arithmetic and indexing. These build ops, which in turn need this class, so `cntk._methods` fills them in."""

    node: Any
    """The function or variable of the plain graph that this stands for."""

    __add__: ClassVar[Callable[[Any, Any], Function]]
    __radd__: ClassVar[Callable[[Any, Any], Function]]
    __sub__: ClassVar[Callable[[Any, Any], Function]]
    __rsub__: ClassVar[Callable[[Any, Any], Function]]
    __mul__: ClassVar[Callable[[Any, Any], Function]]
    __rmul__: ClassVar[Callable[[Any, Any], Function]]
    __truediv__: ClassVar[Callable[[Any, Any], Function]]
    __rtruediv__: ClassVar[Callable[[Any, Any], Function]]
    __matmul__: ClassVar[Callable[[Any, Any], Function]]
    __rmatmul__: ClassVar[Callable[[Any, Any], Function]]
    __pow__: ClassVar[Callable[[Any, Any], Function]]
    __rpow__: ClassVar[Callable[[Any, Any], Function]]
    __abs__: ClassVar[Callable[[Any], Function]]
    __neg__: ClassVar[Callable[[Any], Function]]
    __array_ufunc__: ClassVar[Callable[..., Any]]
    __getitem__: ClassVar[Callable[[Any, Any], Any]]

    def __iter__(self) -> Any:
        raise TypeError("a variable cannot be iterated over; index it or use sequence ops")
