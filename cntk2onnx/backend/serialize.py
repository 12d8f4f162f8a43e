"""Emitted instructions to an onnx.ModelProto."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper, numpy_helper

from cntk2onnx.backend.portable import make_portable
from cntk2onnx.backend.weights import unfold_repeated_weights
from cntk2onnx.core.emit import Emitter, Graph, Instruction, Shared
from cntk2onnx.core.node import FLOAT16, FLOAT32, Dim, Node, Port, depths_of, topological
from cntk2onnx.core.opsets import InexpressibleError
from cntk2onnx.core.origin import originating
from cntk2onnx.core.target import LAST_OPSET, Target
from cntk2onnx.errors import UnsupportedError
from cntk2onnx_custom_ops import function_protos


def to_onnx(
    inputs: Sequence[Port], outputs: Sequence[Port], sizes: Mapping[Node, int | str], target: Target
) -> onnx.ModelProto:
    """`sizes` says how free dimensions are declared: by a name, or fixed to a number.

    If the opset cannot express the graph, the later ones are tried, so that the error can name one that will do.
    """
    if target.any_runtime:
        nodes = make_portable([port.node for port in outputs])
        outputs = [replace(port, node=node) for port, node in zip(outputs, nodes, strict=True)]
    try:
        return _write(inputs, outputs, sizes, target)
    except InexpressibleError as error:
        refused = error
    for opset in range(target.opset + 1, LAST_OPSET + 1):
        try:
            _emit(inputs, outputs, replace(target, opset=opset))
        except InexpressibleError as error:
            if opset == LAST_OPSET:
                refused = error
        else:
            raise UnsupportedError(
                f"{refused}, which opset {target.opset} lacks; the lowest that will do is --opset {opset}"
            )
    raise UnsupportedError(f"{refused}, which no portable file can hold; convert it for the default target")


def _emit(inputs: Sequence[Port], outputs: Sequence[Port], target: Target) -> Emitter:
    op = Emitter(target, Shared({port.name for port in (*inputs, *outputs)}, function_protos))
    for port in inputs:
        op.bind(port.node, port.name)
        if port.node.dtype == FLOAT16:
            op.bind(port.node, op.cast(port.name, FLOAT32))
    # ONNX Runtime starts with the output that was written last. If that is a shallow one, a backward pass finishes
    # each layer before it goes on to the next, and needs up to a quarter less memory.
    depths = depths_of(topological(port.node for port in outputs))
    for port in sorted(outputs, key=lambda port: -depths[port.node]):
        with originating(port.name):
            op.name(port.node)
    for port in outputs:
        with originating(port.name):
            name = op.cast(port.node, FLOAT16) if port.node.dtype == FLOAT16 else op.name(port.node)
            op.give_out(name, onnx.TypeProto())
    return op


def _write(
    inputs: Sequence[Port], outputs: Sequence[Port], sizes: Mapping[Node, int | str], target: Target
) -> onnx.ModelProto:
    op = _emit(inputs, outputs, target)
    graph = op.graph
    renamed = {name: port.name for (name, _), port in zip(graph.outputs, outputs, strict=True)}
    used = _prune(graph)
    if unfold_repeated_weights(op, used):
        used = _prune(graph)
    graph.outputs = []  # They are declared below, under the names of their ports.

    opsets = [helper.make_opsetid("", target.opset)]
    ir_version = helper.find_min_ir_version_for(opsets)
    model = onnx.ModelProto(ir_version=ir_version, opset_import=opsets, producer_name="cntk2onnx")
    calls: dict[tuple[str, str], None] = {}
    _fill(model.graph, graph, renamed, calls)
    model.graph.name = "cntk"
    model.graph.input.extend(_declare(port, sizes) for port in inputs)
    model.graph.output.extend(_declare(port, sizes) for port in outputs)
    defaults = {port.name: port.default for port in inputs if port.default is not None}
    for name, array in (defaults | op.shared.initializers).items():
        if name in used or name in defaults:
            kind = helper.np_dtype_to_tensor_dtype(array.dtype)
            tensor = model.graph.initializer.add(name=name, dims=array.shape, data_type=kind)
            tensor.raw_data = array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
    _add_functions(model, op.shared.functions, list(calls))
    return model


def _add_functions(model: onnx.ModelProto, given: list[onnx.FunctionProto], calls: list[tuple[str, str]]) -> None:
    model.functions.extend(given)
    defined = {(function.domain, function.name) for function in given}
    defined |= {(domain, name) for domain, name in calls if domain.startswith("com.microsoft")}  # By ONNX Runtime.
    model.functions.extend(function_protos(call for call in calls if call not in defined))
    for domain in dict.fromkeys([*(function.domain for function in model.functions), *(call[0] for call in calls)]):
        model.opset_import.add(domain=domain, version=1)


def _declare(port: Port, sizes: Mapping[Node, int | str]) -> onnx.ValueInfoProto:
    def declared(axis: int, dim: Dim) -> int | str:
        return dim if isinstance(dim, int) else sizes.get(dim, f"{port.name}_size_{axis}")

    shape = [declared(axis, dim) for axis, dim in enumerate(port.node.shape)]
    return helper.make_tensor_value_info(port.name, helper.np_dtype_to_tensor_dtype(port.node.dtype), shape)


def _prune(graph: Graph) -> set[str]:
    """Drops what no output needs, and moves into the branch of an If what only that branch needs.

    Returns the names that the graph reads.
    """
    readers: defaultdict[str, set[Graph]] = defaultdict(set, {name: {graph} for name, _ in graph.outputs})
    kept: defaultdict[Graph, list[Instruction]] = defaultdict(list)
    for instruction in reversed(graph.instructions):
        places = set().union(*(readers.get(name, ()) for name in instruction.outputs))
        if not places:
            continue
        subgraphs = [value for value in instruction.attributes.values() if isinstance(value, Graph)]
        place = places.pop() if len(places) == 1 and not subgraphs else graph
        kept[place].append(instruction)
        for name in instruction.inputs:
            readers[name].add(place)
        for subgraph in subgraphs:
            for name in _prune(subgraph):
                readers[name].add(subgraph if instruction.op_type == "If" else graph)
    graph.instructions = []
    for place, instructions in kept.items():
        place.instructions[:0] = reversed(instructions)
    return set(readers)


def _fill(proto: onnx.GraphProto, graph: Graph, renamed: Mapping[str, str], calls: dict[tuple[str, str], None]) -> None:
    proto.input.extend(helper.make_value_info(name, kind) for name, kind in graph.inputs)
    proto.output.extend(helper.make_value_info(name, kind) for name, kind in graph.outputs)
    for instruction in graph.instructions:
        node = proto.node.add(
            op_type=instruction.op_type,
            name=instruction.name,
            input=[renamed.get(name, name) for name in instruction.inputs],
            output=[renamed.get(name, name) for name in instruction.outputs],
        )
        if instruction.domain:
            node.domain = instruction.domain
            calls[instruction.domain, instruction.op_type] = None
        for key, value in instruction.attributes.items():
            if isinstance(value, Graph):
                inner = node.attribute.add(name=key, type=onnx.AttributeProto.GRAPH).g
                inner.name = key
                _fill(inner, value, renamed, calls)
            else:
                plain = numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
                node.attribute.append(helper.make_attribute(key, plain))
