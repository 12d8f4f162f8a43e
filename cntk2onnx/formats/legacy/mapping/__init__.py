"""Legacy nodes as a graph of v2 ops. Each family of node types registers its rules on import."""

from cntk2onnx.formats.legacy.mapping import elementwise, leaves, products, reductions, sequences, shapes, windows  # noqa: F401
from cntk2onnx.formats.legacy.mapping.graph import build_graph

__all__ = ["build_graph"]
