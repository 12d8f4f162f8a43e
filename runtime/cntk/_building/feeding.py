"""From the data that scripts pass, with its start flags, to what a program is fed."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from cntk.core import MinibatchData, NDArrayView, Value
from cntk.variables import Stored
from cntk2onnx.core.node import Array
from cntk2onnx.errors import Error
from cntk2onnx.execution.program import Minibatch
from cntk2onnx.graph.edit import label
from cntk2onnx.graph.model import GraphVariable
from cntk2onnx_runtime import PackedValue
from cntk2onnx_runtime.sparse import SparseRows, is_sparse

_CELLS_PER_NUMBER = 64
"""Data this sparse, or more so, is multiplied by gathering rows."""


def split_flags(given: Any) -> tuple[Any, Any]:
    """The data, and its start flags or None. A pair with anything but flags in second place is data itself."""
    if not (type(given) is tuple and len(given) == 2):
        return given, None
    data, flags = given
    if flags is None or isinstance(data, Mapping):
        return data, flags
    are_flags = isinstance(flags, list | tuple | np.ndarray) and all(isinstance(x, bool | np.bool_) for x in flags)
    return given if are_flags else (given, None)


def plain_data(variable: GraphVariable, data: Any) -> Any:
    """What a Session takes."""
    if isinstance(data, MinibatchData):
        data = data.data
    if isinstance(data, Value | NDArrayView):
        return data.batch_for(variable.shape or ())
    return data.value if isinstance(data, Stored) else data


def minibatch_of(arguments: Mapping[GraphVariable, Any], shared_flags: Any) -> Minibatch:
    values: dict[GraphVariable, Any] = {}
    found, mostly_zeros = [], []
    for x, given in arguments.items():
        if type(given) is np.ndarray and shared_flags is None:
            values[x] = given
            continue
        data, flags = split_flags(given)
        if flags is not None and shared_flags is not None:
            raise Error("give start flags for all inputs together or with an input's data, but not both ways")
        flags, data = shared_flags if flags is None else flags, data.data if isinstance(data, MinibatchData) else data
        values[x] = plain_data(x, data)
        if not x.is_sparse and _is_mostly_zeros(x, values[x]):
            mostly_zeros.append(x)
        if flags is not None and len(flags):
            if isinstance(data, Value):
                raise Error("a Value has start flags of its own; give them to Value.create")
            if len(x.dynamic_axes or ()) == 2:
                values[x] = values[x], [True] * len(flags)  # It tells a Session how many sequences an array holds.
            elif not all(flags) and not any(len(other.dynamic_axes or ()) == 2 for other in arguments):
                raise Error(f"a start flag is False, but {label(x)} has no sequence axis")
            found.append(_origins(np.array(flags, bool), None))
        elif isinstance(data, Value) and data.starts is not None:
            found.append(_origins(data.starts, data.continues))
    if any(not np.array_equal(origins, found[0]) for origins in found[1:]):
        raise Error("the inputs have different start flags")
    return Minibatch(values, found[0] if found else None, tuple(mostly_zeros))


def _is_mostly_zeros(variable: GraphVariable, data: Any) -> bool:
    """Scripts often feed a reader's one-hot rows to an input that they did not declare sparse."""
    if type(data) is PackedValue:
        data = data.held()[0]
    elif type(data) is list and data:
        data = data[0]
    if not is_sparse(data) or variable.shape != data.shape[1:]:
        return False
    numbers = len(data.data) if isinstance(data, SparseRows) else int(data.nnz)
    return numbers * _CELLS_PER_NUMBER <= math.prod(data.shape)


def _origins(starts: Array, continues: Array | None) -> Array:
    return np.where(starts, -1, np.arange(len(starts)) if continues is None else continues)


def ends_sweep(arguments: Any) -> bool | None:
    """What a reader's data says, or None if the data is not from a reader."""
    given = arguments.values() if isinstance(arguments, Mapping) else [arguments]
    flags = [data.end_of_sweep for data in given if isinstance(data, MinibatchData)]
    return any(flags) if flags else None


def is_empty(arguments: Any) -> bool:
    """Whether it is what a reader gives once its data has ended, or to a process that gets no part of a minibatch."""
    if not isinstance(arguments, Mapping):
        return arguments is None
    return all(isinstance(data, MinibatchData) and not data.num_samples for data in arguments.values())
