"""Reductions over static axes, the sequence, the batch or everything, and the softmax family."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

from cntk2onnx import core
from cntk2onnx.core import Node
from cntk2onnx.errors import GraphError, UnsupportedError
from cntk2onnx.graph.axis import AxisKind
from cntk2onnx.lowering.ops.context import Call
from cntk2onnx.lowering.ops.layout import Layout
from cntk2onnx.lowering.ops.operand import Operand, position
from cntk2onnx.lowering.ops.registry import cntk_op
from cntk2onnx.lowering.ops.streams import so_far


def _index_of(find: Callable[[Node, int], Node]) -> Callable[[Node, Sequence[int]], Node]:
    def reduce(x: Node, axes: Sequence[int]) -> Node:
        kept = [axis for axis in range(x.rank) if axis not in axes]
        flat = core.reshape(
            core.transpose(x, [*kept, *axes]), [*(x.shape[a] for a in kept), core.size(x.shape[a] for a in axes)]
        )
        found = find(x, axes[0]) if len(axes) == 1 else find(flat, -1)
        return core.reshape(core.cast(found, x.dtype), [1 if a in axes else n for a, n in enumerate(x.shape)])

    return reduce


_REDUCTIONS: dict[str, tuple[Callable[[Node, Sequence[int]], Node], float]] = {
    # Each with the padding that does not change its result.
    "Sum": (core.reduce_sum, 0),
    "Plus": (core.reduce_sum, 0),
    "Mean": (core.reduce_mean, 0),
    "Max": (core.reduce_max, -math.inf),
    "Min": (core.reduce_min, math.inf),
    "Prod": (core.reduce_prod, 1),
    "LogSum": (core.reduce_log_sum_exp, -math.inf),
    "Argmax": (_index_of(core.argmax), -math.inf),
    "Argmin": (_index_of(core.argmin), math.inf),
}
_RUNNING: dict[str, Callable[[Node, Node], Node]] = {"Sum": operator.add, "Max": core.maximum}
"""The reductions over a sequence that a stream continues from chunk to chunk."""


@cntk_op("ReduceElements")
def reduce_elements(call: Call, x: Operand) -> Operand:
    """Sum, mean, max, min, product, log-sum-exp, argmax or argmin. Each tied extreme gets the whole gradient."""
    name = call["reductionOpName"]
    if name not in _REDUCTIONS:
        raise UnsupportedError(f"the reduction {name!r} is unknown")
    reduce, neutral = _REDUCTIONS[name]
    named = call["axisVec"] if "axisVec" in call else [call["axis"]]
    kinds = {axis.kind for axis in named}
    if kinds & {AxisKind.ALL, AxisKind.ALL_STATIC}:
        axes = list(range(1, x.value.rank))
    else:
        places = {position(axis, x.rank) for axis in named if axis.kind in (AxisKind.STATIC, AxisKind.NEW_LEADING)}
        axes = sorted(place + 1 for place in places if place >= 0)

    if AxisKind.ALL in kinds or AxisKind.BATCH in kinds:
        if AxisKind.ALL not in kinds and type(x.layout) is not Layout:
            raise GraphError("only a value with a batch axis and no sequence axis can be reduced over the batch")
        call.context.mixes_batch |= x.layout is not None
        result = Operand.of(reduce(x.all_rows(), [0, *axes]), None)
    elif kinds & {AxisKind.SEQUENCE, AxisKind.OPERAND_SEQUENCE}:
        layout = x.sequences
        value = core.squeeze(reduce(layout.unpack(x.all_rows(), neutral), [1, *(axis + 1 for axis in axes)]), 1)
        if name == "Mean":
            lengths = core.reshape(layout.lengths, (layout.batch,) + (1,) * x.rank)
            value = value * (core.cast(layout.longest, x.dtype) / core.cast(lengths, x.dtype))
        if call.streams and name in _RUNNING:
            value = so_far(call, value, neutral, _RUNNING[name])
        result = Operand.of(value, layout.per_sequence)
    else:
        result = x.map(lambda value: reduce(value, axes))
    if call.get("reductionKeepDimensions", True):
        return result
    return result.reshape([n for axis, n in enumerate(result.shape, 1) if axis not in axes])


@cntk_op("SumAll")
def sum_all(call: Call, x: Operand) -> Operand:
    """The sum of every cell of every sample."""
    call.context.mixes_batch |= x.layout is not None
    return Operand.static(core.sum_all(x.all_rows()))


@cntk_op("Softmax", broadcasts=True)
def softmax(call: Call, x: Operand) -> Operand:
    """Normalises over the whole sample, whatever its rank, or over the last axis of a static value."""
    return x.vectors().map(core.softmax).reshape(x.shape)


@cntk_op("LogSoftmax", broadcasts=True)
def log_softmax(call: Call, x: Operand) -> Operand:
    """The logarithm of the softmax over the whole sample."""
    return x.vectors().map(core.log_softmax).reshape(x.shape)


@cntk_op("Hardmax", broadcasts=True)
def hardmax(call: Call, x: Operand) -> Operand:
    """Marks the first maximum of the whole sample. It passes no gradient."""
    return x.vectors().map(core.hardmax).reshape(x.shape)
