"""Matrix products, LSTMs and embedding tables in int8. The scale of an activation is found anew in each call.

ONNX Runtime's `quantize_dynamic` passes over an LSTM whose weights belong to an outer graph, and over any weight behind
`Emitter.local`. So its `quantize_data` rounds the weights here, and the nodes are placed by hand.
"""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from cntk2onnx.core.node import Array
from cntk2onnx.core.subgraphs import graphs_in
from cntk2onnx.quantize.editing import Editor, read_counts, set_nodes

MIN_WEIGHTS = 4096
"""A smaller layer would lose accuracy and gain no time."""
_MIN_TABLE_WIDTH = 16  # Each row has a scale of its own, which a narrow row does not pay for.
_CONTRIB = "com.microsoft"
_LSTM_INPUTS = 8


def quantize_products(model: onnx.ModelProto) -> dict[str, int]:
    """Returns how many layers it changed, by op type. A layer counts once, however many branches hold it."""
    rewriter = _Rewriter(model)
    for graph in reversed(list(graphs_in(model.graph))):  # Innermost first, since `set_nodes` copies subgraphs.
        rewriter.rewrite(graph)
    rewriter.editor.drop_unused_initializers()
    if rewriter.layers.keys() & {"MatMul", "LSTM"} and all(each.domain != _CONTRIB for each in model.opset_import):
        model.opset_import.add(domain=_CONTRIB, version=1)
    return {op_type: len(weights) for op_type, weights in rewriter.layers.items()}


def _rounded(rows: Array, *, reduce_range: bool) -> tuple[Array, Array]:
    """Symmetric int8 values, and a scale for each row."""
    from onnxruntime.quantization.quant_utils import quantize_data

    results = (quantize_data(row, onnx.TensorProto.INT8, True, reduce_range) for row in np.ascontiguousarray(rows))
    _, scales, values = zip(*results, strict=True)
    return np.stack(values), np.array(scales, np.float32)


class _Rewriter:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.editor = Editor(model)
        self.layers: defaultdict[str, set[str]] = defaultdict(set)
        self._constants = {tensor.name: tensor for tensor in model.graph.initializer}
        self._stored: dict[tuple[str, str], list[str]] = {}
        self._usable: dict[str, bool] = {}

    def rewrite(self, graph: onnx.GraphProto) -> None:
        self._local = {node.output[0]: node.input[0] for node in graph.node if self._is_local(node)}
        self._nodes: list[onnx.NodeProto] = []
        rules = {"MatMul": self._product, "LSTM": self._lstm, "Gather": self._table}
        for node in graph.node:
            if not node.domain and node.op_type in rules:
                rules[node.op_type](node)
            self._nodes.append(node)
        set_nodes(graph, self._nodes)
        unused = self._local.keys() - read_counts(graph).keys()
        set_nodes(graph, [node for node in graph.node if node.output[0] not in unused])

    def _is_local(self, node: onnx.NodeProto) -> bool:
        if node.op_type != "Reshape" or node.input[0] not in self.editor.weights:
            return False
        shape, weight = self._constants.get(node.input[1]), self.editor.weights[node.input[0]]
        return shape is not None and numpy_helper.to_array(shape).tolist() == list(weight.dims)

    def _weight(self, name: str, rank: int) -> onnx.TensorProto | None:
        weight = self.editor.weights.get(self._local.get(name, name))
        if weight is None or len(weight.dims) != rank:
            return None
        if weight.name not in self._usable:
            self._usable[weight.name] = bool(np.isfinite(numpy_helper.to_array(weight)).all())
        return weight if self._usable[weight.name] else None

    def _add_node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = self.editor.fresh(op_type)
        self._nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def _factor(self, op_type: str, name: str, weight: onnx.TensorProto) -> list[str]:
        """The values as [..., inputs, outputs], their scales, and their zero points. All are stored once."""
        if (op_type, weight.name) not in self._stored:
            array = numpy_helper.to_array(weight)
            by_output = array.T if op_type == "MatMul" else array
            # Without VNNI, x86 adds pairs of products in 16 bits, which weights of more than 7 bits can saturate.
            values, scales = _rounded(by_output.reshape(-1, by_output.shape[-1]), reduce_range=True)
            values, scales = values.reshape(by_output.shape).swapaxes(-1, -2), scales.reshape(by_output.shape[:-1])
            parts = {"int8": values, "scale": scales, "shape": np.array(values.shape, np.int64)}
            if op_type == "LSTM":
                parts["zero"] = np.zeros(scales.shape, np.int8)
            self._stored[op_type, weight.name] = [self.editor.add(f"{weight.name}_{k}", a) for k, a in parts.items()]
        stored, scale, shape, *zero = self._stored[op_type, weight.name]
        return [self._add_node("Reshape", stored, shape) if name in self._local else stored, scale, *zero]

    def _product(self, node: onnx.NodeProto) -> None:
        weight = self._weight(node.input[1], rank=2)
        if weight and math.prod(weight.dims) >= MIN_WEIGHTS:
            node.input[1:] = self._factor("MatMul", node.input[1], weight)
            node.op_type, node.domain = "DynamicQuantizeMatMul", _CONTRIB
            self.layers["MatMul"].add(weight.name)

    def _lstm(self, node: onnx.NodeProto) -> None:
        w, r = (self._weight(name, rank=3) for name in node.input[1:3])
        if w and r and math.prod(w.dims) + math.prod(r.dims) >= MIN_WEIGHTS:
            node.input.extend([""] * (_LSTM_INPUTS - len(node.input)))
            for index, weight in ((1, w), (2, r)):
                node.input[index], *parameters = self._factor("LSTM", node.input[index], weight)
                node.input.extend(parameters)
            node.op_type, node.domain = "DynamicQuantizeLSTM", _CONTRIB
            self.layers["LSTM"].add(r.name)

    def _table(self, node: onnx.NodeProto) -> None:
        """Only makes the file smaller: the gathered rows turn back into floats."""
        table = self._weight(node.input[0], rank=2)
        if not table or any(attribute.i for attribute in node.attribute):
            return
        if math.prod(table.dims) >= MIN_WEIGHTS and table.dims[1] >= _MIN_TABLE_WIDTH:
            if ("Gather", table.name) not in self._stored:
                values, scales = _rounded(numpy_helper.to_array(table), reduce_range=False)
                parts = {"int8": values, "scale": scales[:, None]}
                self._stored["Gather", table.name] = [self.editor.add(f"{table.name}_{k}", a) for k, a in parts.items()]
            rows, factors = (self._add_node("Gather", x, node.input[1]) for x in self._stored["Gather", table.name])
            node.op_type, node.input[:] = "Mul", [self._add_node("Cast", rows, to=onnx.TensorProto.FLOAT), factors]
            del node.attribute[:]
            self.layers["Gather"].add(table.name)
