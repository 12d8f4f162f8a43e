"""Local rules that make a graph faster. Results are right with every rule off."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cntk2onnx.core.index import Hardmax, ScatterAlong, argmax, scatter_add, take, take_along
from cntk2onnx.core.loop import EveryStep, Loop
from cntk2onnx.core.math import Cast, Elementwise, exp, guarded_reciprocal, multiply, subtract
from cntk2onnx.core.move import Reshape, Transpose, is_full_of, reshape, squeeze, unsqueeze
from cntk2onnx.core.node import Node, apply, rebuild, topological
from cntk2onnx.core.reduce import Reduce, matmul, reduce_max, reduce_sum, softmax
from cntk2onnx.core.sequences import Edge, Spread

Rule = Callable[[Node], Node | None]


def rewrite(roots: Sequence[Node], rules: Sequence[Rule]) -> list[Node]:
    def improve(old: Node, node: Node) -> Node:
        return next((better for rule in rules if (better := rule(node)) is not None), node)

    copies = rebuild(topological(roots), {}, improve)
    return [copies[root] for root in roots]


def _sparse(x: Node) -> tuple[Node, Node] | None:
    """The values and indices of a dense form of sparse rows, if gathering by them is less work."""
    inner = x.inputs[0] if isinstance(x.primitive, Reshape) else x
    if inner.primitive != ScatterAlong(inner.rank - 1) or inner.shape[-1] != x.shape[-1]:
        return None
    values, indices = (reshape(part, (*x.shape[:-1], part.shape[-1])) for part in inner.inputs[:2])
    slots = values.shape[-1]
    return (values, indices) if slots == 1 or isinstance(slots, Node) else None


def sparse_product(node: Node) -> Node | None:
    if node.primitive != matmul or node.inputs[1].rank != 2:
        return None
    a, table = node.inputs
    if isinstance(a.primitive, Hardmax):
        return take(table, squeeze(argmax(a.inputs[0], -1), -1))
    if parts := _sparse(a):
        values, indices = parts
        if values.shape[-1] == 1 and is_full_of(values, 1):
            return take(table, squeeze(indices, -1))
        return squeeze(matmul(unsqueeze(values, -2), take(table, indices)), -2)
    if a.primitive == Transpose((1, 0)) and (parts := _sparse(a.inputs[0])):
        values, indices = parts
        return scatter_add(unsqueeze(values, -1) * unsqueeze(table, 1), indices, a.shape[0])
    return None


def sparse_dot(node: Node) -> Node | None:
    if node.primitive != Reduce(reduce_sum, (node.rank - 1,)) or node.inputs[0].primitive is not multiply:
        return None
    a, b = node.inputs[0].inputs
    for labels, scores in ((a, b), (b, a)):
        if labels.shape == scores.shape and (parts := _sparse(labels)):
            return reduce_sum(parts[0] * take_along(scores, parts[1], -1), -1)
    return None


def restore_softmax(node: Node) -> Node | None:
    """CNTK saves a softmax over one axis as exp(x - max) times the reciprocal of its sum."""
    if node.primitive is not multiply or node.inputs[0].primitive is not exp:
        return None
    powers, scale = node.inputs
    shifted = powers.inputs[0]
    if scale.primitive is not guarded_reciprocal or shifted.primitive is not subtract:
        return None
    x, largest = shifted.inputs
    for axis in range(x.rank):
        if largest is reduce_max(x, axis) and scale.inputs[0] is reduce_sum(powers, axis):
            return softmax(x, axis)
    return None


def spread_last(node: Node) -> Node | None:
    """Work on values that are the same for all frames of a sequence is done once for each sequence."""
    spreads = [x for x in node.inputs if isinstance(x.primitive, Spread)]
    if not spreads or node.shape[:1] != spreads[0].shape[:1]:
        return None
    source, *layout = spreads[0].inputs
    if isinstance(node.primitive, Reshape):
        return Spread()(reshape(source, (source.shape[0], *node.shape[1:])), *layout)
    if not isinstance(node.primitive, Elementwise | Cast) or any(list(x.inputs[1:]) != layout for x in spreads):
        return None
    if any(x not in spreads and x.rank == node.rank and x.shape[0] != 1 for x in node.inputs):
        return None
    return Spread()(apply(node.primitive, [x.inputs[0] if x in spreads else x for x in node.inputs]), *layout)


def final_state(node: Node) -> Node | None:
    """The frame at which a recurrence ends is its final state, so the other frames need not be kept."""
    if not isinstance(node.primitive, Edge) or not isinstance(node.inputs[0].primitive, EveryStep):
        return None
    recur, inner = node.inputs[0].inputs
    loop = Loop(recur)
    ends_there = node.primitive.last != loop.reverse and node.inputs[1] is loop.lengths
    return loop.final(loop.updates.index(inner)) if ends_there and inner in loop.updates else None


BEFORE_GRADIENTS: tuple[Rule, ...] = (restore_softmax, spread_last, sparse_product, sparse_dot)
AFTER_GRADIENTS: tuple[Rule, ...] = (sparse_product, final_state)
