"""Gives variables and functions the methods that are built on the rest of the package.

`x + y` calls `plus`, which returns a `Function`. If the classes imported what their methods call, every module would
import every other. So the classes only declare these methods, and they are all attached here.
"""

from __future__ import annotations

import numbers
import operator
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from cntk import ops
from cntk._building.function import Function
from cntk._building.operators import Operators
from cntk.default_options import default_override_or, get_global_option, overridden
from cntk.train import shortcuts
from cntk.variables import Variable
from cntk2onnx.errors import GraphError
from cntk2onnx.graph.edit import label
from cntk2onnx.graph.handle import variable_behind

_BINARY: dict[str, Callable[..., Function]] = {
    "add": ops.plus,
    "sub": ops.minus,
    "mul": ops.element_times,
    "truediv": ops.element_divide,
    "matmul": ops.times,
    "pow": ops.pow,
}
_UFUNCS: dict[np.ufunc, Callable[..., Function]] = {
    np.add: ops.plus,
    np.subtract: ops.minus,
    np.multiply: ops.element_times,
    np.divide: ops.element_divide,
    np.matmul: ops.times,
    np.power: ops.pow,
    np.absolute: ops.abs,
    np.negative: ops.negate,
    np.square: lambda x: x * x,
}
"""NumPy falls back on a variable's operators for these, so CNTK's scripts could use them to build ops."""


def _from_ufunc(_: Operators, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
    """NumPy also comes here for `array * variable`."""
    return _UFUNCS[ufunc](*operands) if ufunc in _UFUNCS and method == "__call__" and not options else NotImplemented


def _reflected(op: Callable[..., Function]) -> Callable[[Any, Any], Function]:
    return lambda right, left: op(left, right)


def _subscript(x: Operators, index: Any) -> Operators:
    """Slices the static axes. As in CNTK, an integer index keeps its axis, with size 1."""
    items = index if isinstance(index, tuple) else (index,)
    first_axis = -_leading_indices(x)
    for place, item in enumerate(items):
        if item is Ellipsis:
            first_axis = -len(items)
        else:
            x = _indexed(x, first_axis + place, item)
    return x


def _leading_indices(x: Operators) -> int:
    """Keras' backend sets align_axis, so that an index counts the dynamic axes too, as it does in other libraries."""
    if get_global_option("align_axis", 0) != 1:
        return 0
    axes = variable_behind(x).dynamic_axes
    count = 1 if axes is None else len(axes)  # CNTK lists axes that are not known yet as one.
    return int(overridden(None, "axis_offset", default_override_or(count))) if count else 0


def _indexed(x: Operators, axis: int, item: Any) -> Operators:
    if isinstance(item, numbers.Integral):
        return ops.slice(x, axis, int(item), int(item) + 1)
    if isinstance(item, list | tuple):
        if not all(isinstance(each, numbers.Integral) for each in item):
            raise IndexError(f"a list of indices holds integers, unlike {item}")
        return ops.splice(*(_indexed(x, axis, operator.index(each)) for each in item), axis=axis)
    if not isinstance(item, slice):
        raise IndexError(f"an index is an integer, a slice, a list of integers or ..., not {type(item).__name__}")
    if item.start or item.stop:
        return ops.slice(x, axis, item.start or 0, item.stop or 0, item.step)
    if item.step not in (None, 1):
        warnings.warn("as in CNTK, a step without bounds is ignored; use slice(x, axis, 0, 0, step)", stacklevel=3)
    return x


def _owner(variable: Variable) -> Function:
    """The op that computes this output."""
    if variable.node.owner is None:
        raise GraphError(f"{label(variable.node)} is not the output of a function")
    return Function.of(variable.node.owner, composite=False)


def attach_methods() -> None:
    methods: dict[type, dict[str, Any]] = {
        Operators: {
            **{f"__{name}__": op for name, op in _BINARY.items()},
            **{f"__r{name}__": _reflected(op) for name, op in _BINARY.items()},
            "__abs__": ops.abs,
            "__neg__": ops.negate,
            "__array_ufunc__": _from_ufunc,
            "__getitem__": _subscript,
        },
        Function: {"train": shortcuts.train, "test": shortcuts.test},
        Variable: {"owner": property(_owner)},
    }
    for cls, members in methods.items():
        for name, member in members.items():
            setattr(cls, name, member)
