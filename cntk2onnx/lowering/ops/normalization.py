"""Batch normalization."""

from __future__ import annotations

import math

from cntk2onnx import core
from cntk2onnx.core import Node
from cntk2onnx.core.primitives.normalization import Standardize, is_moderate, moments, scale_channels
from cntk2onnx.errors import GraphError
from cntk2onnx.lowering.ops.context import Call
from cntk2onnx.lowering.ops.operand import Operand
from cntk2onnx.lowering.ops.registry import cntk_op


@cntk_op("BatchNormalization", guess=lambda call, x, *_: x, assigns_in_training=(3, 4, 5))
def batch_normalization(call: Call, x: Operand, scale: Operand, bias: Operand, *running: Operand) -> Operand:
    """By the stored mean and variance. In training mode by the batch's, without padding, which update the stored."""
    if len(running) not in (2, 3):
        raise GraphError(f"the number of its inputs must be 5 or 6, not {3 + len(running)}")
    channels = core.size(scale.shape)
    layout = _channel_shape(x, channels, spatial=call["spatial"])
    if any(core.size(p.shape) != channels for p in (bias, *running[:2])):
        raise GraphError("its scale, bias, mean and variance differ in size")
    gamma, beta, mean, variance = (core.reshape(p.only_row(), layout) for p in (scale, bias, *running[:2]))
    if not call.context.training:
        deviation = core.sqrt(variance + call["epsilon"])
        factor = gamma / deviation
        if is_moderate((mean / deviation).array):
            value, shift = x.value, beta - mean * factor
        else:
            value, shift = x.value - mean, beta
        is_image = x.rank > 2 and core.size(layout[2:]) == 1
        return x.with_value(scale_channels(value, factor, shift) if is_image else value * factor + shift)
    if x.value.in_loop:
        raise GraphError("batch statistics are not defined inside a recurrence")

    call.context.mixes_batch = True
    value = x.all_rows()
    axes = tuple(axis for axis, n in enumerate(layout) if n == 1)
    statistics, spread = moments(value, axes)
    batch = core.cast(core.as_node(value.shape[0]), x.dtype)
    count = core.cast(core.as_node(core.size(value.shape[axis] for axis in axes)), x.dtype)
    # A layer that is applied several times, as in a Siamese network or a GAN, updates its statistics each time.
    latest = [
        call.context.assigned.get(uid, stored.only_row())
        for uid, stored in zip(call.input_ids[3:], running, strict=True)
    ]
    mean, variance = (core.reshape(each, layout) for each in latest[:2])
    # Files from before the run count was stored are trained ones, so their statistics are not fresh.
    seen = core.reshape(latest[2], ()) if len(latest) > 2 else core.constant(1, x.dtype)

    weight = _new_weight(call["normalizationTimeConstant"], batch, seen)
    unbiased = spread * (count / core.maximum(count - 1, 1))
    updates = [mean + weight * (statistics - mean), variance + weight * (unbiased - variance), seen + batch]
    if call["normalizationTimeConstant"] == call["blendTimeConstant"] == math.inf:  # Frozen, once it has statistics.
        updates[2] = core.where(core.equal(seen, 0), batch, seen)
    for uid, stored, update in zip(call.input_ids[3:], running, updates, strict=False):
        call.context.assigned[uid] = core.reshape(update, stored.shape)

    if (constant := call["blendTimeConstant"]) <= 0:
        return Operand.of(Standardize(axes, call["epsilon"])(value, gamma, beta), x.layout)
    stored_share = core.masked(1 - batch / (batch + constant), core.greater(seen, 0))
    kept = [core.stop_gradient(update) for update in updates[:2]]
    centre = statistics + stored_share * (kept[0] - statistics)
    inverse = 1 / core.sqrt(spread + call["epsilon"])
    inverse = inverse + stored_share * (1 / core.sqrt(kept[1] + call["epsilon"]) - inverse)
    return Operand.of((value - centre) * (gamma * inverse) + beta, x.layout)


def _channel_shape(x: Operand, channels: core.Dim, *, spatial: bool) -> core.Shape:
    """The shape in which a value for each channel broadcasts against `x.value`."""
    if spatial and x.rank and core.may_equal(x.shape[0], channels):
        return (1, channels) + (1,) * (x.rank - 1)
    if not core.may_equal(core.size(x.shape), channels):
        raise GraphError(f"{channels} scales do not fit the shape {core.describe(x.shape)}")
    return (1, *x.shape)


def _new_weight(time_constant: float, batch: Node, seen: Node) -> Node:
    """The batch's share in the running statistics. A negative time constant asks for their plain average."""
    if time_constant < 0:
        return batch / (batch + seen)
    if time_constant == 0:
        return core.constant(1, batch.dtype)
    # In float32, 1 - exp(-x) would lose most of its digits to a long time constant. The outer minus shows a
    # portable export that the exponential cannot overflow.
    decayed = 1 - core.exp(-(core.cast(batch, core.FLOAT64) / time_constant))
    return core.where(core.equal(seen, 0), 1, core.cast(decayed, batch.dtype))
