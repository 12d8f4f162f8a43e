"""PastValue and FutureValue: a gather outside a cycle, a carry inside one."""

from __future__ import annotations

from dataclasses import dataclass

from cntk2onnx import core
from cntk2onnx.core import Node, Shape
from cntk2onnx.core.primitives.sequences import DelayedRows
from cntk2onnx.errors import GraphError
from cntk2onnx.lowering.ops.context import Call
from cntk2onnx.lowering.ops.layout import SequenceLayout
from cntk2onnx.lowering.ops.operand import Level, Operand
from cntk2onnx.lowering.ops.registry import cntk_op
from cntk2onnx.lowering.ops.streams import resume

MAX_OFFSET = 2**20
"""Every run holds this many frames of history for each sequence, however short."""


@dataclass(frozen=True)
class Delay:
    call: Call
    layout: SequenceLayout
    shape: Shape
    future: bool

    @property
    def offset(self) -> int:
        offset: int = self.call["offset"]
        if not 1 <= offset <= MAX_OFFSET:
            raise GraphError(f"the delay must be from 1 to {MAX_OFFSET:,} frames, not {offset}")
        return offset

    def history(self, initial: Operand) -> Node:
        """[batch, offset, ...]: what the frames nearest the edge see, the outermost frame's first."""
        layout, offset, initial = self.layout, self.offset, initial.with_rank(len(self.shape))
        if initial.level == Level.FRAME:
            # DelayedValueNodeBase continues a sequence given as the initial state, or repeats its only frame.
            lengths, steps = core.unsqueeze(initial.sequences.lengths, 1), core.arange(offset)
            frames = (
                core.minimum(offset - 1 - steps, lengths - 1)
                if self.future
                else core.maximum(lengths - offset + steps, 0)
            )
            # An empty sequence gives a spare row of zeros, not its neighbour's frame.
            table = core.concat([initial.value, core.full((1, *initial.shape), 0, initial.dtype)], 0)
            rows, spare = core.unsqueeze(initial.sequences.starts, 1) + frames, core.as_node(initial.sequences.frames)
            value = core.take(table, core.where(core.equal(lengths, 0), spare, rows))
        else:
            value = core.unsqueeze(initial.value, 1)
        value = core.broadcast(value, (layout.batch, offset, *self.shape))
        if self.call.context.origins is not None and not self.future:
            return resume(self.call, value)
        if not self.call.streams:
            return value
        if self.future:
            raise GraphError("it looks ahead, so the model cannot stream")
        return resume(self.call, value)

    def shift(self, frames: Node, history: Node) -> Node:
        layout, offset = self.layout, self.offset
        history = core.reshape(history, (layout.batch * offset, *self.shape))
        both, history_starts = core.concat([frames, history], 0), layout.frames + core.arange(layout.batch) * offset
        if self.call.uid in self.call.context.resumed:
            kept = core.unsqueeze(layout.lengths, 1) + core.arange(offset)
            origin = core.where(
                core.less(kept, offset), *(core.unsqueeze(x, 1) for x in (history_starts, layout.starts - offset))
            )
            self.call.context.suspended[self.call.uid] = core.take(both, origin + kept)
        return core.take(both, DelayedRows(offset, self.future)(layout.lengths, core.as_node(layout.frames)))


@dataclass(frozen=True)
class CarriedDelay:
    """A delay inside a cycle. For an offset above 1, its carry is a queue of frames."""

    delay: Delay
    carry: Node
    initial: Node

    @staticmethod
    def open(delay: Delay, initial: Operand) -> CarriedDelay:
        history = delay.history(initial)
        state = core.squeeze(history, 1) if delay.offset == 1 else history
        return CarriedDelay(delay, core.carry(state.dtype, (delay.layout.frames, *state.shape[1:])), state)

    @property
    def output(self) -> Operand:
        value = self.carry if self.delay.offset == 1 else core.squeeze(core.narrow(self.carry, 1, 0, 1), 1)
        return Operand.of(value, self.delay.layout)

    def update(self, frames: Node) -> Node:
        if self.delay.offset == 1:
            return frames
        newest = core.broadcast(core.unsqueeze(frames, 1), core.resized(self.carry.shape, 1, 1))
        return core.concat([core.narrow(self.carry, 1, 1, self.delay.offset - 1), newest], 1)

    def suspend(self, final: Node) -> None:
        call = self.delay.call
        if call.uid in call.context.resumed:
            call.context.suspended[call.uid] = core.unsqueeze(final, 1) if self.delay.offset == 1 else final


def _delayed(call: Call, x: Operand, initial: Operand, *, future: bool) -> Operand:
    delay = Delay(call, x.sequences, core.broadcast_shapes(x.shape, initial.shape), future)
    frames = core.broadcast(x.with_rank(len(delay.shape)).all_rows(), (x.sequences.frames, *delay.shape))
    return Operand.of(delay.shift(frames, delay.history(initial)), x.layout)


@cntk_op("PastValue")
def past_value(call: Call, x: Operand, initial: Operand) -> Operand:
    """An earlier frame, or the initial state. In a cycle it becomes LSTM, GRU, RNN or Scan."""
    return _delayed(call, x, initial, future=False)


@cntk_op("FutureValue")
def future_value(call: Call, x: Operand, initial: Operand) -> Operand:
    """A later frame, or the initial state."""
    return _delayed(call, x, initial, future=True)
