"""Where CNTK puts the windows of a convolution or a pool (ConvolveGeometry). It slides along every axis of a sample."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from cntk2onnx import core
from cntk2onnx.core import Dim, Shape
from cntk2onnx.core.primitives.windows import Window, Windows, not_negative
from cntk2onnx.errors import GraphError
from cntk2onnx.graph.axis import INFERRED
from cntk2onnx.lowering.ops.context import Call

T = TypeVar("T")

_PAST_ANY_AXIS = 2**30
"""CNTK reads a stride of -1, which its Caffe importer saves for the channels, as unsigned. So one window fits."""


@dataclass(frozen=True)
class Sliding:
    """The settings for one axis, which become a `Window` once its length is known."""

    size: int
    stride: int
    dilation: int
    automatic: bool
    lower: int
    upper: int
    round_up: bool

    @property
    def span(self) -> int:
        return Window(self.size, dilation=self.dilation).span

    def count(self, length: Dim) -> Dim:
        room = -1 if self.automatic else self.lower + self.upper - self.span
        if isinstance(length, int) and length + room < 0:
            raise GraphError(f"a window of {self.span} cells does not fit an axis of size {length}")
        return core.as_dim((length + (room + self.stride + self.round_up * (self.stride - 1))) // self.stride)

    def window(self, length: Dim) -> Window:
        """Its padding is fixed wherever that can serve all lengths."""
        before = self.before(length)
        if isinstance(length, core.Node) and isinstance(before, int):
            after: Dim = (self.span - 1 - before if self.automatic else self.upper) + self.round_up * (self.stride - 1)
        else:
            after = not_negative((self.count(length) - 1) * self.stride + self.span - before - length)
        return Window(self.size, self.stride, self.dilation, before, after)

    def before(self, length: Dim) -> Dim:
        """Automatic padding centres the windows' centres on the axis, which is neither of ONNX's SAME modes."""
        if not self.automatic:
            return self.lower
        if self.stride <= 2:  # At most one cell is left over, and it goes after the last centre.
            return (self.span - 1) // 2
        left_over = length - 1 - (self.count(length) - 1) * self.stride
        return core.as_dim((self.span - 1) // 2 - core.divide(left_over, 2))

    def source_length(self, count: Dim) -> Dim:
        """The length that a transposed convolution makes of `count` places, unless it is told another."""
        return core.as_dim(
            count * self.stride + ((1 if self.automatic else self.span - self.lower - self.upper) - self.stride)
        )


def windows_over(axes: Sequence[Sliding], shape: Shape) -> Windows:
    return tuple(axis.window(length) for axis, length in zip(axes, shape, strict=True))


def per_axis(values: Sequence[T], window_rank: int, defaults: Sequence[T]) -> list[T]:
    """A short list repeats its first item up to the window's rank, and takes the defaults beyond."""
    if not values:
        raise GraphError("a setting of its window, such as the strides or the padding, is empty")
    repeated = [values[0]] * (window_rank - len(values)) + list(values)
    if len(repeated) > len(defaults):
        raise GraphError(f"the setting {tuple(values)} has more axes than the operand, which has {len(defaults)}")
    return [*defaults[: len(defaults) - len(repeated)], *repeated]


def slidings(call: Call, sizes: Shape, window_rank: int) -> list[Sliding]:
    """For a window with `sizes` on all axes, of which the file gave the last `window_rank`."""
    rank = len(sizes)
    columns = [
        sizes,
        per_axis([_PAST_ANY_AXIS if n == INFERRED else n for n in call["strides"]], window_rank, [1] * rank),
        per_axis(call.get("dilation", [1]), window_rank, [1] * rank),
        per_axis(call["autoPadding"], window_rank, [False] * rank),
        per_axis(call["lowerPad"], window_rank, [0] * rank),
        per_axis(call["upperPad"], window_rank, [0] * rank),
    ]
    axes = []
    for size, stride, dilation, automatic, lower, upper in zip(*columns, strict=True):
        if not all(isinstance(n, int) and n > 0 for n in (size, stride, dilation)):
            raise GraphError("the sizes, strides and dilations of a window must be fixed and positive")
        axes.append(Sliding(size, stride, dilation, automatic, lower, upper, call.get("ceilOutDim", False)))
    return axes
