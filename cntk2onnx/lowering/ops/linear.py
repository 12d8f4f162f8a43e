"""Matrix products and cosines."""

from __future__ import annotations

import numpy as np

from cntk2onnx import core
from cntk2onnx.core import Node, Shape
from cntk2onnx.core.node import computed_as
from cntk2onnx.errors import GraphError
from cntk2onnx.lowering.ops.context import Call
from cntk2onnx.lowering.ops.operand import Level, Operand, align, broadcast_together
from cntk2onnx.lowering.ops.registry import cntk_op

_SUMS_OVER_SEQUENCE = -2


def _summed_axes(weight: Shape, x: Shape, output_rank: int) -> int:
    """How many trailing axes of `x` the product sums over."""
    summed = weight[: len(weight) - output_rank]
    if 0 <= output_rank <= len(weight):
        if len(summed) <= len(x) and all(map(core.may_equal, summed, x[len(x) - len(summed) :])):
            return len(summed)
        # TimesNode lets an old model's matrix stand for several axes, flattened.
        for count in range(len(x) + 1):
            if summed == (core.size(x[len(x) - count :]),):
                return count
    raise GraphError(f"cannot multiply {core.describe(x)} by {core.describe(weight)} with output rank {output_rank}")


def product(x: Operand, weight: Operand, output_rank: int = 1) -> Operand:
    """Sums over the leading axes of `weight` and the trailing axes of `x`."""
    kept = x.shape[: x.rank - _summed_axes(weight.shape, x.shape, output_rank)]
    summed, made = weight.shape[: weight.rank - output_rank], weight.shape[weight.rank - output_rank :]
    rows, inner, columns = core.size(kept), core.size(summed), core.size(made)
    shared = weight.level == Level.STATIC
    x, weight = align(x.reshape((rows, inner)), weight.reshape((inner, columns)))
    if inner == 1:
        value = x.value * weight.value
    elif shared:
        value = core.matmul(x.flatten().value if rows == 1 else x.value, core.squeeze(weight.value, 0))
    elif rows == 1 and columns == 1:
        value = core.reduce_sum(x.flatten().value * weight.flatten().value, -1)
    else:
        value = core.matmul(x.value, weight.value)
    return x.with_value(value).reshape((*kept, *made))


def _guess_times(call: Call, weight: Operand | None, x: Operand | None) -> Operand | None:
    if weight is None:
        return None
    return Operand.static(core.full(weight.shape[weight.rank - call["outputRank"] :], 0, weight.dtype))


@cntk_op("Times", guess=_guess_times)
def times(call: Call, weight: Operand, x: Operand) -> Operand:
    """A tensor product, which is a gather for sparse data. It can also sum over the sequence."""
    result = product(x, weight, call["outputRank"])
    if call.get("inferInputRankToMap") != _SUMS_OVER_SEQUENCE:
        return result
    return Operand.of(core.sum_frames(result.all_rows(), result.sequences.lengths), result.sequences.per_sequence)


def _transposed(weight: Operand) -> Operand:
    if weight.rank > 2:
        raise GraphError(f"only a vector or a matrix can be transposed, not {core.describe(weight.shape)}")
    return weight.with_rank(2).map(core.swap_last)


@cntk_op("TransposeTimes", guess=lambda call, weight, x: _guess_times(call, weight and _transposed(weight), x))
def transpose_times(call: Call, weight: Operand, x: Operand) -> Operand:
    """The product with a transposed matrix or vector."""
    return product(x, _transposed(weight), call["outputRank"])


def unit_length(x: Node) -> Node:
    """Along the last axis. A zero vector stays zero."""
    square = core.reduce_sum(x * x, -1)
    # Keeping zero out of the root keeps its infinite slope out of the gradient.
    return x * (core.sign(square) / core.sqrt(core.maximum(square, float(np.finfo(computed_as(x.dtype)).tiny))))


@cntk_op("CosDistance")
def cosine_distance(call: Call, a: Operand, b: Operand) -> Operand:
    """The cosine of the angle between two samples, and 0 if either is zero."""
    a, b = (x.flatten() for x in broadcast_together(a, b))
    return a.with_value(core.squeeze(core.reduce_sum(unit_length(a.value) * unit_length(b.value), -1), -1))
