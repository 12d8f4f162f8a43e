"""The two nodes of legacy models that no arrangement of v2 ops can stand for."""

from __future__ import annotations

from cntk2onnx import core
from cntk2onnx.errors import GraphError
from cntk2onnx.lowering.ops.context import Call
from cntk2onnx.lowering.ops.layout import SequenceLayout
from cntk2onnx.lowering.ops.operand import Operand
from cntk2onnx.lowering.ops.registry import cntk_op


@cntk_op("TimeReverse", along_sequence=True)
def time_reverse(call: Call, x: Operand) -> Operand:
    """Each sequence backwards. Only legacy models have it."""
    layout = x.sequences
    rows = layout.spread(layout.starts + layout.lengths - 1) - layout.positions
    return Operand.of(core.take(x.all_rows(), rows), layout)


@cntk_op("LegacyReshape", along_sequence=True)
def legacy_reshape(call: Call, x: Operand) -> Operand:
    """Joins neighbouring frames into larger samples, or splits each into several. Only legacy models have it."""
    layout, shape = x.sequences, call["newShape"]
    old, new = core.size(x.shape), core.size(shape)
    if not isinstance(old, int):
        raise GraphError(f"the shape {core.describe(x.shape)} must be fixed")
    cells = layout.lengths * old
    whole = core.all_true(core.equal(core.modulo(cells, new), 0))
    lengths = core.require(cells // new, whole, f"each sequence must fill whole frames of {new} values")
    result = SequenceLayout.of(f"{layout.axis}_in_frames_of_{new}", lengths)
    return Operand.of(core.reshape(x.all_rows(), (result.frames, *shape)), result)
