"""Primitives of object detection: pooling over regions, and suppressing boxes that overlap."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from cntk2onnx.core.emit import Emitted, Emitter
from cntk2onnx.core.node import FLOAT32, INT64, Gradients, Node, Primitive, Type, constant, size
from cntk2onnx.core.primitives.index import argmax, scatter_along, take, take_along
from cntk2onnx.core.primitives.math import cast, maximum, minimum
from cntk2onnx.core.primitives.move import arange, concat, full, move_axis, narrow, reshape, squeeze, unsqueeze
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
        height, width = x.shape[2:]
        if not (op.target.cpu_kernels or self.locate) and isinstance(height, int) and isinstance(width, int):
            return _from_overlapping_blocks(x, height, width, *edges)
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


def _from_overlapping_blocks(
    x: Node, height: int, width: int, top: Node, bottom: Node, left: Node, right: Node
) -> Node:
    """Needs no loop: a bin is the union of four blocks whose sides are powers of two, and those maxima are tabled."""
    blocks = _block_maxima(_block_maxima(move_axis(x, 1, -1), 1, height), 2, width)
    table = reshape(blocks, (size(blocks.shape[:3]), x.shape[1]))
    image = reshape(arange(x.shape[0]), (x.shape[0], 1, 1)) * blocks.shape[1]
    corners = [
        take(table, unsqueeze((image + down) * blocks.shape[2], 3) + unsqueeze(across, 2))
        for down in _covering_blocks(top, bottom, height)
        for across in _covering_blocks(left, right, width)
    ]
    return move_axis(functools.reduce(maximum, corners), -1, 2)


def _block_maxima(x: Node, axis: int, length: int) -> Node:
    """Along the axis, the maximum of 1 cell from each place on, then of 2 cells from each, then of 4 and so on."""
    levels = [x]
    for level in range(length.bit_length() - 1):
        levels.append(maximum(levels[-1], take(levels[-1], minimum(arange(length) + 2**level, length - 1), axis)))
    return concat(levels, axis)


def _covering_blocks(first: Node, last: Node, length: int) -> tuple[Node, Node]:
    """The places in `_block_maxima` of the two largest blocks that start and end with each bin."""
    levels = np.array([n.bit_length() - 1 for n in range(1, length + 1)])
    starts, ends = (
        take(constant(table, INT64), last - first) for table in (levels * length, levels * length + 1 - 2**levels)
    )
    return starts + first, ends + last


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
        count = op.wrap(op.Squeeze(op.Shape(chosen, end=1), op.vector([0])), INT64, ())
        triples = op.wrap(chosen, INT64, (count, 3))
        flat = squeeze(narrow(triples, 1, 0, 1) * y.shape[1] + narrow(triples, 1, 2, 1), 1)
        return reshape(scatter_along(full(flat.shape, 1, INT64), flat, size(y.shape)), y.shape)
