"""A learner whose rule is part of the training step's graph."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from cntk._building.seeds import chosen_seed
from cntk.device import session_device
from cntk.learners.learner import Arrays, Learner
from cntk.learners.rules import Pace, Regularization, Rule, scaled, scaled_gradient
from cntk.learners.schedules import IGNORE, Schedule, whole_number
from cntk2onnx import core
from cntk2onnx.core import Node
from cntk2onnx.core.node import Array
from cntk2onnx.core.primitives.random import RandomStream, draw
from cntk2onnx.errors import Error
from cntk2onnx.execution.program import Minibatch, Programs
from cntk2onnx.execution.tables import AllRows, MarkedRows
from cntk2onnx.execution.training_step import Current, Gradient, Update, Updates
from cntk2onnx.formats.v2.dictionary_schema import Size
from cntk2onnx.graph.edit import label
from cntk2onnx.graph.model import GraphVariable, Kind

_ids = itertools.count()


def state_variable(name: str, value: ArrayLike, dtype: DTypeLike | None) -> GraphVariable:
    array = np.asarray(value, dtype)
    return GraphVariable(Kind.CONSTANT, f"LearnerState{next(_ids)}", name, array.shape, array.dtype, (), value=array)


def static_input(name: str, shape: tuple[int, ...] | None, dtype: DTypeLike | None) -> GraphVariable:
    return GraphVariable(Kind.INPUT, f"LearnerInput{next(_ids)}", name, shape, np.dtype(dtype), ())


class BuiltInLearner(Learner):
    def __init__(
        self,
        parameters: Iterable[Any],
        rule: Rule,
        regularization: Regularization,
        schedules: Sequence[Schedule],
        minibatch_size: int | None,
    ) -> None:
        """The schedules are those of the rate, the noise and the rule's momenta."""
        rate, self.noise, *self.momenta = schedules
        super().__init__(parameters, rate)
        if not all(0 <= value <= 1 for momentum in self.momenta for value in momentum.values):
            raise Error(
                "a momentum must lie between 0 and 1; for a time constant, see momentum_as_time_constant_schedule"
            )
        self.rule, self.regularization, self._minibatch_size = rule, regularization, minibatch_size
        self.slots = {
            x: [state_variable(f"{x.name or x.uid}_{name}", (), x.dtype) for name in rule.slots]
            for x in self.graph_parameters
        }
        self.count = state_variable("smoothed_count", 0, np.float64)
        self.noise_seed = state_variable("noise_seed", [0, 0], np.int64)
        seed = chosen_seed(None)  # CNTK takes one even without noise, which decides the weights of later models.
        if any(self.noise.values):  # It goes up by one with each update, so the learners' seeds lie far apart.
            self.noise_seed.value = np.array([seed % 2**23 * 2**40, 0], np.int64)
        # The schedules' values are fed, so that a new one needs no new graph.
        names = ("learning_rate", "noise", "momentum", "variance_momentum")[: len(schedules)]
        self.settings = [state_variable(name, 0, np.float64) for name in names]
        self._values: list[float] = []
        self._forms: dict[tuple[bool, int], UpdateForm] = {}
        self._programs = Programs()
        self._samples = static_input("sample_count", (), np.float64)
        self._gradients = tuple(static_input("gradient", x.shape, x.dtype) for x in self.graph_parameters)
        self._marks = [static_input("rows", (x.shape or ())[:1], np.float32) for x in self.graph_parameters]
        self.reset_smoothed_gradients()

    @property
    def minibatch_size(self) -> int:
        return self._minibatch_size or IGNORE

    @minibatch_size.setter
    def minibatch_size(self, size: int) -> None:
        self._minibatch_size = whole_number("minibatch_size", size)

    @property
    def is_minibatch_size_explicitly_specified(self) -> bool:
        return self._minibatch_size is not None

    def is_compatible_mode(self) -> bool:
        """Whether it averages the gradient over the samples, as other libraries do."""
        return self._minibatch_size == IGNORE

    @property
    def form(self) -> UpdateForm:
        key = self._minibatch_size == IGNORE, self.progress_made.rate.minibatch_size
        return self._forms.get(key) or self._forms.setdefault(key, UpdateForm(self, *key))

    def begin_update(self) -> bool:
        """Sets the schedules' values for the next update. False if there is to be none, because the rate is 0."""
        progress = self.progress_made
        if not (rate := progress.report("Learning rate", progress.rate)):
            return False
        if rate < 0 and self.regularization.l1:
            raise Error(f"L1 regularization needs a learning rate that is not negative, but it is {rate}")
        values = [rate, progress.value_of(self.noise), *map(progress.value_of, self.momenta)]
        if values != self._values:
            self._values = values
            for variable, value in zip(self.settings, values, strict=True):
                variable.value = np.array(value)
            if self.rule.reports_momentum:
                progress.report("Momentum", self.momenta[0])
        return True

    def apply_gradients(self, gradients: Arrays, marks: Arrays, samples: int, sweep_end: bool, device: Any) -> bool:
        if not self.begin_update():
            return False
        parameters = self.graph_parameters
        marked = tuple(rows if x in marks else None for x, rows in zip(parameters, self._marks, strict=True))
        values = {self._samples: np.array(samples, np.float64)}
        values |= {given: gradients[x] for x, given in zip(parameters, self._gradients, strict=True)}
        values |= {rows: marks[x] for x, rows in zip(parameters, marked, strict=True) if rows}
        request = Update((self._samples,), learner=self.form, gradients=self._gradients, marks=marked)
        self._programs[request].run(Minibatch(values), session_device(device))
        self.progress_made.advance(samples, sweep_end)
        return True

    def reset_smoothed_gradients(self) -> None:
        self.count.value = np.array(0.0)
        for x, slots in self.slots.items():
            for slot, first in zip(slots, self.rule.slots.values(), strict=True):
                slot.shape, slot.value = x.shape, np.full(x.shape or (), first, x.dtype)

    def create_checkpoint(self) -> dict[str, Any]:
        saved = super().create_checkpoint() | {
            "noise_injection_seed": Size(np.asarray(self.noise_seed.value)[0]),
            "master_parameter_updated": True,
            "smoothed_gradients": [_joined(x, [slot.value for slot in slots]) for x, slots in self.slots.items()],
        }
        return saved | {"smoothed_count": float(np.asarray(self.count.value))} if self.rule.counts else saved

    def restore_from_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        saved = checkpoint["smoothed_gradients"]
        if len(saved) != len(self.slots) or ("smoothed_count" in checkpoint) != self.rule.counts:
            raise Error(
                f"it has another kind of learner, or one with {len(saved)} parameters and not {len(self.slots)}"
            )
        arrays = [self._parted(x, np.asarray(joined)) for x, joined in zip(self.slots, saved, strict=True)]
        count, seed = float(checkpoint.get("smoothed_count", 0)), int(checkpoint.get("noise_injection_seed", 0))
        super().restore_from_checkpoint(checkpoint)
        self.count.value, self.noise_seed.value = np.array(count), np.array([seed % 2**63, 0], np.int64)
        for slot, array in zip(itertools.chain(*self.slots.values()), itertools.chain(*arrays), strict=True):
            slot.value = array
        if self.rule.counts and not count:  # CNTK gives slots their first values only in the first update.
            self.reset_smoothed_gradients()

    def _parted(self, parameter: GraphVariable, joined: Array) -> list[Array]:
        shape, count = parameter.shape or (), len(self.rule.slots)
        size = math.prod(shape)
        # On a GPU, CNTK keeps a scratch array behind the slots of a rule that normalizes.
        sizes = (count * size or 1, (count + getattr(self.rule, "normalizes", False)) * size or 1)
        if joined.size not in sizes or joined.dtype != parameter.dtype:
            raise Error(f"what its learner remembers about {label(parameter)} is {joined.dtype} {joined.shape}")
        return [np.array(joined.ravel()[i * size : (i + 1) * size].reshape(shape)) for i in range(count)]


