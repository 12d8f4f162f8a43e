"""A transposed convolution with strides, as a plain one. ONNX Runtime's own kernel adds up its patches cell by cell.

The cells of the result that lie a whole number of strides apart, a phase, all use the same few taps of the kernels. So
each phase is a small convolution of the input, and what remains is to interleave them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cntk2onnx.core.node import FLOAT32, INT64, Array, Node, constant, redirect, size, topological
from cntk2onnx.core.primitives.convolution import ConvolveTransposed, convolve
from cntk2onnx.core.primitives.index import take
from cntk2onnx.core.primitives.move import reshape, transpose
from cntk2onnx.core.primitives.reduce import matmul, swap_last
from cntk2onnx.core.primitives.windows import Window
from cntk2onnx.core.target import Target

_LONGEST_SIDE, _WIDEST_WINDOW = 2048, 16
"""They bound the tables made here, because a file can declare any size."""


@dataclass(frozen=True)
class _Phases:
    """Along one axis of the image."""

    window: Window
    """That of the plain convolution."""
    choice: Array
    """[taps of the kernel, phases, taps of a phase]: 1 where the two taps are the same."""
    phases: Array
    """For each cell of the result, as is `places`."""
    places: Array

    @staticmethod
    def of(window: Window, inputs: int, outputs: int) -> _Phases:
        assert isinstance(window.before, int)
        stride, taps = window.stride, math.ceil(window.size / window.stride)
        places, phases = np.divmod(np.arange(outputs) + window.before, stride)
        first, last = int(places[0]), int(places[-1])
        used = np.arange(stride)[:, None] + stride * np.arange(taps)[::-1]
        choice = np.arange(window.size)[:, None, None] == used
        return _Phases(Window(taps, before=taps - 1 - first, after=last + 1 - inputs), choice, phases, places - first)


def convolve_by_phases(roots: Sequence[Node], target: Target) -> list[Node]:
    replaced = {}
    for node in topological(roots):
        if isinstance(node.primitive, ConvolveTransposed) and node.primitive.groups == 1 and node.dtype == FLOAT32:
            (x, kernels), windows = node.inputs[:2], node.primitive.windows
            sides = [n for n in (*x.shape[2:], *node.shape[2:]) if isinstance(n, int) and 0 < n <= _LONGEST_SIDE]
            overlap = all(1 < w.stride < w.size <= _WIDEST_WINDOW and w.dilation == 1 for w in windows)
            if overlap and len(windows) == 2 and len(sides) == 4 and not node.in_loop:
                down, across = map(_Phases.of, windows, sides[:2], sides[2:])
                replaced[node] = reshape(_interleaved(x, kernels, down, across), node.shape)
    return redirect(roots, replaced)


def _interleaved(x: Node, kernels: Node, down: _Phases, across: _Phases) -> Node:
    (channels, maps, *taps), phases = kernels.shape, (down.choice.shape[1], across.choice.shape[1])
    choice = np.einsum("apt,bqu->abpqtu", down.choice, across.choice)
    chosen = matmul(reshape(kernels, (channels * maps, size(taps))), constant(choice.reshape(size(taps), -1), FLOAT32))
    by_phase = reshape(chosen, (channels, maps * size(phases), down.window.size, across.window.size))
    apart = convolve(x, transpose(by_phase, (1, 0, 2, 3)), (down.window, across.window))

    cells = *phases, int(down.places[-1]) + 1, int(across.places[-1]) + 1
    order = np.ravel_multi_index((down.phases[:, None], across.phases, down.places[:, None], across.places), cells)
    planes_last = swap_last(reshape(apart, (x.shape[0] * maps, size(cells))))  # Gather is quick only on long runs.
    return swap_last(take(planes_last, constant(order.ravel(), INT64)))
