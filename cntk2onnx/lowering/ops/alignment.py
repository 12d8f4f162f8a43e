"""Criteria that align two sequences of tokens: connectionist temporal classification (CTC) and edit distance."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from cntk2onnx import core
from cntk2onnx.core import Dim, Node
from cntk2onnx.core.primitives.surrogate import with_slope
from cntk2onnx.errors import GraphError
from cntk2onnx.lowering.ops.context import Call
from cntk2onnx.lowering.ops.layout import SequenceLayout
from cntk2onnx.lowering.ops.losses import matrices, summed
from cntk2onnx.lowering.ops.operand import Operand, align
from cntk2onnx.lowering.ops.registry import cntk_op

_IMPOSSIBLE = -1e11  # CNTK's logarithm of zero. Being finite, it keeps NaN out of the gradient.
_LABEL_STARTS = 2
_LAST_CLASS = (-1, 2**64 - 1)
_NO_DELAY_LIMIT = -1
_NO_TOKEN = -1


def _frames(call: Call, *operands: Operand) -> tuple[SequenceLayout, list[Node]]:
    """The operands as matrices. Without a sequence axis, each sample is a sequence of one frame."""
    layout, values = align(*operands)[0].layout, matrices(call, *operands)
    if layout is None:
        raise GraphError("the operands have no dynamic axes")
    if not isinstance(layout, SequenceLayout):
        layout = SequenceLayout.of("", core.full([layout.batch], 1, core.INT64))
    return layout, [core.reshape(x, (layout.frames, x.shape[1])) for x in values]


def _tokens(scores: Node) -> Node:
    return core.squeeze(core.argmax(scores, 1), 1)


@dataclass(frozen=True)
class _Chosen:
    """Some of the frames of each sequence."""

    layout: SequenceLayout
    rows: Node

    @staticmethod
    def where(keep: Node, among: SequenceLayout) -> _Chosen:
        counts = core.cast(keep, core.INT64)
        layout = SequenceLayout.of(among.axis, core.sum_frames(counts, among.lengths))
        return _Chosen(layout, core.owners(counts, layout.frames))

    def table(self, per_frame: Node, width: Dim, padding: Node | int) -> Node:
        """[batch, width], with the values of the chosen frames first."""
        # Unpacking would pad integers, which has no CUDA kernel. The extra value keeps the source from being empty.
        values = core.concat([core.take(per_frame, self.rows), core.constant([0], core.INT64)], 0)
        real = core.mask(self.layout.lengths, width)
        places = core.masked(core.unsqueeze(self.layout.starts, 1) + core.arange(width), real)
        return core.where(real, core.take(values, places), padding)


@cntk_op("LabelsToGraph", broadcasts=True)
def labels_to_graph(call: Call, labels: Operand) -> Operand:
    """Marks labels for ForwardBackward, and changes nothing."""
    return labels


@cntk_op("ForwardBackward", along_sequence=True)
def forward_backward(call: Call, labels: Operand, scores: Operand) -> Operand:
    """The CTC loss, summed over the batch. A frame of the labels holds 2 where a label starts."""
    layout, (y, z) = _frames(call, labels, scores)
    classes, blank = z.shape[1], call["BlankTokenId"]
    if blank in _LAST_CLASS:
        blank = classes - 1
    elif blank < 0 or (isinstance(classes, int) and blank >= classes):
        raise GraphError(f"the blank token {blank} is not one of the {classes} classes")

    # State 2k is the blank before label k, and state 2k + 1 is that label.
    starts = _Chosen.where(core.equal(core.squeeze(core.reduce_max(y, 1), 1), _LABEL_STARTS), layout)
    states, width = core.arange(2 * starts.layout.longest + 1), starts.layout.longest + 2
    last_state = core.unsqueeze(2 * starts.layout.lengths, 1)
    wanted = starts.table(_tokens(y), width, blank)
    tokens = core.where(core.equal(core.modulo(states, 2), 1), core.take(wanted, states // 2, 1), blank)
    is_blank = core.equal(tokens, blank)
    must_pause = core.logical_or(is_blank, core.equal(tokens, core.take(wanted, states // 2 + 1, 1)))

    log_probabilities = core.log_softmax(z)
    emitted = core.take_along(log_probabilities, layout.spread(tokens), 1)
    if (delay := call["DelayConstraint"]) != _NO_DELAY_LIMIT:
        next_starts = starts.table(layout.positions, width, core.unsqueeze(layout.lengths, 1))
        # ForwardBackwardNode reads past its table for the closing blank, and finds 0 there.
        due = core.masked(core.take(next_starts, states // 2 + 1, 1), core.less(states, last_state))
        emitted = core.where(_overdue(layout, due + delay - core.cast(is_blank, core.INT64)), _IMPOSSIBLE, emitted)

    likelihoods = _sum_over_paths(layout, emitted, must_pause, core.equal(states, last_state))
    return Operand.static(with_slope(-core.sum_all(likelihoods), y, -log_probabilities))


def _overdue(layout: SequenceLayout, deadlines: Node) -> Node:
    """Which states each frame is too late for. A negative deadline is none, and the last frame is never late."""
    times = core.unsqueeze(layout.positions, 1)
    deadlines = core.where(core.less(deadlines, 0), core.unsqueeze(layout.lengths, 1), deadlines)
    before_last = core.less(times, layout.spread(core.unsqueeze(layout.lengths - 1, 1)))
    return core.logical_and(core.greater(times, layout.spread(deadlines)), before_last)


def _sum_over_paths(layout: SequenceLayout, emitted: Node, must_pause: Node, is_last: Node) -> Node:
    """Each sequence's log likelihood, by the backward recursion of Graves et al. (2006)."""
    impossible, count = core.constant(_IMPOSSIBLE, emitted.dtype), emitted.shape[1]
    later = core.carry(emitted.dtype, emitted.shape)
    padded = core.pad(later, {1: (0, 2)}, _IMPOSSIBLE)
    step, skip = (core.narrow(padded, 1, distance, count) for distance in (1, 2))
    skip = core.where(layout.spread(must_pause), impossible, skip)
    now = core.log_add_exp(core.log_add_exp(later, step), skip) + emitted
    loop = core.Loop.close(layout.lengths, [later], [core.where(is_last, 0, impossible)], [now], reverse=True)
    first = core.pad(core.Edge(last=False)(loop.values([now])[0], layout.lengths), {1: (0, 1)}, _IMPOSSIBLE)
    total = core.log_add_exp(core.narrow(first, 1, 0, 1), core.narrow(first, 1, 1, 1))
    return core.where(core.less(total, _IMPOSSIBLE / 2), impossible, total)


