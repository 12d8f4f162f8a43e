"""CNTK's update rules, as core nodes. What is one number for a whole step is computed in float64, as CNTK does."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from cntk2onnx import core
from cntk2onnx.core import Node
from cntk2onnx.errors import Error


@dataclass(frozen=True)
class Pace:
    """The numbers that all parameters of a learner share in one step."""

    rate: Node
    momenta: Sequence[Node]
    """Scaled to the size of this minibatch, and 1 while the learner rests."""
    active: Node
    """0 if the learning rate is 0, which leaves the learner's state as it is too; otherwise 1."""
    number: Node
    """Which of the learner's updates this is, from 1."""


def _scaled(x: Node, factor: Node) -> Node:
    return x * core.cast(factor, x.dtype)


@dataclass(frozen=True)
class Sgd:
    slots: ClassVar[tuple[str, ...]] = ()
    """What the rule remembers about each parameter."""

    def step(self, gradient: Node, slots: Sequence[Node], pace: Pace, rows: Node | None) -> tuple[Node, Sequence[Node]]:
        """What to subtract from the parameter, and the new slots. `rows` marks those of a sparse gradient."""
        return _scaled(gradient, pace.rate), ()


@dataclass(frozen=True)
class MomentumSgd(Sgd):
    slots: ClassVar[tuple[str, ...]] = ("velocity",)
    unit_gain: bool

    def _gain(self, pace: Pace) -> Node:
        return 1 - pace.momenta[0] if self.unit_gain else pace.active

    def step(self, gradient: Node, slots: Sequence[Node], pace: Pace, rows: Node | None) -> tuple[Node, Sequence[Node]]:
        if rows is not None:
            # CNTK leaves the other rows alone, and here keeps the rate outside the average.
            moved = _scaled(slots[0], pace.momenta[0]) + _scaled(gradient, self._gain(pace))
            return core.masked(_scaled(moved, pace.rate), rows), [core.where(rows, moved, slots[0])]
        # The rate is inside the average, so a new rate takes effect gradually.
        velocity = _scaled(slots[0], pace.momenta[0]) + _scaled(gradient, self._gain(pace) * pace.rate)
        return _scaled(velocity, pace.active), [velocity]


@dataclass(frozen=True)
class Adam(MomentumSgd):
    slots: ClassVar[tuple[str, ...]] = ("mean", "variance")
    epsilon: float
    adamax: bool

    def __post_init__(self) -> None:
        if not self.epsilon >= 0:
            raise Error(f"epsilon cannot be {self.epsilon}")

    def step(self, gradient: Node, slots: Sequence[Node], pace: Pace, rows: Node | None) -> tuple[Node, Sequence[Node]]:
        momentum, decay = pace.momenta
        mean = _scaled(slots[0], momentum) + _scaled(gradient, self._gain(pace))
        rate = pace.rate * core.guarded_reciprocal(1 - core.guarded_power(momentum, pace.number))
        if self.adamax:
            variance = spread = core.maximum(_scaled(slots[1], decay), _scaled(core.absolute(gradient), pace.active))
        else:
            # CNTK subtracts in the parameter's precision. With its default decay, that shows in the third digit.
            rounded = core.cast(decay, gradient.dtype)
            variance = slots[1] * rounded + (1 - rounded) * gradient * gradient
            spread = core.sqrt(variance)
            rate = rate * core.sqrt(1 - core.guarded_power(decay, pace.number))
        return _scaled(mean / (spread + self.epsilon), rate), [mean, variance]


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
                gradient = _clamped(gradient, limit)
            else:
                gradient = gradient * (limit / core.maximum(core.sqrt(core.sum_all(gradient * gradient)), limit))
        return gradient + _scaled(value, samples * self.l2) if self.l2 else gradient

    def after(self, value: Node, rate: Node, samples: Node) -> Node:
        """L1 moves the updated value towards zero, and not past it."""
        return value - _clamped(value, core.cast(rate * samples * self.l1, value.dtype)) if self.l1 else value


def _clamped(x: Node, limit: Node) -> Node:
    return core.maximum(core.minimum(x, limit), -limit)
