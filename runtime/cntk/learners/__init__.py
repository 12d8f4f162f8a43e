"""Update rules and their schedules, under the names of `cntk.learners`."""

from cntk.learners.learner import Learner
from cntk.learners.optimizers import adam, momentum_sgd, sgd
from cntk.learners.schedules import (
    IGNORE,
    UnitType,
    learning_parameter_schedule,
    learning_parameter_schedule_per_sample,
    learning_rate_schedule,
    momentum_as_time_constant_schedule,
    momentum_schedule,
    momentum_schedule_per_sample,
)

__all__ = [
    "IGNORE",
    "Learner",
    "UnitType",
    "adam",
    "learning_parameter_schedule",
    "learning_parameter_schedule_per_sample",
    "learning_rate_schedule",
    "momentum_as_time_constant_schedule",
    "momentum_schedule",
    "momentum_schedule_per_sample",
    "momentum_sgd",
    "sgd",
]
