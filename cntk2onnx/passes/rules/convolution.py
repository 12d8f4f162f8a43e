"""Convolutions whose shapes suit ONNX Runtime's kernel badly."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from cntk2onnx.core.costs import Costs
from cntk2onnx.core.node import Leaf, Node, redirect, size, topological
from cntk2onnx.core.primitives.convolution import Convolve, ConvolveTransposed, columns_of, convolve
from cntk2onnx.core.primitives.math import total
from cntk2onnx.core.primitives.move import narrow, reshape, squeeze, transpose
from cntk2onnx.core.primitives.reduce import matmul, swap_last
from cntk2onnx.core.target import Target


def whole_image_product(node: Node, sole: Callable[[Node], bool]) -> Node | None:
    """A kernel as large as its image, as in a convolution along the sequence, is one product for the whole batch."""
    if not isinstance(node.primitive, Convolve):
        return None
    x, kernels = node.inputs
    if x.shape[1:] != kernels.shape[1:] or any(w.before or w.after or w.span != w.size for w in node.primitive.windows):
        return None
    images, weights = (reshape(each, (each.shape[0], size(each.shape[1:]))) for each in node.inputs)
    return reshape(matmul(images, swap_last(weights)), node.shape)


def convolve_rows_apart(node: Node, sole: Callable[[Node], bool], costs: Costs) -> Node | None:
    """ONNX Runtime computes 8 or 16 maps at a time. A layer with few fills them with the rows of its kernels."""
    if isinstance(node.primitive, ConvolveTransposed):
        node = node.primitive.as_convolution(*node.inputs[:2]) or node
    if not isinstance(node.primitive, Convolve) or node.primitive.groups > 1 or len(node.primitive.windows) != 2:
        return None
    (x, kernels), (down, across) = node.inputs, node.primitive.windows
    maps, channels, height, width = kernels.shape
    if not (isinstance(maps, int) and isinstance(channels, int) and 0 < maps <= costs.few_maps < channels):
        return None
    if down.size < 3 or down.stride > 1:
        return None
    rows = reshape(transpose(kernels, (2, 0, 1, 3)), (height * maps, channels, 1, width))
    apart = convolve(x, rows, (replace(down, size=1, dilation=1), across))
    return total(
        [narrow(narrow(apart, 1, i * maps, maps), 2, i * down.dilation, node.shape[2]) for i in range(down.size)]
    )


def changing_convolutions(order: Sequence[Node]) -> Iterator[tuple[Node, Convolve, Node, Node]]:
    """Those whose kernels change between calls, each as a plain convolution with its image and its kernels."""
    fed = set[Node]()
    for node in order:
        if isinstance(node.primitive, Leaf) or not fed.isdisjoint(node.inputs):
            fed.add(node)
        if isinstance(node.primitive, Convolve | ConvolveTransposed) and node.inputs[1] in fed and not node.in_loop:
            plain = node if isinstance(node.primitive, Convolve) else node.primitive.as_convolution(*node.inputs[:2])
            if plain and isinstance(plain.primitive, Convolve):
                yield node, plain.primitive, plain.inputs[0], plain.inputs[1]


def join_small_images(roots: Sequence[Node], target: Target) -> list[Node]:
    """Where kernels change between calls, ONNX Runtime makes a product for each image. Small ones share one here."""
    replaced = {}
    for node, plain, x, kernels in changing_convolutions(topological(roots)):
        places = size(node.shape[2:])
        if plain.groups == 1 and isinstance(places, int) and places <= target.costs.small_image:
            weights = reshape(kernels, (kernels.shape[0], size(kernels.shape[1:])))
            rows_last = matmul(weights, squeeze(columns_of(x, plain.windows), 0))
            replaced[node] = reshape(swap_last(reshape(rows_last, (size(node.shape[1:]), x.shape[0]))), node.shape)
    return redirect(roots, replaced)
