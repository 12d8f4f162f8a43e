"""The learners, with the arguments and defaults of CNTK 2.7. docs/training.md explains the arguments."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from cntk.learners import rules
from cntk.learners.built_in import BuiltInLearner
from cntk.learners.learner import Learner
from cntk.learners.schedules import (
    IGNORE,
    Schedule,
    Values,
    learning_parameter_schedule,
    learning_parameter_schedule_per_sample,
    momentum_as_time_constant_schedule,
    whole_number,
)

_VARIANCE_MOMENTUM = momentum_as_time_constant_schedule(720_000)
_ONE_PER_SAMPLE = learning_parameter_schedule_per_sample(1)
_defaults = SimpleNamespace(unit_gain=True)


def default_unit_gain_value() -> bool:
    return bool(_defaults.unit_gain)


def set_default_unit_gain_value(value: bool) -> None:
    """As in CNTK, it reaches only the learners that are given `unit_gain=default_unit_gain_value()`."""
    _defaults.unit_gain = value


def sgd(
    parameters: Iterable[Any],
    lr: Values,
    l1_regularization_weight: float = 0.0,
    l2_regularization_weight: float = 0.0,
    gaussian_noise_injection_std_dev: Values = 0.0,
    gradient_clipping_threshold_per_sample: float = math.inf,
    gradient_clipping_with_truncation: bool = True,
    use_mean_gradient: bool | None = None,
    minibatch_size: int | None = None,
    epoch_size: int | None = None,
) -> Learner:
    """Plain stochastic gradient descent."""
    return _learner(rules.Rule(), [], **locals())


def momentum_sgd(
    parameters: Iterable[Any],
    lr: Values,
    momentum: Values,
    unit_gain: bool = True,
    l1_regularization_weight: float = 0.0,
    l2_regularization_weight: float = 0.0,
    gaussian_noise_injection_std_dev: Values = 0.0,
    gradient_clipping_threshold_per_sample: float = math.inf,
    gradient_clipping_with_truncation: bool = True,
    use_mean_gradient: bool | None = None,
    minibatch_size: int | None = None,
    epoch_size: int | None = None,
) -> Learner:
    """Gradient descent on a moving average of the steps. With `unit_gain` its weights add up to 1."""
    return _learner(rules.Momentum(unit_gain), [momentum], **locals())


def nesterov(
    parameters: Iterable[Any],
    lr: Values,
    momentum: Values,
    unit_gain: bool = True,
    l1_regularization_weight: float = 0.0,
    l2_regularization_weight: float = 0.0,
    gaussian_noise_injection_std_dev: Values = 0.0,
    gradient_clipping_threshold_per_sample: float = math.inf,
    gradient_clipping_with_truncation: bool = True,
    use_mean_gradient: bool | None = None,
    minibatch_size: int | None = None,
    epoch_size: int | None = None,
) -> Learner:
    """Like `momentum_sgd`, but each step looks one step ahead along the average."""
    return _learner(rules.Nesterov(unit_gain), [momentum], **locals())


def adam(
    parameters: Iterable[Any],
    lr: Values,
    momentum: Values,
    unit_gain: bool = True,
    variance_momentum: Values = _VARIANCE_MOMENTUM,
    l1_regularization_weight: float = 0.0,
    l2_regularization_weight: float = 0.0,
    gaussian_noise_injection_std_dev: Values = 0.0,
    gradient_clipping_threshold_per_sample: float = math.inf,
    gradient_clipping_with_truncation: bool = True,
    use_mean_gradient: bool | None = None,
    epsilon: float = 1e-8,
    adamax: bool = False,
    minibatch_size: int | None = None,
    epoch_size: int | None = None,
) -> Learner:
    """Adam, or with `adamax` its variant that divides by the largest recent gradient."""
    return _learner(rules.Adam(unit_gain, epsilon, adamax), [momentum, variance_momentum], **locals())


def fsadagrad(
    parameters: Iterable[Any],
    lr: Values,
    momentum: Values,
    unit_gain: bool = True,
    variance_momentum: Values = _VARIANCE_MOMENTUM,
    l1_regularization_weight: float = 0.0,
    l2_regularization_weight: float = 0.0,
    gaussian_noise_injection_std_dev: Values = 0.0,
    gradient_clipping_threshold_per_sample: float = math.inf,
    gradient_clipping_with_truncation: bool = True,
    use_mean_gradient: bool | None = None,
    minibatch_size: int | None = None,
    epoch_size: int | None = None,
) -> Learner:
    """Momentum on gradients that were first divided by their recent root mean square."""
    return _learner(rules.FsAdagrad(unit_gain), [momentum, variance_momentum], **locals())


def adagrad(
    parameters: Iterable[Any],
    lr: Values,
    need_ave_multiplier: bool = True,
    l1_regularization_weight: float = 0.0,
    l2_regularization_weight: float = 0.0,
    gaussian_noise_injection_std_dev: Values = 0.0,
    gradient_clipping_threshold_per_sample: float = math.inf,
    gradient_clipping_with_truncation: bool = True,
    use_mean_gradient: bool | None = None,
    minibatch_size: int | None = None,
    epoch_size: int | None = None,
) -> Learner:
    """Divides by the root of all squared gradients so far. `need_ave_multiplier` makes a parameter's mean factor 1."""
    return _learner(rules.Adagrad(need_ave_multiplier), [], **locals())


