"""Convolution and its two transposes. Images are [rows, channels, ...] and kernels [maps, channels / groups, ...]."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from cntk2onnx.core.node import FLOAT64, Gradients, Node, Primitive, Shape, Type, as_nodes, as_shape, known_size, size
from cntk2onnx.core.primitives.index import flip, take
from cntk2onnx.core.primitives.move import narrow, reshape, transpose
from cntk2onnx.core.primitives.reduce import matmul, swap_last
from cntk2onnx.core.primitives.windows import (
    MAX_IMAGE_RANK,
    Window,
    Windows,
    add_patches,
    counts,
    flat_image,
    kernel_size,
    onnx_attributes,
    padded_shape,
    patch_indices,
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
        if op.target.any_runtime and len(self.windows) == 1 and not self.windows[0].is_symmetric:
            # OpenCV 4 pads both ends of a single axis alike.
            return convolve(with_margins(x, self.windows), kernels, (self.windows[0].unpadded(),), self.groups)
        if op.target.any_runtime and (plain := self._without_skipping(x, kernels, y.shape[2:])):
            return plain
        if self.has_kernel(x):
            return op.Conv(x, kernels, group=self.groups, **onnx_attributes(self.windows))
        columns = reshape(
            patches(x, self.windows), (x.shape[0], self.groups, size(kernels.shape[1:]), size(y.shape[2:]))
        )
        return reshape(matmul(self.matrices(kernels), columns), y.shape)

    def _without_skipping(self, x: Node, kernels: Node, places: Shape) -> Node | None:
        """tract and OpenVINO misplace a window of one cell whose stride reaches past the end of the image."""
        windows = list(self.windows)
        for axis, (window, count) in enumerate(zip(self.windows, places, strict=True)):
            if count == 1 and window == Window(1, window.stride) and window.stride > 1:
                x, windows[axis] = narrow(x, axis + 2, 0, 1), Window(1)
        return None if tuple(windows) == self.windows else convolve(x, kernels, tuple(windows), self.groups)


@dataclass(frozen=True)
class ConvolveTransposed(_Windowed):
    """Its inputs after the second are the sizes of the resulting image."""

    def infer(self, x: Node, kernels: Node, *image: Node) -> Type:
        return x.dtype, as_shape((x.shape[0], kernels.shape[1] * self.groups, *image))

    def grad(self, g: Node, y: Node, x: Node, kernels: Node, *image: Node) -> Gradients:
        to_x = reshape(convolve(g, kernels, self.windows, self.groups), x.shape)
        return to_x, KernelGradient(self.windows, self.groups)(g, x)

    def emit(self, op: Emitter, y: Node, x: Node, kernels: Node, *image: Node) -> Emitted:
        if plain := self.as_convolution(x, kernels):  # ONNX Runtime's Conv is the faster kernel.
            return plain
        if not self.has_kernel(x):
            places = size(x.shape[2:])
            by_group = reshape(x, (x.shape[0], self.groups, x.shape[1] // self.groups, places))
            columns = matmul(swap_last(self.matrices(kernels)), by_group)
            return add_patches(
                reshape(columns, (*y.shape[:2], kernel_size(self.windows), places)), self.windows, y.shape[2:]
            )
        bare = tuple(window.unpadded() for window in self.windows)
        covered = [(n - 1) * w.stride + w.span for w, n in zip(bare, x.shape[2:], strict=True)]
        margins = [(-w.before, n + w.before - m) for w, n, m in zip(self.windows, y.shape[2:], covered, strict=True)]
        # With unequal pads, the op leaves CUDA for the CPU, and OpenCV 4 refuses it.
        pads_fit = op.target.cpu_kernels or all(window.is_symmetric for window in self.windows)
        if pads_fit and all(isinstance(after, int) for _, after in margins):
            beyond = [after + w.after for w, (_, after) in zip(self.windows, margins, strict=True)]
            return op.ConvTranspose(
                x, kernels, group=self.groups, output_padding=beyond, **onnx_attributes(self.windows)
            )
        spread = op.ConvTranspose(x, kernels, group=self.groups, **onnx_attributes(bare))
        return reframe(op.wrap(spread, y.dtype, (*y.shape[:2], *covered)), margins)

    def as_convolution(self, x: Node, kernels: Node) -> Node | None:
        if any(window.stride > 1 for window in self.windows):
            return None
        maps, channels, *sizes = kernels.shape
        grouped = reshape(kernels, (self.groups, maps // self.groups, channels, size(sizes)))
        swapped = flip(transpose(grouped, (0, 2, 1, 3)), 3)
        mirrored = reshape(swapped, (self.groups * channels, maps // self.groups, *sizes))
        return convolve(x, mirrored, tuple(window.mirrored() for window in self.windows), self.groups)


@dataclass(frozen=True)
class KernelGradient(_Windowed):
    """From a convolution's input and the gradient of its result: one matrix product over all rows and places."""

    def infer(self, x: Node, g: Node) -> Type:
        return x.dtype, as_shape((g.shape[1], x.shape[1] // self.groups, *(window.size for window in self.windows)))

    def emit(self, op: Emitter, y: Node, x: Node, g: Node) -> Emitted:
        if all(window == Window(1) for window in self.windows) and known_size(x.shape[2:]) >= op.target.costs.long_run:
            left, right = (_channels_first(each, self.groups) for each in (g, x))
            return reshape(matmul(left, swap_last(right)), y.shape)
        # Each cell of the kernel needs x shifted against g. For a 3x3 kernel, shifting only x makes 9 copies of it.
        # Shifting g along the first image axis instead, where that is smaller, makes 3 copies of each.
        (first, *others), still = self.windows, Window(1)
        maps, channels, cells = y.shape[0], y.shape[1], kernel_size(tuple(others))
        copies = as_shape((maps * first.size + x.shape[1] * cells, maps + x.shape[1] * cells * first.size))
        shifts_g = (
            first.stride == 1 and isinstance(copies[0], int) and isinstance(copies[1], int) and copies[0] < copies[1]
        )
        on_g, on_x = (first.mirrored(), still) if shifts_g else (still, first)
        left = columns_of(g, (on_g, *[still] * len(others)), self.groups)
        right = columns_of(x, (on_x, *others), self.groups)
        products = reshape(matmul(left, swap_last(right)), (maps, on_g.size, channels, on_x.size * cells))
        return reshape(transpose(flip(products, 1) if shifts_g else products, (0, 2, 1, 3)), y.shape)


def _channels_first(x: Node, groups: int) -> Node:
    """[groups, channels of a group, rows * places]. Whole images move, which is quicker than putting the rows last."""
    moved = transpose(flat_image(x), (1, 0, 2))
    return reshape(moved, (groups, x.shape[1] // groups, size(moved.shape[1:])))


def columns_of(x: Node, windows: Windows, groups: int = 1) -> Node:
    """[groups, channels of a group * cells of a window, places * rows]. Rows go last, to copy in blocks."""
    rows, channels, *image = x.shape
    rows_last = reshape(swap_last(reshape(x, (rows, size(x.shape[1:])))), (1, channels, *image, rows))
    framed = reframe(rows_last, [*((window.before, window.after) for window in windows), (0, 0)])
    cells = reshape(framed, (channels, size(framed.shape[2:-1]), rows))
    if any(window != Window(1) for window in windows):
        cells = take(cells, patch_indices(windows, x.shape[2:]), 1)
    places = size(counts(windows, x.shape[2:]))
    return reshape(cells, (groups, channels // groups * kernel_size(windows), places * rows))


def convolve(x: Node, kernels: Node, windows: Windows, groups: int = 1) -> Node:
    """Correlates, as CNTK and ONNX do: the kernels are not mirrored."""
    margins, plain = separate(windows)
    return Convolve(plain, groups)(with_margins(x, margins), kernels)


def convolve_transposed(x: Node, kernels: Node, windows: Windows, image: Shape, groups: int = 1) -> Node:
    """The transpose of convolving an image of this size."""
    margins, plain = separate(windows)
    spread = ConvolveTransposed(plain, groups)(x, kernels, *as_nodes(padded_shape(margins, image)))
    return without_margins(spread, margins, image)
