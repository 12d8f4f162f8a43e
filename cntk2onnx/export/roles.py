"""Tells a model's predictions from the losses, metrics and labels that were saved with them.

Keeping a loss costs the user an option, whereas dropping a prediction loses their model. So what is in doubt stays.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

from cntk2onnx.export.comparisons import Comparison, Dataflow, find_comparisons
from cntk2onnx.graph.axis import AxisKind
from cntk2onnx.graph.index import GraphIndex
from cntk2onnx.graph.model import GraphFunction, GraphVariable, Tag
from cntk2onnx.lowering.steps import Steps

_TRAINER_TOTALS = ("aggregateLoss", "aggregateEvalMetric")
_CRITERION_NAME = re.compile(r"(?i:loss|criterion|metric|accuracy)|^(?i:ce|pe|errs?|error|cost|r?mse|mae)$")


@dataclass(frozen=True)
class Roles:
    predictions: list[GraphVariable]
    criteria: list[GraphVariable]
    """The model's outputs that are losses or metrics."""
    labels: list[GraphVariable]
    """The inputs that only criteria need."""


def find_roles(root: GraphFunction, index: GraphIndex | None = None) -> Roles:
    index = index or GraphIndex(root)
    outputs = {x: index.resolve(x) for x in root.outputs}
    flow = Dataflow(index, Steps(index, outputs))
    comparisons = find_comparisons(index, flow)
    declared = _declared(flow, outputs)
    judged = flow.steps.upstream([*declared, *_suspected(flow, outputs, comparisons)])
    comparisons = [each for each in comparisons if each.certain or judged.intersection(each.results)]

    scored = flow.steps.downstream(x for each in comparisons for x in each.results)
    modelling = flow.features | flow.steps.upstream(x for each in comparisons for x in each.predictions)
    labelled = flow.steps.downstream(x for each in comparisons for x in each.targets if x not in modelling)
    predictions = [
        x
        for x, value in outputs.items()
        if value not in scored
        and value not in declared
        and (value not in labelled or (Tag.OUTPUT in x.tags and value in flow.learned))
    ]
    if not predictions:
        behind = [x for each in comparisons for x in each.predictions if x not in scored]
        predictions = [index.outermost(x) for x in _sources(flow, behind or _meeting_labels(flow))]
    # Where nothing can be told from the loss, the loss itself is the best there is.
    predictions = predictions or [x for x in outputs if x.name not in _TRAINER_TOTALS] or list(outputs)
    kept, needed = set(predictions), flow.steps.upstream(map(index.resolve, predictions))
    return Roles(predictions, [x for x in outputs if x not in kept], [x for x in flow.inputs if x not in needed])


def _declared(flow: Dataflow, outputs: dict[GraphVariable, GraphVariable]) -> set[GraphVariable]:
    """The outputs that a legacy file lists as criteria, or that a Trainer added to the model's."""
    declared = set()
    places = {value: place for place, value in reversed(list(enumerate(outputs.values())))}
    labelled = flow.steps.downstream(x for x in flow.inputs if x not in flow.features)
    for x, value in outputs.items():
        if x.tags & {Tag.CRITERION, Tag.EVALUATION} and Tag.OUTPUT not in x.tags:
            declared.add(value)
        if total := flow.made_by(value, "ReduceElements"):
            # A Trainer adds the sum after a loss for each sample, and the samples after a loss that is summed already.
            samples_follow = places.get(total.inputs[0], -1) > places[value] and value in labelled
            if x.name in _TRAINER_TOTALS or (samples_follow and _sums_batch(flow, value)):
                declared |= {value, total.inputs[0]}
    return declared


def _suspected(
    flow: Dataflow, outputs: dict[GraphVariable, GraphVariable], comparisons: list[Comparison]
) -> list[GraphVariable]:
    """The outputs that are criteria if they compare anything: by their name, or by their place beside a prediction."""
    offered = flow.steps.downstream(y for x in outputs.values() for y in (x, *flow.tail(x)))
    beside = flow.steps.downstream(
        x
        for each in comparisons
        if offered.intersection(each.predictions) and set(each.targets) - flow.features
        for x in each.results
    )
    return [
        value
        for x, value in outputs.items()
        if Tag.OUTPUT not in x.tags
        and (_CRITERION_NAME.search(x.name) or _sums_batch(flow, value) or (not x.name and value in beside))
    ]


def _sums_batch(flow: Dataflow, value: GraphVariable) -> bool:
    step = flow.made_by(value, "ReduceElements")
    axes = step.attributes.get("axisVec", [step.attributes.get("axis")]) if step else ()
    return isinstance(axes, list) and any(
        getattr(axis, "kind", None) in (AxisKind.ALL, AxisKind.BATCH) for axis in axes
    )


def _meeting_labels(flow: Dataflow) -> list[GraphVariable]:
    """For a loss of unknown form: the last values that were computed without the inputs that no layer reads."""
    labelled = flow.steps.downstream(x for x in flow.inputs if x not in flow.features)
    meetings = (
        step for step in flow.steps.values() if any(x in labelled and x not in flow.learned for x in step.inputs)
    )
    return flow.modelled([x for step in meetings for x in step.inputs if x not in labelled])


def _sources(flow: Dataflow, scored: list[GraphVariable]) -> list[GraphVariable]:
    """Of z and softmax(z), both scored, z is the prediction."""
    distinct = dict.fromkeys(scored)
    return [x for x in distinct if not any(source in distinct for source in flow.tail(x))]
