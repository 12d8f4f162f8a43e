"""Three ONNX domains, written in onnxscript, that travel in a model as local functions."""

from cntk2onnx_custom_ops.library import DOMAINS, HARDMAX, SAMPLING, SEQUENCES, function_protos

__all__ = ["DOMAINS", "HARDMAX", "SAMPLING", "SEQUENCES", "function_protos"]
