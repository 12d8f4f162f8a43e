"""From a finished core graph to an ONNX file."""
