"""Convolutions in int8, with the scales of their activations fixed ahead on the user's data."""

from __future__ import annotations

import graphlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from cntk2onnx.backend.onnx_file import is_large, write_onnx
from cntk2onnx.core.node import Array
from cntk2onnx.core.subgraphs import reads
from cntk2onnx.quantize.editing import Editor, read_counts, set_nodes

_BETWEEN = ("Relu", "Add", "Concat", "MaxPool", "AveragePool")
"""Ops with int8 kernels, which spare the way to floats and back between two convolutions."""
_DEFAULT_EPSILON = 1e-5


def convolutions(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """Those that can be calibrated: outside loops, with constant kernels."""
    weights = Editor(model).weights
    return [node for node in model.graph.node if node.op_type == "Conv" and node.input[1] in weights]


@dataclass
class _CalibrationReader:
    feeds: Iterator[Mapping[str, Array]]

    def get_next(self) -> Mapping[str, Array] | None:
        return next(self.feeds, None)


def quantize_convolutions(model: onnx.ModelProto, feeds: Iterator[Mapping[str, Array]], scratch: Path) -> None:
    from onnxruntime.quantization import QuantType, quantize_static
    from onnxruntime.quantization.quant_utils import add_pre_process_metadata

    _pad_channels(model)
    source, target = scratch / "folded.onnx", scratch / "calibrated.onnx"
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    add_pre_process_metadata(model)  # Or else it logs advice to do what was just done.
    write_onnx(model, source)
    onnx.helper.set_model_props(model, metadata)
    quantize_static(
        source,
        target,
        _CalibrationReader(feeds),
        op_types_to_quantize=["Conv", *_BETWEEN],
        nodes_to_quantize=_region(model),
        per_channel=True,
        reduce_range=True,  # x86 without VNNI would saturate on weights of 8 bits.
        activation_type=QuantType.QUInt8,
        weight_type=QuantType.QInt8,
        use_external_data_format=is_large(model),
    )
    result = onnx.load(target).graph
    set_nodes(model.graph, _in_order(result))
    del model.graph.initializer[:]
    model.graph.initializer.extend(result.initializer)


def _pad_channels(model: onnx.ModelProto) -> None:
    """Adds a channel of zeros to a colour image, because the fast integer kernel takes channels four at a time."""
    editor, chosen = Editor(model), {node.name for node in convolutions(model)}

    def visit(node: onnx.NodeProto) -> None:
        grouped = any(attribute.name == "group" and attribute.i > 1 for attribute in node.attribute)
        if node.name in chosen and not grouped and editor.weights[node.input[1]].dims[1] == 3:
            kernels = numpy_helper.to_array(editor.weights[node.input[1]])
            margins = np.zeros((kernels.ndim, 2), np.int64)
            margins[1, 1] = 1
            node.input[0] = editor.add_node("Pad", node.input[0], editor.number(margins.T.ravel(), np.int64))
            node.input[1] = editor.add(node.input[1], np.pad(kernels, margins))
        editor.nodes.append(node)

    editor.rewrite(model.graph, visit)
    editor.drop_unused()


def _region(model: onnx.ModelProto) -> list[str]:
    """The names of the convolutions, of their rectifiers, and of what lies on the way from one to another."""
    chosen = {node.name for node in convolutions(model)}
    reached: set[str] = set()
    candidates = []
    for node in model.graph.node:
        if node.name in chosen or (node.op_type in _BETWEEN and reached.issuperset(node.input)):
            reached.update(node.output)
            candidates.append(node)
    needed: set[str] = set()
    for node in reversed(candidates):
        if node.name in chosen or node.op_type == "Relu" or node.output[0] in needed:
            chosen.add(node.name)
            needed.update(node.input)
    return sorted(chosen)


def _in_order(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """ONNX Runtime's tool sorts the nodes without regard to what their subgraphs read."""
    makers = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    needs = {index: [makers[name] for name in reads(node) if name in makers] for index, node in enumerate(graph.node)}
    return [graph.node[index] for index in graphlib.TopologicalSorter(needs).static_order()]


def absorb_scales_and_biases(model: onnx.ModelProto) -> None:
    """Moves batch normalization and biases into the kernels before them, so that a layer is rounded only once."""
    editor, readers = Editor(model), read_counts(model.graph)
    followers = {name: node for node in model.graph.node for name in node.input if readers[name] == 1}
    absorbed = set()
    for conv in convolutions(model):
        kernels, *given = (numpy_helper.to_array(editor.weights[name]) for name in conv.input[1:])
        bias = given[0] if given else np.zeros(len(kernels), np.float32)
        while (node := followers.get(conv.output[0])) and (affine := _per_channel(node, editor, kernels)):
            scale, shift = affine
            kernels, bias = (kernels.T * scale).T, bias * scale + shift
            conv.output[0] = node.output[0]
            absorbed.add(node.name)
        conv.input[1:] = editor.add(conv.input[1], kernels), editor.add(f"{conv.input[1]}_bias", bias)
    set_nodes(model.graph, [node for node in model.graph.node if node.name not in absorbed])
    editor.drop_unused()


def _per_channel(node: onnx.NodeProto, editor: Editor, kernels: Array) -> tuple[Array | float, Array | float] | None:
    """The scale and shift, if the node does no more than that to each channel."""
    constants = [numpy_helper.to_array(editor.weights[name]) for name in node.input if name in editor.weights]
    if len(constants) != len(node.input) - 1 or len(node.output) != 1:
        return None
    if node.op_type == "BatchNormalization":
        gain, bias, mean, variance = constants
        epsilon = next((attribute.f for attribute in node.attribute if attribute.name == "epsilon"), _DEFAULT_EPSILON)
        scale = gain / np.sqrt(variance + epsilon)
        return scale, bias - mean * scale
    if node.op_type in ("Add", "Mul") and constants[0].ndim <= kernels.ndim:
        values = constants[0].ravel()
        channels = np.array(constants[0], ndmin=kernels.ndim).shape[1]
        if channels == len(values) and channels in (1, len(kernels)):
            return (1.0, values) if node.op_type == "Add" else (values, 0.0)
    return None
