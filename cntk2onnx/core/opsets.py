"""Writes an op of opset 18, the one that primitives speak, in the form that a portable file's opset has for it.

Most differences are inputs that used to be attributes. The rest are the functions in `_FORMS`, as are the detours
around single ops that some runtime computes wrongly. Detours that need more than the op itself are in the primitives,
under `target.any_runtime`.

What then still does not fit ONNX's schema of the op is refused.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
from onnx import helper

from cntk2onnx.core.node import FLOAT32, FLOAT64, INT64, Node, computed_as, constant, size
from cntk2onnx.core.primitives.math import greater, less, where
from cntk2onnx.core.primitives.move import arange, move_axis, reshape, resized, unsqueeze
from cntk2onnx.core.target import FUNCTION_OPSET
from cntk2onnx.errors import UnsupportedError

if TYPE_CHECKING:
    from cntk2onnx.core.emit import Argument, Emitter


class InexpressibleError(UnsupportedError):
    """The target has no ops for some node."""

    def __init__(self, need: str, origin: str = "") -> None:
        super().__init__(f"{f'the node {origin!r}' if origin else 'the graph'} needs {need}")


@dataclass
class Operation:
    """An ONNX node that is about to be written."""

    op_type: str
    inputs: list[Any]
    attributes: dict[str, Any]


_Form = Callable[["Emitter", Operation], "str | Node | None"]
"""It changes the operation in place, or returns other ops' result to use instead."""
_FORMS: dict[str, tuple[int, _Form]] = {}
_EVERY_OPSET = 1000
_SHORT_AXIS = 256