@cntk_op("EditDistanceError", along_sequence=True)
def edit_distance_error(call: Call, first: Operand, second: Operand) -> Operand:
    """The edits between two token sequences, times the batch's frames over the tokens of the second."""
    layout, values = _frames(call, first, second)
    tokens = [_tokens(x) for x in values]
    source, target = (_Chosen.where(_counted(call, x, layout), layout) for x in tokens)
    steps = SequenceLayout.of("", source.layout.lengths + target.layout.lengths + 1)
    arriving = core.pack(target.table(tokens[1], steps.longest, _NO_TOKEN), steps.lengths, steps.frames)
    edits = _edits(call, source.table(tokens[0], source.layout.longest + 1, _NO_TOKEN), arriving, steps)
    edits = core.concat([core.unsqueeze(target.layout.lengths, 1), edits], 1)
    total = core.sum_all(core.take_along(edits, core.unsqueeze(source.layout.lengths, 1), 1))
    edit_count, frames, length = (
        core.cast(core.as_node(n), first.dtype) for n in (total, layout.frames, target.layout.frames)
    )
    return summed(core.masked(edit_count * frames / length, core.greater(frames, 0)))


def _counted(call: Call, tokens: Node, layout: SequenceLayout) -> Node:
    """The frames that neither hold an ignored token nor, if inputs are squashed, repeat the one before."""
    dropped = [core.equal(tokens, ignored) for ignored in call["TokensToIgnore"] if ignored < 2**63]
    if call["SquashInputs"]:
        previous = core.take(tokens, core.maximum(core.arange(layout.frames) - 1, 0))
        dropped.append(core.logical_and(core.equal(tokens, previous), core.greater(layout.positions, 0)))
    return core.logical_not(functools.reduce(core.logical_or, dropped, core.less(tokens, 0)))


def _edits(call: Call, source: Node, arriving: Node, steps: SequenceLayout) -> Node:
    """The number of edits on the cheapest way from each prefix of `source` to the whole target.

    The cells on an antidiagonal of the usual table do not depend on each other, so each step fills one, while the
    target's tokens slide along the source. A cell is a cost and a count. Costs are float32, as in CNTK, because their
    rounding decides ties.
    """
    width = source.shape[1]
    substitution, deletion, insertion = (
        core.constant([[call[f"{kind}Penalty"]], [1]], core.FLOAT32)
        for kind in ("Substitution", "Deletion", "Insertion")
    )

    def shifted(x: Node, entering: Node) -> Node:
        return core.narrow(core.concat([entering, x], -1), -1, 0, width)

    def cost(cells: Node) -> Node:
        return core.narrow(cells, 1, 0, 1)

    left, diagonal = (core.carry(core.FLOAT32, (steps.frames, 2, width)) for _ in range(2))
    passed = core.carry(core.INT64, (steps.frames, 1, width))
    facing = shifted(passed, core.reshape(arriving, (steps.frames, 1, 1)))
    above = shifted(left, core.reshape(core.cast(steps.positions + 1, core.FLOAT32), (steps.frames, 1, 1)) * insertion)
    substituted, deleted, inserted = diagonal + substitution, above + deletion, left + insertion
    cells = core.where(core.less(cost(deleted), cost(inserted)), deleted, inserted)
    cells = core.where(core.less_equal(cost(substituted), cost(cells)), substituted, cells)
    cells = core.where(core.equal(facing, steps.spread(core.unsqueeze(source, 1))), diagonal, cells)
    cells = core.where(core.equal(facing, _NO_TOKEN), left, cells)

    all_deleted = core.cast(core.arange(width) + 1, core.FLOAT32) * deletion
    initials = [all_deleted, core.constant(0, core.FLOAT32), core.as_node(_NO_TOKEN)]
    loop = core.Loop.close(steps.lengths, [left, diagonal, passed], initials, [cells, above, facing], reverse=False)
    return core.cast(core.squeeze(core.narrow(loop.final(0), 1, 1, 1), 1), core.INT64)
