"""User functions. The strings that a file names them by are keys of tables, and are never imported."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cntk2onnx.errors import GraphError
from cntk2onnx.graph.model import GraphFunction
from cntk2onnx.lowering.ops.context import Call
from cntk2onnx.lowering.ops.known_functions import KERAS_RESHAPE, KNOWN_FUNCTIONS
from cntk2onnx.lowering.ops.operand import Operand
from cntk2onnx.lowering.ops.registry import cntk_op

USER_FUNCTION = "UserFunction"
Implementation = Callable[[Call, Sequence[Operand]], Sequence[Operand]]

equivalents: dict[str, Implementation] = {}
"""What users registered to take a function's place."""
deserializers: dict[str, Implementation] = {}
"""What users registered to make the Python object of a function in a file."""
CODE = "code"
"""The attribute that holds the Implementation of a function made in Python. No reader sets it."""


def state_of(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """What the file stored or, for a function made in Python, what its `serialize` gives now."""
    return dict(attributes[CODE].serialize() if CODE in attributes else attributes["state"])


def registered(table: Mapping[str, Implementation], attributes: Mapping[str, Any]) -> Implementation | None:
    return table.get(attributes["op_name"]) or table.get(f"{attributes['module']}.{attributes.get('class')}")


def implementation(attributes: Mapping[str, Any]) -> Implementation | None:
    own = registered(equivalents, attributes) or attributes.get(CODE) or registered(deserializers, attributes)
    return own or (_known if _class_of(attributes) in KNOWN_FUNCTIONS else None)


def python_code(attributes: Mapping[str, Any]) -> Any:
    """The code of a function made in Python, unless an equivalent replaces it. It also runs a recurrence around it."""
    return None if registered(equivalents, attributes) else attributes.get(CODE)


def _class_of(attributes: Mapping[str, Any]) -> tuple[str, str]:
    return attributes["module"], attributes.get("class", "")


def _known(call: Call, operands: Sequence[Operand]) -> Sequence[Operand]:
    if len(operands) != 1:
        raise GraphError(f"the number of its inputs must be 1, not {len(operands)}")
    return [KNOWN_FUNCTIONS[_class_of(call.attributes)](call, operands[0])]


def is_reshape_batch(function: GraphFunction) -> bool:
    """Whether it is Keras' ReshapeBatch, with no code of the user's in its place."""
    if function.op != USER_FUNCTION or len(function.inputs) != 1 or len(function.outputs) != 1:
        return False
    return _class_of(function.attributes) == KERAS_RESHAPE and implementation(function.attributes) is None


def ways_out(op_name: str) -> str:
    return (
        f"Register an equivalent with cntk2onnx.register_equivalent({op_name!r}, ...), in Python or in a file given "
        "with --plugin, or cut the graph around the function with --inputs and --outputs."
    )


@cntk_op(USER_FUNCTION)
def user_function(call: Call, *operands: Operand) -> tuple[Operand, ...]:
    """A registered equivalent, or else Python code, which only a Session made in that process can run."""
    translate = implementation(call.attributes)
    assert translate is not None
    outputs = tuple(translate(call, operands))
    if len(outputs) < call.outputs:
        raise GraphError(
            f"the graph uses {call.outputs} outputs, but the code for {call['op_name']!r} has {len(outputs)}"
        )
    return outputs[: call.outputs]  # A file tells only of those that its graph uses.
