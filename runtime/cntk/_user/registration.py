"""What a user registers for the functions that a file names. Nothing else is ever run for a file."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import onnx

from cntk._building.function import Function
from cntk._user.function import UserFunction
from cntk._user.inlining import inline
from cntk._user.loading import register_udf_deserialize_callback
from cntk._user.onnx_call import OnnxEquivalent
from cntk2onnx.core.primitives.scripts import Script
from cntk2onnx.errors import Error
from cntk2onnx.lowering.infer import note_edit
from cntk2onnx.lowering.ops import user

Class = TypeVar("Class", bound=type[UserFunction])


def register_equivalent(
    function: str | type[UserFunction],
    equivalent: Any,
    *,
    backward: Any = None,
    shapes: Sequence[Sequence[int]] | None = None,
) -> None:
    """From now on `equivalent` takes the place of a user function, so a graph that has it exports as plain ONNX.

    Args:
        function: Its class, or its op name, which is "module.Class" unless the class chose another.
        equivalent: A Python function from `(inputs, state)` to outputs built from ops; or an onnxscript function or
            onnx.FunctionProto, whose attributes are taken from the state.
        backward: For an ONNX function, another from its inputs and its outputs' gradients to its inputs' gradients.
        shapes: For an ONNX function, the sample shape of each output, if ONNX cannot infer them.
    """
    name = function if isinstance(function, str) else function._op_name()
    if isinstance(equivalent, onnx.FunctionProto) or hasattr(type(equivalent), "to_function_proto"):
        user.equivalents[name] = OnnxEquivalent(Script(equivalent), backward and Script(backward), shapes)
    elif not callable(equivalent) or isinstance(equivalent, Function):
        raise TypeError(f"an equivalent is a function of (inputs, state) or an ONNX function, not {equivalent!r:.80}")
    elif backward is not None or shapes is not None:
        raise Error("an equivalent built from ops has their gradients and shapes, so it takes no backward or shapes")
    else:
        user.equivalents[name] = lambda call, operands: inline(
            lambda inputs: equivalent(inputs, user.state_of(call.attributes)), call, operands
        )
    note_edit()


def register_user_function(cls: Class, op_name: str | None = None) -> Class:
    """Lets files use the class, through its `deserialize`. `op_name` is for a class that was saved under another."""
    register_udf_deserialize_callback(op_name or cls._op_name(), cls.deserialize)
    return cls
