"""Tells a model's predictions from the losses, metrics and labels that were saved with them."""

from __future__ import annotations

from dataclasses import dataclass

from cntk2onnx.graph.index import GraphIndex
from cntk2onnx.graph.model import Function, Kind, Tag, Variable
from cntk2onnx.translate.steps import Step, Steps

# Names of primitives, of the blocks that CNTK wraps its criteria in, and of legacy nodes.
_CRITERIA = frozenset(
    {
        "BinaryCrossEntropy",
        "ClassBasedCrossEntropyWithSoftmax",
        "ClassificationError",
        "CRF",
        "CrossEntropy",
        "CrossEntropyWithSoftmax",
        "DummyCriterion",
        "EditDistanceError",
        "ForwardBackward",
        "LambdaRank",
        "LatticeSequenceWithSoftmax",
        "Logistic",
        "NCE",
        "NDCG",
        "NoiseContrastiveEstimation",
        "SequenceWithSoftmax",
        "SquaredError",
        "WeightedBinaryCrossEntropy",
    }
)
_TRAINER_TOTALS = ("aggregateLoss", "aggregateEvalMetric")


@dataclass(frozen=True)
class Roles:
    predictions: list[Variable]
    criteria: list[Variable]
    """The model's outputs that are losses or metrics."""
    labels: list[Variable]
    """The inputs that only criteria need."""


def find_roles(root: Function, index: GraphIndex | None = None) -> Roles:
    index = index or GraphIndex(root)
    outputs = list(dict.fromkeys(root.outputs))
    steps = Steps(index, outputs)
    inputs = [x for x in steps.leaves if x.kind in (Kind.INPUT, Kind.PLACEHOLDER)]
    weighted = steps.downstream(
        x for x in steps.leaves if x.value is not None and (x.kind == Kind.PARAMETER or x.value.size > 1)
    )
    fed = steps.downstream(inputs)

    scoring = [step for step in steps.values() if _is_criterion(index, step)]
    scores = {x for step in scoring for x in step.function.outputs}
    totals = [
        index.resolve(x) for x in outputs if x.name in _TRAINER_TOTALS and x.owner and x.owner.op == "ReduceElements"
    ]
    tagged = [
        index.resolve(x) for x in outputs if x.tags & {Tag.CRITERION, Tag.EVALUATION} and Tag.OUTPUT not in x.tags
    ]

    # A label is an input that is scored against, and that neither meets a weight nor feeds what is scored.
    losses = steps.producers(x for step in steps.producers(totals) for x in step.inputs)
    before_losses = steps.upstream(x for step in losses for x in step.inputs)
    modelled = [x for step in scoring for x in step.inputs if x in weighted and x not in scores]
    modelled += [x for x in map(index.resolve, outputs) if x in before_losses and x in weighted and x not in scores]
    modelled += [index.resolve(x) for x in outputs if Tag.OUTPUT in x.tags and index.resolve(x) not in scores]
    for step in steps.values():
        if any(x in weighted and x not in fed for x in step.inputs) and step.function.outputs[0] not in scores:
            modelled += step.inputs
    judged, features = steps.upstream([*scores, *totals, *tagged]), steps.upstream(modelled)
    labels = [x for x in inputs if x in judged and x not in features]

    judging = steps.downstream([*scores, *totals, *tagged, *labels])
    predictions = [x for x in outputs if index.resolve(x) not in judging]
    if not predictions:
        edge = [x for step in steps.values() if step.function.outputs[0] in judging for x in step.inputs]
        behind = list(dict.fromkeys(x for x in edge if x not in judging and x in weighted and x in fed))
        # Of z and log(softmax(z)), both scored, z is the prediction.
        derived = steps.downstream(
            y for step in steps.values() if set(step.inputs) & set(behind) for y in step.function.outputs
        )
        predictions = [index.outermost(x) for x in [x for x in behind if x not in derived] or behind]
    if not predictions:
        return Roles(outputs, [], [])
    needed = steps.upstream(map(index.resolve, predictions))
    return Roles(predictions, [x for x in outputs if x not in predictions], [x for x in inputs if x not in needed])


def _is_criterion(index: GraphIndex, step: Step) -> bool:
    blocks = (function.block for function in index.blocks_around(step.function))
    return step.op in _CRITERIA or any(block is not None and block.op_name in _CRITERIA for block in blocks)
