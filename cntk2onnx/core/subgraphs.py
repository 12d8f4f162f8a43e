"""Looking into the bodies and branches of ONNX nodes."""

from __future__ import annotations

from collections.abc import Iterator

import onnx


def graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """The graph, and the bodies and branches in it at any depth."""
    graphs = [graph]
    for each in graphs:
        yield each
        graphs += [attribute.g for node in each.node for attribute in node.attribute if attribute.HasField("g")]


def reads(node: onnx.NodeProto) -> Iterator[str]:
    """The node's inputs, and those of the nodes in its subgraphs."""
    yield from node.input
    for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        yield from (name for graph in graphs_in(body) for inner in graph.node for name in inner.input)
