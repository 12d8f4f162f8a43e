"""From an exported model to one in int8 or float16, with a report of how far its results moved."""

from cntk2onnx.quantize.report import Drift, Report
from cntk2onnx.quantize.steps import quantize, quantize_int8

__all__ = ["Drift", "Report", "quantize", "quantize_int8"]
