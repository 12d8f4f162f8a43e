"""The names of `cntk.ops.functions`."""

from cntk._building.function import BlockFunction, Function, ModelFormat, load_model
from cntk._missing import native_user_function, register_native_user_function
from cntk._user.function import UserFunction
from cntk.variables import Record, Variable
from cntk2onnx.graph.edit import CloneMethod

__all__ = [
    "BlockFunction", "CloneMethod", "Function", "ModelFormat", "Record", "UserFunction", "Variable", "load_model",
    "native_user_function", "register_native_user_function",
]  # fmt: skip
