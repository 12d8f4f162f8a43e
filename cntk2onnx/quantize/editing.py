"""What both kinds of quantization need in order to edit an ONNX model in place."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

import onnx
from onnx import helper, numpy_helper

from cntk2onnx.core.emit import Shared
from cntk2onnx.core.node import Array
from cntk2onnx.core.subgraphs import graphs_in, reads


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


def inline_else(model: onnx.ModelProto, name: str) -> None:
    """Replaces each If whose name starts with `name` by its second branch, and drops what is then unused."""
    for graph in reversed(list(graphs_in(model.graph))):  # Innermost first, since `set_nodes` copies subgraphs.
        kept, needed = [], {value.name for value in graph.output}
        pending = list(graph.node)
        while pending:
            node = pending.pop()
            if node.op_type == "If" and node.name.startswith(name):
                branch = helper.get_node_attr_value(node, "else_branch")
                pending += branch.node
                pending += (
                    helper.make_node("Identity", [x.name], [y]) for x, y in zip(branch.output, node.output, strict=True)
                )
            elif needed.intersection(node.output):
                kept.append(node)
                needed.update(reads(node))
        set_nodes(graph, reversed(kept))


def read_counts(graph: onnx.GraphProto) -> Counter[str]:
    return Counter([*(name for node in graph.node for name in reads(node)), *(value.name for value in graph.output)])


def set_nodes(graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto]) -> None:
    new = onnx.GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(new.node)
