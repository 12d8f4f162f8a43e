"""One training step as one graph: the loss, the metric, the gradients and the learners' updates."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import onnx

from cntk2onnx import core
from cntk2onnx.core import Node
from cntk2onnx.core.grad import gradients
from cntk2onnx.core.node import known_size, substitute
from cntk2onnx.core.target import ONNXRUNTIME
from cntk2onnx.errors import GraphError
from cntk2onnx.execution.compiled import ROW_NUMBERS, ROWS
from cntk2onnx.execution.request import Request
from cntk2onnx.execution.slices import by_slices
from cntk2onnx.execution.tables import AllRows, Lookups, MarkedRows, Patch, find_lookups, sparse_tables
from cntk2onnx.export.options import Options
from cntk2onnx.export.pipeline import export
from cntk2onnx.graph.edit import combine, label, make_uids_unique
from cntk2onnx.graph.model import GraphVariable
from cntk2onnx.lowering.boundary import Sink
from cntk2onnx.lowering.translation import Translation

_LARGE_TABLE = 2**16
"""From this many cells on, finding the rows that were read costs less than a pass over all."""

Current = Callable[[GraphVariable], Node]
"""The value that a stored variable has before the update, or that an input is fed."""
Updates = dict[GraphVariable, Node | Patch]


@dataclass(frozen=True)
class Gradient:
    value: Node
    """The sum over all samples, for the `rows`."""
    rows: AllRows = field(default_factory=AllRows)
    sparse: bool = False
    """Whether CNTK's is sparse, which changes some of its rules."""


class UpdateRule(Protocol):
    """What a step needs from a learner."""

    @property
    def variables(self) -> Sequence[GraphVariable]: ...

    @property
    def state(self) -> Sequence[GraphVariable]:
        """The other stored values and inputs that the update uses."""

    def leaves_rows_alone(self, sparse: bool) -> bool:
        """Whether a row that was not read stays as it is, together with all that is remembered about it."""

    def update_nodes(
        self, current: Current, gradients: Mapping[GraphVariable, Gradient], samples: Node
    ) -> Iterable[Updates]:
        """The next values, in groups of one shape: a parameter with what is remembered about it, or a counter."""


@dataclass(frozen=True)
class TrainingStep(Request):
    """Its results are the sum of each criterion, the sample count, the other outputs, and what is `handed_out`."""

    criteria: int = 1
    """The first of `outputs` is the loss, and the second is the metric if there are two."""
    learners: tuple[UpdateRule, ...] = ()
    handed_out: tuple[GraphVariable, ...] = ()
    """The parameters to update elsewhere. Their gradients come out, then the marks of the rows of sparse ones."""

    @property
    def added_leaves(self) -> list[GraphVariable]:
        return [x for learner in self.learners for x in learner.state]

    def derive(self, translation: Translation, device: str) -> None:
        self._derive(translation, in_place=device == "cpu")

    def as_file(self, sequences: str) -> onnx.ModelProto:
        """The step for any caller. It cannot call Python, and it gives averages."""

        def derive(translation: Translation) -> None:
            self._derive(translation, in_place=False)
            sinks = translation.boundary.sinks
            count = core.cast(sinks[self.criteria].value, core.FLOAT64)
            names = "loss_average", "metric_average"
            sinks[: self.criteria] = (
                _result(n, x.value / count) for n, x in zip(names, sinks[: self.criteria], strict=False)
            )

        root = combine([*self.outputs, *self.wrt])
        make_uids_unique(root)
        options = Options(self.outputs, gradients=self.wrt, sequences=sequences, saved_phase=True)
        return export(root, options, carried=self.wrt, derive=derive).model

    def _derive(self, translation: Translation, in_place: bool) -> None:
        samples = _sample_count(translation, self.outputs[0])
        current = _add_leaves(translation, self.added_leaves)
        found = self._gradients(translation, in_place)
        _apply(translation, self.learners, current, found, samples, in_place)

        sinks = translation.boundary.sinks
        totals = map(_total, ("loss_sum", "metric_sum"), sinks[: self.criteria])
        sinks[: self.criteria] = [*totals, _result("sample_count", samples)]
        sinks += [_result("gradient", found[x].value) for x in self.handed_out]
        rows = (found[x].rows for x in self.handed_out)
        sinks += [_result("rows", core.cast(x.marks, core.FLOAT32)) for x in rows if isinstance(x, MarkedRows)]

    def _gradients(self, translation: Translation, in_place: bool) -> dict[GraphVariable, Gradient]:
        boundary = translation.boundary
        leaves = {source.id: source.leaves["values"] for source in boundary.sources if source.role == "state"}
        sources = {x: leaves[x.uid] for x in self.wrt}
        sparse = sparse_tables(self.outputs[0], self.wrt)
        lookups = find_lookups(boundary.sinks[0].value, sources.values())
        by_rows = {x for each in self.learners for x in each.variables if each.leaves_rows_alone(x in sparse)}

        rows, replaced = dict.fromkeys(self.wrt, AllRows()), dict[Node, Node]()
        for x, leaf in sources.items():
            is_large = known_size(leaf.shape) >= _LARGE_TABLE and x.uid not in translation.context.assigned
            if in_place and is_large and x in by_rows and leaf in lookups:
                rows[x], sources[x], compact = lookups[leaf].compacted()
                replaced |= compact
            elif x in sparse:
                rows[x] = MarkedRows(_marks(translation, leaf, lookups, sparse[x]))
        if replaced:
            boundary.transform(lambda roots: substitute(roots, replaced))

        loss = boundary.sinks[0].value
        found = gradients(loss, core.full(loss.shape, 1, loss.dtype), list(sources.values()))
        result = {}
        for (x, source), gradient in zip(sources.items(), found, strict=True):
            value = gradient or core.full(source.shape, 0, source.dtype)
            if source is not leaves[x.uid]:
                value = core.narrow(value, 0, 0, rows[x].select(leaves[x.uid]).shape[0])
            result[x] = Gradient(value, rows[x], x in sparse)
        return result


