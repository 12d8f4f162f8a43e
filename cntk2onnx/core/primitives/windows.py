"""Windows that slide over the trailing axes of a [rows, channels, *image] value."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from cntk2onnx.core.node import Dim, Node, Shape, as_dim, as_node, as_shape, size
from cntk2onnx.core.primitives.index import scatter_add, take
from cntk2onnx.core.primitives.math import maximum
from cntk2onnx.core.primitives.move import arange, narrow, pad, reshape, unsqueeze

MAX_IMAGE_RANK = 3
"""ONNX Runtime's pools, and its convolutions on CUDA, stop here."""


@dataclass(frozen=True)
class Window:
    """How a window moves along one axis. It stops at the last place where it fits, padding included."""

    size: int
    stride: int = 1
    dilation: int = 1
    before: Dim = 0
    """A negative amount skips cells."""
    after: Dim = 0

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def is_plain(self) -> bool:
        """Whether the attributes of an ONNX op can hold it, as the primitives require."""
        return all(isinstance(n, int) and n >= 0 for n in (self.before, self.after))

    @property
    def is_symmetric(self) -> bool:
        return self.before == self.after

    def unpadded(self) -> Window:
        return replace(self, before=0, after=0)

    def mirrored(self) -> Window:
        """For a stride of 1, the window whose reversed cells are the places that cover each cell."""
        return replace(self, before=self.span - 1 - self.before, after=self.span - 1 - self.after)

    def padded(self, length: Dim) -> Dim:
        return as_dim(length + (self.before + self.after))

    def count(self, length: Dim) -> Dim:
        return as_dim((length + (self.before + self.after - self.span + self.stride)) // self.stride)

    def starts(self, length: Dim) -> Node:
        return arange(self.count(length)) * self.stride - self.before


Windows: TypeAlias = tuple[Window, ...]


def not_negative(n: Dim) -> Dim:
    return max(n, 0) if isinstance(n, int) else maximum(n, 0)


def counts(windows: Windows, image: Shape) -> Shape:
    return tuple(window.count(n) for window, n in zip(windows, image, strict=True))


def padded_shape(windows: Windows, image: Shape) -> Shape:
    return tuple(window.padded(n) for window, n in zip(windows, image, strict=True))


def kernel_size(windows: Windows) -> int:
    return math.prod(window.size for window in windows)


def onnx_attributes(windows: Windows) -> dict[str, Any]:
    attributes = {
        "kernel_shape": [window.size for window in windows],
        "strides": [window.stride for window in windows],
        "pads": [window.before for window in windows] + [window.after for window in windows],
    }
    dilations = [window.dilation for window in windows]
    return attributes | {"dilations": dilations} if max(dilations) > 1 else attributes


def reframe(x: Node, margins: Sequence[tuple[Dim, Dim]], fill: float = 0) -> Node:
    """Adds (before, after) cells to each axis of the image, or removes them where the amount is negative."""
    lengths = x.shape[2:]
    x = pad(x, {axis: (not_negative(a), not_negative(b)) for axis, (a, b) in enumerate(margins, 2)}, fill)
    for axis, (length, (before, after)) in enumerate(zip(lengths, margins, strict=True), 2):
        if any(isinstance(n, Node) or n < 0 for n in (before, after)):
            x = narrow(x, axis, not_negative(-before), length + (before + after))
    return x


def with_margins(x: Node, windows: Windows, fill: float = 0) -> Node:
    return reframe(x, [(window.before, window.after) for window in windows], fill)


def without_margins(x: Node, windows: Windows, image: Shape) -> Node:
    """The transpose of `with_margins`."""
    x = reframe(x, [(-window.before, -window.after) for window in windows])
    return reshape(x, (*x.shape[:2], *image))


def separate(
    windows: Windows, fits: Callable[[Window], bool] = lambda window: window.is_plain
) -> tuple[Windows, Windows]:
    """The margins that must be applied to the value itself, and the plain windows that then remain."""
    margins = tuple(window.unpadded() if fits(window) else window for window in windows)
    return margins, tuple(window if fits(window) else window.unpadded() for window in windows)


def flat_image(x: Node) -> Node:
    return reshape(x, (*x.shape[:2], size(x.shape[2:])))


def flat_indices(coordinates: Sequence[Node], image: Shape) -> Node:
    """The flat index of every combination of the coordinates, which are a vector for each axis."""
    flat = as_node(0)
    for along, n in zip(coordinates, image, strict=True):
        flat = unsqueeze(flat * n, -1) + along
    return reshape(flat, (size(flat.shape),))


def patch_indices(windows: Windows, image: Shape) -> Node:
    """[cells of a window, places]: what each window covers of the flat, padded image."""
    padded = padded_shape(windows, image)
    cells = flat_indices([arange(window.size) * window.dilation for window in windows], padded)
    places = [arange(n) * window.stride for window, n in zip(windows, counts(windows, image), strict=True)]
    return unsqueeze(cells, 1) + flat_indices(places, padded)


def patches(x: Node, windows: Windows, fill: float = 0) -> Node:
    """[rows, channels, cells of a window, places], for where ONNX Runtime has no kernel."""
    return take(flat_image(with_margins(x, windows, fill)), patch_indices(windows, x.shape[2:]), 2)


def add_patches(values: Node, windows: Windows, image: Shape) -> Node:
    """The transpose of `patches`."""
    padded = as_shape(padded_shape(windows, image))
    flat = scatter_add(values, patch_indices(windows, image), size(padded), 2)
    return without_margins(reshape(flat, (*values.shape[:2], *padded)), windows, image)
