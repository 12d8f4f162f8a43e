"""The learners, with the arguments and defaults of CNTK 2.7. docs/training.md explains the arguments."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from cntk.learners.learner import Learner
from cntk.learners.rules import Adam, MomentumSgd, Regularization, Sgd
from cntk.learners.schedules import (
    IGNORE,
    Schedule,
    Values,
    learning_parameter_schedule,
    momentum_as_time_constant_schedule,
)
from cntk2onnx.errors import UnsupportedError

_VARIANCE_MOMENTUM = momentum_as_time_constant_schedule(720_000)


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
    return _learner(Sgd(), [], **locals())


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
    return _learner(MomentumSgd(unit_gain), [momentum], **locals())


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
    return _learner(Adam(unit_gain, epsilon, adamax), [momentum, variance_momentum], **locals())


def _learner(
    rule: Sgd,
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
    if any(learning_parameter_schedule(gaussian_noise_injection_std_dev).values):
        raise UnsupportedError("noise injection is not supported: leave gaussian_noise_injection_std_dev at 0")
    if use_mean_gradient and minibatch_size is None:
        minibatch_size = IGNORE

    def sized(values: Values) -> Schedule:
        schedule = learning_parameter_schedule(values, minibatch_size, epoch_size)
        return replace(schedule, minibatch_size=minibatch_size) if schedule.minibatch_size is None else schedule

    rate = sized(lr)
    if use_mean_gradient and isinstance(lr, Schedule) and rate.minibatch_size == 1:
        rate = replace(rate, minibatch_size=IGNORE)
    regularization = Regularization(
        l1_regularization_weight,
        l2_regularization_weight,
        gradient_clipping_threshold_per_sample,
        gradient_clipping_with_truncation,
    )
    return Learner(parameters, rule, regularization, rate, [sized(x) for x in momenta], minibatch_size)