def adadelta(
    parameters: Iterable[Any],
    lr: Values = _ONE_PER_SAMPLE,
    rho: float = 0.95,
    epsilon: float = 1e-8,
    l1_regularization_weight: float = 0.0,
    l2_regularization_weight: float = 0.0,
    gaussian_noise_injection_std_dev: Values = 0.0,
    gradient_clipping_threshold_per_sample: float = math.inf,
    gradient_clipping_with_truncation: bool = True,
    use_mean_gradient: bool | None = None,
    minibatch_size: int | None = None,
    epoch_size: int | None = None,
) -> Learner:
    """Scales by the ratio of recent steps to recent gradients, whose averages decay by `rho`."""
    return _learner(rules.Adadelta(rho, epsilon), [], **locals())


def rmsprop(
    parameters: Iterable[Any],
    lr: Values,
    gamma: float,
    inc: float,
    dec: float,
    max: float,
    min: float,
    need_ave_multiplier: bool = True,
    l1_regularization_weight: float = 0.0,
    l2_regularization_weight: float = 0.0,
    gaussian_noise_injection_std_dev: Values = 0.0,
    gradient_clipping_threshold_per_sample: float = math.inf,
    gradient_clipping_with_truncation: bool = True,
    use_mean_gradient: bool | None = None,
    minibatch_size: int | None = None,
    epoch_size: int | None = None,
) -> Learner:
    """RMSProp with a step size for each cell, which grows by `inc` while its gradient keeps its sign."""
    return _learner(rules.RmsProp(need_ave_multiplier, gamma, inc, dec, max, min), [], **locals())


def _learner(
    rule: rules.Rule,
    momenta: Sequence[Values],
    *,
    parameters: Iterable[Any],
    lr: Values,
    l1_regularization_weight: float,
    l2_regularization_weight: float,
    gaussian_noise_injection_std_dev: Values,
    gradient_clipping_threshold_per_sample: float,
    gradient_clipping_with_truncation: bool,
    use_mean_gradient: bool | None,
    minibatch_size: int | None,
    epoch_size: int | None,
    **_of_the_rule: Any,
) -> Learner:
    if use_mean_gradient and minibatch_size is None:
        minibatch_size = IGNORE

    def sized(values: Values) -> Schedule:
        schedule = learning_parameter_schedule(values, None, epoch_size if isinstance(values, list) else None)
        if schedule.is_minibatch_size_explicitly_specified or minibatch_size is None:
            return replace(schedule)
        return replace(schedule, minibatch_size=whole_number("minibatch_size", minibatch_size))

    rate = sized(lr)
    if use_mean_gradient and isinstance(lr, Schedule) and rate.minibatch_size == 1:
        rate.minibatch_size = IGNORE
    regularization = rules.Regularization(
        l1_regularization_weight,
        l2_regularization_weight,
        gradient_clipping_threshold_per_sample,
        gradient_clipping_with_truncation,
    )
    schedules = [rate, learning_parameter_schedule(gaussian_noise_injection_std_dev), *map(sized, momenta)]
    return BuiltInLearner(parameters, rule, regularization, schedules, minibatch_size)
