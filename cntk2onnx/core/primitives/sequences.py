"""Primitives over packed sequences: frames end to end, with one length for each sequence.

Most are ops of the domain cntk2onnx.sequences, which are tuned for ONNX Runtime. A portable file seldom needs them,
since its sequences are equally long. Where it does, it has forms in older and plainer ops.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from cntk2onnx.core.node import (
    BOOL,
    INT64,
    MAX_ELEMENTS,
    Array,
    Dim,
    Gradients,
    Node,
    Primitive,
    Type,
    as_dim,
    as_node,
    size,
)
from cntk2onnx.core.primitives.checks import require
from cntk2onnx.core.primitives.index import scatter_add, take
from cntk2onnx.core.primitives.math import equal, less, masked, maximum, where
from cntk2onnx.core.primitives.move import arange, concat, narrow, pad, reshape, unsqueeze
from cntk2onnx.core.primitives.reduce import reduce_max, reduce_sum, sum_all

if TYPE_CHECKING:
    from cntk2onnx.core.emit import Emitted, Emitter

LENGTHS_ADD_UP = "the lengths must add up to the number of frames"


@dataclass(frozen=True)
class Pack(Primitive):
    def infer(self, padded: Node, lengths: Node, frames: Node) -> Type:
        return padded.dtype, (as_dim(frames), *padded.shape[2:])

    def grad(self, g: Node, y: Node, padded: Node, lengths: Node, frames: Node) -> Gradients:
        return (unpack(g, lengths, padded.shape[1]),)

    def emit(self, op: Emitter, y: Node, padded: Node, lengths: Node, frames: Node) -> Emitted:
        if op.target.any_runtime:
            cells = owners(lengths, frames) * padded.shape[1] + positions(lengths, frames)
            return take(reshape(padded, (size(padded.shape[:2]), *padded.shape[2:])), cells)
        return op.custom("sequences", "Pack", padded, lengths)


def pack(padded: Node, lengths: Node, frames: Dim) -> Node:
    return Pack()(padded, lengths, as_node(frames))


@dataclass(frozen=True)
class Unpack(Primitive):
    def infer(self, packed: Node, lengths: Node, time: Node) -> Type:
        return packed.dtype, (lengths.shape[0], as_dim(time), *packed.shape[1:])

    def grad(self, g: Node, y: Node, packed: Node, lengths: Node, time: Node) -> Gradients:
        return (pack(g, lengths, packed.shape[0]),)

    def emit(self, op: Emitter, y: Node, packed: Node, lengths: Node, time: Node) -> Emitted:
        if op.target.any_runtime:
            return _rows_or_zeros(packed, unsqueeze(starts(lengths), 1) + arange(time), mask(lengths, time))
        return op.custom("sequences", "Unpack", packed, lengths, time)


def _rows_or_zeros(packed: Node, rows: Node, real: Node) -> Node:
    return take(pad(packed, {0: (0, 1)}), where(real, rows, as_node(packed.shape[0])))


def unpack(packed: Node, lengths: Node, time: Dim) -> Node:
    """[batch, time, ...], padded with zeros."""
    return Unpack()(packed, lengths, as_node(time))


@dataclass(frozen=True)
class CheckedLengths(Primitive):
    """`require` for the lengths of a packed input, in fewer nodes, since every call pays for it."""

    def infer(self, lengths: Node, frames: Node) -> Type:
        return INT64, lengths.shape

    def emit(self, op: Emitter, y: Node, lengths: Node, frames: Node) -> Emitted:
        total = op.ReduceSum(op.Where(op.Less(lengths, as_node(0)), as_node(MAX_ELEMENTS), lengths))
        # Split fails unless the size of its one part is that of the whole.
        part = op.Add(op.Sub(total, op.vector([frames])), op.vector(lengths.shape))
        return op.Split(lengths, part, name=LENGTHS_ADD_UP)


@dataclass(frozen=True)
class FrameCount(Primitive):
    """The sum of the lengths. It never folds to a number, because loops tell their rows from other axes by it."""

    def infer(self, lengths: Node) -> Type:
        return INT64, ()

    def emit(self, op: Emitter, y: Node, lengths: Node) -> Emitted:
        return sum_all(lengths)


frame_count = FrameCount()


@dataclass(frozen=True)
class Mask(Primitive):
    def infer(self, lengths: Node, time: Node) -> Type:
        return BOOL, (lengths.shape[0], as_dim(time))

    def emit(self, op: Emitter, y: Node, lengths: Node, time: Node) -> Emitted:
        if op.target.any_runtime:
            return less(arange(time), unsqueeze(lengths, 1))
        return op.custom("sequences", "Mask", lengths, time)


def mask(lengths: Node, time: Dim) -> Node:
    return Mask()(lengths, as_node(time))


@dataclass(frozen=True)
class Starts(Primitive):
    def infer(self, lengths: Node) -> Type:
        return INT64, lengths.shape

    def emit(self, op: Emitter, y: Node, lengths: Node) -> Emitted:
        if op.target.any_runtime:  # CumSum is missing from old opsets, and takes only floats on some runtimes.
            order = arange(lengths.shape[0])
            return reshape(reduce_sum(masked(lengths, less(order, unsqueeze(order, 1))), 1), lengths.shape)
        return op.custom("sequences", "Starts", lengths)


starts = Starts()
"""The row of each sequence's first frame."""


