"""Update rules and their schedules, under the names of `cntk.learners`."""

from cntk2onnx.learners.learner import Learner
from cntk2onnx.learners.optimizers import adam, momentum_sgd, sgd
from cntk2onnx.learners.schedules import (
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
