"""What every kind of quantization needs in order to edit an ONNX model in place."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

from cntk2onnx.core.emit import Shared
from cntk2onnx.core.node import Array
from cntk2onnx.core.subgraphs import graphs_in, reads

MIN_WEIGHTS = 4096
"""A smaller layer would lose accuracy and gain no time."""
MIN_TABLE_WIDTH = 16
"""A narrower table may hold indices or other exact numbers, and does not pay for a scale on each row."""


class Editor:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._graph = graph = model.graph
        fed = {value.name for value in graph.input}  # Their initializers are only defaults.
        self._constants = {x.name: x for x in graph.initializer if x.name not in fed}
        self.weights = {name: x for name, x in self._constants.items() if x.data_type == x.FLOAT}
        nodes = [node for each in graphs_in(graph) for node in each.node]
        self.fresh = Shared(taken={name for node in nodes for name in (*node.input, *node.output)} | fed).fresh
        self.makers = {name: (node.op_type, tuple(node.input)) for node in nodes for name in node.output}
        self.attributes = {
            node.output[0]: {x.name: helper.get_attribute_value(x) for x in node.attribute if not x.HasField("g")}
            for node in nodes
        }
        """Those of the node that makes each value, apart from subgraphs."""
        self.layers: defaultdict[str, set[str]] = defaultdict(set)
        """The weights that were rounded, by the op that reads them. Several branches may hold one layer."""
        self._added: dict[str, list[str]] = {}
        self.nodes: list[onnx.NodeProto] = []
        """Those of the graph that is being rewritten, so far."""

    def add(self, stem: str, array: Array) -> str:
        """Returns the name of a new initializer."""
        name = self.fresh(stem)
        self._graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def add_once(self, stem: str, make: Callable[[], Mapping[str, Array]]) -> list[str]:
        """The names of the initializers that `make` gives by suffix. It is called only once for each stem."""
        if stem not in self._added:
            self._added[stem] = [self.add(f"{stem}_{suffix}", array) for suffix, array in make().items()]
        return self._added[stem]

    def number(self, value: ArrayLike, dtype: DTypeLike) -> str:
        array = np.asarray(value, dtype)
        return self.add_once("_".join([array.dtype.name, *map(str, array.flat)]), lambda: {"constant": array})[0]

    def add_node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        """Returns the name of its result, which starts with that of its first input."""
        name = self.fresh(f"{inputs[0]}_{op_type}")
        self.nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def weight(self, name: str) -> tuple[str, Array] | None:
        """The float initializer that a value is or is a reshaping of, and its array in the value's shape."""
        if name in self.weights:
            return name, numpy_helper.to_array(self.weights[name])
        op_type, inputs = self.makers.get(name, ("", ()))
        if op_type != "Reshape" or inputs[1] not in self._constants or (source := self.weight(inputs[0])) is None:
            return None
        shape = numpy_helper.to_array(self._constants[inputs[1]])
        return (source[0], source[1].reshape(shape)) if shape.all() else None

    def source(self, name: str, op_types: Container[str]) -> str:
        """The value that a chain of these ops, each reading its first input, starts from."""
        while (maker := self.makers.get(name)) and maker[0] in op_types:
            name = maker[1][0]
        return name

    def finite_weight(self, name: str) -> tuple[str, Array] | None:
        weight = self.weight(name)
        return weight if weight and np.isfinite(weight[1]).all() else None

    def rewrite(self, graph: onnx.GraphProto, visit: Callable[[onnx.NodeProto], None]) -> None:
        """`visit` may change each node, and adds it to `nodes` together with any new ones."""
        outer, self.nodes = self.nodes, []
        for node in graph.node:
            visit(node)
        set_nodes(graph, self.nodes)
        self.nodes = outer

    def drop_unused(self) -> None:
        """Nodes and initializers that nothing reads, and initializers whose value a node now computes."""
        for graph in reversed(list(graphs_in(self._graph))):  # Innermost first, since `set_nodes` copies subgraphs.
            kept, needed = [], {value.name for value in graph.output}
            for node in reversed(graph.node):
                if needed.intersection(node.output):
                    kept.append(node)
                    needed.update(filter(None, reads(node)))
            set_nodes(graph, reversed(kept))
        computed = {name for node in self._graph.node for name in node.output}
        used = {*read_counts(self._graph), *(value.name for value in self._graph.input)} - computed
        for index, tensor in reversed(list(enumerate(self._graph.initializer))):
            if tensor.name not in used:
                del self._graph.initializer[index]

    def layer_counts(self) -> dict[str, int]:
        return {op_type: len(weights) for op_type, weights in self.layers.items()}


def rounded(weight: Array, kept_axes: tuple[int, ...], limit: int = 127) -> dict[str, Array]:
    """Whole numbers up to `limit` in size, and the scales, which vary along `kept_axes`, that give back the weight."""
    peaks = np.abs(weight).max(tuple(set(range(weight.ndim)) - set(kept_axes)), keepdims=True)
    scales = np.maximum(peaks / np.float32(limit), np.finfo(np.float32).tiny)
    return {"int8": np.rint(weight / scales).astype(np.int8), "scale": scales}


def is_table(node: onnx.NodeProto, weight: Array) -> bool:
    """Whether a Gather looks up the rows of an embedding."""
    by_rows = weight.ndim == 2 and not any(attribute.i for attribute in node.attribute)
    return by_rows and weight.size >= MIN_WEIGHTS and weight.shape[1] >= MIN_TABLE_WIDTH


def read_counts(graph: onnx.GraphProto) -> Counter[str]:
    return Counter([*(name for node in graph.node for name in reads(node)), *(value.name for value in graph.output)])


def set_nodes(graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto]) -> None:
    new = onnx.GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(new.node)
