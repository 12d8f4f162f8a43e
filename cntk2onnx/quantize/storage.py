"""Weights that are only stored in int8, and turn back into floats when the file is loaded.

That is for layers which no integer kernel would make faster. All that read a weight get the same rounded values, so the
several forms in which a file may hold a loop still agree.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial

import onnx
from onnx import helper

from cntk2onnx.core.node import Array
from cntk2onnx.core.subgraphs import graphs_in
from cntk2onnx.core.target import Target
from cntk2onnx.quantize.editing import MIN_WEIGHTS, Editor, is_table, rounded, set_nodes

_MAX_RESTORED_CELLS = 2**26
"""A larger table stays in int8 in memory, and only the rows that a call reads turn into floats."""
_CELLS = ("LSTM", "GRU", "RNN")
_OUTPUT_AXES = {"MatMul": (1,), "Gemm": (1,), "Conv": (0,), "ConvTranspose": (1,)} | dict.fromkeys(_CELLS, (0, 1))
"""The axes of each op's weights that count its outputs. Each output has a scale of its own."""


def store_in_int8(model: onnx.ModelProto, target: Target) -> dict[str, int]:
    """Returns how many layers it changed, by op type. It adds only standard ops."""
    editor = Editor(model)
    for graph in reversed(list(graphs_in(model.graph))):  # Innermost first, since a rewrite copies subgraphs.
        editor.rewrite(graph, lambda node: _gather_rows(editor, node))
    chosen: dict[str, tuple[Array, tuple[int, ...]]] = {}
    for node in (node for graph in graphs_in(model.graph) for node in graph.node):
        if not target.cpu_kernels or not node.op_type.startswith("Conv"):
            for name, array, axes in _large_weights(editor, node):
                chosen.setdefault(name, (array, axes))

    stored = {name: editor.add_once(name, partial(rounded, *weight)) for name, weight in chosen.items()}
    if target.any_runtime:
        for body in reversed(list(graphs_in(model.graph))[1:]):
            _restore_inside(editor, body, stored)
    for name, (values, scales) in stored.items():
        floats = editor.add_node("Cast", values, to=onnx.TensorProto.FLOAT)
        editor.nodes.append(helper.make_node("Mul", [floats, scales], [name], editor.fresh(f"{name}_Mul")))
    set_nodes(model.graph, [*editor.nodes, *model.graph.node])
    editor.drop_unused()
    return editor.layer_counts()


def _restore_inside(editor: Editor, body: onnx.GraphProto, stored: Mapping[str, Sequence[str]]) -> None:
    """OpenVINO lets a Scan's body read only initializers from outside, so the body makes its own floats."""

    @cache
    def restored(name: str) -> str:
        values, scales = stored[name]
        return editor.add_node("Mul", editor.add_node("Cast", values, to=onnx.TensorProto.FLOAT), scales)

    def visit(node: onnx.NodeProto) -> None:
        node.input[:] = [restored(name) if name in stored else name for name in node.input]
        editor.nodes.append(node)

    editor.rewrite(body, visit)


def _large_weights(editor: Editor, node: onnx.NodeProto) -> Iterator[tuple[str, Array, tuple[int, ...]]]:
    """The initializers that a layer reads, each with the axes of its outputs. A Gemm without a bias is no layer."""
    axes: tuple[int, ...]
    if table := _table(editor, node):
        weights, axes = [table], (0,)
    elif node.op_type in _OUTPUT_AXES and not node.domain and (node.op_type != "Gemm" or len(node.input) > 2):
        names = node.input[1:3] if node.op_type in _CELLS else node.input[1:2]
        found = (editor.finite_weight(editor.source(name, ("Reshape", "Slice"))) for name in names)
        weights, axes = [weight for weight in found if weight and weight[1].ndim > 1], _OUTPUT_AXES[node.op_type]
    else:
        return
    if sum(x.size for _, x in weights) >= MIN_WEIGHTS:
        editor.layers["MatMul" if node.op_type == "Gemm" else node.op_type].add(weights[-1][0])
        yield from ((name, x, axes) for name, x in weights)


def _table(editor: Editor, node: onnx.NodeProto) -> tuple[str, Array] | None:
    weight = (
        editor.finite_weight(node.input[0]) if node.op_type == "Gather" and node.input[0] in editor.weights else None
    )
    return weight if weight and is_table(node, weight[1]) else None


def _gather_rows(editor: Editor, node: onnx.NodeProto) -> None:
    if (weight := _table(editor, node)) and weight[1].size > _MAX_RESTORED_CELLS:
        name, table = weight
        stored = editor.add_once(name, partial(rounded, table, (0,)))
        rows, factors = (editor.add_node("Gather", x, node.input[1]) for x in stored)
        node.op_type, node.input[:] = "Mul", [editor.add_node("Cast", rows, to=onnx.TensorProto.FLOAT), factors]
        del node.attribute[:]
        editor.layers["Gather"].add(name)
    editor.nodes.append(node)
