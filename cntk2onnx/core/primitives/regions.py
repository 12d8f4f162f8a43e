"""Primitives of object detection: pooling over regions, and suppressing boxes that overlap."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cntk2onnx.core.emit import Emitted, Emitter
from cntk2onnx.core.node import FLOAT32, INT64, Gradients, Node, Primitive, Type, constant, size
from cntk2onnx.core.primitives.index import argmax, scatter_along, take, take_along
from cntk2onnx.core.primitives.math import cast, minimum
from cntk2onnx.core.primitives.move import arange, full, move_axis, narrow, reshape, squeeze, unsqueeze
from cntk2onnx.core.primitives.reduce import as_matrix, reduce_max, swap_last
from cntk2onnx.core.primitives.windows import flat_image


@dataclass(frozen=True)
class RegionMax(Primitive):
    """The maximum of [rows, channels, height, width] in each bin, as [rows, regions, _, down, across].

    The other inputs are the first and last rows of the bins, [rows, regions, down], and then their first and last
    columns, [rows, regions, across].
    """

    locate: bool = False
    """Gives the place of the first maximum in the flat image instead."""

    def infer(self, x: Node, top: Node, bottom: Node, left: Node, right: Node) -> Type:
        shape = (x.shape[0], top.shape[1], x.shape[1], top.shape[2], left.shape[2])
        return INT64 if self.locate else x.dtype, shape

    def grad(self, g: Node, y: Node, x: Node, *edges: Node) -> Gradients:
        values, places = (flat_image(move_axis(n, 2, 1)) for n in (g, RegionMax(locate=True)(x, *edges)))
        return (reshape(scatter_along(values, places, size(x.shape[2:])), x.shape),)

    def emit(self, op: Emitter, y: Node, x: Node, *edges: Node) -> Emitted:
        # One region at a time, so that work and memory follow its own area and not the largest one's.
        rows, regions, _, down, across = y.shape
        pixels, tables = as_matrix(move_axis(x, 1, -1)), [as_matrix(edge) for edge in edges]
        area = size(x.shape[2:])
        for outside in (pixels, *tables):
            op.name(outside)

        def pooled(region: Node) -> Node:
            top, bottom, left, right = (take(table, region) for table in tables)
            ys, xs = _cells(top, bottom), _cells(left, right)
            grid = reshape(ys, (down, 1, ys.shape[1], 1)) * x.shape[3] + reshape(xs, (across, 1, xs.shape[1]))
            places = reshape(grid, (down * across, ys.shape[1] * xs.shape[1]))
            values = take(pixels, places + region // regions * area)
            if self.locate:
                return swap_last(take_along(places, squeeze(argmax(values, 1), 1), 1))
            return swap_last(squeeze(reduce_max(values, 1), 1))

        return op.stacked(rows * regions, pooled, y.shape)


def _cells(first: Node, last: Node) -> Node:
    """[bins, cells]. A narrower bin repeats its last cell."""
    widest = reshape(reduce_max(last - first), ()) + 1
    return minimum(unsqueeze(first, 1) + arange(widest), unsqueeze(last, 1))


@dataclass(frozen=True)
class Survivors(Primitive):
    """Marks the boxes that are kept by non-maximum suppression, from [rows, boxes, 4] corners and their scores.

    A box whose score is not positive takes no part.
    """

    overlap: float
    """The intersection over union from which the better of two boxes removes the other."""
    limit: int

    def infer(self, boxes: Node, scores: Node) -> Type:
        return INT64, scores.shape

    def emit(self, op: Emitter, y: Node, boxes: Node, scores: Node) -> Emitted:
        exceeded = np.nextafter(np.float32(self.overlap), np.float32(0))
        settings = constant([self.limit], INT64), constant([exceeded], FLOAT32), constant([0], FLOAT32)
        chosen = op.NonMaxSuppression(cast(boxes, FLOAT32), unsqueeze(cast(scores, FLOAT32), 1), *settings)
        count = op.wrap(op.Squeeze(op.Shape(chosen, end=1)), INT64, ())
        triples = op.wrap(chosen, INT64, (count, 3))
        flat = squeeze(narrow(triples, 1, 0, 1) * y.shape[1] + narrow(triples, 1, 2, 1), 1)
        return reshape(scatter_along(full(flat.shape, 1, INT64), flat, size(y.shape)), y.shape)
