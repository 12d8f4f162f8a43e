"""Pooling over the trailing axes of [rows, channels, ...]. Padding takes no part in a maximum."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from cntk2onnx.core.node import (
    FLOAT64,
    INT64,
    DType,
    Gradients,
    Node,
    Primitive,
    Shape,
    Type,
    as_dim,
    as_node,
    as_nodes,
    as_shape,
    size,
)
from cntk2onnx.core.primitives.convolution import convolve_transposed
from cntk2onnx.core.primitives.index import LastWriter, argmax, scatter_along, take, take_along
from cntk2onnx.core.primitives.math import cast, equal, greater_equal, masked, maximum, minimum, modulo, where
from cntk2onnx.core.primitives.move import Pad, arange, broadcast, full, reshape, unsqueeze
from cntk2onnx.core.primitives.reduce import reduce_max, reduce_mean, reduce_sum
from cntk2onnx.core.primitives.windows import (
    MAX_IMAGE_RANK,
    Window,
    Windows,
    counts,
    flat_image,
    flat_indices,
    kernel_size,
    onnx_attributes,
    patches,
    separate,
    with_margins,
    without_margins,
)

if TYPE_CHECKING:
    from cntk2onnx.core.emit import Emitted, Emitter


@dataclass(frozen=True)
class _Pool(Primitive):
    windows: Windows

    def infer(self, x: Node) -> Type:
        return x.dtype, (*x.shape[:2], *counts(self.windows, x.shape[2:]))

    @property
    def has_kernel(self) -> bool:
        return len(self.windows) <= MAX_IMAGE_RANK


@dataclass(frozen=True)
class MaxPool(_Pool):
    def grad(self, g: Node, y: Node, x: Node) -> Gradients:
        if self.has_kernel and not x.in_loop and not g.in_loop:
            return (ToPeaks(self.windows)(g, x),)
        peaks = flat_image(Peaks(self.windows)(x))
        return (reshape(scatter_along(flat_image(g), peaks, size(x.shape[2:])), x.shape),)

    def emit(self, op: Emitter, y: Node, x: Node) -> Emitted:
        if self.has_kernel:
            return op.MaxPool(x, **onnx_attributes(self.windows))
        return reshape(reduce_max(patches(x, self.windows, -math.inf), 2), y.shape)


@dataclass(frozen=True)
class Peaks(_Pool):
    """Where each window's first maximum lies in the flat image."""

    def infer(self, x: Node) -> Type:
        return INT64, super().infer(x)[1]

    def emit(self, op: Emitter, y: Node, x: Node) -> Emitted:
        cells = size(x.shape[2:])
        if self.has_kernel and not op.target.any_runtime:  # Runtimes count MaxPool's indices in different ways.
            return modulo(_PeaksOverall(self.windows)(x), cells)
        winners = argmax(patches(x, self.windows, -math.inf), 2)
        covered = patches(reshape(arange(cells), (1, 1, *x.shape[2:])), self.windows)
        places = size(y.shape[2:])
        return reshape(take(reshape(covered, [size(covered.shape)]), winners * places + arange(places)), y.shape)


@dataclass(frozen=True)
class _PeaksOverall(Peaks):
    def emit(self, op: Emitter, y: Node, x: Node) -> Emitted:
        if op.target.any_runtime:
            planes = reshape(arange(size(x.shape[:2])), x.shape[:2] + (1,) * len(self.windows))
            return Peaks(self.windows)(x) + planes * size(x.shape[2:])
        return op.node("MaxPool", [x], outputs=2, **onnx_attributes(self.windows))[1]


@dataclass(frozen=True)
class ToPeaks(Primitive):
    """The gradient of `MaxPool`: each value of `g` is added where its window of `x` has its first maximum.

    It cannot be part of a loop, because the kernel that finds the maxima counts through all rows.
    """

    windows: Windows

    def infer(self, g: Node, x: Node) -> Type:
        return g.dtype, x.shape

    def emit(self, op: Emitter, y: Node, g: Node, x: Node) -> Emitted:
        values, peaks = (reshape(each, [size(g.shape)]) for each in (g, _PeaksOverall(self.windows)(x)))
        return reshape(scatter_along(values, peaks, size(x.shape)), x.shape)


@dataclass(frozen=True)
class AveragePool(_Pool):
    include_padding: bool

    def divisor(self, x: Node) -> Node | int:
        return kernel_size(self.windows) if self.include_padding else real_cells(self.windows, x.shape[2:], x.dtype)

    def grad(self, g: Node, y: Node, x: Node) -> Gradients:
        channels = as_dim(x.shape[1])
        ones = full((1, 1, *(window.size for window in self.windows)), 1, x.dtype)
        if not isinstance(channels, int):
            planes = reshape(g / self.divisor(x), (x.shape[0] * channels, 1, *y.shape[2:]))
            return (reshape(convolve_transposed(planes, ones, self.windows, x.shape[2:]), x.shape),)
        kernels = broadcast(ones, (channels, *ones.shape[1:]))
        return (convolve_transposed(g / self.divisor(x), kernels, self.windows, x.shape[2:], channels),)

    def emit(self, op: Emitter, y: Node, x: Node) -> Emitted:
        bare = tuple(window.unpadded() for window in self.windows)
        if op.target.any_runtime and self.include_padding and bare != self.windows:  # OpenCV 4 never counts padding.
            return AveragePool(bare, include_padding=False)(with_margins(x, self.windows))
        if self.has_kernel and x.dtype != FLOAT64:
            # Before 1.32, ONNX Runtime merges a Pad into the pool even if that makes the padding too wide to load.
            image = op.unfused(x, x.rank) if isinstance(x.primitive, Pad) else x
            return op.AveragePool(image, count_include_pad=int(self.include_padding), **onnx_attributes(self.windows))
        return reshape(reduce_sum(patches(x, self.windows), 2), y.shape) / self.divisor(x)


