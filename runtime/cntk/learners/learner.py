"""A learner: parameters, an update rule, schedules, and the state that these carry from step to step."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cntk._building.running import variables_of
from cntk.learners.rules import Pace, Regularization, Sgd
from cntk.learners.schedules import IGNORE, Schedule, Values, learning_parameter_schedule
from cntk2onnx import core
from cntk2onnx.core import Node
from cntk2onnx.errors import Error, UnsupportedError
from cntk2onnx.graph.model import GraphVariable, Kind

_ids = itertools.count()


def _state(name: str, value: ArrayLike, dtype: Any) -> GraphVariable:
    array = np.asarray(value, dtype)
    return GraphVariable(Kind.CONSTANT, f"LearnerState{next(_ids)}", name, array.shape, array.dtype, (), value=array)


def _list(state: GraphVariable) -> list[Any]:
    return list(np.asarray(state.value).tolist())


class Learner:
    """Made by `sgd`, `momentum_sgd` or `adam`, and run by a `Trainer`."""

    ignored_minibatch_size = IGNORE

    def __init__(
        self,
        parameters: Iterable[Any],
        rule: Sgd,
        regularization: Regularization,
        rate: Schedule,
        momenta: Sequence[Schedule],
        minibatch_size: int | None,
    ) -> None:
        self.parameters = list(parameters)
        self.variables = _learnable(self.parameters)
        self.rule, self._regularization, self._momenta = rule, regularization, momenta
        self.minibatch_size = minibatch_size
        if not all(0 <= value <= 1 for momentum in momenta for value in momentum.values):
            raise Error(
                "a momentum must lie between 0 and 1; for a time constant, see momentum_as_time_constant_schedule"
            )
        self.slots = {
            x: [_state(f"{x.name or x.uid}_{slot}", np.zeros_like(x.value), x.dtype) for slot in rule.slots]
            for x in self.variables
        }
        self.progress = _state("progress", [0, 0, 0], np.int64)
        """The samples, sweeps and minibatches that it has learnt from."""
        # Rates are state and not constants, so that a new one needs no new graph.
        self._rates, self._changes = _state("learning_rates", [], np.float64), _state("rate_changes", [], np.int64)
        self.rate = rate

    @property
    def rate(self) -> Schedule:
        return self._rate

    @rate.setter
    def rate(self, rate: Schedule) -> None:
        if not all(0 <= value < np.inf for value in rate.values):
            raise Error(f"learning rates must be finite and not negative, but are {list(rate.values)}")
        self._rate = rate
        self._rates.value, self._changes.value = np.array(rate.values), np.array([0, *rate.changes], np.int64)

    @property
    def total_number_of_samples_seen(self) -> int:
        return int(_list(self.progress)[0])

    def learning_rate(self) -> float:
        """The schedule's value for the next minibatch."""
        return self.rate[_list(self.progress)[self.rate.by_sweep]]

    def reset_learning_rate(self, learning_rate: Values) -> None:
        """The new schedule starts now. As in CNTK, its values are for the minibatch size of the old one."""
        rate = learning_parameter_schedule(learning_rate)
        now = _list(self.progress)[rate.by_sweep]
        changes = tuple(now + count for count in rate.changes)
        self.rate = replace(rate, changes=changes, minibatch_size=self.rate.minibatch_size)

    def reset_smoothed_gradients(self) -> None:
        for slot in itertools.chain(*self.slots.values()):
            slot.value = np.zeros_like(slot.value)
        self.progress.value = np.array([*_list(self.progress)[:2], 0], np.int64)

    @property
    def state(self) -> list[GraphVariable]:
        return [self.progress, self._rates, self._changes, *itertools.chain(*self.slots.values())]

    @property
    def counts_sweeps(self) -> bool:
        return any(schedule.by_sweep and schedule.changes for schedule in (self.rate, *self._momenta))

    @property
    def form(self) -> tuple[object, ...]:
        """What a new learning rate must keep for the nodes of `update_nodes` to stay right."""
        return len(self.rate.values), self.counts_sweeps, self.rate.by_sweep, self.rate.minibatch_size

    def update_nodes(
        self,
        current: Callable[[GraphVariable], Node],
        gradients: Mapping[GraphVariable, Node],
        rows: Mapping[GraphVariable, Node],
        samples: Node,
        sweep_end: Node,
    ) -> dict[GraphVariable, Node]:
        """The next value of each parameter and each piece of state, from gradients that are sums over `samples`."""
        progress, count = current(self.progress), core.cast(samples, core.FLOAT64)
        averages = self.minibatch_size == IGNORE
        summed = core.constant(1, core.FLOAT64) if averages else count

        rate = _value_now(current(self._rates), current(self._changes), self.rate.by_sweep, progress)
        rate = rate * (count / self.rate.minibatch_size if self.rate.minibatch_size else 1) / summed
        active = core.greater(rate, 0)
        pace = Pace(
            rate,
            [core.where(active, _momentum_now(momentum, progress, count), 1) for momentum in self._momenta],
            core.cast(active, core.FLOAT64),
            core.cast(_item(progress, 2) + 1, core.FLOAT64),
        )

        advance = core.concat([core.reshape(n, (1,)) for n in (samples, sweep_end, core.as_node(1))], 0)
        updates = {self.progress: progress + advance * core.cast(active, core.INT64)}
        for parameter, slots in self.slots.items():
            value, gradient = current(parameter), gradients[parameter]
            if averages:
                gradient = gradient / core.cast(count, gradient.dtype)
            gradient = self._regularization.before(gradient, value, summed)
            change, remembered = self.rule.step(gradient, [current(slot) for slot in slots], pace, rows.get(parameter))
            updates[parameter] = self._regularization.after(value - change, rate, summed)
            updates.update(zip(slots, remembered, strict=True))
        return updates


def _learnable(parameters: Sequence[Any]) -> list[GraphVariable]:
    variables = variables_of(parameters)
    if not variables:
        raise Error("a learner needs at least one parameter")
    if len(set(variables)) < len(variables):
        raise Error("a learner's parameters must not repeat")
    for x in variables:
        if x.kind != Kind.PARAMETER:
            raise Error(f"only parameters can be learnt, and {x.name or x.uid!r} is not one")
        if x.value is None:
            raise Error(f"the shape of the parameter {x.name or x.uid!r} is not known yet; apply the model first")
        if x.value.dtype == core.FLOAT16:
            raise UnsupportedError(f"the parameter {x.name or x.uid!r} is float16, in which small updates are lost")
    return variables


def _item(vector: Node, index: int) -> Node:
    return core.take(vector, core.as_node(index))


def _value_now(values: Node, starts: Node, by_sweep: bool, progress: Node) -> Node:
    begun = core.less_equal(starts, _item(progress, int(by_sweep)))
    return core.take(values, core.sum_all(core.cast(begun, core.INT64)) - 1)


def _momentum_now(schedule: Schedule, progress: Node, samples: Node) -> Node:
    value = core.constant(schedule.values[0], core.FLOAT64)
    if schedule.changes:
        values, starts = core.constant(schedule.values, core.FLOAT64), core.constant([0, *schedule.changes], core.INT64)
        value = _value_now(values, starts, schedule.by_sweep, progress)
    return core.guarded_power(value, samples / schedule.minibatch_size) if schedule.minibatch_size else value
