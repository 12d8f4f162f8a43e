"""What is left of the sequence primitives where all sequences are equally long, as one alone always is.

pack([batch, time, ...], lengths)  ->  a reshape
first, last, delays                ->  slices
the number of frames               ->  batch * time, which is a constant if both are
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from cntk2onnx.core.node import INT64, Dim, Node, Primitive, apply, as_dim, as_node, constant, size, topological
from cntk2onnx.core.origin import originating
from cntk2onnx.core.primitives.checks import Require, require
from cntk2onnx.core.primitives.index import ArgExtreme, Take, flip
from cntk2onnx.core.primitives.lookup import Lookup
from cntk2onnx.core.primitives.math import Cast, Elementwise, equal, greater, maximum, minimum, where
from cntk2onnx.core.primitives.move import (
    Broadcast,
    Concat,
    Reshape,
    Slice,
    arange,
    broadcast,
    concat,
    full,
    narrow,
    pad,
    reshape,
    unsqueeze,
)
from cntk2onnx.core.primitives.reduce import Reduce, Softmax, matmul, reduce_sum
from cntk2onnx.core.primitives.sequences import (
    DelayedRows,
    Edge,
    FrameCount,
    Longest,
    Mask,
    Owners,
    Pack,
    Spread,
    Starts,
    SumFrames,
    Unpack,
)
from cntk2onnx.core.target import Target


def may_be_zero(length: Dim) -> bool:
    """A length that is read from data may be. One that follows from the sizes of the inputs is taken to be positive."""
    return length == 0 if isinstance(length, int) else any(x.rank for x in topological([length]))


class Simplifier:
    """Copies a graph piece by piece, so that the loops can be replaced in between.

    A loop tells its frames from other axes by the node that counts them. So it is read from the graph as it was, in
    which that count is never a number.
    """

    def __init__(self, target: Target, fixed: bool) -> None:
        self._target, self._fixed = target, fixed
        self._copies: dict[Node, Node] = {}
        self._grids: dict[Dim, tuple[Dim, Dim]] = {}
        """The batch and the time that a number of frames is the product of, where the two axes are kept apart."""

    def replace(self, old: Node, new: Node) -> None:
        self._copies[old] = self.simplified([new])[0]

    def common_length(self, lengths: Node) -> Dim | None:
        scalar = repeated(self.simplified([lengths])[0]) if self._fixed else None
        return scalar and as_dim(scalar)

    def simplified(self, roots: Sequence[Node]) -> list[Node]:
        copies = self._copies
        for old in topological(roots, copies):
            inputs = tuple(copies[x] for x in old.inputs)
            with originating(old.origin):
                new = old if inputs == old.inputs else apply(old.primitive, inputs)
                if self._fixed and new.inputs:
                    for rule in (self._of_equal_lengths, _delay, _of_repeated, _joined_slices, self._keep_time_axis):
                        new = rule(new) or new
            copies[old] = new
        return [copies[root] for root in roots]

    def _of_equal_lengths(self, node: Node) -> Node | None:
        primitive = node.primitive
        if isinstance(primitive, FrameCount | Longest | Mask | Owners | Starts):
            lengths = node.inputs[0]
        elif isinstance(primitive, Edge | Pack | Spread | SumFrames | Unpack):
            lengths = node.inputs[1]
        else:
            return None
        if (scalar := repeated(lengths)) is None:
            return None
        x, batch, time = node.inputs[0], lengths.shape[0], as_dim(scalar)
        if batch != 1 and isinstance(frames := size([batch, time]), Node) and not self._target.cpu_kernels:
            self._grids[frames] = batch, time
        match primitive:
            case FrameCount():
                return as_node(size([batch, time]))
            case Longest():
                return scalar
            case Starts():
                return arange(batch) * (0 if batch == 1 else scalar)
            case Mask():
                return full(node.shape, True, bool) if node.shape[1] == time else None
            case Owners():
                return _for_each_frame(arange(batch), time, node)
            case Spread():
                return _for_each_frame(x, time, node)
            case Pack():
                if x.shape[1] != time:
                    fits = equal(minimum(maximum(scalar, 0), x.shape[1]), scalar)
                    x = narrow(x, 1, require(as_node(0), fits, "the lengths must be between zero and time"), time)
                return reshape(x, node.shape)
        x = reshape(x, (batch, time, *x.shape[1:]))
        match primitive:
            case Unpack() if node.shape[1] != time:
                x = pad(x, {1: (0, node.shape[1] - time)})
            case SumFrames():
                x = reduce_sum(x, 1)
            case Edge(last=last):
                count = as_dim(minimum(scalar, 1)) if may_be_zero(time) else 1
                x = pad(narrow(x, 1, time - count if last else 0, count), {1: (0, 1 - count)})
        return reshape(x, node.shape)

    def _keep_time_axis(self, node: Node) -> Node | None:
        """Does an op on each frame of [batch, time, ...] as it is. Merging two free axes and parting them again takes
        several nodes each time, and hides the layers from a reader."""
        if not node.rank or node.in_loop or (grid := self._grids.get(node.shape[0])) is None:
            return None
        primitive, frames = _one_axis_further(node), node.shape[0]
        if primitive is None:
            return None
        inputs, parted = [], False
        for x in node.inputs:
            if x.shape[:1] != (frames,):
                inputs.append(x)
            elif isinstance(x.primitive, Reshape) and x.inputs[0].shape[:2] == grid:
                inputs.append(reshape(x, (*grid, *x.shape[1:])))
                parted = True
            elif scalar := repeated(x):
                inputs.append(broadcast(scalar, (*grid, *x.shape[1:])))
            else:
                return None
        if not parted:
            return None
        result = apply(primitive, inputs)
        return reshape(_joined_slices(result) or result, node.shape)


def _one_axis_further(node: Node) -> Primitive | None:
    """The op that does the same when the rows lie on two axes, if it treats each row by itself."""
    primitive, frames = node.primitive, node.shape[0]
    if isinstance(primitive, Slice | Concat | Softmax | ArgExtreme):
        return replace(primitive, axis=primitive.axis + 1) if primitive.axis else None
    if isinstance(primitive, Reduce):
        return None if 0 in primitive.axes else replace(primitive, axes=tuple(axis + 1 for axis in primitive.axes))
    if primitive in (matmul, Take(0)) or isinstance(primitive, Lookup):
        table = node.inputs[0 if primitive == Take(0) else -1]
        return primitive if table.rank == 2 and frames not in table.shape else None
    if not isinstance(primitive, Elementwise | Cast):
        return None
    framed = (x for x in node.inputs if frames in x.shape)
    return primitive if all(x.rank == node.rank and frames not in x.shape[1:] for x in framed) else None


def repeated(x: Node) -> Node | None:
    """The scalar that fills all of `x`, if there is known to be one."""
    source = x.inputs[0] if isinstance(x.primitive, Broadcast) else x
    if all(n == 1 for n in source.shape):
        return reshape(source, ())
    if source.array is not None and source.array.size and (source.array == source.array.flat[0]).all():
        return constant(source.array.flat[0], x.dtype)
    return None


def _for_each_frame(x: Node, time: Dim, like: Node) -> Node:
    return reshape(broadcast(unsqueeze(x, 1), (x.shape[0], time, *x.shape[1:])), like.shape)


def _of_repeated(node: Node) -> Node | None:
    """Computes once what is the same in every cell, so that lengths made from equal lengths are seen to be equal."""
    primitive = node.primitive
    if primitive is where and (condition := repeated(node.inputs[0])) and condition.array is not None:
        return broadcast(node.inputs[1 if condition.array else 2], node.shape)
    if not isinstance(primitive, Elementwise | Cast | Reshape | Require):
        return None
    operands = node.inputs[:1] if isinstance(primitive, Reshape) else node.inputs
    if not any(isinstance(x.primitive, Broadcast) for x in operands):
        return None
    scalars = [scalar for x in operands if (scalar := repeated(x))]
    if len(scalars) < len(operands):
        return None
    if primitive is greater and scalars[1] is constant(0, INT64) and _is_input_size(scalars[0]):
        return full(node.shape, True, bool)
    return broadcast(scalars[0] if isinstance(primitive, Reshape) else apply(primitive, scalars), node.shape)


def _is_input_size(x: Node) -> bool:
    return x.array is None and not x.inputs


def _delay(node: Node) -> Node | None:
    """A delay picks from the frames and then each sequence's history. Here it joins the two along time instead."""
    if node.primitive != Take(0) or not isinstance(delay := node.inputs[1].primitive, DelayedRows):
        return None
    both, lengths = node.inputs[0], node.inputs[1].inputs[0]
    if (scalar := repeated(lengths)) is None:
        return None
    batch, time, shape, frames = lengths.shape[0], as_dim(scalar), node.shape[1:], node.shape[0]
    if both.primitive == Concat(0) and len(both.inputs) == 2:
        x, history = both.inputs
    else:
        x, history = narrow(both, 0, 0, frames), narrow(both, 0, frames, batch * delay.offset)
    x, history = reshape(x, (batch, time, *shape)), reshape(history, (batch, delay.offset, *shape))
    if not delay.future:
        return reshape(narrow(concat([history, x], 1), 1, 0, time), node.shape)
    nearest_first = flip(history, 1) if delay.offset > 1 else history
    return reshape(narrow(concat([x, nearest_first], 1), 1, delay.offset, time), node.shape)


def _joined_slices(node: Node) -> Node | None:
    """Splicing the two directions of a layer gives back what its kernel returned."""
    if not isinstance(node.primitive, Concat) or any(x.primitive != Slice(node.primitive.axis) for x in node.inputs):
        return None
    whole, end = node.inputs[0].inputs[0], 0
    for part in node.inputs:
        source, start, length = part.inputs
        if source is not whole or as_dim(start) != end or length.array is None:
            return None
        end += int(length.array)
    return narrow(whole, node.primitive.axis, 0, end)
