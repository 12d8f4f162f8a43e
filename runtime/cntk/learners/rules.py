"""CNTK's update rules, as core nodes. What is one number for a whole step is computed in float64, as CNTK does.

A rule is a few passes over memory that do next to no arithmetic, so numbers are multiplied together before they meet
a tensor.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, cast

import numpy as np

from cntk2onnx import core
from cntk2onnx.core import Node
from cntk2onnx.core.primitives.math import Elementwise
from cntk2onnx.core.primitives.move import Reshape
from cntk2onnx.errors import Error
from cntk2onnx.execution.training_step import Gradient

Step = tuple[Node, Sequence[Node]]
"""The parameter's next value, and the next values of its slots."""
_clip = Elementwise(lambda op, low, high, x: op.Clip(x, low, high), lambda low, high, x: np.clip(x, low, high))
_SMALLEST = float(np.finfo(np.float32).tiny)
_UNBOUNDED = 1e20


@dataclass(frozen=True)
class Pace:
    """The numbers that all parameters of a learner share in one step."""

    rate: Node
    momenta: Sequence[Node]
    """Scaled to the size of this minibatch."""
    count: Node
    """What `Rule.counted` gave."""
    momentum_pauses: bool
    """Whether the momentum's schedule has a 0."""


def scaled(x: Node, factor: Node) -> Node:
    return x * core.cast(factor, x.dtype)


def scaled_gradient(gradient: Node, factor: Node) -> Node:
    """For a gradient that has no other use. That of a matrix is a product, which takes the factor at no cost."""
    product = gradient.inputs[0] if isinstance(gradient.primitive, Reshape) else gradient
    if product.primitive != core.matmul:
        return scaled(gradient, factor)
    return core.reshape(core.matmul(product.inputs[0], scaled(product.inputs[1], factor)), gradient.shape)


def _average(old: Node, new: Node, decay: Node) -> Node:
    """A moving average of squares. CNTK subtracts in the parameter's precision, which can show in the third digit."""
    rounded = core.cast(decay, new.dtype)
    return old * rounded + (1 - rounded) * new * new


@dataclass(frozen=True)
class Rule:
    """Plain gradient descent, and the base of the other rules."""

    slots: ClassVar[Mapping[str, float]] = {}
    """What is remembered about each cell of a parameter, with its first value, in the order of CNTK's checkpoints."""
    counts: ClassVar[bool] = False
    """Whether it remembers one number for the whole learner."""

    @property
    def reports_momentum(self) -> bool:
        """CNTK tells progress writers only the momentum of `momentum_sgd`."""
        return type(self) is Momentum

    def leaves_rows_alone(self, sparse: bool) -> bool:
        return not self.slots

    def counted(self, count: Node, momenta: Sequence[Node], samples: Node) -> Node:
        return count + 1

    def step(self, value: Node, gradient: Gradient, slots: Sequence[Node], pace: Pace) -> Step:
        return value + scaled_gradient(gradient.value, -pace.rate), ()


@dataclass(frozen=True)
class Momentum(Rule):
    slots: ClassVar[Mapping[str, float]] = {"velocity": 0}
    unit_gain: bool

    def leaves_rows_alone(self, sparse: bool) -> bool:
        return sparse

    def _gain(self, pace: Pace) -> Node:
        return 1 - pace.momenta[0] if self.unit_gain else core.constant(1, core.FLOAT64)

    def _unless_paused(self, new: Node, old: Node, pace: Pace) -> Node:
        """Some of CNTK's rules do not touch their average while the momentum is 0."""
        return core.where(core.greater(pace.momenta[0], 0), new, old) if pace.momentum_pauses else new

    def step(self, value: Node, gradient: Gradient, slots: Sequence[Node], pace: Pace) -> Step:
        if gradient.sparse:
            velocity = scaled(slots[0], pace.momenta[0]) + scaled(gradient.value, self._gain(pace))
            return value - scaled(velocity, pace.rate), [self._unless_paused(velocity, slots[0], pace)]
        # For a dense gradient the rate is inside the average, so a new rate takes effect gradually.
        velocity = scaled(slots[0], pace.momenta[0]) + scaled_gradient(gradient.value, self._gain(pace) * pace.rate)
        return value - velocity, [velocity]


