"""Puts the v2 functions of legacy nodes together into a graph."""

from __future__ import annotations

import functools
import graphlib
import inspect
from collections import defaultdict
from collections.abc import Iterable, Mapping

from cntk2onnx.errors import FormatError, GraphError
from cntk2onnx.formats.legacy.mapping.builder import RULES, Builder, Shape, Tensor, broadcast
from cntk2onnx.formats.legacy.payloads import NodeRecord
from cntk2onnx.graph.model import GraphFunction, GraphVariable, Kind, Tag
from cntk2onnx.graph.recurrences import DELAYS, solve_shapes

_ROOT_TAGS = {Tag.CRITERION, Tag.EVALUATION, Tag.OUTPUT}
_signature = functools.cache(inspect.signature)


def build_graph(nodes: dict[str, NodeRecord]) -> GraphFunction:
    order = _order(nodes)
    delays = [node for node in order if node.type in DELAYS]
    tensors: dict[str, Tensor] = {}
    builders: list[Builder] = []

    def try_body(delay_shapes: Mapping[str, Shape]) -> dict[str, Shape]:
        nonlocal tensors, builders
        tensors, builders = _build_nodes(order, delay_shapes)
        return {node.name: _delay_shape(node, tensors) for node in delays}

    # Old files store only how many numbers a delay holds, so its real shape has to be worked out from the loop.
    stored = {node.name: node.settings["shape"] for node in delays}
    if changing := solve_shapes(stored, stored, try_body)[1]:
        raise FormatError(f"damaged legacy model: the shape of node {changing[0]!r} changes with every step")
    for node in delays:
        delay = tensors[node.name].variable.owner
        assert delay
        delay.inputs[0] = tensors[node.inputs[0]].variable
    _fold_views(builders)
    return _combine_roots(nodes, tensors)


def _order(nodes: dict[str, NodeRecord]) -> list[NodeRecord]:
    """Every node after its inputs, except that a delay does not wait for its operand."""
    needs = {name: node.inputs[node.type in DELAYS :] for name, node in nodes.items()}
    try:
        return [nodes[name] for name in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as error:
        raise FormatError(f"damaged legacy model: node {error.args[1][0]!r} is in a loop with no delay") from None


def _build_nodes(order: list[NodeRecord], delay_shapes: Mapping[str, Shape]) -> tuple[dict[str, Tensor], list[Builder]]:
    names = {node.name for node in order}
    tensors: dict[str, Tensor] = {}
    builders = [Builder(node, names) for node in order]
    for node, builder in zip(order, builders, strict=True):
        builder.require(node.type not in RULES or _takes(node), f"has {len(node.inputs)} inputs")
        if node.type in DELAYS:
            operand = Tensor(GraphVariable(Kind.PLACEHOLDER, node.inputs[0]), delay_shapes[node.name], dynamic=True)
            inputs = [operand, *(tensors[name] for name in node.inputs[1:])]
        else:
            inputs = [tensors[name] for name in node.inputs]
        translatable = node.type in RULES and all(x.known for x in inputs)
        rule = RULES[node.type] if translatable else Builder.unsupported
        try:
            tensors[node.name] = builder.finish(rule(builder, *inputs))
        except GraphError as error:
            raise FormatError(f"damaged legacy model: {node.type} node {node.name!r}: {error}") from None
    return tensors, builders


def _delay_shape(node: NodeRecord, tensors: dict[str, Tensor]) -> Shape:
    inputs = [tensors[name] for name in node.inputs]
    stored: Shape = node.settings["shape"]
    return broadcast(*(x.shape for x in inputs)) if all(x.known for x in inputs) else stored


def _takes(node: NodeRecord) -> bool:
    """Whether the rule of the node's type takes that many inputs."""
    try:
        _signature(RULES[node.type]).bind(None, *node.inputs)
    except TypeError:
        return False
    return True


def _fold_views(builders: Iterable[Builder]) -> None:
    """Gives a stored matrix the shape in which all its users see it."""
    users: dict[GraphVariable, list[GraphFunction]] = defaultdict(list)
    views: set[GraphFunction] = set()
    for builder in builders:
        views.update(builder.views)
        for function in builder.functions:
            for variable in dict.fromkeys(function.inputs):
                users[variable].append(function)
    for stored in {view.inputs[0] for view in views}:
        shapes = {user.attributes["newShape"] if user in views else None for user in users[stored]}
        if None in shapes or len(shapes) > 1:
            continue
        assert stored.value is not None
        stored.value = stored.value.reshape(shapes.pop())
        stored.shape = stored.value.shape
        for view in users[stored]:
            for user in users[view.outputs[0]]:
                user.inputs = [stored if variable.owner is view else variable for variable in user.inputs]


def _combine_roots(nodes: dict[str, NodeRecord], tensors: dict[str, Tensor]) -> GraphFunction:
    """CNTK's roots are the computed nodes that are listed as such or that nothing uses, sorted by name."""
    used = {name for node in nodes.values() for name in node.inputs}
    names = sorted(name for name, node in nodes.items() if name not in used or node.tags & _ROOT_TAGS)
    roots = [tensors[name].variable for name in names if tensors[name].variable.owner]
    if not roots:
        raise FormatError("the legacy model computes nothing: it has only inputs and parameters")
    return GraphFunction("Combine", "__roots__", inputs=roots, outputs=list(roots))
