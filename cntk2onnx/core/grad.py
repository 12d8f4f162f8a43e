"""Reverse-mode differentiation. The result is more core nodes, so stock ONNX Runtime can run it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Sequence

from cntk2onnx.core.loop import EveryStep, Loop, Recur, carry
from cntk2onnx.core.node import Carry, Node, as_shape, constant, loop_body, topological
from cntk2onnx.core.origin import originating
from cntk2onnx.core.primitives.foreign import Foreign, ForeignResult
from cntk2onnx.core.primitives.math import Elementwise, total
from cntk2onnx.core.primitives.move import Broadcast, Pad, concat, full
from cntk2onnx.core.primitives.reduce import sum_to
from cntk2onnx.core.primitives.sequences import Edge

Pending = defaultdict[Node, list[Node]]
"""The terms of each node's gradient that have arrived so far."""


def gradients(output: Node, seed: Node, sources: Sequence[Node]) -> list[Node | None]:
    """The gradient of sum(output * seed) for each source, or None where none arrives."""
    order = topological([output])
    active = set(sources)
    for node in order:
        if (node.dtype.kind == "f" or isinstance(node.primitive, Recur)) and any(x in active for x in node.inputs):
            active.add(node)

    found: dict[Node, Node] = {}
    pending: Pending = defaultdict(list, {output: [seed]} if output in active else {})
    entering: defaultdict[Node, Pending] = defaultdict(lambda: defaultdict(list))
    returned: defaultdict[Node, dict[int, Node]] = defaultdict(dict)
    for node in reversed(order):
        if node in entering:
            _pull_loop(Loop(node), entering.pop(node), pending, active)
        elif node in returned and isinstance(node.primitive, Foreign):
            for x, term in node.primitive.backward(node, returned.pop(node), active):
                pending[x].append(term)
        elif node in pending:
            g = found[node] = _sum(pending.pop(node))
            if isinstance(node.primitive, EveryStep):
                entering[node.inputs[0]][node.inputs[1]].append(g)
            elif isinstance(node.primitive, ForeignResult):
                returned[node.inputs[0]][node.primitive.index] = g
            elif any(x in active for x in node.inputs):
                _pull(node, g, (node, *node.inputs), pending, active)
    return [found.get(source) for source in sources]


def _pull(node: Node, g: Node, values: Sequence[Node], pending: Pending, active: Container[Node]) -> None:
    # Only these can widen a free size that turns out to be 1. In other ops, two different nodes count the same size.
    broadcasts = isinstance(node.primitive, Elementwise | Broadcast)
    with originating(node.origin and f"{node.origin}/gradient"):
        for x, term in zip(node.inputs, node.primitive.grad(g, *values), strict=False):
            if term is not None and x.dtype.kind == "f" and (x.in_loop or x in active):
                pending[x].append(term if term.shape == x.shape else sum_to(term, x.shape, free_sizes_too=broadcasts))


def _pull_loop(forward: Loop, inside: Pending, pending: Pending, active: Container[Node]) -> None:
    """The gradient of a loop is a loop in the other direction, whose carries are the gradients of the updates."""
    body = loop_body([*forward.updates, *inside])
    values = dict(zip(body, forward.values(body), strict=True))
    floats = [i for i, c in enumerate(forward.carries) if c.dtype.kind == "f"]
    carries = [carry(forward.carries[i].dtype, forward.carries[i].shape) for i in floats]
    for i, later in zip(floats, carries, strict=True):
        inside[forward.updates[i]].append(later)
    for node in reversed(body):
        if node in inside and not isinstance(node.primitive, Carry):
            _pull(node, _sum(inside.pop(node)), [values.get(x, x) for x in (node, *node.inputs)], inside, active)

    updates = [
        _sum(inside.pop(forward.carries[i], [full(forward.carries[i].shape, 0, c.dtype)]))
        for i, c in zip(floats, carries, strict=True)
    ]
    leaving = {node: _sum(terms) for node, terms in inside.items() if node in active}
    results = [*leaving.values(), *updates]
    if carries:
        zeros = [constant(0, c.dtype) for c in carries]
        results = Loop.close(forward.lengths, carries, zeros, updates, reverse=not forward.reverse).values(results)
    for node, g in zip(leaving, results, strict=False):
        pending[node].append(g)
    for i, g in zip(floats, results[len(leaving) :], strict=True):
        if forward.initials[i] in active:
            pending[forward.initials[i]].append(Edge(last=forward.reverse)(g, forward.lengths))


def _sum(terms: list[Node]) -> Node:
    """Terms outside a loop come first, so that their sum stays outside it."""
    padded = [term for term in terms if term.primitive == Pad(0)]
    joined = _join(padded) if len(padded) > 1 else None
    if joined is not None:
        terms = [joined, *(term for term in terms if term.primitive != Pad(0))]
    return total(sorted(terms, key=lambda term: term.in_loop))


def _join(padded: list[Node]) -> Node | None:
    """The sum of the gradients of slices that tile an axis, such as a cell's gates, is their concatenation."""
    whole = padded[0].shape
    axes = {axis for term in padded for axis, n in enumerate(term.inputs[0].shape) if n != whole[axis]}
    if len(axes) != 1:
        return None
    (axis,) = axes
    pieces = {as_shape(term.inputs[1:])[axis]: term.inputs[0] for term in padded}
    ordered: list[Node] = []
    end = 0
    while end in pieces and isinstance(length := pieces[end].shape[axis], int):
        ordered.append(pieces.pop(end))
        end += length
    return concat(ordered, axis) if len(ordered) == len(padded) and end == whole[axis] else None
