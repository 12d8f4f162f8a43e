"""User functions: Python code in a graph, and the equivalents that make such a graph plain ONNX."""