@dataclass(frozen=True)
class GlobalAverage(Primitive):
    def infer(self, x: Node) -> Type:
        return x.dtype, x.shape[:2] + (1,) * (x.rank - 2)

    def grad(self, g: Node, y: Node, x: Node) -> Gradients:
        return (broadcast(g / cast(as_node(size(x.shape[2:])), x.dtype), x.shape),)

    def emit(self, op: Emitter, y: Node, x: Node) -> Emitted:
        # OpenVINO makes a reduction of the op, and those of three axes need the care that `Reduce` takes.
        if x.dtype == FLOAT64 or x.rank - 2 > MAX_IMAGE_RANK or (op.target.any_runtime and x.rank == 3):
            return reduce_mean(x, range(2, x.rank))
        return op.GlobalAveragePool(x)


global_average = GlobalAverage()


def global_max(x: Node) -> Node:
    """Unlike `reduce_max`, it passes the gradient to the first of tied cells only."""
    flat = flat_image(x)
    return reshape(take_along(flat, argmax(flat, 2), 2), x.shape[:2] + (1,) * (x.rank - 2))


def real_cells(windows: Windows, image: Shape, dtype: DType) -> Node:
    """How many cells of each window are not padding."""
    product = as_node(1)
    for window, length in zip(windows, image, strict=True):
        starts = window.starts(length)
        product = unsqueeze(product, -1) * maximum(minimum(starts + window.size, length) - maximum(starts, 0), 0)
    return cast(product, dtype)


def _fits_pool(window: Window) -> bool:
    """ONNX Runtime refuses padding that could fill a window."""
    return all(isinstance(n, int) and 0 <= n < window.size for n in (window.before, window.after))


def max_pool(x: Node, windows: Windows) -> Node:
    margins, plain = separate(windows, _fits_pool)
    return MaxPool(plain)(with_margins(x, margins, -math.inf))


def average_pool(x: Node, windows: Windows, *, include_padding: bool) -> Node:
    if all(w.before == w.after == 0 and w.size == n for w, n in zip(windows, x.shape[2:], strict=True)):
        return global_average(x)
    margins, plain = separate(windows, _fits_pool)
    if include_padding or plain == windows:
        return AveragePool(plain, include_padding)(with_margins(x, margins))
    average = average_pool(x, windows, include_padding=True)
    return average * reshape(
        kernel_size(windows) / maximum(real_cells(windows, x.shape[2:], x.dtype), 1), average.shape[2:]
    )


@dataclass(frozen=True)
class _LastClaims(Primitive):
    """For each cell of the flat image, the last window that has its peak there, or -1. Inputs: peaks, image sizes."""

    windows: Windows

    def infer(self, peaks: Node, *image: Node) -> Type:
        return INT64, (*peaks.shape[:2], size(image))

    def emit(self, op: Emitter, y: Node, peaks: Node, *image: Node) -> Emitted:
        if not op.target.any_runtime:
            return LastWriter()(flat_image(peaks), as_node(y.shape[2]))
        # Without a scatter, each cell asks the few windows that can cover it, in their order.
        rounds = []
        for window, length, count in zip(self.windows, as_shape(image), peaks.shape[2:], strict=True):
            last = (arange(length) + window.before) // window.stride
            earlier = reversed(range(math.ceil(window.span / window.stride)))
            rounds.append([minimum(maximum(last - n, 0), count - 1) for n in earlier])
        claims = as_node(-1)
        for coordinates in itertools.product(*rounds):
            asked = flat_indices(coordinates, peaks.shape[2:])
            claims = where(equal(take(flat_image(peaks), asked, 2), arange(y.shape[2])), asked, claims)
        return claims


def unpool(pooled: Node, x: Node, windows: Windows) -> Node:
    """Puts each pooled value where its window of `x` has its first maximum. A later window overwrites an earlier."""
    margins, plain = separate(windows, _fits_pool)
    framed = with_margins(x, margins, -math.inf)
    writers = _LastClaims(plain)(Peaks(plain)(framed), *as_nodes(framed.shape[2:]))
    values = masked(take_along(flat_image(pooled), maximum(writers, 0), 2), greater_equal(writers, 0))
    return without_margins(reshape(values, framed.shape), margins, x.shape[2:])