def _joined(parameter: GraphVariable, slots: Sequence[Any]) -> Array:
    """CNTK has one array for all slots: a number for none, and a matrix for several."""
    if len(slots) < 2:
        return np.array(slots[0] if slots else 0, parameter.dtype)
    return np.stack(slots).reshape(-1, *(parameter.shape or (1,))[-1:])


class UpdateForm:
    """A learner's update as core nodes. It has to be made again only if the meaning of the rate changes."""

    def __init__(self, learner: BuiltInLearner, averages: bool, rate_size: int) -> None:
        self.learner, self._averages, self._rate_size = learner, averages, rate_size
        self._is_noisy = any(value > 0 for value in learner.noise.values)
        self.variables = learner.graph_parameters
        self.state = [
            *(x for x in learner.settings if self._is_noisy or x is not learner.settings[1]),
            *[learner.count] * learner.rule.counts,
            *[learner.noise_seed] * self._is_noisy,
            *itertools.chain(*learner.slots.values()),
        ]

    def leaves_rows_alone(self, sparse: bool) -> bool:
        regularization = self.learner.regularization
        moves_all = self._is_noisy or regularization.l1 or regularization.l2
        return not moves_all and self.learner.rule.leaves_rows_alone(sparse)

    def update_nodes(
        self, current: Current, gradients: Mapping[GraphVariable, Gradient], samples: Node
    ) -> Iterator[Updates]:
        learner, rule, count = self.learner, self.learner.rule, core.cast(samples, core.FLOAT64)
        summed = core.constant(1, core.FLOAT64) if self._averages else count
        pace = self._pace(current, count, summed)
        if rule.counts:
            yield {learner.count: pace.count}
        if self._is_noisy:
            yield {learner.noise_seed: current(learner.noise_seed) + core.constant([1, 0], core.INT64)}
        for place, (parameter, slots) in enumerate(learner.slots.items()):
            gradient = gradients[parameter]
            # With an L2 term, every row has a gradient. And subtracting zeros is quicker than choosing rows.
            if learner.regularization.l2 or (not slots and isinstance(gradient.rows, MarkedRows)):
                gradient = Gradient(gradient.value)
            rows = gradient.rows if rule.leaves_rows_alone(gradient.sparse) else AllRows()
            value, *remembered = (rows.select(current(x)) for x in (parameter, *slots))
            summed_gradient = scaled_gradient(gradient.value, 1 / count) if self._averages else gradient.value
            gradient = replace(gradient, value=learner.regularization.before(summed_gradient, value, summed))
            value, following = rule.step(value, gradient, remembered, pace)
            updates = {x: rows.merge(current(x), new) for x, new in zip(slots, following, strict=True)}
            merged = rows.merge(current(parameter), value)
            if isinstance(merged, Node):
                merged = learner.regularization.after(self._with_noise(merged, current, place), pace.rate, summed)
            yield updates | {parameter: merged}

    def _pace(self, current: Current, samples: Node, summed: Node) -> Pace:
        learner = self.learner
        rate = current(learner.settings[0])
        if self._rate_size and self._averages:
            rate = rate * samples
        rate = rate / (self._rate_size or summed)
        momenta = [
            core.guarded_power(current(x), samples / schedule.minibatch_size) if schedule.minibatch_size else current(x)
            for x, schedule in zip(learner.settings[2:], learner.momenta, strict=True)
        ]
        count = learner.rule.counted(current(learner.count), momenta, samples) if learner.rule.counts else samples
        return Pace(rate, momenta, count, any(0 in schedule.values for schedule in learner.momenta[:1]))

    def _with_noise(self, value: Node, current: Current, place: int) -> Node:
        if not self._is_noisy:
            return value
        noise = draw(RandomStream(current(self.learner.noise_seed), place), "Normal", [0, 1], value.shape, value.dtype)
        return value + scaled(noise, current(self.learner.settings[1]))
