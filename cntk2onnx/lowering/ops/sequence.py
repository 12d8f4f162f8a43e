"""Ops that change the sequence axis: selecting frames, unpacking, and broadcasting along a sequence."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from cntk2onnx import core
from cntk2onnx.errors import GraphError
from cntk2onnx.graph.axis import AxisKind
from cntk2onnx.lowering.ops.context import Call
from cntk2onnx.lowering.ops.layout import SequenceLayout
from cntk2onnx.lowering.ops.operand import Level, Operand, align
from cntk2onnx.lowering.ops.registry import cntk_op
from cntk2onnx.lowering.ops.streams import so_far


def new_axis(call: Call, source: str) -> str | None:
    """The sequence axis that the op makes. None if it picks one frame of each sequence, which drops the axis."""
    if "newDynamicAxes" in call:
        return next((axis.name for axis in call["newDynamicAxes"] if axis.kind == AxisKind.SEQUENCE), None)
    if "newSequenceAxisLengthScalingFactor" not in call:
        return f"{call.get('sequenceAxis', 'whereNodeDynamicAxis_conditionVar_')}{call.input_ids[0]}"
    factor, added = call["newSequenceAxisLengthScalingFactor"], call["newSequenceAxisLengthAdditiveFactor"]
    if factor == 0:
        return None if added == 1 else f"{source}_fixedSliceOf_{added}"
    return (
        source
        if (factor, added) == (1, 0)
        else f"{source}_times_{factor}_{'plus' if added > 0 else 'minus'}_{abs(added)}"
    )


@cntk_op("Where", along_sequence=True)
def where(call: Call, weights: Operand) -> Operand:
    """The index of each frame, repeated by its weight. Fractions carry over to the next frame."""
    layout = weights.sequences
    if 0 in weights.shape:
        raise GraphError("its condition holds no values")
    weight = core.cast(core.narrow(weights.flatten().all_rows(), 1, 0, 1), core.FLOAT64)
    # WhereNode adds up in double, and never takes back a frame when a weight is negative.
    wanted, made = (core.carry(core.FLOAT64, weight.shape) for _ in range(2))
    margin, zero = 1 - float(np.finfo(weights.dtype).eps), core.constant(0, core.FLOAT64)
    updates = [wanted + weight, core.maximum(made, core.ceil((wanted + weight) * margin))]
    loop = core.Loop.close(layout.lengths, [wanted, made], [zero, zero], updates, reverse=False)
    repeats = core.cast(core.squeeze(loop.values([updates[1] - made])[0], 1), core.INT64)

    axis, lengths = new_axis(call, layout.axis), core.sum_frames(repeats, layout.lengths)
    result = layout.per_sequence if axis is None else SequenceLayout.of(axis, lengths)
    indices = core.take(layout.positions, core.owners(repeats, result.rows))
    if axis is None:
        indices = core.require(indices, core.all_true(core.equal(lengths, 1)), "each sequence must give one frame")
    return Operand.of(core.cast(indices, weights.dtype), result)


def _indices(x: Operand) -> core.Node:
    return core.cast(x.reshape(()).all_rows(), core.INT64)


@cntk_op("PackedIndex", along_sequence=True)
def packed_index(call: Call, source: Operand, positions: Operand) -> Operand:
    """Turns positions within sequences into rows of the source."""
    layout = source.sequences
    starts, lengths = (Operand.of(x, layout.per_sequence) for x in (layout.starts, layout.lengths))
    within, starts, lengths = align(Operand.of(_indices(positions), positions.layout), starts, lengths)
    inside = core.logical_and(core.greater_equal(within.value, 0), core.less(within.value, lengths.value))
    rows = core.require(starts.value + within.value, core.all_true(inside), "a position lies outside its sequence")
    return within.with_value(core.cast(rows, positions.dtype)).reshape(positions.shape)


@cntk_op("GatherPacked", along_sequence=True)
def gather_packed(call: Call, source: Operand, rows: Operand) -> Operand:
    """The source's frames at the given rows."""
    if source.layout is None and source.rank == 0:
        raise GraphError("the source is a scalar")
    table = source.only_row() if source.layout is None else source.all_rows()
    return Operand.of(core.take(table, _indices(rows)), rows.layout)


@cntk_op("ScatterPacked", along_sequence=True)
def scatter_packed(call: Call, source: Operand, rows: Operand, like: Operand) -> Operand:
    """Adds the source's frames into zeros at the given rows."""
    return Operand.of(core.scatter_add(source.all_rows(), _indices(rows), like.sequences.frames), like.layout)


