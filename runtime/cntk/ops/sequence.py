"""Ops along the sequence axis, under the names of `cntk.sequence`."""

from __future__ import annotations

import math

from numpy.typing import DTypeLike

from cntk._building.function import Function
from cntk._building.primitives import Tensor, alike, block, operands, primitive
from cntk.axis import Axis
from cntk.default_options import overridden
from cntk.ops.elementwise import exp
from cntk.ops.reductions import reduce_axis
from cntk.ops.structure import alias, as_composite, reconcile_dynamic_axes
from cntk.variables import DEFAULT_DTYPE, ShapeLike, Variable

__all__ = [
    "broadcast_as", "delay", "first", "future_value", "gather", "input", "input_variable", "is_first", "is_last",
    "last", "past_value", "reduce_max", "reduce_sum", "scatter", "slice", "softmax", "unpack", "where",
]  # fmt: skip

AxisInfo = tuple[int, int] | None
"""(a, b) declares that a new axis has a * n + b frames for n old ones. Axes with equal declarations are the same."""

_DEFAULT_AXIS = Axis.default_dynamic_axis()


def input_variable(
    shape: ShapeLike,
    dtype: DTypeLike | None = DEFAULT_DTYPE,
    needs_gradient: bool = False,
    is_sparse: bool = False,
    sequence_axis: Axis = _DEFAULT_AXIS,
    name: str = "",
) -> Variable:
    """A batch of sequences that callers feed. Inputs on the same axis must have the same lengths."""
    axes = Axis.default_batch_axis(), sequence_axis
    return Variable(shape, overridden(input_variable, "dtype", dtype), needs_gradient, is_sparse, axes, name)


input = input_variable


def _delayed(op: str, x: Tensor, initial_state: Tensor | None, time_step: int, name: str) -> Function:
    initial = 0 if initial_state is None else initial_state
    return primitive(op, x, initial, name=name, attributes={"offset": time_step})


def past_value(x: Tensor, initial_state: Tensor | None = None, time_step: int = 1, name: str = "") -> Function:
    """The frame `time_step` earlier, and the initial state, by default 0, where there is none."""
    return _delayed("PastValue", x, initial_state, time_step, name)


def future_value(x: Tensor, initial_state: Tensor | None = None, time_step: int = 1, name: str = "") -> Function:
    """The frame `time_step` later, and the initial state, by default 0, where there is none."""
    return _delayed("FutureValue", x, initial_state, time_step, name)


def delay(x: Tensor, initial_state: Tensor | None = None, time_step: int = 1, name: str = "") -> Tensor:
    """`past_value` for a positive step and `future_value` for a negative one."""
    if time_step == 0:
        return alias(x, name) if name else x
    return (past_value if time_step > 0 else future_value)(x, initial_state, abs(time_step), name)


def _near_edge(x: Tensor, count: int) -> Function:
    """1 on the first `count` frames, or on the last if it is negative, and 0 on the others."""
    return (past_value if count > 0 else future_value)(reconcile_dynamic_axes(0, x), 1, abs(count))


def is_first(seq: Tensor, name: str = "") -> Function:
    """1 on the first frame of each sequence, else 0."""
    return block("Sequence::IsFirst", lambda x: _near_edge(x, 1), seq, name=name)


def is_last(seq: Tensor, name: str = "") -> Function:
    """1 on the last frame of each sequence, else 0."""
    return block("Sequence::IsLast", lambda x: _near_edge(x, -1), seq, name=name)


def where(condition: Tensor, name: str = "") -> Function:
    """The positions of the frames whose condition is not 0, on a new axis. A weight repeats a position."""
    return _where(condition, None, name)


def _where(condition: Tensor, info: AxisInfo, name: str = "") -> Function:
    keys = "newSequenceAxisLengthScalingFactor", "newSequenceAxisLengthAdditiveFactor"
    return primitive("Where", condition, name=name, attributes=dict(zip(keys, info, strict=True)) if info else {})


