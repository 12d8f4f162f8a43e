"""Criteria and metrics that sum over the batch."""

from __future__ import annotations

from cntk2onnx import core
from cntk2onnx.core import Node
from cntk2onnx.core.primitives.surrogate import with_slope
from cntk2onnx.errors import GraphError
from cntk2onnx.lowering.ops.context import Call
from cntk2onnx.lowering.ops.operand import Operand, full_rows
from cntk2onnx.lowering.ops.registry import cntk_op


def matrices(call: Call, *operands: Operand) -> list[Node]:
    """A row for each sample or frame, as criterion nodes see their inputs."""
    if not all(core.may_equal(core.size(x.shape), core.size(operands[0].shape)) for x in operands):
        raise GraphError(f"shapes {' and '.join(core.describe(x.shape) for x in operands)} do not match")
    layout, values = full_rows(*(x.flatten() for x in operands))
    call.context.mixes_batch |= layout is not None
    return values


def summed(value: Node) -> Operand:
    return Operand.static(core.sum_all(value))


@cntk_op("SquaredError")
def squared_error(call: Call, prediction: Operand, target: Operand) -> Operand:
    """The sum of squared differences."""
    a, b = matrices(call, prediction, target)
    return summed((a - b) * (a - b))


@cntk_op("CrossEntropyWithSoftmax")
def cross_entropy_with_softmax(call: Call, scores: Operand, labels: Operand) -> Operand:
    """-sum(labels * log(softmax(scores))). The scores' gradient is softmax - labels, as if the labels summed to 1."""
    z, y = matrices(call, scores, labels)
    log_total = core.reduce_log_sum_exp(z, -1)
    excess = (core.reduce_sum(y, -1) - 1) * core.stop_gradient(log_total)
    return summed(log_total - core.reduce_sum(y * z, -1) + excess)


@cntk_op("Logistic")
def logistic(call: Call, probabilities: Operand, labels: Operand, weights: Operand | None = None) -> Operand:
    """The binary cross entropy. Weights are scaled to a mean of 1 for the value, but not for the gradient."""
    p, y = matrices(call, probabilities, labels)
    y = core.stop_gradient(y)
    losses = -core.guarded_log(y * p + (1 - y) * (1 - p))
    if weights is None:
        return summed(losses)
    w = core.stop_gradient(full_rows(weights.flatten(), probabilities)[1][0])
    total, rows = core.sum_all(losses * w), core.cast(core.as_node(p.shape[0]), p.dtype)
    value = core.stop_gradient(total * core.guarded_reciprocal(core.sum_all(w)) * rows)
    return Operand.static(with_slope(value, total, core.constant(1, p.dtype)))


@cntk_op("ClassificationError")
def classification_error(call: Call, scores: Operand, labels: Operand, top: Operand | None = None) -> Operand:
    """Counts the samples whose label is not among the highest scores."""
    z, y = matrices(call, scores, labels)
    count = 1 if top is None else top.count()
    if count == 0:
        raise GraphError("it must look at one of the highest scores at least")
    best = core.argmax(z, -1) if count == 1 else core.top_indices(z, core.minimum(count, z.shape[-1]))
    return summed(1 - core.reduce_sum(core.cast(core.equal(best, core.argmax(y, -1)), z.dtype), -1))
