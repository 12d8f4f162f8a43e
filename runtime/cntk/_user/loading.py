"""Makes the objects for the user functions that a file names.

A file never makes us import anything. Its names are looked up among the callbacks that the script has registered,
and then among the subclasses of `UserFunction` that the script has defined or imported.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from cntk._user.inlining import inline
from cntk.variables import Variable
from cntk2onnx.graph import model
from cntk2onnx.graph.index import GraphIndex
from cntk2onnx.lowering.infer import forget_types, infer_types, note_edit
from cntk2onnx.lowering.ops import user
from cntk2onnx.lowering.ops.context import Call
from cntk2onnx.lowering.ops.operand import Operand

Deserialize = Callable[[list[Variable], str, dict[str, Any]], Any]

known_classes: dict[tuple[str, str], Deserialize] = {}
"""The `deserialize` of each subclass of `UserFunction` that has one, by its module and class name."""


def register_udf_deserialize_callback(op_name: str, callback: Deserialize) -> None:
    """`callback(inputs, name, state)` makes the user function that files store as `op_name`."""
    user.deserializers[op_name] = _Deserializer(callback)
    note_edit()


class _Deserializer:
    def __init__(self, callback: Deserialize) -> None:
        self.callback = callback

    def __call__(self, call: Call, operands: Sequence[Operand]) -> Sequence[Operand]:
        """For a graph that was read before the registration."""

        def build(inputs: list[Variable]) -> Any:
            made = self.callback(inputs, "", user.state_of(call.attributes))
            return getattr(made, "outputs", made)

        return inline(build, call, operands)


def deserialize_user_functions(root: model.GraphFunction) -> None:
    """Makes the object of each known function of a file. Only it knows the outputs that the graph does not use."""
    nodes = [node for node in reversed(GraphIndex(root).enclosing) if node.op == user.USER_FUNCTION]
    for node in nodes:
        if (callback := _callback(node.attributes)) is None:
            continue
        infer_types(node.inputs)
        made = callback([Variable.of(x) for x in node.inputs], node.name, user.state_of(node.attributes))
        if hasattr(type(made), "_become") and [x.node for x in made.inputs] == node.inputs:
            made._become(node)
        else:
            node.attributes[user.CODE] = _Rebuilt(callback, user.state_of(node.attributes))
    if nodes:
        forget_types(root, settled=True)


class _Rebuilt(_Deserializer):
    """The code of a node whose callback returns a graph, which is built anew for each translation."""

    def __init__(self, callback: Deserialize, state: dict[str, Any]) -> None:
        super().__init__(callback)
        self.serialize = state.copy


def _callback(attributes: dict[str, Any]) -> Deserialize | None:
    if isinstance(found := user.registered(user.deserializers, attributes), _Deserializer):
        return found.callback
    if user.registered(user.equivalents, attributes):
        return None
    return known_classes.get((attributes["module"], attributes.get("class", "")))
