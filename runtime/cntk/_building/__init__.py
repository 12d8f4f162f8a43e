"""CNTK's Python API for building, editing and evaluating graphs, as thin wrappers around `cntk2onnx.graph`."""
