"""The domain cntk2onnx.hardmax. ONNX Runtime's own Hardmax has neither a double nor a CUDA kernel."""

from onnxscript import opset18 as op
from onnxscript import script
from onnxscript.values import Opset

from cntk2onnx_custom_ops.library import DOMAINS, HARDMAX
from cntk2onnx_custom_ops.tensor_types import Number

domain = Opset(HARDMAX, DOMAINS[HARDMAX])


@script(domain)
def Hardmax(x: Number) -> Number:
    """1 at the first maximum along the last axis, 0 elsewhere."""
    positions = op.Range(0, op.Squeeze(op.Shape(x, start=-1)), 1)
    return op.CastLike(op.Equal(positions, op.ArgMax(x, axis=-1, keepdims=1)), x)
