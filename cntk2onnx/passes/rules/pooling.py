"""Less work in the gradient of max pooling."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from cntk2onnx.core.node import INT64, Array, Node, constant, redirect, size, topological
from cntk2onnx.core.primitives.index import take
from cntk2onnx.core.primitives.math import cast, gate, less, maximum, total
from cntk2onnx.core.primitives.move import concat, full, reshape, resized
from cntk2onnx.core.primitives.pooling import MaxPool, ToPeaks
from cntk2onnx.core.primitives.reduce import swap_last
from cntk2onnx.core.primitives.windows import Windows
from cntk2onnx.core.target import Target
from cntk2onnx.passes.rules.selection import has_finite_gradient

_MAX_CELLS = 2**24
"""Of a sample. Tables of indices are as long as its sides, and a file can declare any size."""


def gate_maxima(node: Node, sole: Callable[[Node], bool]) -> Node | None:
    """Below a pool, a ReLU is open at a peak exactly if the maximum is positive, so it can gate the smaller value."""
    if node.primitive is not gate or not isinstance(spread := node.inputs[0].primitive, ToPeaks):
        return None
    g, x = node.inputs[0].inputs
    return spread(gate(g, MaxPool(spread.windows)(x)), x) if x is node.inputs[1] and sole(node.inputs[0]) else None


def compare_instead_of_scattering(roots: Sequence[Node], target: Target) -> list[Node]:
    """Finds the peaks by comparing shifted copies, since the kernels that give and use their indices are scalar."""
    order = topological(roots)
    is_safe = has_finite_gradient(order)
    replaced = {}
    for node in order:
        if isinstance(node.primitive, ToPeaks) and is_safe(node.inputs[1]):
            windows, cells = node.primitive.windows, size(node.shape[1:])
            narrow = all(window.size <= target.costs.compared_window and window.dilation == 1 for window in windows)
            if narrow and isinstance(cells, int) and cells <= _MAX_CELLS:
                replaced[node] = _by_comparing(*node.inputs, windows=windows)
    return redirect(roots, replaced)


def _by_comparing(g: Node, x: Node, *, windows: Windows) -> Node:
    """Pools one axis at a time, the last first. Going back, a tie then falls to the first row and its first cell."""
    value, stages = _planes_last(x), []
    for axis, window in reversed(list(enumerate(windows))):
        length, count = value.shape[axis], window.count(value.shape[axis])
        assert isinstance(length, int) and isinstance(count, int) and isinstance(window.before, int)
        # In the place of padding, a window sees the cell at the edge once more, which changes no peak.
        starts = np.arange(count) * window.stride - window.before
        places = np.clip(np.arange(window.size)[:, None] + starts, 0, length - 1)
        shifted = [take(value, constant(each, INT64), axis) for each in places]
        value = functools.reduce(maximum, shifted)
        stages.append((axis, length, places, shifted, value))

    rest = _planes_last(g)
    for axis, length, places, shifted, maxima in reversed(stages):
        shares = []
        for candidate in shifted[:-1]:
            later = rest * cast(less(candidate, maxima), g.dtype)
            shares.append(rest - later)
            rest = later
        joined = concat([*shares, rest, full(resized(rest.shape, axis, 1), 0, g.dtype)], axis)
        rest = total([take(joined, constant(each, INT64), axis) for each in _sources(places.ravel(), length)])
    return reshape(swap_last(reshape(rest, (size(x.shape[2:]), rest.shape[-1]))), x.shape)


def _planes_last(x: Node) -> Node:
    """[*image, rows * channels], in which a shifted copy is made of long runs."""
    planes = size(x.shape[:2])
    return reshape(swap_last(reshape(x, (planes, size(x.shape[2:])))), (*x.shape[2:], planes))


def _sources(places: Array, length: int) -> Array:
    """[rounds, length]: for each cell, the positions in `places` that name it. One past the end stands for none."""
    order = np.argsort(places, kind="stable")
    rounds = np.arange(len(order)) - np.searchsorted(places[order], places[order])
    table = np.full((rounds.max() + 1, length), len(places))
    table[rounds, places[order]] = order
    return table
