"""Types for the arguments of a `@Function`, for `update_signature` and for `input_variable(**a_type)`.

`Tensor[3, 4]` is a batch of samples, `SparseTensor[9]` a sparse one, and `ParameterTensor[3]` has no batch axis. A
NumPy type may come before the sizes. `Sequence[Tensor[3]]` and `SequenceOver[axis][Tensor[3]]` add a sequence axis.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cntk._building.signatures import FLOAT_TYPES, Signature, VariableType, declared_type
from cntk.axis import Axis
from cntk.variables import Record, Variable

__all__ = [
    "Axis", "ParameterTensor", "Record", "Sequence", "SequenceOver", "Signature", "SparseTensor", "Tensor", "Variable",
    "tensor",
]  # fmt: skip


@dataclass(frozen=True)
class _Generic:
    """Something that square brackets complete."""

    complete: Callable[[Any], Any]

    def __getitem__(self, item: Any) -> Any:
        return self.complete(item)


def _tensors(is_sparse: bool, *dynamic_axes: Axis) -> _Generic:
    def complete(item: Any) -> VariableType:
        shape = item if isinstance(item, tuple) else (item,)
        dtype = {"dtype": shape[0]} if shape and any(shape[0] is each for each in FLOAT_TYPES) else {}
        return VariableType(shape=shape[len(dtype) :], is_sparse=is_sparse, dynamic_axes=list(dynamic_axes), **dtype)

    return _Generic(complete)


def _sequences(axis: Axis) -> _Generic:
    def complete(item: Any) -> VariableType:
        frame = declared_type(item)
        if frame is None or len(frame.dynamic_axes) > 1:
            raise TypeError(f"a sequence holds tensors or numbers, not {item}")
        return VariableType(**frame | {"dynamic_axes": [Axis.default_batch_axis(), axis]})

    return _Generic(complete)


Tensor = _tensors(False, Axis.default_batch_axis())
SparseTensor = _tensors(True, Axis.default_batch_axis())
ParameterTensor = _tensors(False)
tensor = Tensor[-2]
"""A tensor whose shape is not known yet."""
Sequence = _sequences(Axis.default_dynamic_axis())
SequenceOver = _Generic(_sequences)
