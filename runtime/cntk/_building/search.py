"""The order in which CNTK lists the parts of a graph, which scripts rely on when they index `parameters`."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

from cntk2onnx.graph.edit import STORED
from cntk2onnx.graph.model import GraphFunction, GraphVariable
from cntk2onnx.lowering.infer import infer_types

_SWAPPED_IN_PYTHON = ("Times", "TransposeTimes")


def _operands(function: GraphFunction, python_order: bool) -> list[GraphVariable]:
    return function.inputs[::-1] if python_order and function.op in _SWAPPED_IN_PYTHON else function.inputs


def leaves(root: GraphFunction, python_order: bool = True) -> list[GraphVariable]:
    """The inputs, open placeholders and stored values under `root`, depth first. A block's own values come first."""
    found: dict[GraphVariable, None] = {}
    seen: set[GraphFunction] = set()
    pending: list[tuple[GraphFunction | GraphVariable, bool]] = [(root, False)]
    while pending:
        node, in_block = pending.pop()
        function = node if isinstance(node, GraphFunction) else node.owner
        if function is None:
            if isinstance(node, GraphVariable) and (node.kind in STORED or not in_block):
                found[node] = None
        elif function not in seen:
            seen.add(function)
            pending += [(x, in_block) for x in reversed(_operands(function, python_order and not in_block))]
            if function.block is not None:
                pending.append((function.block.root, True))
    return list(found)


def direct_inputs(function: GraphFunction) -> list[GraphVariable]:
    inside = [] if function.block is None else leaves(function.block.root, python_order=False)
    return [x for x in inside if x.kind in STORED] + _operands(function, python_order=True)


def inside_of(function: GraphFunction) -> GraphFunction:
    """The root of a block. Its placeholders get their types here, since they do not know the block."""
    assert function.block is not None
    infer_types(function.outputs)
    return function.block.root


def nodes(root: GraphFunction, depth: int) -> Iterator[GraphFunction | GraphVariable]:
    """Functions and leaves, depth first, and inside blocks while `depth` lasts. A negative depth has no limit.

    As in CNTK, a block uses up one level for everything before it too, not only for its inside.
    """
    seen: set[GraphFunction | GraphVariable] = set()
    pending: deque[tuple[GraphFunction | GraphVariable, int]] = deque([(root, depth)])
    while pending:
        node, levels = pending.popleft()
        node = node if isinstance(node, GraphFunction) else node.owner or node
        if node in seen:
            continue
        seen.add(node)
        yield node
        if isinstance(node, GraphFunction) and node.block is not None and levels:
            seen.update(node.block.placeholders)
            pending += [*((x, levels - 1) for x in node.inputs), (inside_of(node), levels - 1)]
        elif isinstance(node, GraphFunction):
            pending.extendleft((x, levels) for x in reversed(direct_inputs(node)))


def as_attribute(root: GraphFunction, composite: bool, name: str) -> list[GraphFunction | GraphVariable]:
    """What `function.name` may mean: one node if that can be settled, and otherwise none or several."""

    def named(scope: GraphFunction, depth: int) -> list[GraphFunction | GraphVariable]:
        return [node for node in nodes(scope, depth) if node.name == name]

    in_own_block = root.block is not None and not composite and named(inside_of(root), 1)
    found = in_own_block or named(root, 1)
    if len(found) < 2:
        return found
    # CNTK gives up here. We look closer, so that `model.W` is the weight of the last layer.
    if root.block is not None:
        own = [node for node in named(inside_of(root), 0) if node not in root.block.placeholders]
        if len(own) == 1:
            return own
    return named(root, 0) or found
