"""Ops on rectangles of an image: cropping, ROI pooling, and the region proposals of Faster R-CNN."""

from __future__ import annotations

import numpy as np

from cntk2onnx import core
from cntk2onnx.core import Dim, Node
from cntk2onnx.core.primitives.regions import RegionMax, Survivors
from cntk2onnx.errors import GraphError
from cntk2onnx.lowering.ops.context import Call
from cntk2onnx.lowering.ops.operand import Operand, full_rows
from cntk2onnx.lowering.ops.pooling import MAX
from cntk2onnx.lowering.ops.registry import cntk_op

PROPOSAL_LAYER = "ProposalLayerOp"
_ANCHOR_SIDE = 16
_ANCHOR_RATIOS = (0.5, 1, 2)
_LARGEST_DELTA = 10


@cntk_op("Crop", guess=lambda call, x, like, *_: like)
def crop(call: Call, x: Operand, like: Operand, *ancestors: Operand) -> Operand:
    """Cuts the last two axes to another operand's sizes, at given offsets or where the two line up."""
    if min(x.rank, like.rank) < 2:
        raise GraphError("both operands must have at least two axes")
    value = x.value
    for axis, offset in zip((-1, -2), call["offset"], strict=True):
        start, length = core.as_node(offset), like.shape[axis]
        fits = core.logical_and(core.greater_equal(start, 0), core.less_equal(start, x.shape[axis] - length))
        value = core.narrow(value, axis, core.require(start, fits, "the crop reaches outside its input"), length)
    return x.with_value(value)


@cntk_op("ROIPooling")
def roi_pooling(call: Call, x: Operand, regions: Operand) -> Operand:
    """The maximum in each bin of a grid over each (x1, y1, x2, y2) region. A bin outside the image gives 0."""
    if call.get("poolingType", MAX) != MAX:
        raise GraphError("CNTK defines ROI pooling for the maximum only")
    if x.rank != 3 or regions.shape[-1:] != (4,):
        raise GraphError(
            f"it needs an image and boxes, not {core.describe(x.shape)} and {core.describe(regions.shape)}"
        )
    layout, (images, boxes) = full_rows(x, regions.reshape((core.size(regions.shape[:-1]), 4)))
    scaled = core.cast(boxes, core.FLOAT64) * call.get("spatialScale", 1 / 16)
    x1, y1, x2, y2 = core.split(core.cast(scaled + 0.5 * core.sign(scaled), core.INT64), 2, 4)
    down, across = call["roiOutputShape"]
    top, bottom, has_rows = _bins(y1, y2, down, x.shape[1], x.dtype)
    left, right, has_columns = _bins(x1, x2, across, x.shape[2], x.dtype)
    filled = core.logical_and(core.unsqueeze(has_rows, 3), core.unsqueeze(has_columns, 2))
    return Operand.of(core.masked(RegionMax()(images, top, bottom, left, right), core.unsqueeze(filled, 2)), layout)


def _bins(low: Node, high: Node, count: int, length: Dim, dtype: core.DType) -> tuple[Node, Node, Node]:
    """The first and last cell of each bin, and whether it has any. The edges round as CNTK's floats do."""
    step = core.cast(core.maximum(high - low + 1, 1), dtype) / count
    index = core.cast(core.arange(count), dtype)
    start, stop = (
        core.minimum(core.maximum(core.cast(edge, core.INT64) + low, 0), length)
        for edge in (core.floor(index * step), core.ceil((index + 1) * step))
    )
    first = core.minimum(start, length - 1)
    return first, core.maximum(stop - 1, first), core.less(start, stop)


