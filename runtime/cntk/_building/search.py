"""The order in which CNTK lists the parts of a graph, which scripts rely on when they index `parameters`."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

from cntk2onnx.graph.edit import STORED
from cntk2onnx.graph.model import Function, Variable
from cntk2onnx.lowering.infer import infer_types

_SWAPPED_IN_PYTHON = ("Times", "TransposeTimes")


def _operands(function: Function, python_order: bool) -> list[Variable]:
    return function.inputs[::-1] if python_order and function.op in _SWAPPED_IN_PYTHON else function.inputs


def leaves(root: Function, python_order: bool = True) -> list[Variable]:
    """The inputs, open placeholders and stored values under `root`, depth first. A block's own values come first."""
    found: dict[Variable, None] = {}
    seen: set[Function] = set()
    pending: list[tuple[Function | Variable, bool]] = [(root, False)]
    while pending:
        node, in_block = pending.pop()
        function = node if isinstance(node, Function) else node.owner
        if function is None:
            if isinstance(node, Variable) and (node.kind in STORED or not in_block):
                found[node] = None
        elif function not in seen:
            seen.add(function)
            pending += [(x, in_block) for x in reversed(_operands(function, python_order and not in_block))]
            if function.block is not None:
                pending.append((function.block.root, True))
    return list(found)


def direct_inputs(function: Function) -> list[Variable]:
    inside = [] if function.block is None else leaves(function.block.root, python_order=False)
    return [x for x in inside if x.kind in STORED] + _operands(function, python_order=True)


def inside_of(function: Function) -> Function:
    """The root of a block. Its placeholders get their types here, since they do not know the block."""
    assert function.block is not None
    infer_types(function.outputs)
    return function.block.root


def nodes(root: Function, depth: int) -> Iterator[Function | Variable]:
    """Functions and leaves, depth first, down to `depth` levels of blocks. A negative depth has no limit."""
    seen: set[Function | Variable] = set()
    pending: deque[tuple[Function | Variable, int]] = deque([(root, depth)])
    while pending:
        node, levels = pending.popleft()
        node = node if isinstance(node, Function) else node.owner or node
        if node in seen:
            continue
        seen.add(node)
        yield node
        if isinstance(node, Function) and node.block is not None and levels:
            seen.update(node.block.placeholders)
            pending += [*((x, levels) for x in node.inputs), (inside_of(node), levels - 1)]
        elif isinstance(node, Function):
            pending.extendleft((x, levels) for x in reversed(direct_inputs(node)))
