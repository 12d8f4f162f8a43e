"""Starting values for parameters, under the names of `cntk.initializer`: for a seed, the same numbers as CNTK's.

The ranks say which axes of a shape count as outputs and as a filter. The last `filter_rank` axes are the filter.
The `output_rank` axes before them are outputs or, if it is negative, that many leading axes are.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

from cntk import _twister
from cntk._building.naming import name_functions
from cntk._building.seeds import AUTOMATIC_SEED, chosen_seed
from cntk2onnx.errors import GraphError

__all__ = [
    "DefaultParamInitScale", "SentinelValueForAutoSelectRandomSeed", "SentinelValueForInferParamInitRank", "bilinear",
    "glorot_normal", "glorot_uniform", "he_normal", "he_uniform", "initializer_with_rank", "normal",
    "truncated_normal", "uniform", "xavier",
]  # fmt: skip

Shape = tuple[int, ...]
Draw = Callable[[int, Any], _twister.Draws]
"""A distribution, from a seed and a scale."""

DefaultParamInitScale = 1.0
SentinelValueForAutoSelectRandomSeed = AUTOMATIC_SEED
SentinelValueForInferParamInitRank = 2**31 - 1
"""CNTK's way to say that no rank is given. None means the same."""


@dataclass(frozen=True)
class RandomInitializer:
    draw: Draw
    scale: float
    seed: int | None
    spread: Callable[[int, int], float] | None = None
    """A factor from the fan-in and the fan-out."""
    output_rank: int | None = None
    filter_rank: int | None = None

    def __post_init__(self) -> None:
        if not self.scale > 0:
            raise GraphError(f"the scale of an initializer must be positive, not {self.scale}")

    def seeded(self) -> RandomInitializer:
        """With its seed settled. A parameter keeps this until it knows its shape, so its clones start out equal."""
        return replace(self, seed=chosen_seed(self.seed))

    def __call__(self, shape: Shape, dtype: DTypeLike = np.float32) -> NDArray[Any]:
        values, filled = np.empty(math.prod(shape), dtype), 0
        if not values.size:
            return values.reshape(shape)
        number = np.promote_types(dtype, np.float32).type  # CNTK rounds both factors to the parameter's type first.
        factor = 1 if self.spread is None else self.spread(*self._fans(shape))
        draws = self.draw(chosen_seed(self.seed), number(factor) * number(self.scale))
        while filled < len(values):
            part = next(draws)[: len(values) - filled]
            values[filled : filled + len(part)] = part
            filled += len(part)
        return values.reshape(shape)

    def _fans(self, shape: Shape) -> tuple[int, int]:
        outputs, filters = _rank_or(self.output_rank, 1), _rank_or(self.filter_rank, 0)
        if abs(outputs) + filters > len(shape):
            raise GraphError(f"the output rank {outputs} and the filter rank {filters} exceed the shape {shape}")
        end = len(shape) - filters
        window = math.prod(shape[end:])
        fan_in = window * math.prod(shape[: end - outputs] if outputs >= 0 else shape[-outputs:end])
        return fan_in, math.prod(shape) * window // fan_in


def _rank_or(rank: int | None, default: int) -> int:
    return default if rank is None or rank == SentinelValueForInferParamInitRank else rank


def uniform(scale: float, seed: int | None = None) -> RandomInitializer:
    """Uniform in [-scale, scale]."""
    return RandomInitializer(_twister.uniform, scale, seed)


def normal(
    scale: float, output_rank: int | None = None, filter_rank: int | None = None, seed: int | None = None
) -> RandomInitializer:
    """Gaussian with the standard deviation `scale`."""
    return RandomInitializer(_twister.normal, scale, seed)


def truncated_normal(stdev: float, seed: int | None = None) -> RandomInitializer:
    """Gaussian, cut off at two standard deviations."""
    return RandomInitializer(_twister.truncated_normal, stdev, seed)


class FanInitializer(Protocol):
    def __call__(
        self, scale: float = 1, output_rank: int | None = None, filter_rank: int | None = None, seed: int | None = None
    ) -> RandomInitializer: ...


def _by_fans(draw: Draw, numerator: int, with_fan_out: bool) -> FanInitializer:
    def spread(fan_in: int, fan_out: int) -> float:
        return math.sqrt(numerator / (fan_in + fan_out * with_fan_out))

    def build(
        scale: float = 1, output_rank: int | None = None, filter_rank: int | None = None, seed: int | None = None
    ) -> RandomInitializer:
        return RandomInitializer(draw, scale, seed, spread, output_rank, filter_rank)

    kind = "Uniform with the bound" if draw is _twister.uniform else "Gaussian with the standard deviation"
    build.__doc__ = f"{kind} scale * sqrt({numerator} / {'(fan-in + fan-out)' if with_fan_out else 'fan-in'})."
    return build


xavier = _by_fans(_twister.uniform, 3, with_fan_out=False)
glorot_uniform = _by_fans(_twister.uniform, 6, with_fan_out=True)
glorot_normal = _by_fans(_twister.normal, 2, with_fan_out=True)
he_uniform = _by_fans(_twister.uniform, 6, with_fan_out=False)
he_normal = _by_fans(_twister.normal, 2, with_fan_out=False)


def initializer_with_rank(initializer: Any, output_rank: int | None = None, filter_rank: int | None = None) -> Any:
    """The same initializer with the given ranks. Numbers, arrays and `bilinear` have no use for them."""
    if not isinstance(initializer, RandomInitializer):
        return initializer
    ranks: dict[str, Any] = {"output_rank": output_rank, "filter_rank": filter_rank}
    return replace(initializer, **{key: rank for key, rank in ranks.items() if rank is not None})


def bilinear(kernel_width: int, kernel_height: int) -> Callable[[Shape], NDArray[Any]]:
    """Kernels with which `convolution_transpose` interpolates each channel."""

    def fill(shape: Shape) -> NDArray[Any]:
        if kernel_width != kernel_height or shape != (*shape[:1] * 2, kernel_height, kernel_width):
            raise GraphError(f"bilinear kernels are square and have as many maps as channels, unlike {shape}")
        ramp = 1 - np.abs(np.arange(kernel_width) - (kernel_width - 1) / 2) / ((kernel_width + 1) // 2)
        return np.asarray(np.multiply.outer(np.eye(shape[0]), np.outer(ramp, ramp)))

    return fill


name_functions(globals())
