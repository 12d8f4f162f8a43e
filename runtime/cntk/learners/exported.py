"""A learner for an exported training step, which has no Python to follow its schedules."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from cntk.learners.built_in import BuiltInLearner, state_variable
from cntk.learners.schedules import Schedule
from cntk2onnx import core
from cntk2onnx.core import Node
from cntk2onnx.execution.training_step import Current, Gradient, Updates
from cntk2onnx.graph.model import GraphVariable, Kind


def sweep_end_input() -> GraphVariable:
    """1 for the last minibatch of a sweep."""
    return GraphVariable(Kind.INPUT, "sweep_end", "sweep_end", (), core.INT64, ())


class SelfScheduling:
    """It counts samples and sweeps in the graph, and looks the schedules' values up there."""

    def __init__(self, learner: BuiltInLearner, sweep_end: GraphVariable) -> None:
        progress, self._form = learner.progress_made, learner.form
        self._schedules = dict(zip(learner.settings, (progress.rate, learner.noise, *learner.momenta), strict=True))
        self._rests = 0 in progress.rate.values
        self._progress = state_variable("progress", [progress.samples, progress.sweeps], np.int64)
        counts_sweeps = any(schedule.by_sweep and schedule.changes for schedule in self._schedules.values())
        self._sweep_end = [sweep_end] * counts_sweeps
        self.variables = learner.graph_parameters
        self.state = [self._progress, *self._sweep_end, *(x for x in self._form.state if x not in self._schedules)]

    def leaves_rows_alone(self, sparse: bool) -> bool:
        return False

    def update_nodes(
        self, current: Current, gradients: Mapping[GraphVariable, Gradient], samples: Node
    ) -> Iterator[Updates]:
        progress = current(self._progress)
        values = {x: _value_now(schedule, progress) for x, schedule in self._schedules.items()}
        groups = self._form.update_nodes(lambda x: values.get(x) or current(x), gradients, samples)
        sweeps = current(self._sweep_end[0]) if self._sweep_end else core.as_node(0)
        advanced: Updates = {
            self._progress: progress + core.concat([core.reshape(n, (1,)) for n in (samples, sweeps)], 0)
        }
        active = core.greater(next(iter(values.values())), 0)
        for group in (*groups, advanced):
            if self._rests:
                group = {x: core.where(active, new, current(x)) for x, new in group.items() if isinstance(new, Node)}
            yield group


def _value_now(schedule: Schedule, progress: Node) -> Node:
    if not schedule.changes:
        return core.constant(schedule.values[0], core.FLOAT64)
    now = core.take(progress, core.as_node(int(schedule.by_sweep)))
    passed = core.sum_all(core.cast(core.less_equal(core.constant(schedule.changes, core.INT64), now), core.INT64))
    return core.take(core.constant(schedule.values, core.FLOAT64), passed)
