"""Matrix products, cells and embedding tables in int8.

ONNX Runtime's dynamic kernels find one scale for all the activations of a call, so a sample's result would depend on
its batch. Here each row is scaled by itself. Where no integer kernel can work that way, the weights are only stored
in int8, and turn back into floats when the file is loaded.
"""

from __future__ import annotations

import numpy as np
import onnx
from onnx import helper

from cntk2onnx.core.node import Array
from cntk2onnx.core.subgraphs import graphs_in
from cntk2onnx.quantize.editing import MIN_WEIGHTS, Editor, is_table

_CONTRIB = "com.microsoft"
_KERNEL_LIMIT = 64
"""Without VNNI, x86 adds pairs of products in 16 bits, which larger weights could saturate."""
_STORAGE_LIMIT = 127
_MAX_RESTORED_CELLS = 2**26
"""A larger table stays in int8 in memory, and only the rows that a call reads turn into floats."""
_OUTPUT_AXES = {"MatMul": (1,), "Conv": (0,), "ConvTranspose": (1,), "LSTM": (0, 1), "GRU": (0, 1), "RNN": (0, 1)}
"""The axes of each op's weights that count its outputs. Each output has a scale of its own."""


def quantize_products(model: onnx.ModelProto, *, integer_kernels: bool) -> dict[str, int]:
    """Returns how many layers it changed, by op type. Without `integer_kernels` it adds only standard ops."""
    rewriter = _Rewriter(Editor(model), integer_kernels)
    rewriter.restore_tables(model.graph)
    for graph in reversed(list(graphs_in(model.graph))):  # Innermost first, since a rewrite copies subgraphs.
        rewriter.rewrite(graph, is_main=graph is model.graph)
    rewriter.editor.drop_unused()
    if integer_kernels and "MatMul" in rewriter.editor.layers:
        model.opset_import.add(domain=_CONTRIB, version=1)
    return rewriter.editor.layer_counts()


def _rounded(weight: Array, kept_axes: tuple[int, ...], limit: int) -> tuple[Array, Array]:
    """Whole numbers up to `limit` in size, and the scales, which vary along `kept_axes`, that give back the weight."""
    peaks = np.abs(weight).max(tuple(set(range(weight.ndim)) - set(kept_axes)), keepdims=True)
    scales = np.maximum(peaks / np.float32(limit), np.finfo(np.float32).tiny)
    return np.rint(weight / scales).astype(np.int8), scales


