"""One training step as one graph: the loss, the metric, the gradients and the learners' updates."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Protocol

from cntk2onnx import core
from cntk2onnx.core import Node
from cntk2onnx.errors import GraphError
from cntk2onnx.execution.program import Request
from cntk2onnx.export.options import Options
from cntk2onnx.export.pipeline import Export, export
from cntk2onnx.graph.edit import combine, label, make_uids_unique
from cntk2onnx.graph.model import GraphVariable, Kind
from cntk2onnx.lowering.boundary import Sink
from cntk2onnx.lowering.translation import Translation

_LIVE = Options(sequences="packed", keep_sequence_axis=True)
SWEEP_END = GraphVariable(Kind.INPUT, "sweep_end", "sweep_end", (), core.INT64, ())
"""1 for the last minibatch of a sweep. A step has this input only if a schedule counts sweeps."""


class UpdateRule(Protocol):
    """What a training step needs from a learner."""

    @property
    def state(self) -> list[GraphVariable]: ...

    @property
    def counts_sweeps(self) -> bool: ...

    def update_nodes(
        self,
        current: Callable[[GraphVariable], Node],
        gradients: Mapping[GraphVariable, Node],
        rows: Mapping[GraphVariable, Node],
        samples: Node,
        sweep_end: Node,
    ) -> dict[GraphVariable, Node]: ...


@dataclass(frozen=True)
class TrainingStep(Request):
    """Its results are the average of each criterion, the sample count, and then the other outputs."""

    criteria: int = 1
    """The first of `outputs` is the loss, and the second is the metric if there are two."""
    learners: tuple[UpdateRule, ...] = ()
    forms: tuple[object, ...] = ()
    """The learners' forms, which tell this step from one made before a learning rate was reset."""

    @property
    def added_leaves(self) -> list[GraphVariable]:
        state = [x for learner in self.learners for x in learner.state]
        return [*state, SWEEP_END] if any(learner.counts_sweeps for learner in self.learners) else state

    def export(self, changing: set[GraphVariable], plain: Options | None = None) -> Export:
        """With the options `plain`, the result is a file for any caller, which cannot call Python."""
        root = combine([*self.outputs, *self.wrt])
        make_uids_unique(root)
        options = replace(plain or _LIVE, outputs=self.outputs, gradients=self.wrt)
        return export(root, options, carried={*changing, *self.wrt}, derive=self._derive, allow_python=plain is None)

    def _derive(self, translation: Translation) -> None:
        sinks, samples = translation.boundary.sinks, _sample_count(translation, self.outputs[0])
        found = translation.gradients(sinks[0], core.full(sinks[0].value.shape, 1, sinks[0].value.dtype))
        self._update(translation, {x: sink.value for x, sink in zip(self.wrt, found, strict=True)}, samples)
        averages = map(_average, ("loss_average", "metric_average"), sinks[: self.criteria], (samples, samples))
        sinks[: self.criteria] = [*averages, Sink("value", "sample_count", "sample_count", None, samples)]

    def _update(self, translation: Translation, gradients: dict[GraphVariable, Node], samples: Node) -> None:
        boundary, sweep_end = translation.boundary, core.as_node(0)
        for x in self.added_leaves:
            if x.value is None:
                sweep_end = boundary.feed("data", x.uid, x.name, None, (), core.INT64).leaves["values"]
            else:
                value = boundary.carry_over(x.uid, x.name, x.value).leaves["values"]
                boundary.sinks.append(Sink("state", x.uid, x.name, None, value))
        following = {sink.id: sink for sink in boundary.sinks if sink.role == "state"}
        rows = _rows_read(translation)
        for learner in self.learners:
            updates = learner.update_nodes(lambda x: following[x.uid].value, gradients, rows, samples, sweep_end)
            for x, value in updates.items():
                following[x.uid].value = translation.context.assigned[x.uid] = value


@dataclass(frozen=True)
class MetricStep(Request):
    """Its result is the average of its only output."""

    def export(self, changing: set[GraphVariable]) -> Export:
        options = replace(_LIVE, outputs=self.outputs)
        return export(combine(self.outputs), options, carried=changing, derive=self._derive, allow_python=True)

    def _derive(self, translation: Translation) -> None:
        sinks = translation.boundary.sinks
        sinks[0] = _average("metric_average", sinks[0], _sample_count(translation, self.outputs[0]))


def _rows_read(translation: Translation) -> dict[GraphVariable, Node]:
    """For each table that only multiplies sparse inputs, so that CNTK's gradient is sparse, the rows that they read."""
    sparse = {source.id: source for source in translation.boundary.sources if source.encoding == "sparse"}
    reads: defaultdict[GraphVariable, list[Node]] = defaultdict(list)
    dense: set[GraphVariable] = set()
    for step in translation.steps.values():
        source = sparse.get(step.inputs[-1].uid) if step.op == "Times" else None
        if source is None or (table := step.inputs[0]).value is None or table.value.shape[:1] != source.shape:
            dense.update(step.inputs)
            continue
        counts = core.scatter_add(core.absolute(source.leaves["values"]), source.leaves["indices"], source.shape[0])
        reads[table].append(core.reshape(counts, source.shape + (1,) * (table.value.ndim - 1)))
    return {table: core.greater(core.total(counts), 0) for table, counts in reads.items() if table not in dense}


def _average(name: str, criterion: Sink, samples: Node) -> Sink:
    total = core.sum_all(core.cast(criterion.value, core.FLOAT64))
    return Sink("value", name, name, None, total / core.cast(samples, core.FLOAT64))


def _sample_count(translation: Translation, criterion: GraphVariable) -> Node:
    """The criterion's rows or, as in CNTK, those of the first variable under it that has any."""
    pending, seen = [translation.index.resolve(criterion)], set()
    while pending:
        variable = pending.pop()
        if (layout := translation.values[variable].layout) is not None:
            return core.as_node(layout.rows)
        if variable not in seen and (step := translation.steps.producer(variable)):
            seen.add(variable)
            pending += reversed(step.inputs)
    raise GraphError(f"nothing under {label(criterion)} has a batch axis, so it has no count of samples")
