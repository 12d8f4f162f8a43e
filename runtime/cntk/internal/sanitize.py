"""Brings the many forms in which scripts give shapes, types and values into one."""

from __future__ import annotations

from typing import Any

import numpy as np

from cntk._building.function import Function
from cntk._building.operators import Operators
from cntk.core import NDArrayView, Value
from cntk.ops import combine
from cntk.variables import Constant, Variable, as_dtype

__all__ = [
    "sanitize_batch", "sanitize_dtype_cntk", "sanitize_dtype_numpy", "sanitize_function", "sanitize_input",
    "sanitize_precision", "sanitize_shape", "sanitize_value",
]  # fmt: skip


def sanitize_shape(shape: Any) -> tuple[Any, ...]:
    return (shape,) if np.isscalar(shape) else tuple(shape)


def sanitize_precision(precision: Any) -> type[np.generic]:
    return as_dtype(precision).type


_as_tuple = sanitize_shape
sanitize_dtype_numpy = sanitize_dtype_cntk = sanitize_precision


def sanitize_input(arg: Any, fallback_dtype: Any = np.float32, reshape: Any = None) -> Operators:
    """A variable or function as it is, and numbers as a constant."""
    if isinstance(arg, Operators):
        return arg
    return Constant(np.reshape(arg, reshape) if reshape else arg, dtype=fallback_dtype)


def sanitize_function(arg: Variable | Function) -> Function:
    return arg if isinstance(arg, Function) else combine([arg])


def sanitize_value(shape: Any, value: Any, dtype: Any, device: object) -> NDArrayView:
    """An array, or a number that fills `shape`."""
    return NDArrayView.from_dense(Constant(value, shape, dtype).value, device)


def sanitize_batch(var: Variable, batch: Any, seq_starts: Any = None, device: object = None) -> Value:
    return batch if isinstance(batch, Value) and seq_starts is None else Value.create(var, batch, seq_starts, device)
