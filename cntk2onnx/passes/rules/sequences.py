"""Work that need not be done for every frame."""

from __future__ import annotations

from collections.abc import Callable

from cntk2onnx.core.loop import EveryStep, Loop
from cntk2onnx.core.node import Node, apply
from cntk2onnx.core.primitives.math import Cast, Elementwise, greater, masked
from cntk2onnx.core.primitives.move import Reshape, Transpose, is_full_of, reshape, squeeze
from cntk2onnx.core.primitives.reduce import matmul, swap_last
from cntk2onnx.core.primitives.sequences import Edge, Spread, longest, sum_frames, unpack


def spread_last(node: Node, sole: Callable[[Node], bool]) -> Node | None:
    """Work on values that are the same for all frames of a sequence is done once for each sequence."""
    spreads = [x for x in node.inputs if isinstance(x.primitive, Spread)]
    if not spreads or node.shape[:1] != spreads[0].shape[:1]:
        return None
    source, *layout = spreads[0].inputs
    if isinstance(node.primitive, Reshape):
        return Spread()(reshape(source, (source.shape[0], *node.shape[1:])), *layout)
    if isinstance(node.primitive, Transpose) and node.primitive.order[0] == 0:
        return Spread()(node.primitive(source), *layout)
    if not isinstance(node.primitive, Elementwise | Cast) or any(list(x.inputs[1:]) != layout for x in spreads):
        return None
    if any(x not in spreads and x.rank == node.rank and x.shape[0] != 1 for x in node.inputs):
        return None
    return Spread()(apply(node.primitive, [x.inputs[0] if x in spreads else x for x in node.inputs]), *layout)


def sum_outer_products(node: Node, sole: Callable[[Node], bool]) -> Node | None:
    """The gradient of what attention reads is one product for each sequence, not a matrix for each of its frames."""
    if node.primitive != sum_frames or node.rank != 3 or node.inputs[0].primitive != matmul:
        return None
    products, lengths = node.inputs
    columns, rows = products.inputs
    if rows.rank != 3 or rows.shape[:2] != (products.shape[0], 1) or columns.shape[0] != products.shape[0]:
        return None
    left, right = (unpack(x, lengths, longest(lengths)) for x in (squeeze(columns, 2), squeeze(rows, 1)))
    return matmul(swap_last(left), right)


def final_state(node: Node, sole: Callable[[Node], bool]) -> Node | None:
    """The frame at which a recurrence ends is its final state, so the other frames need not be kept."""
    if not isinstance(node.primitive, Edge) or not isinstance(node.inputs[0].primitive, EveryStep):
        return None
    recur, inner = node.inputs[0].inputs
    loop = Loop(recur)
    ends_there = node.primitive.last != loop.reverse and node.inputs[1] is loop.lengths
    if not ends_there or inner not in loop.updates:
        return None
    index = loop.updates.index(inner)
    if is_full_of(loop.initials[index], 0):
        return loop.final(index)
    # An empty sequence ends in its initial state, but its last frame is zeros.
    return masked(loop.final(index), reshape(greater(loop.lengths, 0), node.shape[:1] + (1,) * (node.rank - 1)))