@dataclass(frozen=True)
class Nesterov(Momentum):
    def leaves_rows_alone(self, sparse: bool) -> bool:
        return False

    def step(self, value: Node, gradient: Gradient, slots: Sequence[Node], pace: Pace) -> Step:
        newest = scaled_gradient(gradient.value, self._gain(pace) * pace.rate)
        if gradient.sparse:
            # CNTK averages only the rows that were read, without the rate. Without momentum it does nothing.
            moved = scaled(slots[0], pace.momenta[0]) + scaled(gradient.value, self._gain(pace))
            velocity = cast(Node, gradient.rows.merge(slots[0], moved))
            following = value - scaled(velocity, pace.momenta[0]) - newest
            return self._unless_paused(following, value, pace), [self._unless_paused(velocity, slots[0], pace)]
        velocity = scaled(slots[0], pace.momenta[0]) + newest
        return value - scaled(velocity, pace.momenta[0]) - newest, [velocity]


@dataclass(frozen=True)
class Adam(Momentum):
    slots: ClassVar[Mapping[str, float]] = {"variance": 0, "mean": 0}
    counts: ClassVar[bool] = True
    epsilon: float
    adamax: bool

    def __post_init__(self) -> None:
        if not self.epsilon >= 0:
            raise Error(f"epsilon cannot be {self.epsilon}")

    def leaves_rows_alone(self, sparse: bool) -> bool:
        return False

    def step(self, value: Node, gradient: Gradient, slots: Sequence[Node], pace: Pace) -> Step:
        (momentum, decay), g = pace.momenta, gradient.value
        mean = scaled(slots[1], momentum) + scaled(g, self._gain(pace))
        rate = pace.rate * core.guarded_reciprocal(1 - core.guarded_power(momentum, pace.count))
        if self.adamax:
            variance = spread = core.maximum(scaled(slots[0], decay), core.absolute(g))
        else:
            variance = _average(slots[0], g, decay)
            spread, rate = core.sqrt(variance), rate * core.sqrt(1 - core.guarded_power(decay, pace.count))
        return value - scaled(mean / (spread + self.epsilon), rate), [variance, mean]


@dataclass(frozen=True)
class FsAdagrad(Momentum):
    slots: ClassVar[Mapping[str, float]] = {"variance": 0, "mean": 0}
    counts: ClassVar[bool] = True

    def leaves_rows_alone(self, sparse: bool) -> bool:
        return False

    def counted(self, count: Node, momenta: Sequence[Node], samples: Node) -> Node:
        return momenta[1] * count + (1 - momenta[1]) * samples

    def step(self, value: Node, gradient: Gradient, slots: Sequence[Node], pace: Pace) -> Step:
        g, target = gradient.value, core.sqrt(pace.count)
        variance = _average(slots[0], g, pace.momenta[1])
        # A gradient is scaled to the size `target`, but made at most 10 times larger.
        spread = core.maximum(core.sqrt(variance), core.cast(core.maximum(target / 10, _SMALLEST), g.dtype))
        mean = scaled(slots[1], pace.momenta[0]) + scaled(g / spread, self._gain(pace) * target)
        return value - scaled(mean, pace.rate), [variance, self._unless_paused(mean, slots[1], pace)]


@dataclass(frozen=True)
class Adagrad(Rule):
    slots: ClassVar[Mapping[str, float]] = {"squares": 0}
    normalizes: bool
    """Whether the factors of a parameter's cells are divided by their mean."""

    def leaves_rows_alone(self, sparse: bool) -> bool:
        return sparse or not self.normalizes

    def _moved(self, value: Node, gradient: Gradient, factors: Node, pace: Pace) -> Node:
        rate = core.cast(pace.rate, value.dtype)
        return value - gradient.value * factors * (rate / gradient.rows.mean(factors) if self.normalizes else rate)

    def step(self, value: Node, gradient: Gradient, slots: Sequence[Node], pace: Pace) -> Step:
        squares = slots[0] + gradient.value * gradient.value
        return self._moved(value, gradient, 1 / core.sqrt(squares + float(np.float32(1e-16))), pace), [squares]


