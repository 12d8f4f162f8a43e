"""Reductions, criteria and sampling."""

from __future__ import annotations

import math

from cntk2onnx.formats.legacy.mapping.builder import Builder, Shape, Tensor, rule
from cntk2onnx.graph.axis import BATCH_AXIS, AxisKind, GraphAxis

_V2_NAMES = {"NDCG1Eval": "NDCG", "SquareError": "SquaredError"}
_WHOLE_AXES = {
    0: GraphAxis(AxisKind.ALL_STATIC),
    -1: GraphAxis(AxisKind.ALL),
    -2: GraphAxis(AxisKind.OPERAND_SEQUENCE),
    -3: BATCH_AXIS,
}


def _reduce(b: Builder, x: Tensor, operation: str, axes: Shape, keep: bool) -> Tensor:
    static_axes = [axis for axis in axes if axis not in _WHOLE_AXES]
    if static_axes or not axes:
        x = b.with_axes(x, *static_axes)
    reduced = range(1, x.rank + 1) if {0, -1} & set(axes) else static_axes
    sizes = [(size, x.rank - index in reduced) for index, size in enumerate(x.shape)]
    return b.apply(
        "ReduceElements",
        [x],
        tuple(1 if gone else size for size, gone in sizes if keep or not gone),
        static=bool({-1, -3} & set(axes)),
        axisVec=[_WHOLE_AXES.get(axis) or GraphAxis.static(-axis) for axis in axes],
        reductionOpName=operation,
        reductionKeepDimensions=keep,
    )


@rule("ReduceElements")
def _reduce_elements(b: Builder, x: Tensor) -> Tensor:
    axes, operation, keep = b.settings["axes"], b.settings["operation"], b.settings["keep"]
    keep = not {0, -1} & set(axes) if keep is None else keep
    return _reduce(b, x, "Sum" if operation == "Plus" else operation, axes, keep)


@rule("SumColumnElements")
def _sum_column(b: Builder, x: Tensor) -> Tensor:
    return _reduce(b, b.flatten(x) if x.dynamic and not x.is_column else x, "Sum", (1,), keep=True)


@rule("SumElements")
def _sum_elements(b: Builder, x: Tensor) -> Tensor:
    return b.total(x)


@rule("MatrixL1Reg")
def _l1_norm(b: Builder, x: Tensor) -> Tensor:
    return b.total(b.elementwise("Abs", x))


@rule("MatrixL2Reg")
def _l2_norm(b: Builder, x: Tensor) -> Tensor:
    return b.elementwise("Sqrt", b.total(b.elementwise("ElementTimes", x, x)))


@rule("CrossEntropy")
def _cross_entropy(b: Builder, labels: Tensor, probabilities: Tensor) -> Tensor:
    terms = b.elementwise("ElementTimes", b.column_like(labels, probabilities), b.elementwise("Log", probabilities))
    return b.elementwise("Negate", b.total(terms))


@rule("CrossEntropyWithSoftmax", "ClassificationError", "Logistic", "LambdaRank", "NDCG1Eval")
def _criterion(b: Builder, labels: Tensor, prediction: Tensor, extra: Tensor | None = None) -> Tensor:
    inputs = [prediction, b.column_like(labels, prediction), *([extra] if extra else [])]
    return b.apply(_V2_NAMES.get(b.node.type, b.node.type), inputs, (), static=True)


@rule("SquareError", "EditDistanceError", "ForwardBackward")
def _comparison(b: Builder, left: Tensor, right: Tensor) -> Tensor:
    inputs = [b.column_like(left, right), right]
    return b.apply(_V2_NAMES.get(b.node.type, b.node.type), inputs, (), static=True, **b.settings)


@rule("GMMLogLikelihood")
def _gaussian_mixture(b: Builder, scores: Tensor, means: Tensor, log_deviations: Tensor, x: Tensor) -> Tensor:
    """CNTK normalises each Gaussian as if it had as many dimensions as the mixture has components."""
    components = scores.size
    log_deviations = b.flatten(log_deviations)
    offsets = b.elementwise("Minus", b.flatten(x), b.reshape(means, (components, x.size)))
    distances = _reduce(b, b.elementwise("ElementTimes", offsets, offsets), "Sum", (1,), keep=False)
    precisions = b.elementwise("Exp", b.elementwise("ElementTimes", log_deviations, b.constant(-2)))
    exponents = b.elementwise("ElementTimes", distances, b.elementwise("ElementTimes", precisions, b.constant(0.5)))
    log_widths = b.elementwise("Plus", log_deviations, b.constant(math.log(math.tau) / 2))
    costs = b.elementwise("Plus", exponents, b.elementwise("ElementTimes", log_widths, b.constant(components)))
    log_priors = b.elementwise("LogSoftmax", b.flatten(scores))
    return _reduce(b, b.elementwise("Minus", log_priors, costs), "LogSum", (1,), keep=True)


@rule("RandomSample", "RandomSampleInclusionFrequency")
def _random_sample(b: Builder, weights: Tensor) -> Tensor:
    shape = (b.settings["numSamples"], weights.size) if b.node.type == "RandomSample" else weights.shape
    return b.apply(b.node.type, [weights], shape, **b.settings)


@rule("CRF", "ClassBasedCrossEntropyWithSoftmax", "DummyCriterion", "LatticeSequenceWithSoftmax")
@rule("NCEBasedCrossEntropyWithSoftmax", "SequenceWithSoftmax")
def _training_criterion(b: Builder, *inputs: Tensor) -> Tensor:
    """No op translates these, which matters only to whoever asks for the criterion itself."""
    return b.apply(b.node.type, inputs, (), static=True)