def _gathered(x: Variable, condition: Tensor, info: AxisInfo) -> Function:
    return primitive("GatherPacked", x, primitive("PackedIndex", x, _where(condition, info)))


def gather(seq: Tensor, condition: Tensor, new_sequence_axis_typeinfo: AxisInfo = None, name: str = "") -> Function:
    """The frames whose condition is not 0, on a new axis."""
    info = new_sequence_axis_typeinfo
    return block("Sequence::Gather", lambda x, flags: _gathered(x, flags, info), seq, condition, name=name)


def scatter(seq: Tensor, condition: Tensor, new_sequence_axis_typeinfo: AxisInfo = None, name: str = "") -> Function:
    """The inverse of `gather`: puts the frames where the condition is not 0, and zeros elsewhere."""

    def inside(x: Variable, flags: Variable) -> Function:
        rows = primitive("PackedIndex", flags, _where(flags, new_sequence_axis_typeinfo))
        return primitive("ScatterPacked", x, rows, flags)

    return block("Sequence::Scatter", inside, seq, condition, name=name)


def slice(seq: Tensor, begin_index: int, end_index: int, name: str = "") -> Function:
    """The frames [begin, end) of each sequence. An end of 0 is its end. A single frame has no sequence axis."""
    if begin_index == end_index == 0:
        return as_composite(operands(seq)[0], name)
    length = end_index - begin_index

    def inside(x: Variable) -> Function:
        flags = []
        if begin_index:
            flags.append(1 - _near_edge(x, begin_index) if begin_index > 0 else _near_edge(x, begin_index))
        if end_index:
            flags.append(1 - _near_edge(x, end_index) if end_index < 0 else _near_edge(x, end_index))
        return _gathered(x, flags[0] if len(flags) == 1 else flags[0] * flags[1], (int(length <= 0), length))

    return block("Sequence::Slice", inside, seq, name=name)


def first(seq: Tensor, name: str = "") -> Function:
    """The first frame of each sequence."""
    return slice(seq, 0, 1, name)


def last(seq: Tensor, name: str = "") -> Function:
    """The last frame of each sequence."""
    return slice(seq, -1, 0, name)


def broadcast_as(operand: Tensor, broadcast_as_operand: Tensor, name: str = "") -> Function:
    """Repeats one value for each sequence on all frames of another operand."""
    return block("Sequence::BroadcastAs", reconcile_dynamic_axes, *alike(operand, broadcast_as_operand), name=name)


def unpack(x: Tensor, padding_value: float, no_mask_output: bool = False, name: str = "") -> Function:
    """Makes the sequence axis the first static axis, padded to the longest sequence. A second output is the mask."""
    attributes = {
        "sequenceUnpackPaddingValue": float(padding_value),
        "sequenceUnpackSuppressMaskOutput": no_mask_output,
    }
    return primitive("UnpackSequence", x, name=name, attributes=attributes, outputs=1 if no_mask_output else 2)


def _reduce(operation: str, neutral: float, seq: Tensor, name: str) -> Function:
    def inside(x: Variable) -> Function:
        return reduce_axis(operation, unpack(x, neutral, no_mask_output=True), 0, keepdims=False)

    return block("Sequence::ReduceElements", inside, seq, name=name)


def reduce_sum(seq: Tensor, name: str = "") -> Function:
    """The sum of the frames of each sequence."""
    return _reduce("Sum", 0, seq, name)


def reduce_max(seq: Tensor, name: str = "") -> Function:
    """The elementwise maximum of the frames of each sequence."""
    return _reduce("Max", -math.inf, seq, name)


def softmax(seq: Tensor, name: str = "") -> Function:
    """The softmax over the frames of each sequence."""

    def inside(x: Variable) -> Function:
        powers = exp(x - broadcast_as(reduce_max(x), x))
        return powers / broadcast_as(reduce_sum(powers), x)

    return block("Sequence::Softmax", inside, seq, name=name)
