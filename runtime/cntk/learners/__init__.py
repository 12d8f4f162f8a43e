"""Update rules and their schedules, under the names of `cntk.learners`."""

from cntk._missing import missing
from cntk.learners.by_graph import universal
from cntk.learners.learner import Learner, UserLearner
from cntk.learners.optimizers import (
    adadelta,
    adagrad,
    adam,
    default_unit_gain_value,
    fsadagrad,
    momentum_sgd,
    nesterov,
    rmsprop,
    set_default_unit_gain_value,
    sgd,
)
from cntk.learners.schedules import (
    IGNORE,
    UnitType,
    learning_parameter_schedule,
    learning_parameter_schedule_per_sample,
    learning_rate_schedule,
    momentum_as_time_constant_schedule,
    momentum_schedule,
    momentum_schedule_per_sample,
    training_parameter_schedule,
)

__all__ = [
    "IGNORE",
    "Learner",
    "UnitType",
    "UserLearner",
    "adadelta",
    "adagrad",
    "adam",
    "default_unit_gain_value",
    "fsadagrad",
    "learning_parameter_schedule",
    "learning_parameter_schedule_per_sample",
    "learning_rate_schedule",
    "momentum_as_time_constant_schedule",
    "momentum_schedule",
    "momentum_schedule_per_sample",
    "momentum_sgd",
    "nesterov",
    "rmsprop",
    "set_default_unit_gain_value",
    "sgd",
    "training_parameter_schedule",
    "universal",
]

# The add-on library cntkx imports these for one learner of its own. The rest of its module works without them.
_infer_learning_parameter_schedule = _infer_learning_rate_schedule_and_ref_minibatch_size = _verify_momentum_type = (
    missing("a learner built from CNTK's C++ bindings", "use adam or another learner of cntk.learners, or universal")
)
