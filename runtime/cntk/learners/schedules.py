"""Learning rates and momenta that change as training goes on."""

from __future__ import annotations

import enum
import math
import warnings
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from numbers import Integral, Real
from typing import Any, ClassVar, TypeAlias

from cntk2onnx.errors import Error
from cntk2onnx.formats.v2.dictionary_schema import Size

IGNORE = 0
"""As a minibatch size: a value applies to each minibatch, whatever its size."""


class UnitType(enum.Enum):
    sample = "sample"
    minibatch = "minibatch"


@dataclass
class Schedule:
    """Index it with a count of samples or, if it goes `by_sweep`, of sweeps."""

    ignored_minibatch_size: ClassVar[int] = IGNORE
    full_data_sweep: ClassVar[int] = 0

    values: tuple[float, ...]
    changes: tuple[int, ...] = ()
    """The counts at which the second and later values take over."""
    epoch_size: int = 0
    minibatch_size: int = IGNORE
    """The number of samples that a value is meant for."""
    is_minibatch_size_explicitly_specified: bool = False
    """If not, a learner gives it its own."""

    @property
    def by_sweep(self) -> bool:
        return not self.epoch_size

    def __getitem__(self, count: int) -> float:
        return self.values[bisect_right(self.changes, count)]

    def as_saved(self) -> dict[str, Any]:
        """As CNTK's checkpoints have it: each value under the count at which it ends."""
        ends = [*self.changes, self.changes[-1] + 1 if self.changes else 0]
        return {
            "type": "TrainingParameterSchedule",
            "version": Size(2),
            "epoch_size": Size(self.epoch_size),
            "ref_mb_size": Size(self.minibatch_size),
            "schedule": {str(end): value for end, value in zip(ends, self.values, strict=True)},
        }

    @staticmethod
    def from_saved(saved: Mapping[str, Any]) -> Schedule:
        ends, values = zip(*sorted((int(end), float(value)) for end, value in saved["schedule"].items()), strict=True)
        # The first version has a unit, which is 0 for a sample and 1 for a minibatch.
        size = saved["ref_mb_size"] if "ref_mb_size" in saved else saved["unit"] == 0
        return Schedule(values, ends[:-1], int(saved["epoch_size"]), int(size), True)


Values: TypeAlias = float | Sequence[float | tuple[int, float]] | Schedule
"""One value, or a value for each epoch, where (n, value) stands for n epochs. The last value stays."""


def learning_parameter_schedule(
    schedule: Values, minibatch_size: int | None = None, epoch_size: int | None = None
) -> Schedule:
    """`epoch_size` is in samples. Without it, an epoch ends with each sweep through the data."""
    if isinstance(schedule, Schedule):
        return schedule
    items: list[Any] = schedule if isinstance(schedule, list) else [(1, schedule)]
    pairs = [item if isinstance(item, tuple) else (1, item) for item in items]
    if not pairs or not all(len(p) == 2 and isinstance(p[1], Real) and not math.isnan(p[1]) for p in pairs):
        raise Error(f"a schedule is a number, or a list of numbers or of (epochs, number) pairs, not {schedule!r}")
    if epoch_size is not None and not isinstance(schedule, list):
        warnings.warn("a single number never changes, so its epoch_size is ignored", RuntimeWarning, stacklevel=2)
        epoch_size = None
    unit = whole_number("epoch_size", epoch_size or 0)
    changes = accumulate(whole_number("a number of epochs", epochs, least=1) * (unit or 1) for epochs, _ in pairs[:-1])
    size = whole_number("minibatch_size", minibatch_size or 0)
    return Schedule(tuple(float(value) for _, value in pairs), tuple(changes), unit, size, minibatch_size is not None)


def whole_number(what: str, value: Any, least: int = 0) -> int:
    if not isinstance(value, Integral) or int(value) < least:
        raise Error(f"{what} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def learning_parameter_schedule_per_sample(schedule: Values, epoch_size: int | None = None) -> Schedule:
    return learning_parameter_schedule(schedule, 1, epoch_size)


def training_parameter_schedule(
    schedule: Values, unit: UnitType | str = UnitType.minibatch, epoch_size: int | None = None
) -> Schedule:
    """As in CNTK, only `UnitType.sample` means a sample. The string "sample" is accepted, and means a minibatch."""
    per_sample = UnitType(unit) is unit is UnitType.sample
    result = learning_parameter_schedule(schedule, 1 if per_sample else IGNORE, epoch_size)
    return replace(result, is_minibatch_size_explicitly_specified=True)


def learning_rate_schedule(lr: Values, unit: UnitType | str, epoch_size: int | None = None) -> Schedule:
    return training_parameter_schedule(lr, unit, epoch_size)


def momentum_schedule(momentum: Values, epoch_size: int | None = None, minibatch_size: int | None = None) -> Schedule:
    return learning_parameter_schedule(momentum, minibatch_size, epoch_size)


def momentum_schedule_per_sample(momentum: Values, epoch_size: int | None = None) -> Schedule:
    return learning_parameter_schedule(momentum, 1, epoch_size)


def momentum_as_time_constant_schedule(momentum: Values, epoch_size: int | None = None) -> Schedule:
    """A time constant of n is a momentum of exp(-1 / n) per sample, and one of 0 is no momentum."""
    if isinstance(momentum, Schedule):
        return replace(momentum, is_minibatch_size_explicitly_specified=True)
    constants = learning_parameter_schedule(momentum, 1, epoch_size)
    if min(constants.values) < 0:
        raise Error(f"a time constant cannot be negative, and one is {min(constants.values)}")
    return replace(constants, values=tuple(math.exp(-1 / n) if n else 0.0 for n in constants.values))
