"""The types with which the arguments of a function are declared, such as `Sequence[Tensor[3]]`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from cntk.axis import Axis
from cntk.variables import Record, Variable
from cntk2onnx.formats.v2.schema import UNKNOWN_SHAPE

FLOAT_TYPES = (np.float16, np.float32, np.float64)


class VariableType(Record):
    """The arguments of `input_variable` that make up a type, so `input_variable(**a_type)` works."""

    def __call__(self) -> None:
        raise TypeError(f"{self} is a type; make an input of it with input_variable(**{self})")

    def __str__(self) -> str:
        shape, axes = self.get("shape", UNKNOWN_SHAPE), self.get("dynamic_axes", ())
        dtype = f"np.{np.dtype(self['dtype']).name}" if self.get("dtype") else "float"
        if shape == UNKNOWN_SHAPE:
            text = "tensor"
        elif not shape:
            text = dtype
        else:
            prefix = "Sparse" if self.get("is_sparse") else "" if axes else "Parameter"
            items = shape if dtype in ("float", "np.float32") else (dtype, *shape)
            text = f"{prefix}Tensor[{','.join(map(str, items))}]"
        for axis in axes:
            if axis in (Axis.default_dynamic_axis(), *Axis.unknown_dynamic_axes()):
                text = f"Sequence[{text}]"
            elif not axis.is_batch_axis:
                text = f"SequenceOver[{axis.name}][{text}]"
        return text


def type_of(x: Variable) -> VariableType:
    return VariableType(shape=x.shape, dtype=x.dtype, is_sparse=x.is_sparse, dynamic_axes=x.dynamic_axes)


def declared_type(annotation: object) -> VariableType | None:
    """`float` and NumPy's floating-point types stand for a batch of scalars. Other annotations declare nothing."""
    if annotation is float or any(annotation is each for each in FLOAT_TYPES):
        dtype = {} if annotation is float else {"dtype": annotation}
        return VariableType(shape=(), is_sparse=False, dynamic_axes=[Axis.default_batch_axis()], **dtype)
    if getattr(annotation, "__module__", None) == "typing" and getattr(annotation, "__name__", None) == "Sequence":
        raise TypeError("Python's typing.Sequence declares no input; use cntk.layers.typing.Sequence")
    return annotation if isinstance(annotation, VariableType) else None


def required_arguments(body: Callable[..., Any]) -> dict[str, Any]:
    """The annotation, or None, of each positional argument that has no default."""
    return {
        name: None if each.annotation is each.empty else each.annotation
        for name, each in inspect.signature(body).parameters.items()
        if each.default is each.empty and each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
    }


def Signature(*args: Any, **kwargs: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator that annotates the arguments of a Python function with these types, by position or by name."""

    def annotate(body: Callable[..., Any]) -> Callable[..., Any]:
        if body.__annotations__:
            raise ValueError(f"{body.__name__} already has annotations, so it takes no Signature")
        names = list(required_arguments(body))
        if sorted([*names[: len(args)], *kwargs]) != sorted(names) or len(args) > len(names):
            raise TypeError(f"{body.__name__} needs one type for each of ({', '.join(names)})")
        body.__annotations__ = dict(zip(names, args, strict=False)) | kwargs
        return body

    return annotate
