"""What both kinds of quantization need in order to edit an ONNX model in place."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

import onnx
from onnx import numpy_helper

from cntk2onnx.core.emit import Shared
from cntk2onnx.core.node import Array
from cntk2onnx.onnx_file import graphs_in


class Editor:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._graph = graph = model.graph
        fed = {value.name for value in graph.input}  # Their initializers are only defaults.
        self.weights = {x.name: x for x in graph.initializer if x.data_type == x.FLOAT and x.name not in fed}
        names = {name for each in graphs_in(graph) for node in each.node for name in (*node.input, *node.output)}
        self.fresh = Shared(taken=names | fed).fresh

    def add(self, stem: str, array: Array) -> str:
        """Returns the name of a new initializer."""
        name = self.fresh(stem)
        self._graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def drop_unused_initializers(self) -> None:
        """ONNX Runtime would warn of each."""
        used = {*read_counts(self._graph), *(value.name for value in self._graph.input)}
        for index, tensor in reversed(list(enumerate(self._graph.initializer))):
            if tensor.name not in used:
                del self._graph.initializer[index]


def reads(node: onnx.NodeProto) -> Iterator[str]:
    """The node's inputs, and those of the nodes in its subgraphs."""
    yield from node.input
    for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        yield from (name for graph in graphs_in(body) for inner in graph.node for name in inner.input)


def read_counts(graph: onnx.GraphProto) -> Counter[str]:
    return Counter([*(name for node in graph.node for name in reads(node)), *(value.name for value in graph.output)])


def set_nodes(graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto]) -> None:
    new = onnx.GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(new.node)
