"""Ops that move an axis between the sample and the batch."""

from __future__ import annotations

from cntk2onnx import core
from cntk2onnx.core import Shape
from cntk2onnx.errors import GraphError
from cntk2onnx.lowering.ops.context import Call
from cntk2onnx.lowering.ops.layout import Layout
from cntk2onnx.lowering.ops.operand import Operand
from cntk2onnx.lowering.ops.registry import cntk_op
from cntk2onnx.lowering.ops.shape import reshape


@cntk_op("ToBatch")
def to_batch(call: Call, x: Operand) -> Operand:
    """Makes the first axis of a static value the batch axis."""
    if x.layout is not None or x.rank == 0:
        raise GraphError("the operand must have a static axis and no dynamic ones")
    # Equal stored rows, such as the state of a Keras layer that was reset, treat each place in the batch alike.
    rows = x.only_row().array
    call.context.mixes_batch |= rows is None or bool((rows != rows[:1]).any())
    return Operand.of(x.only_row(), Layout(x.shape[0]))


@cntk_op("UnpackBatch")
def unpack_batch(call: Call, x: Operand) -> Operand:
    """Makes the batch axis the first static axis."""
    _batch_of(x)
    call.context.mixes_batch = True
    return Operand.static(x.all_rows())


def _batch_of(x: Operand) -> core.Dim:
    if type(x.layout) is not Layout:
        raise GraphError("the operand must have a batch axis and no sequence axis")
    return x.layout.batch


def reshape_with_batch(call: Call, x: Operand) -> Operand:
    """UnpackBatch, Reshape and ToBatch in one, with the attributes of the Reshape."""
    _batch_of(x)
    reshaped = reshape(call, Operand.static(x.all_rows()))
    if reshaped.rank and isinstance(reshaped.shape[0], core.Node) and _is_fixed((*x.shape, *reshaped.shape[1:])):
        return regroup(call, x, reshaped.shape[1:])
    return to_batch(call, reshaped)


def _is_fixed(shape: Shape) -> bool:
    return all(isinstance(n, int) and n > 0 for n in shape)


def rows_per_sample(call: Call, x: Operand) -> int:
    return call.context.folded.get(_batch_of(x), (None, 1))[1]


def regroup(call: Call, x: Operand, shape: Shape) -> Operand:
    """The same cells in rows of this shape. Samples stay independent as long as each fills whole rows."""
    old, new, batch = core.size(x.shape), core.size(shape), _batch_of(x)
    if not isinstance(old, int) or not isinstance(new, int) or not new:
        raise GraphError(f"cannot reshape {core.describe(x.shape)} to {core.describe(shape)} across the batch")
    samples, count = call.context.folded.get(batch, (batch, 1))
    count, rest = divmod(count * old, new)
    if rest:
        call.context.mixes_batch, rows = True, batch * old // new
    else:
        rows = samples if count == 1 else samples * count
        call.context.folded[rows] = samples, count
    return Operand.of(core.reshape(x.all_rows(), (rows, *shape)), Layout(rows))
