"""Tells a model's predictions from the losses, metrics and labels that were saved with them.

Keeping a loss costs the user an option, whereas dropping a prediction loses their model. So what is in doubt stays.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from cntk2onnx.export.comparisons import Comparison, Dataflow, find_comparisons
from cntk2onnx.export.heads import find_heads
from cntk2onnx.export.name_hints import Hint, hint_of, is_called_label
from cntk2onnx.graph.axis import AxisKind
from cntk2onnx.graph.index import GraphIndex
from cntk2onnx.graph.model import GraphFunction, GraphVariable, Tag
from cntk2onnx.lowering.steps import Steps

_TRAINER_TOTALS = ("aggregateLoss", "aggregateEvalMetric")
_THRESHOLDS = ("Greater", "GreaterEqual", "Less", "LessEqual")
# Models also compute these as predictions: a distance to a template, or an autoencoder's anomaly score.
_ALSO_SCORES = ("SquaredError", "BinaryCrossEntropy", "WeightedBinaryCrossEntropy", "Logistic")
_ENOUGH_SIGNS = 3

Outputs = dict[GraphVariable, GraphVariable]
"""Each output of the model, and the primitive's output behind it."""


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
    evidence = _Evidence(flow, outputs, comparisons)

    losses = {value for x, value in outputs.items() if evidence.is_criterion(x, value)}
    losses |= evidence.dependents(losses)
    saved = [x for x, value in outputs.items() if value not in losses]
    heads = find_heads(flow, comparisons, list(losses), [outputs[x] for x in saved]) if losses else []
    predictions = [*saved, *map(index.outermost, heads)]
    # Where no head can be told from the loss, the loss itself is the best there is.
    predictions = predictions or [x for x in outputs if x.name not in _TRAINER_TOTALS] or list(outputs)
    kept, needed = set(predictions), flow.steps.upstream(map(index.resolve, predictions))
    return Roles(predictions, [x for x in outputs if x not in kept], [x for x in flow.inputs if x not in needed])


