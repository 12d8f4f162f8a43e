"""Convolution and its two transposes. Images are [rows, channels, ...] and kernels [maps, channels / groups, ...]."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from cntk2onnx.core.move import reshape
from cntk2onnx.core.node import FLOAT64, Gradients, Node, Primitive, Shape, Type, as_nodes, as_shape, size
from cntk2onnx.core.reduce import matmul, reduce_sum, swap_last
from cntk2onnx.core.windows import (
    MAX_IMAGE_RANK,
    Windows,
    add_patches,
    counts,
    kernel_size,
    onnx_attributes,
    padded_shape,
    patches,
    reframe,
    separate,
    with_margins,
    without_margins,
)

if TYPE_CHECKING:
    from cntk2onnx.core.emit import Emitted, Emitter


@dataclass(frozen=True)
class _Windowed(Primitive):
    windows: Windows
    groups: int

    def has_kernel(self, x: Node) -> bool:
        return x.dtype != FLOAT64 and len(self.windows) <= MAX_IMAGE_RANK

    def columns(self, x: Node) -> Node:
        """[rows, groups, cells of a kernel, places]"""
        rows, channels, cells, places = (gathered := patches(x, self.windows)).shape
        return reshape(gathered, (rows, self.groups, channels // self.groups * cells, places))

    def by_group(self, y: Node) -> Node:
        """[rows, groups, maps of a group, places]"""
        return reshape(y, (y.shape[0], self.groups, y.shape[1] // self.groups, size(y.shape[2:])))

    def matrices(self, kernels: Node) -> Node:
        """[1, groups, maps of a group, cells of a kernel]"""
        return reshape(kernels, (1, self.groups, kernels.shape[0] // self.groups, size(kernels.shape[1:])))


@dataclass(frozen=True)
class Convolve(_Windowed):
    def infer(self, x: Node, kernels: Node) -> Type:
        return x.dtype, (x.shape[0], kernels.shape[0], *counts(self.windows, x.shape[2:]))

    def grad(self, g: Node, y: Node, x: Node, kernels: Node) -> Gradients:
        return (
            convolve_transposed(g, kernels, self.windows, x.shape[2:], self.groups),
            KernelGradient(self.windows, self.groups)(x, g),
        )

    def emit(self, op: Emitter, y: Node, x: Node, kernels: Node) -> Emitted:
        if self.has_kernel(x):
            return op.Conv(x, kernels, group=self.groups, **onnx_attributes(self.windows))
        return reshape(matmul(self.matrices(kernels), self.columns(x)), y.shape)


@dataclass(frozen=True)
class ConvolveTransposed(_Windowed):
    """Its inputs after the second are the sizes of the resulting image."""

    def infer(self, x: Node, kernels: Node, *image: Node) -> Type:
        return x.dtype, as_shape((x.shape[0], kernels.shape[1] * self.groups, *image))

    def grad(self, g: Node, y: Node, x: Node, kernels: Node, *image: Node) -> Gradients:
        to_x = reshape(convolve(g, kernels, self.windows, self.groups), x.shape)
        return to_x, KernelGradient(self.windows, self.groups)(g, x)

    def emit(self, op: Emitter, y: Node, x: Node, kernels: Node, *image: Node) -> Emitted:
        if not self.has_kernel(x):
            columns = matmul(swap_last(self.matrices(kernels)), self.by_group(x))
            values = reshape(columns, (*y.shape[:2], kernel_size(self.windows), columns.shape[-1]))
            return add_patches(values, self.windows, y.shape[2:])
        bare = tuple(window.unpadded() for window in self.windows)
        covered = [(n - 1) * w.stride + w.span for w, n in zip(bare, x.shape[2:], strict=True)]
        spread = op.ConvTranspose(x, kernels, group=self.groups, **onnx_attributes(bare))
        margins = [(-w.before, n + w.before - m) for w, n, m in zip(self.windows, y.shape[2:], covered, strict=True)]
        return reframe(op.wrap(spread, y.dtype, (*y.shape[:2], *covered)), margins)


@dataclass(frozen=True)
class KernelGradient(_Windowed):
    """From a convolution's input and the gradient of its result."""

    def infer(self, x: Node, g: Node) -> Type:
        return x.dtype, as_shape((g.shape[1], x.shape[1] // self.groups, *(window.size for window in self.windows)))

    def emit(self, op: Emitter, y: Node, x: Node, g: Node) -> Emitted:
        return reshape(reduce_sum(matmul(self.by_group(g), swap_last(self.columns(x))), 0), y.shape)


def convolve(x: Node, kernels: Node, windows: Windows, groups: int = 1) -> Node:
    """Correlates, as CNTK and ONNX do: the kernels are not mirrored."""
    margins, plain = separate(windows)
    return Convolve(plain, groups)(with_margins(x, margins), kernels)


def convolve_transposed(x: Node, kernels: Node, windows: Windows, image: Shape, groups: int = 1) -> Node:
    """The transpose of convolving an image of this size."""
    margins, plain = separate(windows)
    spread = ConvolveTransposed(plain, groups)(x, kernels, *as_nodes(padded_shape(margins, image)))
    return without_margins(spread, margins, image)
