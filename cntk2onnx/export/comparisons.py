"""Finds the places where a graph compares what a model computed with given data."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from cntk2onnx.graph.index import GraphIndex
from cntk2onnx.graph.model import GraphFunction, GraphVariable, Kind
from cntk2onnx.lowering.steps import Step, Steps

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
_LAYERS = ("Times", "TransposeTimes", "Convolution", "OptimizedRNNStack", "Gather")
_PRODUCTS = ("ElementTimes", "Times", "TransposeTimes")
_OFFSETS = ("Plus", "Minus", "Negate", "Clip")
_RESCALINGS = ("Log", "Sqrt", "Plus", "Clip")
_LONGEST_TAIL = 16


@dataclass(frozen=True)
class Comparison:
    results: list[GraphVariable]
    predictions: list[GraphVariable]
    targets: list[GraphVariable]
    criterion: str = ""
    """Which of CNTK's criteria it is. Empty for plain arithmetic, which a model may also use for its predictions."""


class Dataflow:
    """What each variable depends on."""

    def __init__(self, index: GraphIndex, steps: Steps) -> None:
        self.steps = steps
        self.inputs = [x for x in steps.leaves if x.kind in (Kind.INPUT, Kind.PLACEHOLDER)]
        self.fed = steps.downstream(self.inputs)
        self.learned = steps.downstream(x for x in steps.leaves if x.kind == Kind.PARAMETER)
        self.weighted = self.learned | steps.downstream(
            x for x in steps.leaves if x.value is not None and x.value.size > 1
        )
        """What depends on weights. Those of a frozen model are constants, so any constant array counts."""
        self.criterion_of = _criterion_blocks(index)
        products = (step for step in steps.values() if step.op in _LAYERS and step.function not in self.criterion_of)
        self.layers = [step for step in products if self._has_weights(step)]
        self.features = steps.upstream(x for step in self.layers for x in step.inputs)
        """What flows into a layer of the model."""
        self.layer_weights = self.features.intersection(steps.leaves) & (self.learned or self.weighted)
        self.readers: dict[GraphVariable, list[Step]] = {}
        for step in steps.values():
            for x in dict.fromkeys(step.inputs):
                self.readers.setdefault(x, []).append(step)
        self._sole_sources = {step: self._sole_source(step) for step in steps.values()}

    def _has_weights(self, step: Step) -> bool:
        return any(x in self.weighted and x not in self.fed for x in step.inputs)

    def adds_bias(self, step: Step) -> bool:
        return step.op == "Plus" and self._has_weights(step)

    def _sole_source(self, step: Step) -> GraphVariable | None:
        sources = self.fed.intersection(step.inputs)
        return sources.pop() if len(sources) == 1 and not self._has_weights(step) else None

    def modelled(self, variables: list[GraphVariable]) -> list[GraphVariable]:
        """Those that a model computed. If some were learned, the rest are data that was only scaled by constants."""
        fed = [x for x in variables if x in self.fed]
        return [x for x in fed if x in self.learned] or [x for x in fed if x in self.weighted]

    def tail(self, variable: GraphVariable, ops: tuple[str, ...] | None = None) -> Iterator[GraphVariable]:
        """The values that `variable` was made from by a short chain of ops without weights, nearest first."""
        for _ in range(_LONGEST_TAIL):
            step = self.steps.producer(variable)
            if step is None or (source := self._sole_sources[step]) is None or (ops and step.op not in ops):
                return
            variable = source
            yield variable

    def before_shared_ops(self, value: GraphVariable, target: GraphVariable) -> GraphVariable:
        """Of log(1 + z) - log(1 + y), z is the prediction: what is done to both sides is part of the loss."""
        for source, target_source in zip(self.tail(value), self.tail(target), strict=False):
            ours, theirs = self.steps.producers([value, target])
            if value.name or ours.op != theirs.op or ours.op not in _RESCALINGS:
                break
            value, target = source, target_source
        return value

    def made_by(self, variable: GraphVariable, *ops: str) -> Step | None:
        step = self.steps.producer(variable)
        return step if step and step.inputs and step.op in ops else None


