"""The settings of an op in the form in which CNTK's Python API shows them."""

from __future__ import annotations

from typing import Any

from cntk.axis import Axis
from cntk2onnx.formats.v2.schema import UNKNOWN_SHAPE
from cntk2onnx.graph.axis import AxisKind, GraphAxis
from cntk2onnx.graph.model import GraphFunction
from cntk2onnx.lowering.infer import infer_types
from cntk2onnx.lowering.ops.geometry import per_axis

CUSTOM = "customAttributes"
_KERNEL_DEFAULTS = {"strides": 1, "dilation": 1, "lowerPad": 0, "upperPad": 0, "autoPadding": False, "sharing": True}


def shown_attributes(function: GraphFunction) -> dict[str, Any]:
    infer_types(function.outputs)
    shapes = [x.shape or () for x in function.inputs]
    attributes = dict(function.attributes)
    if function.op == "Convolution" and (rank := len(shapes[1])):
        attributes["kernelShape"] = shapes[0][-rank:]
        for key in _KERNEL_DEFAULTS.keys() & attributes.keys():
            attributes[key] = type(attributes[key])(per_axis(attributes[key], rank, [_KERNEL_DEFAULTS[key]] * rank))
    if attributes.get("poolingWindowShape") == UNKNOWN_SHAPE and shapes[0]:
        attributes["poolingWindowShape"] = shapes[0][1:]
    return {key: _shown(value, len(shapes[0]) if shapes else 0) for key, value in attributes.items()}


def _shown(value: Any, rank: int) -> Any:
    if isinstance(value, list):
        return [_shown(item, rank) for item in value]
    if not isinstance(value, GraphAxis):
        return value
    if value.kind != AxisKind.STATIC:
        return Axis(value)
    # CNTK numbers static axes from the last one.
    return "ordered", "static", -value.index - 1 + (rank if value.index >= 0 else 0)
