"""Nodes that work along the sequence axis."""

from __future__ import annotations

from cntk2onnx.formats.legacy.mapping.builder import Builder, Tensor, rule
from cntk2onnx.formats.legacy.mapping.leaves import dynamic_axes


@rule("PastValue", "FutureValue")
def _delay(b: Builder, x: Tensor, initial: Tensor | None = None) -> Tensor:
    b.require(b.settings["offset"] > 0, f"has a delay of {b.settings['offset']}")
    return b.apply(b.node.type, [x, initial or b.constant(b.settings["initial"])], x.shape, offset=b.settings["offset"])


@rule("OptimizedRNNStack")
def _rnn_stack(b: Builder, weights: Tensor, x: Tensor) -> Tensor:
    if b.node.version < 14:
        weights, x = x, weights
    attributes = dict(b.settings)
    # Any axis but -1 makes it run along a static axis, which has no translation.
    if attributes.pop("axis") != -1:
        return b.unsupported(x, weights)
    width = attributes["hiddenSize"] * (1 + attributes["bidirectional"])
    return b.apply("OptimizedRNNStack", [x, weights], (width,), **attributes)


@rule("TimeReverse")
def _time_reverse(b: Builder, x: Tensor) -> Tensor:
    return b.elementwise("TimeReverse", x)


@rule("Where")
def _where(b: Builder, condition: Tensor) -> Tensor:
    return b.apply("Where", [condition], (), newDynamicAxes=list(reversed(dynamic_axes(b.settings["axis"]))))


@rule("PackedIndex")
def _packed_index(b: Builder, source: Tensor, indices: Tensor) -> Tensor:
    return b.apply("PackedIndex", [source, indices], indices.shape)


@rule("GatherPacked")
def _gather_packed(b: Builder, indices: Tensor, source: Tensor) -> Tensor:
    """Picks frames of the source by index. A source without dynamic axes is a matrix, whose columns are picked."""
    if not source.dynamic and source.rank < 2:
        source = b.reshape(source, (source.size, 1))
    return b.apply("GatherPacked", [source, indices], source.shape if source.dynamic else source.shape[1:])


@rule("ScatterPacked")
def _scatter_packed(b: Builder, layout: Tensor, indices: Tensor, source: Tensor) -> Tensor:
    return b.apply("ScatterPacked", [source, indices, layout], source.shape)


@rule("ReconcileDynamicAxis")
def _reconcile(b: Builder, x: Tensor, layout: Tensor) -> Tensor:
    return b.apply("ReconcileDynamicAxis", [x, layout], x.shape)
