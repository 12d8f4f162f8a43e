"""Evaluation metrics, under the names of `cntk.metrics`."""

from __future__ import annotations

from collections.abc import Sequence

from cntk import ops
from cntk._building.function import Function
from cntk._building.primitives import Tensor, alike, block, primitive, scores_and_labels
from cntk.axis import AxisLike, plain_axis
from cntk.ops.reductions import reduce_axis
from cntk.variables import Variable
from cntk2onnx.errors import GraphError

__all__ = ["classification_error", "edit_distance_error", "ndcg_at_1"]


def classification_error(
    output_vector: Tensor, target_vector: Tensor, axis: AxisLike = -1, topN: int = 1, name: str = ""
) -> Function:
    """1 for each sample whose highest score is not at its label. With `topN` above 1, the misses of the batch."""
    is_last = plain_axis(axis) == plain_axis(-1)
    inputs = scores_and_labels("ClassificationError", output_vector, target_vector, is_last and topN == 1)
    if topN < 1 or (topN > 1 and not is_last):
        raise GraphError(f"ClassificationError: topN is 1, or along the last axis more, but not {topN}")
    if topN > 1:
        return primitive("ClassificationError", *inputs, topN, name=name)

    def inside(z: Variable, y: Variable) -> Function:
        if is_last:
            return 1 - ops.times_transpose(ops.hardmax(z), y)
        misses = reduce_axis("Sum", ops.not_equal(y, ops.equal(z, reduce_axis("Max", z, axis))), axis)
        return reduce_axis("Mean", ops.greater_equal(misses, 1), None)

    return block("ClassificationError", inside, *inputs, name=name)


def edit_distance_error(
    input_a: Tensor,
    input_b: Tensor,
    subPen: float = 1,
    delPen: float = 1,
    insPen: float = 1,
    squashInputs: bool = False,
    tokensToIgnore: Sequence[int] = (),
    name: str = "",
) -> Function:
    """The edit distance of the batch, between the tokens with the highest scores in two sequences."""
    attributes = {
        "SubstitutionPenalty": float(subPen),
        "DeletionPenalty": float(delPen),
        "InsertionPenalty": float(insPen),
        "SquashInputs": bool(squashInputs),
        "TokensToIgnore": list(tokensToIgnore),
    }
    return primitive("EditDistanceError", *alike(input_a, input_b), name=name, attributes=attributes)


def ndcg_at_1(output: Tensor, gain: Tensor, group: Tensor, name: str = "") -> Function:
    """The gain of each query's first result over the best possible, in percent, scaled to the batch."""
    return primitive("NDCG", *alike(output, gain, group), name=name)