@cntk_op(PROPOSAL_LAYER)
def proposal_layer(call: Call, scores: Operand, deltas: Operand, image: Operand) -> Operand:
    """The native ProposalLayer: the best boxes that overlap little. Images with fewer are padded with zeros."""
    mode = "train" if call.context.training else "test"
    anchors = _anchors(call.get("scales", (8, 16, 32)))
    if scores.rank != 3 or not core.may_equal(scores.shape[0], 2 * len(anchors)) or image.flatten().shape != (6,):
        raise GraphError(f"it needs two maps of scores for each of {len(anchors)} anchors, and 6 sizes of the image")
    call.context.mixes_batch = True
    height, width = scores.shape[1:]
    count = core.size((len(anchors), height, width))
    layout, values = full_rows(
        scores.reshape((2, count)), deltas.reshape((len(anchors), 2, 2, height * width)), image.reshape((3, 2))
    )
    both, shifts, sizes = map(core.stop_gradient, values)
    padded, scaled, original = core.split(sizes, 1, 3)

    margin = (padded - scaled) / 2
    low, high = (
        core.maximum(core.minimum(corner, margin + scaled - 1), margin)
        for corner in _corners(anchors, shifts, width, call.get("feat_stride", 16))
    )
    sides = high - low + 1
    smallest = call[f"{mode}_min_size"] * core.narrow(scaled / original, 2, 0, 1)
    large = core.greater_equal(core.reduce_min(sides, 2), smallest)
    objectness = core.where(core.squeeze(large, 2), core.take(both, core.as_node(1), 1), -np.inf)

    before, after = call[f"{mode}_pre_nms_topN"], call[f"{mode}_post_nms_topN"]
    considered = core.as_dim(core.minimum(count, before)) if before > 0 else count
    by_area = core.top_indices(core.squeeze(core.reduce_prod(sides, 2), 2), count)  # The larger box wins a tie.
    order = core.take_along(by_area, core.top_indices(core.take_along(objectness, by_area, 1), considered), 1)
    valid = core.greater(core.take_along(objectness, order, 1), -np.inf)
    kept = Survivors(call[f"{mode}_nms_thresh"], after if after > 0 else 2**31 - 1)(
        _boxes_at(low, high + 1, order), core.cast(valid, core.INT64) * (considered - core.arange(considered))
    )
    first = core.top_indices(kept, core.longest(core.squeeze(core.reduce_sum(kept, 1), 1)))
    real = core.unsqueeze(core.greater(core.take_along(kept, first, 1), 0), 2)
    return Operand.of(core.masked(_boxes_at(low, high, core.take_along(order, first, 1)), real), layout)


def _anchors(scales: tuple[int, ...]) -> list[tuple[float, float]]:
    """The width and height of each. Halves round up."""
    widths = [np.floor(np.sqrt(_ANCHOR_SIDE**2 / ratio) + 0.5) for ratio in _ANCHOR_RATIOS]
    shapes = [(width, np.floor(width * ratio + 0.5)) for width, ratio in zip(widths, _ANCHOR_RATIOS, strict=True)]
    return [(width * scale, height * scale) for width, height in shapes for scale in scales]


def _corners(anchors: list[tuple[float, float]], shifts: Node, width: Dim, stride: int) -> tuple[Node, Node]:
    """The low and high (x, y) of each box, from [rows, anchors, (centre, size), (x, y), cells] of shifts."""
    rows, count, _, _, cells = shifts.shape
    cell = core.unsqueeze(core.arange(cells), 1)
    origins = core.cast(core.concat([core.modulo(cell, width), cell // width], 1) * stride, shifts.dtype)
    sides = core.constant(np.reshape(anchors, (count, 1, 2)), shifts.dtype)
    moved, grown = (
        core.squeeze(part, 2) for part in core.split(core.swap_last(core.minimum(shifts, _LARGEST_DELTA)), 2, 2)
    )
    centres, halves = moved * sides + (origins + _ANCHOR_SIDE / 2), 0.5 * (core.exp(grown) * sides)
    shape = (rows, count * cells, 2)
    return core.reshape(centres - halves, shape), core.reshape(centres + halves, shape)


def _boxes_at(low: Node, high: Node, indices: Node) -> Node:
    places = core.broadcast(core.unsqueeze(indices, 2), (*indices.shape, 4))
    return core.take_along(core.concat([low, high], 2), places, 1)
