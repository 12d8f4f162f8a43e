"""The names of `cntk.ops.functions`."""

from cntk2onnx.building.function import BlockFunction, Function, ModelFormat, load_model
from cntk2onnx.graph.edit import CloneMethod
from cntk2onnx.user import UserFunction

__all__ = ["BlockFunction", "CloneMethod", "Function", "ModelFormat", "UserFunction", "load_model"]
