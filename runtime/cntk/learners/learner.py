"""What all learners have: parameters, a schedule of learning rates, and a count of what they have learnt from."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from cntk._building.running import variable_of, variables_of
from cntk.core import NDArrayView
from cntk.learners.schedules import IGNORE, Schedule, Values, learning_parameter_schedule, whole_number
from cntk.variables import Variable
from cntk2onnx.core.node import FLOAT16, Array
from cntk2onnx.errors import Error, UnsupportedError
from cntk2onnx.formats.v2.dictionary_schema import Size
from cntk2onnx.graph.edit import label
from cntk2onnx.graph.model import GraphVariable, Kind
from cntk2onnx_runtime.values import to_array

if TYPE_CHECKING:
    from cntk.logging import ProgressWriter

Arrays = Mapping[GraphVariable, Array]
SAVED_RATE = "learnig_rate_schedule"  # CNTK's spelling.
SAVED_COUNTS = "sample_count", "minibatchCount", "sweepCount"


class DataUnit(enum.IntEnum):
    sweep = 0
    sample = 1
    minibatch = 2


class Progress:
    """How far a learner has come. Scripts derive from `UserLearner`, so this keeps clear of their attributes."""

    def __init__(self, rate: Schedule) -> None:
        self.samples = self.minibatches = self.sweeps = 0
        self.rate = checked_rate(rate)
        self.writers: list[ProgressWriter] = []
        self._reported: dict[str, float] = {}

    def value_of(self, schedule: Schedule) -> float:
        return (
            schedule[self.samples if schedule.epoch_size else self.sweeps] if schedule.changes else schedule.values[0]
        )

    def report(self, name: str, schedule: Schedule) -> float:
        """The schedule's value, which the progress writers are told if it is new."""
        value = self.value_of(schedule)
        if self._reported.get(name) != value:
            self._reported[name] = value
            unit = f"{schedule.minibatch_size} samples" if schedule.minibatch_size else "minibatch"
            for writer in self.writers:
                writer.write(f"{name} per {unit}", value)
        return value

    def advance(self, samples: int, sweep_end: bool) -> None:
        self.samples += samples
        self.minibatches += 1
        self.sweeps += sweep_end

    def seen(self, unit: DataUnit) -> int:
        return (self.sweeps, self.samples, self.minibatches)[unit]


# Whether these are methods or properties depends in CNTK on the kind of learner. Ours serve as both.
class _Parameters(tuple[Variable, ...]):
    def __call__(self) -> Self:
        return self


class _Count(int):
    def __call__(self) -> int:
        return int(self)