@dataclass(frozen=True)
class Owners(Primitive):
    def infer(self, lengths: Node, frames: Node) -> Type:
        return INT64, (as_dim(frames),)

    def fold(self, lengths: Array, frames: Array) -> ArrayLike | None:
        return np.repeat(np.arange(len(lengths)), lengths) if (lengths >= 0).all() and lengths.sum() == frames else None

    def emit(self, op: Emitter, y: Node, lengths: Node, frames: Node) -> Emitted:
        if op.target.any_runtime:
            places = op.NonZero(mask(lengths, longest(lengths)))
            return op.Gather(places, as_node(0), axis=0)
        return op.custom("sequences", "Owners", lengths)


def owners(lengths: Node, frames: Dim) -> Node:
    """The sequence that each frame belongs to. With counts for lengths, it repeats each index that often."""
    return Owners()(lengths, as_node(frames))


@dataclass(frozen=True)
class Longest(Primitive):
    def infer(self, lengths: Node) -> Type:
        return INT64, ()

    def emit(self, op: Emitter, y: Node, lengths: Node) -> Emitted:
        return maximum(reshape(reduce_max(lengths), ()), 0)  # The maximum of an empty batch is the lowest integer.


longest = Longest()


@dataclass(frozen=True)
class Spread(Primitive):
    """Repeats a row for each frame of its sequence. A loop that finds this reads the row instead of its copies."""

    def infer(self, x: Node, lengths: Node, frames: Node) -> Type:
        return x.dtype, (as_dim(frames), *x.shape[1:])

    def grad(self, g: Node, y: Node, x: Node, lengths: Node, frames: Node) -> Gradients:
        return (sum_frames(g, lengths),)

    def emit(self, op: Emitter, y: Node, x: Node, lengths: Node, frames: Node) -> Emitted:
        return take(x, owners(lengths, frames))


def spread(x: Node, lengths: Node, frames: Dim) -> Node:
    """Repeats each sequence's row of `x` for all of its frames."""
    return Spread()(x, lengths, as_node(frames))


def positions(lengths: Node, frames: Dim) -> Node:
    """Each frame's index within its sequence."""
    return arange(frames) - spread(starts(lengths), lengths, frames)


@dataclass(frozen=True)
class DelayedRows(Primitive):
    """The row that each frame sees through a delay, among all frames followed by `offset` rows of history for each
    sequence. In a history, the row that the outermost frame sees comes first."""

    offset: int
    future: bool

    def infer(self, lengths: Node, frames: Node) -> Type:
        return INT64, (as_dim(frames),)

    def emit(self, op: Emitter, y: Node, lengths: Node, frames: Node) -> Emitted:
        from_edge = positions(lengths, frames)
        if self.future:
            from_edge = spread(lengths - 1, lengths, frames) - from_edge
        history = spread(frames + arange(lengths.shape[0]) * self.offset, lengths, frames) + from_edge
        moved = arange(frames) + (self.offset if self.future else -self.offset)
        return where(less(from_edge, self.offset), history, moved)


@dataclass(frozen=True)
class SumFrames(Primitive):
    def infer(self, packed: Node, lengths: Node) -> Type:
        return packed.dtype, (lengths.shape[0], *packed.shape[1:])

    def grad(self, g: Node, y: Node, packed: Node, lengths: Node) -> Gradients:
        return (spread(g, lengths, packed.shape[0]),)

    def emit(self, op: Emitter, y: Node, packed: Node, lengths: Node) -> Emitted:
        if op.target.any_runtime:
            return reshape(reduce_sum(unpack(packed, lengths, longest(lengths)), 1), y.shape)
        width = size(packed.shape[1:])
        if not op.target.cpu_kernels or (isinstance(width, int) and width < op.target.costs.wide_frame):
            return scatter_add(packed, owners(lengths, packed.shape[0]), lengths.shape[0])
        op.name(firsts := starts(lengths))

        def total(sequence: Node) -> Node:
            return reduce_sum(narrow(packed, 0, take(firsts, sequence), take(lengths, sequence)), 0)

        return op.stacked(y.shape[0], total, y.shape)


sum_frames = SumFrames()


@dataclass(frozen=True)
class Edge(Primitive):
    """The first or the last frame of each sequence."""

    last: bool

    def infer(self, packed: Node, lengths: Node) -> Type:
        return packed.dtype, (lengths.shape[0], *packed.shape[1:])

    def _rows(self, lengths: Node) -> Node:
        return starts(lengths) + lengths - 1 if self.last else starts(lengths)

    def grad(self, g: Node, y: Node, packed: Node, lengths: Node) -> Gradients:
        rows, frames = self._rows(lengths), packed.shape[0]
        with_spare = scatter_add(g, where(equal(lengths, 0), as_node(frames), rows), frames + 1)  # For empty sequences.
        return (narrow(with_spare, 0, 0, frames),)

    def emit(self, op: Emitter, y: Node, packed: Node, lengths: Node) -> Emitted:
        if op.target.any_runtime:
            return _rows_or_zeros(packed, self._rows(lengths), less(0, lengths))
        return op.custom("sequences", "Last" if self.last else "First", packed, lengths)


@dataclass(frozen=True)
class Resume(Primitive):
    """The state that a stream was `given`, or the `fresh` one if that has no rows. Streams have no gradient."""

    def infer(self, given: Node, fresh: Node) -> Type:
        return fresh.dtype, fresh.shape

    def emit(self, op: Emitter, y: Node, given: Node, fresh: Node) -> Emitted:
        rows, batch = as_node(given.shape[0]), fresh.shape[0]
        fits = equal(rows * (rows - batch), 0)
        joined = require(concat([given, fresh], 0), fits, "a state must have one row for each sequence")
        return narrow(joined, 0, 0, batch)