_FORMER_ATTRIBUTES = {
    # The opset from which the inputs after the first are inputs, and the attributes that they were until then.
    **dict.fromkeys(("ReduceSum", "Squeeze", "Unsqueeze"), (13, ("axes",))),
    **dict.fromkeys(
        (f"Reduce{kind}" for kind in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")),
        (18, ("axes",)),
    ),
    "Clip": (11, ("min", "max")),
    "Pad": (11, ("pads", "value")),
    "Slice": (10, ("starts", "ends", "axes")),
    "Split": (13, ("split",)),
    "TopK": (10, ("k",)),
}


def adapt(op: Emitter, operation: Operation) -> str | Node | None:
    """Makes the operation one of the target's opset, or returns what computes the same."""
    opset, first = op.target.opset, next(iter(operation.inputs), None)
    if operation.attributes.get("axis", 0) < 0 and isinstance(first, Node):
        operation.attributes["axis"] += first.rank
    below, form = _FORMS.get(operation.op_type, (0, None))
    if form and opset < below and (replacement := form(op, operation)):
        return replacement
    _inputs_to_attributes(op, operation)
    _fit_schema(op, operation)
    return None


def _inputs_to_attributes(op: Emitter, operation: Operation) -> None:
    since, keys = _FORMER_ATTRIBUTES.get(operation.op_type, (0, ()))
    if op.target.opset >= since:
        return
    for key, x in zip(keys, operation.inputs[1:], strict=False):
        if x is not None:
            array = op.known(x)
            if array is None:
                raise op.refusal(f"{operation.op_type} with {key} that only a run can tell")
            operation.attributes[key] = array.item() if key == "k" or not array.ndim else array.tolist()
    del operation.inputs[1 : 1 + len(keys)]


@functools.cache
def _schema(op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    schema = onnx.defs.get_schema(op_type, opset) if onnx.defs.has(op_type, opset) else None
    return None if schema is None or schema.deprecated else schema


def _fit_schema(op: Emitter, operation: Operation) -> None:
    """Drops the newer attributes that have their default, and refuses whatever else the opset's op does not take."""
    op_type = operation.op_type
    schema, spoken = _schema(op_type, op.target.opset), _schema(op_type, FUNCTION_OPSET)
    if op_type in ("If", "Loop", "Scan") and op_type not in op.target.control_flow:
        raise op.refusal(f"ONNX's {op_type}")
    if schema is None or spoken is None or op_type.startswith("Sequence") or op_type.endswith("Sequence"):
        raise op.refusal(f"ONNX's {op_type}")
    if len(operation.inputs) > schema.max_input:
        raise op.refusal(f"{op_type} with {len(operation.inputs)} inputs")
    for key in operation.attributes.keys() - schema.attributes.keys():
        default = spoken.attributes[key].default_value
        if not default.type or operation.attributes.pop(key) != helper.get_attribute_value(default):
            raise op.refusal(f"{op_type} with the attribute {key}")
    for position, x in enumerate(operation.inputs):
        if isinstance(x, Node) and not takes(op_type, op.target.opset, computed_as(x.dtype), position):
            raise op.refusal(f"{op_type} on {x.dtype}")


@functools.cache
def takes(op_type: str, opset: int, dtype: np.dtype[Any], position: int = 0) -> bool:
    """Whether the opset has the op, with this type for that input."""
    schema = _schema(op_type, opset)
    kind = onnx.TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(dtype)).lower()
    return schema is not None and f"tensor({kind})" in schema.inputs[min(position, len(schema.inputs) - 1)].types


def _form(*op_types: str, below: int = _EVERY_OPSET) -> Callable[[_Form], _Form]:
    def register(form: _Form) -> _Form:
        _FORMS.update(dict.fromkeys(op_types, (below, form)))
        return form

    return register


def _typed(op: Emitter, operation: Operation, position: int = 0) -> Node:
    """An input whose type the form must know."""
    x: Argument = operation.inputs[position]
    if not isinstance(x, Node):
        raise op.refusal(f"a newer {operation.op_type}")
    return x


@_form("Reshape")
def _reshape(op: Emitter, operation: Operation) -> None:
    """Without `allowzero`, an empty value can fail to take its new shape, but cannot take a wrong one."""
    operation.attributes.pop("allowzero", None)


@_form("Shape")
def _part_of_shape(op: Emitter, operation: Operation) -> str | None:
    if not operation.attributes:
        return None
    start, end = operation.attributes.get("start", 0), operation.attributes.get("end", np.iinfo(np.int64).max)
    whole = op.Shape(operation.inputs[0])
    if start >= 0 and end == start + 1:
        return op.Gather(whole, op.vector([start]), axis=0)
    return op.Slice(whole, op.vector([start]), op.vector([end]), op.vector([0]))


@_form("CastLike")
def _cast_like(op: Emitter, operation: Operation) -> str | None:
    x, like = operation.inputs
    return op.cast(x, computed_as(like.dtype)) if isinstance(like, Node) else None


@_form("ReduceSum", "ReduceMax", "ReduceMin", "ReduceProd")
def _reduction(op: Emitter, operation: Operation) -> str | None:
    """OpenCV 4 mixes up three or more axes, and after dropping an axis OpenVINO adds a bias along the wrong one."""
    x, *given = operation.inputs
    known = op.known(given[0]) if given else None
    if known is None or not known.size:
        return None
    axes = known.tolist()
    if not operation.attributes.get("keepdims", 1):
        return op.Squeeze(op.node(operation.op_type, operation.inputs)[0], op.vector(axes))
    if len(axes) > 2:
        operation.inputs = [op.node(operation.op_type, [x, op.vector(axes[2:])])[0], op.vector(axes[:2])]
    return None


@_form("And", "Or")
def _logic(op: Emitter, operation: Operation) -> str | None:
    """OpenCV 4 has neither op, and a OneHot needs one."""
    if not all(isinstance(x, Node) and x.rank for x in operation.inputs):
        return None
    combine = op.Mul if operation.op_type == "And" else op.Add
    return op.Greater(combine(*(op.cast(x, FLOAT32) for x in operation.inputs)), constant(0, FLOAT32))


@_form("Div")
def _divide_doubles(op: Emitter, operation: Operation) -> str | None:
    """OpenVINO gives zeros where a reduction of doubles is divided by a constant."""
    x, divisor = operation.inputs[0], op.known(operation.inputs[1])
    if divisor is None or divisor.dtype != FLOAT64 or not divisor.all():
        return None
    return op.Mul(x, constant(1 / divisor))


@_form("BatchNormalization", below=14)
def _batch_normalization(op: Emitter, operation: Operation) -> None:
    """ONNX's reference runtime mixes the batch's own statistics into the given ones, by the default momentum."""
    operation.attributes["momentum"] = 1.0


@_form("ScatterElements", below=18)
def _scatter_extremes(op: Emitter, operation: Operation) -> None:
    if operation.attributes.get("reduction") in ("max", "min"):
        raise op.refusal("a ScatterElements that keeps the extreme")


@_form("LessOrEqual", "GreaterOrEqual", below=12)
def _or_equal(op: Emitter, operation: Operation) -> str:
    strict = op.node(operation.op_type.removesuffix("OrEqual"), operation.inputs)[0]
    return op.Or(strict, op.Equal(*operation.inputs))


@_form("Equal", below=11)
def _equal_floats(op: Emitter, operation: Operation) -> str | None:
    if _typed(op, operation).dtype.kind != "f":
        return None
    differ = op.Or(op.Less(*operation.inputs), op.Greater(*operation.inputs))
    for x in operation.inputs:
        if (array := op.known(x)) is None or np.isnan(array).any():
            is_number = op.Or(op.Less(x, constant(1, x.dtype)), op.Greater(x, constant(0, x.dtype)))
            differ = op.Or(differ, op.Not(is_number))
    return op.Not(differ)


@_form("Max", "Min", below=12)
def _extreme_integer(op: Emitter, operation: Operation) -> Node | None:
    if _typed(op, operation).dtype.kind == "f":
        return None
    wins = greater if operation.op_type == "Max" else less
    values = [_typed(op, operation, position) for position in range(len(operation.inputs))]
    return functools.reduce(lambda a, b: where(wins(a, b), a, b), values)


@_form("Mod", below=10)
def _remainder(op: Emitter, operation: Operation) -> Node:
    a, b = _typed(op, operation), _typed(op, operation, 1)
    truncated = a - a // b * b
    return where(less(truncated * b, 0), truncated + b, truncated)


@_form("Range", below=11)
def _range(op: Emitter, operation: Operation) -> str | None:
    start, _, step = operation.inputs
    if op.known(start) != 0 or op.known(step) != 1:
        return None
    ones = op.ConstantOfShape(op.vector([_typed(op, operation, 1)]), value=np.ones(1, np.float32))
    return op.Gather(op.NonZero(ones), constant(0, INT64), axis=0)


@_form("Softmax", "LogSoftmax", below=13)
def _softmax(op: Emitter, operation: Operation) -> Node | None:
    """The older op flattens all axes from `axis` on into one."""
    x = _typed(op, operation)
    axis = operation.attributes.setdefault("axis", x.rank - 1)
    if all(n == 1 for n in x.shape[axis + 1 :]):
        return None
    moved = move_axis(x, axis, -1)
    return move_axis(op.wrap(op.node(operation.op_type, [moved], axis=-1)[0], x.dtype, moved.shape), -1, axis)


@_form("GatherElements", below=11)
def _gather_elements(op: Emitter, operation: Operation) -> str:
    x, indices, axis = _typed(op, operation), _typed(op, operation, 1), operation.attributes.get("axis", 0)
    flat = constant(0, INT64)
    for each, n in enumerate(x.shape):
        along = reshape(arange(indices.shape[each]), resized((1,) * x.rank, each, indices.shape[each]))
        flat = flat * n + (indices if each == axis else along)
    return op.Gather(reshape(x, [size(x.shape)]), flat, axis=0)


@_form("CumSum", below=11)
def _cumulative_sum(op: Emitter, operation: Operation) -> str | None:
    """Sums each place's own copy of the values, which is affordable only along a short axis."""
    x, along = _typed(op, operation), op.known(operation.inputs[1])
    if along is None or not isinstance(length := x.shape[axis := int(along)], int) or length > _SHORT_AXIS:
        return None
    order = np.tri(length, k=-operation.attributes.get("exclusive", 0), dtype=bool)
    counted = (order.T if operation.attributes.get("reverse") else order).reshape(
        (length, length) + (1,) * (x.rank - axis - 1)
    )
    return op.ReduceSum(where(constant(counted), unsqueeze(x, axis), 0), op.vector([axis + 1]), keepdims=0)
