"""Keeps runtimes from multiplying out a normalization whose mean is far larger than its spread.

    (x - 101325) * 0.7    becomes    fence(x - 101325) * 0.7

ONNX Runtime merges a chain of constant offsets and factors into the convolution before it, and other runtimes merge
any such chain into one factor and one offset. A large offset then cancels only after both sides have been rounded.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from cntk2onnx.core.node import FLOAT64, Array, Node, apply, rebuild, topological
from cntk2onnx.core.primitives.math import add, divide, multiply, subtract
from cntk2onnx.core.primitives.normalization import Fence, ScaleChannels, is_moderate
from cntk2onnx.core.target import Target


def fence_large_offsets(roots: Sequence[Node], target: Target) -> list[Node]:
    offsets: dict[Node, Array] = {}
    """For each link of a chain, the size of the one offset that a runtime would make of the chain so far."""

    def visit(_: Node, node: Node) -> Node:
        if (link := _link(node)) is None:
            return node
        x, factor, shift = link
        carried = offsets[x] * factor if x in offsets else np.zeros(())
        if not is_moderate(carried):
            node, carried = apply(node.primitive, [Fence()(x) if y is x else y for y in node.inputs]), np.zeros(())
        offsets[node] = carried + shift
        return node

    with np.errstate(all="ignore"):
        copies = rebuild(topological(roots), {}, visit)
    return [copies[root] for root in roots]


def _link(node: Node) -> tuple[Node, Array | float, Array | float] | None:
    """If the node is `x * factor + shift` with constants, `x` and the sizes of these two."""
    is_arithmetic = node.primitive in (add, subtract, multiply, divide) or isinstance(node.primitive, ScaleChannels)
    if not is_arithmetic or node.dtype.kind != "f" or node.dtype == FLOAT64:
        return None
    varying = [x for x in node.inputs if x.array is None]
    if len(varying) != 1 or varying[0].shape != node.shape:
        return None
    x, (size, *others) = varying[0], (abs(y.array) for y in node.inputs if y.array is not None)
    if node.primitive in (add, subtract):
        return x, 1, size
    if node.primitive is multiply:
        return x, size, 0
    if x is not node.inputs[0]:
        return None
    return (x, 1 / size, 0) if node.primitive is divide else (x, size, others[0])
