"""A convolution and its gradients by Winograd's method: a quarter of the multiplications, and no copies of patches.

Images are cut into tiles, and each tile is read as a polynomial and evaluated at a few points. There, a convolution
is one matrix product over the channels for each point.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import numpy as np

from cntk2onnx.core.costs import Costs
from cntk2onnx.core.node import FLOAT32, Array, Node, constant, size
from cntk2onnx.core.primitives.convolution import KernelGradient
from cntk2onnx.core.primitives.move import reshape, transpose, unsqueeze
from cntk2onnx.core.primitives.reduce import as_matrix, matmul, swap_last
from cntk2onnx.core.primitives.windows import Window, Windows

_FINITE_POINTS = np.array([0, 0.75, -0.75, 1.5, -1.5])
"""They round a third less than 0, 1, -1, 2 and -0.5, and the transforms of images are still exact in a few bits."""
_POINTS = len(_FINITE_POINTS) + 1
"""The last is infinity, where a polynomial's value is its leading coefficient. More would cost precision."""
_FEWEST_CHANNELS = 16
"""A narrower layer gains too little to be worth five times the rounding error."""
_LONGEST_SIDE = 512
"""A transform has the square of it in cells, and a file can declare any size."""


def _evaluation(coefficients: int) -> Array:
    return np.vstack([np.vander(_FINITE_POINTS, coefficients, increasing=True), np.eye(coefficients)[-1]])


def _interpolation() -> Array:
    """For each point, the polynomial that is zero at all others."""
    finite = [np.append(np.poly(np.delete(_FINITE_POINTS, i))[::-1], 0) for i in range(_POINTS - 1)]
    return np.vstack([*finite, np.poly(_FINITE_POINTS)[::-1]])


@dataclass(frozen=True)
class _Axis:
    """The transforms along one axis of the image. Those of images are [points * tiles, cells]."""

    window: Window
    inputs: int
    outputs: int

    @property
    def tile(self) -> int:
        return _POINTS + 1 - self.window.size

    @property
    def tiles(self) -> int:
        return math.ceil(self.outputs / self.tile)

    def of_input(self) -> Node:
        return _banded(self, of_input=True)

    def of_output(self) -> Node:
        return _banded(self, of_input=False)

    def of_kernel(self) -> Array:
        at_own_point = (_interpolation() * _evaluation(_POINTS)).sum(1, keepdims=True)
        return np.asarray(_evaluation(self.window.size) / at_own_point)


@functools.lru_cache(maxsize=64)
def _banded(axis: _Axis, *, of_input: bool) -> Node:
    """Cached, because two transforms of one image are one node only if they have the same constant."""
    assert isinstance(axis.window.before, int)
    block = _interpolation() if of_input else _evaluation(axis.tile)
    cells, padding = (axis.inputs, axis.window.before) if of_input else (axis.outputs, 0)
    places = np.arange(axis.tiles)[:, None] * axis.tile + np.arange(block.shape[1]) - padding
    band = np.tensordot(block, places[..., None] == np.arange(cells), (1, 1))
    return constant(band.reshape(-1, cells), FLOAT32, "winograd")


@dataclass(frozen=True)
class Tiling:
    down: _Axis
    across: _Axis
    channels: int
    maps: int
    costs: Costs

    @staticmethod
    def of(node: Node, costs: Costs) -> Tiling | None:
        """For the layer whose kernels have the gradient `node`, if that gains by it."""
        if not isinstance(node.primitive, KernelGradient) or node.dtype != FLOAT32 or node.primitive.groups > 1:
            return None
        windows, (x, g) = node.primitive.windows, node.inputs
        sizes = [n for n in (*x.shape[1:], *g.shape[1:]) if isinstance(n, int) and n > 0]
        if len(windows) != 2 or len(sizes) < 6 or any(w.stride * w.dilation > 1 or not 1 < w.size < 6 for w in windows):
            return None
        channels, height, width, maps, down, across = sizes
        tiling = Tiling(_Axis(windows[0], height, down), _Axis(windows[1], width, across), channels, maps, costs)
        if min(channels, maps) < _FEWEST_CHANNELS or max(height, width, down, across) > _LONGEST_SIDE or node.in_loop:
            return None
        return tiling if tiling.saving(channels + maps, channels + maps) > 0 else None

    @property
    def windows(self) -> Windows:
        return self.down.window, self.across.window

    def saving(self, transformed: int, copied: int) -> float:
        """In multiply-adds for each row, given how many channels need a transform, or else a copy into patches."""
        down, across, pairs, costs = self.down, self.across, self.channels * self.maps, self.costs
        cells, taps = down.outputs * across.outputs, down.window.size * across.window.size
        points = _POINTS**2 * down.tiles * across.tiles
        transform = _POINTS * across.tiles * down.inputs * (across.inputs + _POINTS * down.tiles)
        products = (points + _POINTS**2 * (taps + costs.tile_cell) / costs.typical_rows) * pairs
        direct = cells * (taps * pairs + costs.patch_cell * math.sqrt(taps) * copied)
        return direct - products - transformed * (transform + costs.tile_cell * points)

    def convolve(self, x: Node, kernels: Node) -> Node:
        products = matmul(self._inputs(x), self._weights(transpose(kernels, (1, 0, 2, 3))))
        return _from_points(products, self.down.of_output(), self.across.of_output())

    def convolve_transposed(self, g: Node, kernels: Node) -> Node:
        products = matmul(self._outputs(g), self._weights(kernels))
        return _from_points(products, self.down.of_input(), self.across.of_input())

    def kernel_gradient(self, x: Node, g: Node) -> Node:
        products = matmul(swap_last(self._outputs(g)), self._inputs(x))
        return matmul(swap_last(reshape(products, (_POINTS**2, self.maps * self.channels))), self._of_kernels())

    def _inputs(self, x: Node) -> Node:
        return _to_points(x, self.down.of_input(), self.across.of_input())

    def _outputs(self, g: Node) -> Node:
        return _to_points(g, self.down.of_output(), self.across.of_output())

    def _weights(self, kernels: Node) -> Node:
        taps = reshape(kernels, (self.maps * self.channels, size(kernels.shape[2:])))
        return reshape(matmul(self._of_kernels(), swap_last(taps)), (_POINTS**2, *kernels.shape[:2]))

    def _of_kernels(self) -> Node:
        both = np.einsum("ai,bj->baij", self.down.of_kernel(), self.across.of_kernel())
        return constant(both.reshape(_POINTS**2, -1), FLOAT32, "winograd")


def _to_points(x: Node, down: Node, across: Node) -> Node:
    """Images to [points across * points down, tiles * rows, channels]. ONNX Runtime folds the transposes away."""
    rows, channels, height, _ = x.shape
    tiles_down, tiles_across = (band.shape[0] // _POINTS for band in (down, across))
    half = reshape(matmul(across, swap_last(as_matrix(x))), (_POINTS, size((tiles_across, rows, channels)), height))
    whole = matmul(unsqueeze(down, 0), swap_last(half))
    return reshape(whole, (_POINTS**2, size((tiles_down, tiles_across, rows)), channels))


def _from_points(x: Node, down: Node, across: Node) -> Node:
    """The transpose of `_to_points`, as [rows * channels * height, width]."""
    columns = size(x.shape[1:]) // (down.shape[0] // _POINTS)
    half = matmul(swap_last(reshape(x, (_POINTS, down.shape[0], columns))), down)
    return matmul(swap_last(reshape(half, (across.shape[0], size(half.shape) // across.shape[0]))), across)
