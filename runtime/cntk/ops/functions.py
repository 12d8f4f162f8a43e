"""The names of `cntk.ops.functions`."""

from cntk._building.function import BlockFunction, Function, ModelFormat, load_model
from cntk._user.function import UserFunction
from cntk2onnx.graph.edit import CloneMethod

__all__ = ["BlockFunction", "CloneMethod", "Function", "ModelFormat", "UserFunction", "load_model"]