def edge(call: Call, x: Operand) -> Operand:
    """`sequence.first` and `sequence.last`, which CNTK saves as a chain of the ops above."""
    layout = x.sequences
    if x.level != Level.FRAME:
        return Operand(x.value, layout.per_sequence, x.level)
    frame = Operand.of(core.Edge(call["last"])(x.value, layout.lengths), layout.per_sequence)
    return _edge_so_far(call, frame, layout.lengths) if call.streams else frame


def _edge_so_far(call: Call, frame: Operand, lengths: core.Node) -> Operand:
    """Chunks can be empty, so each frame has a column in front that tells whether there is one."""
    present = core.cast(core.unsqueeze(core.minimum(lengths, 1), 1), frame.dtype)

    def merge(before: core.Node, chunk: core.Node) -> core.Node:
        preferred, other = (chunk, before) if call["last"] else (before, chunk)
        return core.where(core.greater(core.narrow(preferred, 1, 0, 1), 0), preferred, other)

    marked = so_far(call, core.concat([present, frame.flatten().value], 1), 0, merge)
    return frame.with_value(core.narrow(marked, 1, 1, core.size(frame.shape))).reshape(frame.shape)


@cntk_op("ReconcileDynamicAxis", guess=lambda call, x, like: x)
def reconcile_dynamic_axis(call: Call, x: Operand, like: Operand) -> Operand:
    """Gives a value the dynamic axes of another. One value for each sequence is repeated for all its frames."""
    layout = like.layout
    if layout is None:
        raise GraphError("the second operand has no dynamic axes")
    if x.level != Level.FRAME or x.layout == layout:
        return Operand(x.value, layout, x.level)
    old = x.sequences
    if x.value.in_loop and isinstance(layout, SequenceLayout):
        # Inside a loop the rows cannot be rearranged, so only the axis is renamed. `align` checks the lengths later.
        return Operand.of(x.value, replace(old, axis=layout.axis))
    single = core.all_true(core.equal(old.lengths, 1))
    if not isinstance(layout, SequenceLayout):
        value = core.require(x.value, single, "each sequence must have one frame")
        return Operand.of(core.reshape(value, (layout.batch, *x.shape)), layout)
    fits = core.logical_or(single, core.all_true(core.equal(old.lengths, layout.lengths)))
    rows = core.where(single, layout.owners, core.arange(layout.frames))
    rows = core.require(rows, fits, f"the sequences on the axes {old.axis} and {layout.axis} differ in length")
    return Operand.of(core.take(x.value, rows), layout)


@cntk_op("UnpackSequence", along_sequence=True)
def unpack_sequence(call: Call, x: Operand) -> tuple[Operand, ...]:
    """Makes the sequence axis a free static axis, padded to the longest sequence of the batch, with its mask."""
    layout = x.sequences
    values = [layout.unpack(x.all_rows(), call["sequenceUnpackPaddingValue"])]
    if not call["sequenceUnpackSuppressMaskOutput"]:
        values.append(core.cast(core.mask(layout.lengths, layout.longest), x.dtype))
    return tuple(Operand.of(value, layout.per_sequence) for value in values)


def _padded(x: Operand) -> core.Node:
    if x.layout is None or isinstance(x.layout, SequenceLayout) or x.rank == 0:
        raise GraphError("the operand must have a batch axis, no sequence axis, and a static axis")
    return x.all_rows()


@cntk_op("ToSequence", along_sequence=True)
def to_sequence(call: Call, x: Operand, lengths: Operand | None = None) -> Operand:
    """Makes the first static axis a sequence axis, optionally cut to given lengths."""
    padded = _padded(x)
    counts = core.as_node(x.shape[0]) if lengths is None else _indices(lengths)
    layout = SequenceLayout.of(new_axis(call, "") or call.uid, core.broadcast(counts, padded.shape[:1]))
    if lengths is None:
        call.context.equal_lengths.add(layout.lengths)
    return Operand.of(core.pack(padded, layout.lengths, layout.frames), layout)


@cntk_op("ToSequenceLike", along_sequence=True)
def to_sequence_like(call: Call, x: Operand, like: Operand) -> Operand:
    """Makes the first static axis the sequence axis of another value."""
    return Operand.of(core.pack(_padded(x), like.sequences.lengths, like.sequences.frames), like.layout)
