"""Layers in float16, and with them the cheap ops that lead from one layer to the next.

Every other op stays in float32 behind a cast. That keeps normalizations, softmax, reductions and the states that a
Scan carries from step to step at full precision, without having to recognise any of them.
"""

from __future__ import annotations

from collections import ChainMap

import numpy as np
import onnx
from onnx import helper

from cntk2onnx.core.node import Array
from cntk2onnx.quantize.editing import Editor, is_table

_CELL = (0, 1, 2, 3, 5, 6, 7)  # Input 4 holds lengths.
_LAYERS = {
    "MatMul": (0, 1),
    "Gemm": (0, 1, 2),
    "Conv": (0, 1, 2),
    "ConvTranspose": (0, 1, 2),
    "LSTM": _CELL,
    "GRU": _CELL,
    "RNN": _CELL,
}
"""The places of each op's float inputs."""
_UNARY = ("Relu", "LeakyRelu", "Sigmoid", "Tanh", "MaxPool")
_MOVES = ("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Slice", "Split", "Gather")
_FORMS = ("Reshape", "Transpose")
"""The ops by which layers that share a stored weight get it in the form that each reads."""
_JOINS = ("Add", "Mul", "Concat")
_LARGEST = 2**10
"""Of a constant. float16 ends at 65,504, which leaves room for what is computed from it."""
_SMALLEST_PEAK = 2**-10
"""A constant whose largest value is below this has most of its values where float16 runs out of digits."""


def halve_layers(model: onnx.ModelProto) -> dict[str, int]:
    """Returns how many layers it changed, by op type."""
    editor = Editor(model)
    _HalvedGraph(editor, ChainMap(), {}).rewrite(model.graph)
    editor.drop_unused()
    return editor.layer_counts()


def _fits(array: Array) -> bool:
    peak = np.abs(array).max(initial=0)
    return array.size > 0 and bool(peak == 0 or _SMALLEST_PEAK <= peak <= _LARGEST)


def _moves_first_axis(transpose: onnx.NodeProto) -> bool:
    """In float16 and before a MatMul, such a Transpose crashes ONNX Runtime's CPU provider as it loads the file."""
    order = helper.get_node_attr_value(transpose, "perm")
    return len(order) > 2 and bool(order[0])


class _HalvedGraph:
    """One graph. Each value keeps its name and type; a value that is computed in float16 is cast back at once."""

    def __init__(self, editor: Editor, computed: ChainMap[str, str], stored: dict[str, str]) -> None:
        self._editor = editor
        self._computed = computed
        """The float16 source of each value that has one, in this graph or around it."""
        self._stored = stored
        self._casts: dict[str, str] = {}

    def rewrite(self, graph: onnx.GraphProto) -> None:
        self._editor.rewrite(graph, self._visit)

    def _visit(self, node: onnx.NodeProto) -> None:
        editor = self._editor
        for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
            _HalvedGraph(editor, self._computed.new_child(), self._stored).rewrite(body)
        places = [] if node.domain else self._places(node)
        for place in places:
            node.input[place] = self._half(node.input[place])
        editor.nodes.append(node)
        if not places:
            return
        for index, name in enumerate(node.output):
            if name and (node.op_type, index) != ("MaxPool", 1):  # That output holds indices.
                half = node.output[index] = self._computed[name] = editor.fresh(f"{name}_float16")
                editor.nodes.append(helper.make_node("Cast", [half], [name], f"{half}_Cast", to=onnx.TensorProto.FLOAT))

    def _places(self, node: onnx.NodeProto) -> list[int]:
        """The inputs to give in float16, or none if the node stays as it is."""
        op_type, inputs = node.op_type, list(node.input)
        if op_type in _LAYERS:
            places = [i for i in _LAYERS[op_type] if i < len(inputs) and inputs[i]]
            weights = [weight for i in places if (weight := self._weight(inputs[i]))]
            if not weights or not all(_fits(array) for _, array in weights):
                return []
            if op_type in ("MatMul", "Conv") and np.ptp(weights[0][1]) == 0:
                return []  # Equal weights spell a sum, as in local response normalization.
            self._editor.layers["MatMul" if op_type == "Gemm" else op_type].add(weights[0][0])
            return places
        if op_type == "Gather" and (table := self._weight(inputs[0])):
            if not (is_table(node, table[1]) and _fits(table[1])):
                return []
            self._editor.layers["Gather"].add(table[0])
            return [0]
        if op_type == "Transpose" and _moves_first_axis(node):
            return []
        if op_type in _UNARY + _MOVES:
            return [0] if inputs[0] in self._computed else []
        is_square = op_type == "Mul" and len(set(inputs)) == 1  # As in a variance, where it would overflow at 256.
        if op_type not in _JOINS or is_square or self._computed.keys().isdisjoint(inputs):
            return []
        others = [self._editor.weight(name) for name in inputs if name not in self._computed]
        return list(range(len(inputs))) if all(other and _fits(other[1]) for other in others) else []

    def _weight(self, name: str) -> tuple[str, Array] | None:
        """The stored weight that a value is a form of. It has the value's shape unless it is transposed."""
        editor = self._editor
        return editor.weight(name) or editor.weight(editor.source(name, _FORMS))

    def _half(self, name: str) -> str:
        editor = self._editor
        if name in self._computed:
            return self._computed[name]
        if name not in self._casts:
            if (weight := self._weight(name)) is None:
                self._casts[name] = editor.add_node("Cast", name, to=onnx.TensorProto.FLOAT16)
            elif weight[0] != name:
                op_type, (source, *others) = editor.makers[name]
                self._casts[name] = editor.add_node(op_type, self._half(source), *others, **editor.attributes[name])
            else:
                if name not in self._stored:
                    self._stored[name] = editor.add(f"{name}_float16", weight[1].astype(np.float16))
                return self._stored[name]
        return self._casts[name]