@dataclass(frozen=True)
class RmsProp(Adagrad):
    slots: ClassVar[Mapping[str, float]] = {"variance": 0, "signs": 0, "steps": 0.02}
    counts: ClassVar[bool] = True
    gamma: float
    increase: float
    decrease: float
    largest: float
    smallest: float

    def __post_init__(self) -> None:
        if not (0 < self.gamma < 1 and 0 < self.decrease < 1 < self.increase and 0 < self.smallest < self.largest):
            raise Error("rmsprop needs 0 < gamma < 1, 0 < dec < 1 < inc and 0 < min < max")

    def leaves_rows_alone(self, sparse: bool) -> bool:
        return False

    def step(self, value: Node, gradient: Gradient, slots: Sequence[Node], pace: Pace) -> Step:
        # The average starts as the first square.
        decay = core.masked(core.constant(self.gamma, core.FLOAT64), core.greater(pace.count, 1))
        variance, signs = _average(slots[0], gradient.value, decay), core.sign(gradient.value)
        steps = self._adapted(slots[2], signs * slots[1])
        factors = steps / core.sqrt(variance + float(np.float32(1e-6)))
        moved = self._moved(value, Gradient(gradient.value), factors, pace)
        if self.normalizes and self.largest > _UNBOUNDED:
            # Once a step size has overflowed, CNTK multiplies by 0 in a way that leaves the parameter as it is.
            moved = core.where(core.equal(core.sum_all(factors), math.inf), value, moved)
        return moved, [variance, signs, steps]

    def _adapted(self, steps: Node, agreement: Node) -> Node:
        """A step size grows where the gradient has kept its sign, and otherwise shrinks. Selecting is slow."""
        if self.largest < self.slots["steps"]:  # Only then can one that shrinks be above the upper limit.
            grown, shrunk = core.minimum(steps * self.increase, self.largest), steps * self.decrease
            return core.where(core.greater(agreement, 0), grown, core.maximum(shrunk, self.smallest))
        return _clip(self.smallest, self.largest, steps * core.maximum(agreement * self.increase, self.decrease))


@dataclass(frozen=True)
class Adadelta(Rule):
    slots: ClassVar[Mapping[str, float]] = {"variance": 0, "squared_steps": 0}
    rho: float
    epsilon: float

    def step(self, value: Node, gradient: Gradient, slots: Sequence[Node], pace: Pace) -> Step:
        decay = core.constant(self.rho, core.FLOAT64)
        variance = _average(slots[0], gradient.value, decay)
        step = core.sqrt((slots[1] + self.epsilon) / (variance + self.epsilon)) * gradient.value
        return value - scaled(step, pace.rate), [variance, _average(slots[1], step, decay)]


@dataclass(frozen=True)
class Regularization:
    """Everything here is per sample, so it grows with the number of samples that a gradient is the sum of."""

    l1: float
    l2: float
    threshold: float
    truncate: bool

    def __post_init__(self) -> None:
        if not (0 <= self.l1 < math.inf and 0 <= self.l2 < math.inf):
            raise Error(f"regularization weights must be finite and not negative, but are {self.l1} and {self.l2}")
        if not self.threshold > 0:
            raise Error(f"the gradient clipping threshold must be above 0, not {self.threshold}")

    def before(self, gradient: Node, value: Node, samples: Node) -> Node:
        """Clips the gradient, and adds the L2 term."""
        if self.threshold < math.inf:
            limit = core.cast(samples * self.threshold, gradient.dtype)
            if self.truncate:
                gradient = _clip(-limit, limit, gradient)
            else:
                gradient = gradient * (limit / core.maximum(core.sqrt(core.sum_all(gradient * gradient)), limit))
        return gradient + scaled(value, samples * self.l2) if self.l2 else gradient

    def after(self, value: Node, rate: Node, samples: Node) -> Node:
        """L1 moves the updated value towards zero, and not past it."""
        limit = core.cast(rate * samples * self.l1, value.dtype)
        return value - _clip(-limit, limit, value) if self.l1 else value
