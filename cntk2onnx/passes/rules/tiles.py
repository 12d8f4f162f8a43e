"""Runs the backward pass of wide convolutions in Winograd's tiles.

The forward pass is left alone. The method rounds differently from cell to cell, which would open ReLUs at an exact
zero and break the ties of a maximum, and CNTK's gradient would then go another way.
"""

from __future__ import annotations

from collections.abc import Sequence

from cntk2onnx.core.node import Node, Primitive, Shape, depths_of, redirect, topological
from cntk2onnx.core.primitives.convolution import Convolve, ConvolveTransposed
from cntk2onnx.core.primitives.move import reshape
from cntk2onnx.core.target import Target
from cntk2onnx.passes.winograd import Tiling


def tile_gradients(roots: Sequence[Node], target: Target) -> list[Node]:
    """An input's gradient follows only where that of the kernels has paid for the transform that they share."""
    order = topological(roots)
    tilings = {node: tiling for node in order if (tiling := Tiling.of(node, target.costs))}
    if not tilings:
        return list(roots)
    replaced: dict[Node, Node] = {}
    layers: dict[tuple[Primitive, Node, Shape], Node] = {}
    for node, tiling in tilings.items():
        x, g = node.inputs
        replaced[node] = reshape(tiling.kernel_gradient(x, g), node.shape)
        layers[Convolve(tiling.windows, 1), x, g.shape[1:]] = node
        layers[ConvolveTransposed(tiling.windows, 1), g, x.shape[1:]] = node

    depths = depths_of(order)
    for node in (node for node in order if isinstance(node.primitive, Convolve | ConvolveTransposed)):
        layer = layers.get((node.primitive, node.inputs[0], node.shape[1:]))
        if layer is None or depths[node] < max(depths[x] for x in layer.inputs):
            continue  # The gradient that arrives at the layer may depend on it.
        tiling, (x, kernels) = tilings[layer], node.inputs[:2]
        if isinstance(node.primitive, Convolve) and tiling.saving(tiling.maps, 0) > 0:
            replaced[node] = reshape(tiling.convolve(x, kernels), node.shape)
        elif isinstance(node.primitive, ConvolveTransposed) and tiling.saving(tiling.channels, 0) > 0:
            replaced[node] = reshape(tiling.convolve_transposed(x, kernels), node.shape)
    return redirect(roots, replaced)
