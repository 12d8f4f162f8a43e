"""The operations of the core graph. Each keeps its type rule, its gradient and its ONNX form together."""
