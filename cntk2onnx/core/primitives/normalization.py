"""The parts of a normalization that are worth a primitive, and when its steps may be merged."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from cntk2onnx.core.node import Array, Gradients, Node, Primitive, Type, as_node, size
from cntk2onnx.core.primitives.math import cast, sqrt
from cntk2onnx.core.primitives.move import full, reshape
from cntk2onnx.core.primitives.reduce import reduce_mean, reduce_sum

if TYPE_CHECKING:
    from cntk2onnx.core.emit import Emitted, Emitter

_MAX_MERGED_OFFSET = 64


def is_moderate(offset: Array | None) -> bool:
    """Whether `(x - mean) * factor` keeps its digits as `x * factor - offset`, where the offset is `mean * factor`.

    The second form rounds two values as large as the offset before it subtracts them. For a result of size 1, as a
    normalization gives, this limit keeps that error below 1e-5. An unknown offset is not moderate.
    """
    return offset is not None and bool((abs(offset) <= _MAX_MERGED_OFFSET).all())


@dataclass(frozen=True)
class Fence(Primitive):
    """Its input, unchanged. No runtime merges the arithmetic before it with the arithmetic after it."""

    def infer(self, x: Node) -> Type:
        return x.dtype, x.shape

    def emit(self, op: Emitter, y: Node, x: Node) -> Emitted:
        return op.LeakyRelu(x, alpha=1.0)  # Optimizers remove an Identity, but they leave activations alone.


@dataclass(frozen=True)
class ScaleChannels(Primitive):
    """x * factor + shift, for an image and values of shape [1, channels, 1, ...].

    ONNX Runtime folds this op into a convolution before it. Elsewhere it keeps the blocked layout that its
    convolutions use, which Mul and Add would have to leave.
    """

    def infer(self, x: Node, factor: Node, shift: Node) -> Type:
        return x.dtype, x.shape

    def grad(self, g: Node, y: Node, x: Node, factor: Node, shift: Node) -> Gradients:
        return g * factor, g * x, g

    def emit(self, op: Emitter, y: Node, x: Node, factor: Node, shift: Node) -> Emitted:
        channels = factor.shape[1:2]
        statistics = full(channels, 0, x.dtype), full(channels, 1, x.dtype)
        return op.BatchNormalization(x, reshape(factor, channels), reshape(shift, channels), *statistics, epsilon=0.0)


scale_channels = ScaleChannels()


def moments(x: Node, axes: tuple[int, ...]) -> tuple[Node, Node]:
    """The mean and the biased variance."""
    mean = reduce_mean(x, axes)
    return mean, reduce_mean((x - mean) * (x - mean), axes)


@dataclass(frozen=True)
class Standardize(Primitive):
    """Gives `x` the mean `shift` and the deviation `scale` along the axes, in half the passes of the chain rule."""

    axes: tuple[int, ...]
    epsilon: float

    def infer(self, x: Node, scale: Node, shift: Node) -> Type:
        return x.dtype, x.shape

    def _parts(self, x: Node) -> tuple[Node, Node]:
        mean, variance = moments(x, self.axes)
        return x - mean, 1 / sqrt(variance + self.epsilon)

    def grad(self, g: Node, y: Node, x: Node, scale: Node, shift: Node) -> Gradients:
        centred, inverse = self._parts(x)
        count = cast(as_node(size(x.shape[axis] for axis in self.axes)), x.dtype)
        to_shift, to_scale = reduce_sum(g, self.axes), reduce_sum(g * centred, self.axes) * inverse
        to_x = (g - to_shift / count - centred * (to_scale * inverse / count)) * (scale * inverse)
        return to_x, to_scale, to_shift

    def emit(self, op: Emitter, y: Node, x: Node, scale: Node, shift: Node) -> Emitted:
        centred, inverse = self._parts(x)
        return centred * (scale * inverse) + shift