@dataclass(frozen=True)
class Update(Request):
    """A learner's update alone. Its only output is the input with the sample count."""

    learner: UpdateRule = field(kw_only=True)
    gradients: tuple[GraphVariable, ...] = ()
    """An input for the gradient of each of the learner's parameters."""
    marks: tuple[GraphVariable | None, ...] = ()
    """For each sparse gradient, an input that is above 0 for the rows that were read."""

    @property
    def added_leaves(self) -> list[GraphVariable]:
        return [*self.learner.variables, *self.learner.state, *self.gradients, *filter(None, self.marks)]

    def derive(self, translation: Translation, device: str) -> None:
        current = _add_leaves(translation, self.added_leaves)
        given = {
            x: Gradient(current(g), MarkedRows(core.greater(current(marks), 0)), True)
            if marks
            else Gradient(current(g))
            for x, g, marks in zip(self.learner.variables, self.gradients, self.marks, strict=True)
        }
        samples = core.cast(translation.boundary.sinks[0].value, core.INT64)
        _apply(translation, [self.learner], current, given, samples, in_place=device == "cpu")


@dataclass(frozen=True)
class MetricStep(Request):
    """Its results are the sum of its only output, and the sample count."""

    def derive(self, translation: Translation, device: str) -> None:
        sinks, samples = translation.boundary.sinks, _sample_count(translation, self.outputs[0])
        sinks[:1] = [_total("metric_sum", sinks[0]), _result("sample_count", samples)]


def _add_leaves(translation: Translation, leaves: Sequence[GraphVariable]) -> Current:
    """Makes inputs of leaves that are no part of the graph. An update starts from what the graph has assigned."""
    boundary = translation.boundary
    values = {sink.id: sink.value for sink in boundary.sinks if sink.role == "state"}
    for x in leaves:
        if x.content is None:
            values[x.uid] = boundary.feed("data", x.uid, x.name, None, x.shape or (), np.dtype(x.dtype)).leaves[
                "values"
            ]
        else:
            values[x.uid] = boundary.carry_over(x.uid, x.name, np.asarray(x.value)).leaves["values"]
            boundary.sinks.append(Sink("state", x.uid, x.name, None, values[x.uid]))
    return lambda x: values[x.uid]


def _apply(
    translation: Translation,
    learners: Sequence[UpdateRule],
    current: Current,
    found: Mapping[GraphVariable, Gradient],
    samples: Node,
    in_place: bool,
) -> None:
    """`in_place` means that the results go straight into the CPU's buffers, so that their shapes do not matter."""
    sinks = translation.boundary.sinks
    following = {sink.id: sink for sink in sinks if sink.role == "state"}
    for learner in learners:
        for updates in learner.update_nodes(current, found, samples):
            whole = [value for value in updates.values() if isinstance(value, Node)]
            sliced = by_slices(whole, ONNXRUNTIME.costs) if in_place and whole else {}
            for x, value in updates.items():
                if isinstance(value, Patch):
                    sinks.append(Sink("state", ROW_NUMBERS + x.uid, "row_numbers", None, value.numbers))
                    sinks.append(Sink("state", ROWS + x.uid, "rows", None, value.rows))
                else:
                    following[x.uid].value = translation.context.assigned[x.uid] = sliced.get(value, value)


def _marks(
    translation: Translation, table: Node, lookups: Mapping[Node, Lookups], factors: list[GraphVariable]
) -> Node:
    """The rows of a table that its sparse factors read."""
    if table in lookups:
        return lookups[table].marks()
    values = (translation.values[x].value for x in factors)
    matrices = (core.reshape(x, (core.size(x.shape[:-1]), table.shape[0])) for x in values)
    return core.greater(core.squeeze(core.total([core.reduce_sum(core.absolute(x), 0) for x in matrices]), 0), 0)


def _result(name: str, value: Node) -> Sink:
    return Sink("value", name, name, None, value)


def _total(name: str, criterion: Sink) -> Sink:
    return _result(name, core.sum_all(core.cast(criterion.value, core.FLOAT64)))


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