def _criterion_blocks(index: GraphIndex) -> dict[GraphFunction, GraphFunction]:
    """For each function that is a criterion or lies in one, the outermost such criterion."""
    found: dict[GraphFunction, GraphFunction] = {}
    for function, block in index.enclosing.items():
        if block in found:
            found[function] = found[block]
        elif (function.block.op_name if function.block else function.op) in _CRITERIA:
            found[function] = function
    return found


def find_comparisons(index: GraphIndex, flow: Dataflow) -> list[Comparison]:
    found = []
    for criterion in dict.fromkeys(flow.criterion_of.values()):
        operands, results = ([index.resolve(x) for x in side] for side in (criterion.inputs, criterion.outputs))
        comparison = _between(flow, results, operands, criterion.block.op_name if criterion.block else criterion.op)
        # A squared error between two computed values can be a siamese network's distance.
        if comparison.targets or comparison.criterion != "SquaredError":
            found.append(comparison)
    for step in flow.steps.values():
        if step.function not in flow.criterion_of and (written := _written_out(flow, step)) and written.targets:
            found.append(written)
    return [each for each in found if not flow.features.intersection(each.results)]


def _between(
    flow: Dataflow, results: list[GraphVariable], operands: list[GraphVariable], criterion: str = ""
) -> Comparison:
    predictions = flow.modelled(operands)
    targets = [x for x in operands if x in flow.fed and x not in predictions]
    return Comparison(results, predictions, targets, criterion)


def _written_out(flow: Dataflow, step: Step) -> Comparison | None:
    """A comparison in plain ops: a user's own, or one of CNTK's from before it had blocks."""
    results = step.function.outputs
    if step.op == "Minus" and len(step.inputs) == 2:
        operands = _early_criterion(flow, *step.inputs)
        criterion = "ClassificationError" if step.inputs[0].kind == Kind.CONSTANT else "CrossEntropyWithSoftmax"
        return _between(flow, results, operands, criterion) if operands else None
    is_magnitude = step.op in ("Abs", "Pow") or (step.op == "ElementTimes" and len(set(step.inputs)) == 1)
    if is_magnitude and step.inputs and (difference := flow.made_by(step.inputs[0], "Minus")):
        found = _between(flow, results, difference.inputs)
        if len(found.predictions) == len(found.targets) == 1:
            return replace(found, predictions=[flow.before_shared_ops(*found.predictions, *found.targets)])
        return found
    if step.op in ("Equal", "NotEqual"):
        winners = [flow.made_by(x, "ReduceElements") for x in step.inputs]
        operands = [winner.inputs[0] if winner else x for x, winner in zip(step.inputs, winners, strict=True)]
        return _between(flow, results, operands) if flow.modelled(operands) else None
    if step.op not in _PRODUCTS:
        return None
    for scores in flow.modelled(step.inputs):
        if link := flow.made_by(scores, "Log", "LogSoftmax", "Hardmax"):
            # Of log(1 - p + epsilon), p is the prediction.
            shifted = list(flow.tail(link.inputs[0], _OFFSETS)) if link.op == "Log" else []
            prediction = shifted[-1] if shifted else link.inputs[0]
            return _between(flow, results, [prediction if x is scores else x for x in step.inputs])
    return None


def _early_criterion(flow: Dataflow, left: GraphVariable, right: GraphVariable) -> list[GraphVariable]:
    """The operands z and y of logsum(z) - y.z or 1 - y.hardmax(z): how early CNTK wrote its two main criteria."""
    total = flow.made_by(right, "ReduceElements")
    dot = flow.made_by(total.inputs[0], "ElementTimes") if total else flow.made_by(right, "TransposeTimes")
    if dot is None:
        return []
    if (log_sum := flow.made_by(left, "ReduceElements")) and log_sum.attributes.get("reductionOpName") == "LogSum":
        return dot.inputs if log_sum.inputs[0] in dot.inputs else []
    winners = [flow.made_by(x, "Hardmax") for x in dot.inputs]
    if left.kind != Kind.CONSTANT or not any(winners):
        return []
    return [winner.inputs[0] if winner else x for x, winner in zip(dot.inputs, winners, strict=True)]
