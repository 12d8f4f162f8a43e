"""Writes the body of an ONNX function in the place of its call, for files that cannot hold functions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from cntk2onnx.core.node import constant

if TYPE_CHECKING:
    from cntk2onnx.core.emit import Argument, Emitter

_LITERAL_TYPES = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}


def expand(
    op: Emitter,
    functions: Sequence[onnx.FunctionProto],
    called: tuple[str, str],
    inputs: Sequence[Argument],
    attributes: Mapping[str, Any],
) -> tuple[str, ...]:
    """Emits the function with this domain and name. Each of its ops is written in the target's opset, or refused."""
    function = next(each for each in functions if (each.domain, each.name) == called)
    given = {each.name: _value(each) for each in function.attribute_proto} | dict(attributes)
    values: dict[str, Argument] = dict(zip(function.input, inputs, strict=False))
    for node in function.node:
        if any(each.HasField("g") for each in node.attribute):
            raise op.refusal(f"a function that holds ONNX's {node.op_type}")
        arguments, settings = [values.get(name) for name in node.input], _settings(node, given)
        results: Sequence[Argument]
        if node.domain:
            results = expand(op, functions, (node.domain, node.op_type), arguments, settings)
        elif node.op_type == "Constant":
            results = [constant(value, _LITERAL_TYPES.get(key)) for key, value in settings.items()]
        else:
            results = op.node(node.op_type, arguments, len(node.output), **settings)
        values.update(zip(node.output, results, strict=True))
        values.pop("", None)  # The name of an output that is not wanted, and of an input that is left out.
    return tuple(op.Identity(values[name]) for name in function.output)


def _settings(node: onnx.NodeProto, given: Mapping[str, Any]) -> dict[str, Any]:
    """The node's attributes, with those that refer to the function's own filled in."""
    own = {each.name: _value(each) for each in node.attribute if not each.ref_attr_name}
    return own | {each.name: given[each.ref_attr_name] for each in node.attribute if each.ref_attr_name in given}


def _value(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