class _Evidence:
    """What speaks for an output being a criterion. Each set holds all the values computed from some comparisons."""

    def __init__(self, flow: Dataflow, outputs: Outputs, comparisons: list[Comparison]) -> None:
        self._flow, self._outputs = flow, outputs
        self._declared = _declared(flow, outputs)
        downstream = flow.steps.downstream

        def computed_from(chosen: Iterable[Comparison]) -> set[GraphVariable]:
            return downstream(x for each in chosen for x in each.results)

        modelling = flow.features | flow.steps.upstream(x for each in comparisons for x in each.predictions)
        unread = [x for x in flow.inputs if x not in modelling]
        self._called_label = downstream(x for x in unread if is_called_label(x))
        self._meets_called_label = self._called_label & flow.weighted
        self._labelled = downstream(unread)
        self._supervised = [each for each in comparisons if self._has_label(each)]
        self._compared = computed_from(comparisons)
        self._against_label = computed_from(self._supervised)
        self._certain = computed_from(each for each in self._supervised if each.criterion not in ("", "SquaredError"))

        # Three signs that a difference or a log likelihood is a loss: it is CNTK's own op, the prediction that it
        # scores is an output too, and its target is named like a label. A target without a name could as well be a
        # template to measure a distance from, so that counts only together with the second sign.
        offered = downstream(y for x in outputs.values() for y in (x, *flow.tail(x)))
        labels = downstream(filter(is_called_label, flow.inputs))
        labels_or_unnamed = labels | downstream(x for x in flow.inputs if not x.name)
        signs = []
        for each in self._supervised:
            is_offered = not offered.isdisjoint(each.predictions)
            has_label = (labels_or_unnamed if is_offered else labels).issuperset(each.targets)
            signs.append(bool(each.criterion) + is_offered + has_label)
        self._with_signs = {
            needed: computed_from(each for each, count in zip(self._supervised, signs, strict=True) if count >= needed)
            for needed in range(1, _ENOUGH_SIGNS + 1)
        }

    def _has_label(self, comparison: Comparison) -> bool:
        """A decoder also reads its labels, so any cross entropy counts unless the model scores its only input."""
        may_read_labels = comparison.criterion not in ("", *_ALSO_SCORES) and len(self._flow.inputs) > 1
        return any(may_read_labels or x in self._labelled for x in comparison.targets)

    def _is_decision(self, value: GraphVariable) -> bool:
        return bool(self._flow.made_by(value, *_THRESHOLDS)) and value.owner not in self._flow.criterion_of

    def is_criterion(self, output: GraphVariable, value: GraphVariable) -> bool:
        hint = hint_of(output)
        if value in self._declared:
            # An anomaly score can be trained as its own loss.
            return hint != Hint.PREDICTION or value in self._labelled or value in self._against_label
        if hint == Hint.PREDICTION or (self._is_decision(value) and (hint == Hint.NONE or value not in self._labelled)):
            return False
        if value in self._certain or (hint != Hint.NONE and value in self._meets_called_label):
            return True
        if hint == Hint.LOSS or _sums_batch(self._flow, value):
            return value in self._compared
        # A name like `error` is worth two signs. Having none is worth one: people name what they will ask for.
        return value in self._with_signs[_ENOUGH_SIGNS - (2 if hint == Hint.ERROR else not output.name)]

    def dependents(self, criteria: set[GraphVariable]) -> set[GraphVariable]:
        """The outputs that go with `criteria`: their terms before summing, and what else needs their labels."""
        flow = self._flow
        terms = {x for criterion in criteria for x in flow.tail(criterion) if x in self._against_label}
        in_criteria = flow.steps.upstream(criteria)
        used = [each for each in self._supervised if in_criteria.intersection(each.results)]
        targets = (x for each in used for x in each.targets if each.criterion or x in self._called_label)
        need_labels = flow.steps.downstream(x for x in targets if x not in flow.features)
        other_metrics = self._against_label - flow.steps.downstream(x for each in used for x in each.results)
        from_trainer = any(x.name in _TRAINER_TOTALS for x in self._outputs)

        def is_wanted(output: GraphVariable, value: GraphVariable) -> bool:
            """A Trainer or a legacy file lists it as the model's, or it is named so and is not just another metric."""
            is_named = hint_of(output) == Hint.PREDICTION and value not in other_metrics
            return value in flow.weighted and (from_trainer or Tag.OUTPUT in output.tags or is_named)

        return terms | {value for x, value in self._outputs.items() if value in need_labels and not is_wanted(x, value)}


def _declared(flow: Dataflow, outputs: Outputs) -> set[GraphVariable]:
    """The outputs that a legacy file lists as criteria, or that a Trainer added to the model's."""
    declared = set()
    places = {value: place for place, value in reversed(list(enumerate(outputs.values())))}
    labelled = flow.steps.downstream(x for x in flow.inputs if x not in flow.features)
    for x, value in outputs.items():
        if x.tags & {Tag.CRITERION, Tag.EVALUATION} and Tag.OUTPUT not in x.tags:
            declared.add(value)
        if total := flow.made_by(value, "ReduceElements"):
            # A Trainer saves a loss for each sample and then its sum, under a fixed name. If the loss is a sum over
            # the batch already, it saves the loss first and then the values that were summed.
            samples_follow = places.get(total.inputs[0], -1) > places[value] and value in labelled
            if x.name in _TRAINER_TOTALS or (samples_follow and _sums_batch(flow, value)):
                declared |= {value, total.inputs[0]}
    return declared


def _sums_batch(flow: Dataflow, value: GraphVariable) -> bool:
    step = flow.made_by(value, "ReduceElements")
    axes = step.attributes.get("axisVec", [step.attributes.get("axis")]) if step else ()
    return isinstance(axes, list) and any(
        getattr(axis, "kind", None) in (AxisKind.ALL, AxisKind.BATCH) for axis in axes
    )
