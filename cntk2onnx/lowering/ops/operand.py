"""A CNTK variable during translation: a core value, and the dynamic axes that its rows stand for."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from cntk2onnx import core
from cntk2onnx.core import Dim, DType, Node, Shape
from cntk2onnx.errors import GraphError
from cntk2onnx.graph.axis import AxisKind, GraphAxis
from cntk2onnx.lowering.ops.layout import Layout, SequenceLayout


class AxesDiffer(GraphError):
    """An op got frames on several sequence axes, where it needs one."""

    def __init__(self, message: str, axes: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.axes = axes


class Level(enum.IntEnum):
    """How many rows are stored. A value stays narrower than its layout until it meets a wider one."""

    STATIC = 0
    SAMPLE = 1
    """A row for each sample or sequence of the batch."""
    FRAME = 2


def level_of(layout: Layout | None) -> Level:
    return Level.STATIC if layout is None else Level.FRAME if isinstance(layout, SequenceLayout) else Level.SAMPLE


@dataclass(frozen=True)
class Operand:
    value: Node
    """[rows, *shape]. A static value has one row, so that an op is written once for all layouts."""
    layout: Layout | None
    level: Level

    @staticmethod
    def of(value: Node, layout: Layout | None) -> Operand:
        """From a value with all the rows of `layout`."""
        return Operand(value, layout, level_of(layout))

    @staticmethod
    def static(value: Node) -> Operand:
        """From a value without the axis of rows."""
        return Operand.of(core.unsqueeze(value, 0), None)

    @property
    def shape(self) -> Shape:
        return self.value.shape[1:]

    @property
    def rank(self) -> int:
        return self.value.rank - 1

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def sequences(self) -> SequenceLayout:
        if not isinstance(self.layout, SequenceLayout):
            raise GraphError("the operand has no sequence axis")
        return self.layout

    def all_rows(self) -> Node:
        """The value with every row of its layout, for an op that counts or combines rows."""
        if self.layout is None or self.level == level_of(self.layout):
            return self.value
        if self.level == Level.STATIC:
            return core.broadcast(self.value, (self.layout.rows, *self.shape))
        return self.sequences.spread(self.value)

    def only_row(self) -> Node:
        """The value without the axis of rows, for an operand such as a kernel that cannot vary."""
        if self.level != Level.STATIC:
            raise GraphError("an operand that must be the same for all samples has dynamic axes")
        return core.squeeze(self.value, 0)

    def count(self) -> int:
        """For an operand that stands for a setting of its op."""
        array = self.value.array
        if array is None or array.size != 1 or not 0 <= array.item() < 2**31:
            raise GraphError("an operand that must be a constant count is not one")
        return int(array.item())

    def with_value(self, value: Node) -> Operand:
        return replace(self, value=value)

    def map(self, function: Callable[[Node], Node]) -> Operand:
        return self.with_value(function(self.value))

    def reshape(self, shape: Sequence[Dim]) -> Operand:
        return self.with_value(core.reshape(self.value, (self.value.shape[0], *shape)))

    def flatten(self) -> Operand:
        return self.reshape([core.size(self.shape)])

    def vectors(self) -> Operand:
        """What CNTK's matrix ops see as columns along the last axis: whole samples, or the rows of a static value."""
        return self.with_rank(1) if self.layout is None else self.flatten()

    def with_rank(self, rank: int) -> Operand:
        """CNTK treats the missing leading axes of a sample as having size 1."""
        return self.reshape((1,) * (rank - self.rank) + self.shape)


def position(axis: GraphAxis, rank: int) -> int:
    """Where a static axis lies in a sample of this rank. It is negative for a new axis before the first."""
    if axis.kind == AxisKind.NEW_LEADING:
        return -1
    if axis.kind != AxisKind.STATIC:
        raise GraphError(f"a static axis is needed, not the {axis.kind.value} axis")
    if axis.index >= rank or axis.index < -core.MAX_RANK:
        raise GraphError(f"axis {axis.index} does not exist in a sample of rank {rank}")
    return axis.index if axis.index >= 0 else rank + axis.index


def align(*operands: Operand) -> list[Operand]:
    """The operands on one layout and level. Static values keep their single row, which broadcasts."""
    # Operands on one axis can have separate lengths, which must then be checked against each other. That check needs
    # all frames, so it goes on the operands from outside a loop, and the one inside gives the layout.
    layout = max(operands, key=lambda x: (level_of(x.layout), x.value.in_loop)).layout
    axes = list(dict.fromkeys(x.layout.axis for x in operands if isinstance(x.layout, SequenceLayout)))
    if len(axes) > 1:
        raise AxesDiffer(f"its operands lie on different sequence axes, {axes[0]!r} and {axes[1]!r}", axes)
    level = max(x.level for x in operands)
    return [Operand(_rows_for(x, layout, level), layout, level) for x in operands]


def _rows_for(x: Operand, layout: Layout | None, level: Level) -> Node:
    if layout is None or x.level == Level.STATIC:
        return x.value
    if x.level == Level.FRAME:
        assert isinstance(layout, SequenceLayout)
        return same_frames(x, layout)
    value = core.reshape(x.value, (layout.batch, *x.shape))
    return layout.spread(value) if isinstance(layout, SequenceLayout) and level == Level.FRAME else value


def same_frames(x: Operand, layout: SequenceLayout) -> Node:
    """The frames of `x`, which must turn out to have the lengths of `layout`."""
    if x.sequences.lengths is layout.lengths:
        return x.all_rows()
    agree = core.all_true(core.equal(x.sequences.lengths, layout.lengths))
    checked = core.require(x.all_rows(), agree, f"the sequences on the axis {layout.axis} differ in length")
    return core.reshape(checked, (layout.frames, *x.shape))


def broadcast_together(*operands: Operand) -> list[Operand]:
    """`align`, with samples of equal rank."""
    rank = max(x.rank for x in operands)
    try:
        core.broadcast_shapes(*(x.shape for x in operands))
    except GraphError:
        raise GraphError(f"shapes {' and '.join(core.describe(x.shape) for x in operands)} do not match") from None
    return align(*(x.with_rank(rank) for x in operands))


def elementwise(function: Callable[..., Node], *operands: Operand) -> Operand:
    aligned = broadcast_together(*operands)
    return aligned[0].with_value(function(*(x.value for x in aligned)))


def full_rows(*operands: Operand) -> tuple[Layout | None, list[Node]]:
    """The common layout, and each value with all of its rows."""
    aligned = align(*operands)
    layout = aligned[0].layout
    levels = [Level.STATIC if x.level == Level.STATIC else aligned[0].level for x in operands]
    return layout, [Operand(x.value, layout, level).all_rows() for x, level in zip(aligned, levels, strict=True)]
