"""Learning rates and momenta that change as training goes on."""

from __future__ import annotations

import enum
import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from numbers import Integral, Real
from typing import Any, TypeAlias

from cntk2onnx.errors import Error

IGNORE = 0
"""As a minibatch size: a value applies to each minibatch, whatever its size."""


class UnitType(enum.Enum):
    sample = "sample"
    minibatch = "minibatch"


@dataclass(frozen=True)
class Schedule:
    values: tuple[float, ...]
    changes: tuple[int, ...]
    """The counts of samples, or of sweeps, at which the second and later values take over."""
    by_sweep: bool
    minibatch_size: int | None
    """The number of samples that a value is meant for. None leaves it to the learner."""

    def __getitem__(self, count: int) -> float:
        return self.values[bisect_right(self.changes, count)]


Values: TypeAlias = float | Sequence[float | tuple[int, float]] | Schedule
"""One value, or a value for each epoch, where (n, value) stands for n epochs. The last value stays."""


def learning_parameter_schedule(
    schedule: Values, minibatch_size: int | None = None, epoch_size: int | None = None
) -> Schedule:
    """`epoch_size` is in samples. Without it, an epoch ends with each minibatch that has `is_sweep_end`."""
    if isinstance(schedule, Schedule):
        return schedule
    items: list[Any] = list(schedule) if isinstance(schedule, list) else [schedule]
    pairs = [item if isinstance(item, tuple) and isinstance(schedule, list) else (1, item) for item in items]
    if not pairs or not all(len(p) == 2 and isinstance(p[1], Real) and not math.isnan(p[1]) for p in pairs):
        raise Error(f"a schedule is a number, or a list of numbers or of (epochs, number) pairs, not {schedule!r}")
    unit = _count("epoch_size", epoch_size or 0, least=0)
    changes = accumulate(_count("a number of epochs", epochs, least=1) * (unit or 1) for epochs, _ in pairs[:-1])
    size = None if minibatch_size is None else _count("minibatch_size", minibatch_size, least=0)
    return Schedule(tuple(float(value) for _, value in pairs), tuple(changes), not unit, size)


def _count(what: str, value: Any, least: int) -> int:
    if not isinstance(value, Integral) or int(value) < least:
        raise Error(f"{what} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def learning_parameter_schedule_per_sample(schedule: Values, epoch_size: int | None = None) -> Schedule:
    return learning_parameter_schedule(schedule, 1, epoch_size)


def learning_rate_schedule(lr: Values, unit: UnitType | str, epoch_size: int | None = None) -> Schedule:
    return learning_parameter_schedule(lr, 1 if UnitType(unit) == UnitType.sample else IGNORE, epoch_size)


def momentum_schedule(momentum: Values, epoch_size: int | None = None, minibatch_size: int | None = None) -> Schedule:
    return learning_parameter_schedule(momentum, minibatch_size, epoch_size)


def momentum_schedule_per_sample(momentum: Values, epoch_size: int | None = None) -> Schedule:
    return learning_parameter_schedule(momentum, 1, epoch_size)


def momentum_as_time_constant_schedule(momentum: Values, epoch_size: int | None = None) -> Schedule:
    """Each value is the number of samples after which a gradient's weight has fallen to 1/e."""
    if isinstance(momentum, Schedule):
        return momentum
    constants = learning_parameter_schedule(momentum, 1, epoch_size)
    if min(constants.values) < 0:
        raise Error(f"a time constant cannot be negative, and one is {min(constants.values)}")
    return replace(constants, values=tuple(math.exp(-1 / n) if n else 0.0 for n in constants.values))
