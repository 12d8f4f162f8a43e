"""Runs convolutions whose kernels change between calls on ONNX Runtime's quickest kernel.

That kernel wants the channels in blocks as wide as a vector register. The runtime switches to it by itself, but only
for constant weights. Its ops are internal and depend on the processor, so they never appear in an exported file.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from cntk2onnx.core.emit import Argument, Emitted, Emitter
from cntk2onnx.core.node import FLOAT32, Node, Primitive, Type, redirect, size, topological
from cntk2onnx.core.primitives.convolution import Convolve
from cntk2onnx.core.primitives.math import add
from cntk2onnx.core.primitives.move import pad, reshape
from cntk2onnx.core.primitives.windows import Windows, onnx_attributes
from cntk2onnx.core.target import Target
from cntk2onnx.passes.rules.convolution import changing_convolutions

DOMAIN = "com.microsoft.nchwc"


def in_blocks(op: Emitter, x: Argument) -> str:
    """[rows, channels, ...] with its cells in the order [rows, blocks, ..., block]. It takes channels in fours."""
    return op.node("ReorderInput", [x], domain=DOMAIN)[0]


def _filled(channels: int, block: int) -> int:
    return channels + -channels % block


@dataclass(frozen=True)
class BlockedConvolve(Primitive):
    """`Convolve` for a flat image, with a bias for each map as an optional third input."""

    windows: Windows
    groups: int
    """1, or one for each channel and map."""

    def infer(self, x: Node, kernels: Node, *bias: Node) -> Type:
        return Convolve(self.windows, self.groups).infer(x, kernels)

    def emit(self, op: Emitter, y: Node, x: Node, kernels: Node, *bias: Node) -> Emitted:
        block, (maps, channels, *taps) = op.target.channel_block, kernels.shape
        assert isinstance(maps, int) and isinstance(channels, int)
        image: Argument = x
        weights: Argument = pad(kernels, {0: (0, -maps % block)})
        attributes = onnx_attributes(self.windows)
        if self.groups > 1:
            image, attributes["group"] = in_blocks(op, x), _filled(maps, block)
        elif channels >= block:  # With fewer, the kernel reads the image as it is.
            image, weights, channels = in_blocks(op, x), in_blocks(op, weights), _filled(channels, block)
        shape = _filled(maps, block), channels, *taps
        by_map = op.Reshape(weights, op.vector([1, shape[0], size(shape[1:]), 1]))
        inputs = image, op.Reshape(in_blocks(op, by_map), op.vector(shape))
        biases = (pad(reshape(each, [maps]), {0: (0, -maps % block)}) for each in bias)
        result = op.node("Conv", [*inputs, *biases], domain=DOMAIN, **attributes)
        return op.node("ReorderOutput", result, domain=DOMAIN, channels=maps)[0]


def block_channels(roots: Sequence[Node], target: Target) -> list[Node]:
    if not target.channel_block:
        return list(roots)
    order = topological(roots)
    replaced = {
        node: BlockedConvolve(plain.windows, plain.groups)(x, kernels)
        for node, plain, x, kernels in changing_convolutions(order)
        if _gains(kernels, plain.groups, target)
    }
    readers = Counter([*roots, *(x for node in order for x in node.inputs)])
    with_bias = {
        node: blocked.primitive(*blocked.inputs, bias)
        for node in order
        if node.primitive is add and not node.in_loop
        for layer, bias in (node.inputs, node.inputs[::-1])
        if (blocked := replaced.get(layer)) and readers[layer] == 1 and bias.shape == (1, layer.shape[1], 1, 1)
    }
    return redirect(roots, replaced | with_bias)


def _gains(kernels: Node, groups: int, target: Target) -> bool:
    block, (maps, channels, *taps) = target.channel_block, kernels.shape
    if kernels.dtype != FLOAT32 or len(taps) != 2 or size(taps) == 1:  # A single tap is a plain product already.
        return False
    if not (isinstance(maps, int) and isinstance(channels, int)) or (channels >= block and channels % 4):
        return False
    if groups > 1:
        return (maps, channels) == (groups, 1) and groups % 4 == 0
    work = _filled(maps, block) * (_filled(channels, block) if channels >= block else channels)
    return 0 < work <= target.costs.block_padding * maps * channels