class Learner:
    """Made by functions such as `sgd` and `adam`. To write one of your own, see `UserLearner` and `universal`."""

    ignored_minibatch_size = IGNORE

    def __init__(self, parameters: Iterable[Any], rate: Schedule) -> None:
        self.graph_parameters = learnable(list(parameters))
        self.progress_made = Progress(rate)

    @property
    def parameters(self) -> _Parameters:
        return _Parameters(map(Variable.of, self.graph_parameters))

    @property
    def total_number_of_samples_seen(self) -> _Count:
        return _Count(self.progress_made.samples)

    def total_number_of_minibatches_seen(self) -> int:
        return self.progress_made.minibatches

    def total_number_of_sweeps_seen(self) -> int:
        return self.progress_made.sweeps

    def learning_rate(self) -> float:
        """The schedule's value for the next minibatch."""
        return self.progress_made.value_of(self.progress_made.rate)

    def reset_learning_rate(self, learning_rate: Values) -> None:
        """The new schedule starts now. As in CNTK, its values are for the minibatch size of the old one."""
        rate, progress = checked_rate(learning_parameter_schedule(learning_rate)), self.progress_made
        now = progress.sweeps if rate.by_sweep else progress.samples
        changes = tuple(now + count for count in rate.changes)
        progress.rate = replace(rate, changes=changes, minibatch_size=progress.rate.minibatch_size)

    def reset_smoothed_gradients(self) -> None:
        """Forgets all earlier gradients."""

    def update(
        self, gradient_values: Mapping[Any, Any], training_sample_count: int, is_sweep_end: bool = False
    ) -> bool:
        """Changes the parameters, given the sums of their gradients over some samples. Returns whether it did."""
        given = {variable_of(key): value for key, value in gradient_values.items()}
        gradients = {}
        for x in self.graph_parameters:
            gradient, shape = given.get(x), x.shape or ()
            if gradient is None or (array := to_array(gradient)).size != math.prod(shape):
                raise Error(f"{label(x)} needs a gradient of the shape {shape}")
            gradients[x] = array.reshape(shape)
        samples = whole_number("the sample count", training_sample_count, least=1)
        return self.apply_gradients(gradients, {}, samples, bool(is_sweep_end), None)

    def apply_gradients(self, gradients: Arrays, marks: Arrays, samples: int, sweep_end: bool, device: Any) -> bool:
        """`update`, as a trainer calls it. For each sparse gradient, `marks` is above 0 at the rows that were read."""
        raise NotImplementedError

    def create_checkpoint(self) -> dict[str, Any]:
        """All that decides the next update, besides the parameters, as CNTK's checkpoints have it."""
        progress = self.progress_made
        counts = map(Size, (progress.samples, progress.minibatches, progress.sweeps))
        header = {"type": "Learner", "version": Size(3), SAVED_RATE: progress.rate.as_saved()}
        return header | dict(zip(SAVED_COUNTS, counts, strict=True))

    def restore_from_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        progress = self.progress_made
        if checkpoint:  # CNTK saves nothing for a UserLearner.
            counts = [whole_number(key, checkpoint.get(key, 0)) for key in SAVED_COUNTS]
            progress.rate = checked_rate(Schedule.from_saved(checkpoint[SAVED_RATE]))
            progress.samples, progress.minibatches, progress.sweeps = counts


class UserLearner(Learner):
    """The base of a learner whose `update(gradient_values, training_sample_count, sweep_end)` is Python code.

    As in CNTK, each gradient is an NDArrayView whatever `as_numpy` says, and `learning_rate()` stays at the first value
    of the schedule.
    """

    def __init__(self, parameters: Iterable[Any], lr_schedule: Values, as_numpy: bool = True) -> None:
        super().__init__(parameters, learning_parameter_schedule(lr_schedule))
        self.as_numpy = as_numpy

    def learning_rate(self) -> float:
        return self.progress_made.rate.values[0]

    def update(self, gradient_values: Mapping[Any, Any], training_sample_count: int, sweep_end: bool = False) -> bool:
        raise NotImplementedError("a UserLearner must have an update method of its own")

    def apply_gradients(self, gradients: Arrays, marks: Arrays, samples: int, sweep_end: bool, device: Any) -> bool:
        views = {Variable.of(x): NDArrayView.holding(gradients[x]) for x in self.graph_parameters}
        if updated := bool(self.update(views, samples, sweep_end)):
            self.progress_made.advance(samples, sweep_end)
        return updated


def checked_rate(rate: Schedule) -> Schedule:
    """A negative rate is allowed: scripts use one to climb a gradient."""
    if not np.isfinite(rate.values).all():
        raise Error(f"learning rates must be finite, but are {list(rate.values)}")
    return rate


def learnable(parameters: Sequence[Any]) -> tuple[GraphVariable, ...]:
    variables = variables_of(parameters)
    if not variables:
        raise Error("a learner needs at least one parameter")
    if len(set(variables)) < len(variables):
        raise Error("a learner's parameters must not repeat")
    for x in variables:
        if x.kind != Kind.PARAMETER:
            raise Error(f"only parameters can be learnt, and {x.name or x.uid!r} is not one")
        if x.content is None:
            raise Error(f"the shape of {label(x)} is not known yet; apply the model first")
        if x.dtype == FLOAT16:
            raise UnsupportedError(
                f"{label(x)} is float16, in which small updates are lost; make it float32 and cast it"
            )
    return tuple(variables)
