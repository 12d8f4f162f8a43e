"""Large matrix products on ONNX Runtime's integer kernels.

Its dynamic kernels find one scale for all the activations of a call, so a sample's result would depend on its batch.
Here each row is scaled by itself, in one of two ways. A product always takes the same way, whatever the batch.
"""

from __future__ import annotations

from functools import partial

import numpy as np
import onnx

from cntk2onnx.core.costs import Costs
from cntk2onnx.core.node import Array
from cntk2onnx.quantize.editing import Editor, rounded

_CONTRIB = "com.microsoft"
_SAFE_LIMIT = 64
"""Without VNNI, x86 adds pairs of products in 16 bits, which larger weights could saturate."""
_KEEP_SIGN = ("Reshape", "Flatten", "Squeeze", "Gather", "MaxPool", "AveragePool", "GlobalAveragePool")
_BLOCK = 256
"""The inputs that share a scale in MatMulNBits. It is the most that the kernel takes, and the fastest."""


def quantize_products(model: onnx.ModelProto, costs: Costs) -> dict[str, int]:
    """Returns how many layers it changed, by op type."""
    editor = Editor(model)
    _IntegerGraph(editor, costs, is_main=True, in_scan=False).rewrite(model.graph)
    editor.drop_unused()
    if editor.layers:
        model.opset_import.add(domain=_CONTRIB, version=1)
    return editor.layer_counts()


def _in_blocks(matrix: Array, blocks: int) -> dict[str, Array]:
    padded = np.pad(matrix.T, ((0, 0), (0, blocks * _BLOCK - len(matrix)))).reshape(-1, blocks, _BLOCK)
    values, scales = rounded(padded, (0, 1)).values()
    return {"int8": values.view(np.uint8) ^ 128, "scale": scales.ravel(), "zeros": np.zeros_like(matrix[:, :1])}


def _in_columns(matrix: Array) -> dict[str, Array]:
    values, scales = rounded(matrix, (1,), _SAFE_LIMIT).values()
    return {"int8": values, "scale": scales.ravel()}


class _IntegerGraph:
    """One graph: the main one, a branch or the body of a loop."""

    def __init__(self, editor: Editor, costs: Costs, *, is_main: bool, in_scan: bool) -> None:
        self._editor, self._costs = editor, costs
        self._is_main, self._in_scan = is_main, in_scan
        self._rows: dict[str, tuple[str, str]] = {}

    def rewrite(self, graph: onnx.GraphProto) -> None:
        self._editor.rewrite(graph, self._visit)

    def _visit(self, node: onnx.NodeProto) -> None:
        editor, in_scan = self._editor, self._in_scan or node.op_type == "Scan"
        for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
            _IntegerGraph(editor, self._costs, is_main=False, in_scan=in_scan).rewrite(body)
        is_product = node.op_type in ("MatMul", "Gemm") and not node.domain and not node.attribute
        weight = editor.finite_weight(node.input[1]) if is_product else None
        if weight and weight[1].ndim == 2 and weight[1].size >= self._costs.int8_product:
            x, _, *bias = node.input
            product, operation, operand = (self._few_rows if self._in_scan else self._many_rows)(x, *weight)
            if bias:
                product, operation, operand = editor.add_node(operation, product, operand), "Add", bias[0]
            node.op_type, node.input[:] = operation, [product, operand]
            editor.layers["MatMul"].add(weight[0])
        editor.nodes.append(node)

    def _few_rows(self, x: str, name: str, matrix: Array) -> tuple[str, str, str]:
        """One kernel that rounds the rows itself, which suits the steps of a loop. Returns the last op, unapplied."""
        (inputs, outputs), blocks = matrix.shape, -(-len(matrix) // _BLOCK)
        stored = self._editor.add_once(f"{name}_blocks", partial(_in_blocks, matrix, blocks))
        *weights, zeros = map(self._nearby, stored, [(outputs, blocks, _BLOCK), (outputs * blocks,), (inputs, 1)])
        sizes = {"K": inputs, "N": outputs, "bits": 8, "block_size": _BLOCK}
        product = self._editor.add_node("MatMulNBits", x, *weights, domain=_CONTRIB, accuracy_level=4, **sizes)
        return product, "Add", self._editor.add_node("MatMul", x, zeros)  # The kernel swallows a NaN, unlike this.

    def _many_rows(self, x: str, name: str, matrix: Array) -> tuple[str, str, str]:
        """Several ops to round the rows, and then the fastest kernel. Returns the last op, unapplied."""
        op, number = self._editor.add_node, self._editor.number
        weights, weight_scales = self._editor.add_once(name, partial(_in_columns, matrix))
        signed = self._editor.makers.get(self._editor.source(x, _KEEP_SIGN), ("",))[0] not in ("Relu", "Sigmoid")
        step, zero = number(1 / 127 if signed else 1 / 255, np.float32), number(128 if signed else 0, np.uint8)
        if x not in self._rows:
            sizes, last_axis = op("Abs", x) if signed else x, number([-1], np.int64)
            # ReduceMax may pass over a NaN. The mean does not, and is otherwise never the larger of the two.
            peaks = op("Max", op("ReduceMax", sizes, last_axis), op("ReduceMean", sizes, last_axis))
            # A row of zeros divides to NaN. Whichever bytes that gives, their product is then multiplied by 0.
            self._rows[x] = op("QuantizeLinear", op("Div", x, peaks), step, zero), peaks
        rows, peaks = self._rows[x]
        inputs = rows, self._nearby(weights, matrix.shape), step, weight_scales, zero
        return op("MatMulIntegerToFloat", *inputs, domain=_CONTRIB), "Mul", peaks

    def _nearby(self, name: str, shape: tuple[int, ...]) -> str:
        """ONNX Runtime packs weights ahead of time only if they are constants of the graph that reads them."""
        if self._is_main:
            return name
        return self._editor.add_node("Reshape", name, self._editor.number(shape, np.int64))
