"""Less work in the gradient of max pooling."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cntk2onnx.core.node import Node, redirect, topological
from cntk2onnx.core.primitives.math import gate
from cntk2onnx.core.primitives.pooling import MaxPool, ToPeaks, maxima_beside_peaks
from cntk2onnx.core.target import Target


def gate_maxima(node: Node, sole: Callable[[Node], bool]) -> Node | None:
    """Below a pool, a ReLU is open at a peak exactly if the maximum is positive, so it can gate the smaller value."""
    if node.primitive is not gate or not isinstance(spread := node.inputs[0].primitive, ToPeaks):
        return None
    g, x = node.inputs[0].inputs
    return spread(gate(g, MaxPool(spread.windows)(x)), x) if x is node.inputs[1] and sole(node.inputs[0]) else None


def pool_once(roots: Sequence[Node], target: Target) -> list[Node]:
    """A pool that has a gradient takes its maxima from the kernel that finds their places."""
    pools = [(x.inputs[1], x.primitive.windows) for x in topological(roots) if isinstance(x.primitive, ToPeaks)]
    return redirect(roots, {MaxPool(windows)(x): maxima_beside_peaks(x, windows) for x, windows in pools})