class _Rewriter:
    def __init__(self, editor: Editor, integer_kernels: bool) -> None:
        self.editor, self._integer_kernels = editor, integer_kernels
        self._stored: dict[object, list[str]] = {}
        self._restoring: list[onnx.NodeProto] = []
        """Nodes that go first in the main graph, where ONNX Runtime folds them once for all that read them."""

    def restore_tables(self, main: onnx.GraphProto) -> None:
        """Every reader of an embedding gets the rounded one, also a table of tokens that is made from it."""
        nodes = [node for graph in graphs_in(main) for node in graph.node]
        restored = {}
        for node in nodes:
            if (weight := self._table(node)) and weight[1].size <= _MAX_RESTORED_CELLS:
                restored[node.input[0]] = self._restored(*weight, kept_axes=(0,))
                self.editor.layers["Gather"].add(weight[0])
        for node in nodes:
            node.input[:1] = [restored.get(name, name) for name in node.input[:1]]

    def _table(self, node: onnx.NodeProto) -> tuple[str, Array] | None:
        weight = self._weight(node.input[0]) if node.op_type == "Gather" and not node.domain else None
        return weight if weight and is_table(node, weight[1]) else None

    def rewrite(self, graph: onnx.GraphProto, is_main: bool) -> None:
        self._is_main = is_main
        self._rows: dict[str, list[str]] = {}
        self.editor.rewrite(graph, self._visit)
        if is_main:
            for node in reversed(self._restoring):
                graph.node.insert(0, node)

    def _visit(self, node: onnx.NodeProto) -> None:
        if not node.domain:
            if table := self._table(node):
                self._gather_rows(node, *table)
            elif node.op_type in ("MatMul", "Gemm") and self._integer_kernels:
                self._product(node)
            elif node.op_type in _OUTPUT_AXES and not (self._integer_kernels and node.op_type.startswith("Conv")):
                self._store_weights(node)
        self.editor.nodes.append(node)

    def _weight(self, name: str) -> tuple[str, Array] | None:
        weight = self.editor.weight(name)
        return weight if weight and weight[1].ndim > 1 and np.isfinite(weight[1]).all() else None

    def _constants(self, key: object, stem: str, **arrays: Array) -> list[str]:
        if key not in self._stored:
            self._stored[key] = [self.editor.add(f"{stem}_{part}", array) for part, array in arrays.items()]
        return self._stored[key]

    def _number(self, value: Array) -> str:
        return self._constants((value.dtype, value.shape, value.tobytes()), "int8", constant=value)[0]

    def _nearby(self, name: str, shape: tuple[int, ...]) -> str:
        """ONNX Runtime packs weights ahead of time only if they are constants of the graph that reads them."""
        return name if self._is_main else self.editor.add_node("Reshape", name, self._number(np.array(shape, np.int64)))

    def _restored(self, name: str, weight: Array, kept_axes: tuple[int, ...]) -> str:
        """A float value made from the weight's int8 form."""
        key = name, weight.shape, kept_axes
        if key not in self._stored:
            values, scales = _rounded(weight, kept_axes, _STORAGE_LIMIT)
            stored = self._constants(key, name, int8=values, scale=scales)
            floats, restored = (self.editor.fresh(f"{name}_{part}") for part in ("unscaled", "restored"))
            self._restoring += [
                helper.make_node("Cast", stored[:1], [floats], floats, to=onnx.TensorProto.FLOAT),
                helper.make_node("Mul", [floats, stored[1]], [restored], restored),
            ]
            self._stored[key] = [restored]
        return self._stored[key][0]

    def _store_weights(self, node: onnx.NodeProto) -> None:
        places = (1, 2) if node.op_type in ("LSTM", "GRU", "RNN") else (1,)
        weights = {place: weight for place in places if (weight := self._weight(node.input[place]))}
        if sum(array.size for _, array in weights.values()) >= MIN_WEIGHTS:
            for place, (name, array) in weights.items():
                node.input[place] = self._nearby(self._restored(name, array, _OUTPUT_AXES[node.op_type]), array.shape)
            self.editor.layers[node.op_type].add(name)

    def _gather_rows(self, node: onnx.NodeProto, name: str, table: Array) -> None:
        editor = self.editor
        editor.layers["Gather"].add(name)
        values, scales = _rounded(table, (0,), _STORAGE_LIMIT)
        stored = self._constants((name, "rows"), name, int8=values, scale=scales)
        rows, factors = (editor.add_node("Gather", x, node.input[1]) for x in stored)
        node.op_type, node.input[:] = "Mul", [editor.add_node("Cast", rows, to=onnx.TensorProto.FLOAT), factors]
        del node.attribute[:]

    def _product(self, node: onnx.NodeProto) -> None:
        weight = self._weight(node.input[1])
        if weight is None or weight[1].ndim != 2 or weight[1].size < MIN_WEIGHTS or node.attribute:
            return
        (name, matrix), (x, _, *bias) = weight, node.input
        values, scales = _rounded(matrix, (1,), _KERNEL_LIMIT)
        stored, scale = self._constants((name, matrix.shape), name, int8=values, scale=scales[0])
        if x not in self._rows:
            self._rows[x] = self._quantized_rows(x)
        rows, row_scales, zero = self._rows[x]
        inputs = [rows, self._nearby(stored, matrix.shape), row_scales, scale, zero]
        if bias:
            node.op_type = "Add"
            node.input[:] = [self.editor.add_node("MatMulIntegerToFloat", *inputs, domain=_CONTRIB), *bias]
        else:
            node.op_type, node.domain, node.input[:] = "MatMulIntegerToFloat", _CONTRIB, inputs
        self.editor.layers["MatMul"].add(name)

    def _quantized_rows(self, x: str) -> list[str]:
        """The bytes, the scale of each row, and the byte that stands for zero."""
        op, last_axis = self.editor.add_node, self._number(np.array([-1], np.int64))
        signed = self.editor.makers.get(x, ("",))[0] not in ("Relu", "Sigmoid")
        sizes = op("Abs", x) if signed else x
        # ReduceMax may pass over a NaN. The mean does not, and is otherwise never the larger of the two.
        peaks = op("Max", op("ReduceMax", sizes, last_axis), op("ReduceMean", sizes, last_axis))
        scales = op("Div", peaks, self._number(np.array(127 if signed else 255, np.float32)))
        zero = self._number(np.array(128 if signed else 0, np.uint8))
        # A row of zeros divides to NaN. Whichever bytes that gives, their product is scaled by 0.
        return [op("QuantizeLinear", op("Div", x, scales), self._number(np.array(1, np.float32)), zero), scales, zero]
