"""Random tensors, under the names of `cntk.random`. Each evaluation draws anew, with CNTK's distribution."""

from __future__ import annotations

from typing import Any

from numpy.typing import DTypeLike

from cntk._building.function import Function
from cntk._building.primitives import Tensor, primitive, random_state
from cntk.default_options import overridden
from cntk.variables import DEFAULT_DTYPE, ShapeLike, as_dtype, as_shape


def _draws(distribution: str, parameters: list[float], seed: int | None) -> dict[str, Any]:
    arguments = [float(parameter) for parameter in parameters]
    return {"randomDistributionType": distribution, "randomDistributionArgs": arguments, **random_state(seed)}


def _shaped(draws: dict[str, Any], shape: ShapeLike, dtype: DTypeLike, name: str) -> Function:
    attributes = draws | {"newShape": as_shape(shape), "newDataType": as_dtype(overridden(None, "dtype", dtype))}
    return primitive("RandomDistribution", name=name, attributes=attributes)


def _like(draws: dict[str, Any], x: Tensor, name: str) -> Function:
    return primitive("RandomDistribution", x, name=name, attributes=draws)


def uniform(
    shape: ShapeLike,
    dtype: DTypeLike = DEFAULT_DTYPE,
    low: float = 0.0,
    high: float = 1.0,
    seed: int | None = None,
    name: str = "",
) -> Function:
    """Values in [low, high)."""
    return _shaped(_draws("uniform", [low, high], seed), shape, dtype, name)


def normal(
    shape: ShapeLike,
    dtype: DTypeLike = DEFAULT_DTYPE,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: int | None = None,
    name: str = "",
) -> Function:
    """Gaussian values whose standard deviation is `scale`."""
    return _shaped(_draws("normal", [mean, scale], seed), shape, dtype, name)


def gumbel(
    shape: ShapeLike,
    dtype: DTypeLike = DEFAULT_DTYPE,
    loc: float = 0.0,
    scale: float = 1.0,
    seed: int | None = None,
    name: str = "",
) -> Function:
    """Gumbel values whose mode is `loc`."""
    return _shaped(_draws("gumbel", [loc, scale], seed), shape, dtype, name)


def bernoulli(
    shape: ShapeLike, dtype: DTypeLike = DEFAULT_DTYPE, mean: float = 0.5, seed: int | None = None, name: str = ""
) -> Function:
    """1 with the probability `mean`, else 0."""
    return _shaped(_draws("bernoulli", [mean], seed), shape, dtype, name)


def uniform_like(x: Tensor, low: float = 0.0, high: float = 1.0, seed: int | None = None, name: str = "") -> Function:
    """`uniform` with the shape and dynamic axes of x."""
    return _like(_draws("uniform", [low, high], seed), x, name)


def normal_like(x: Tensor, mean: float = 0.0, scale: float = 1.0, seed: int | None = None, name: str = "") -> Function:
    """`normal` with the shape and dynamic axes of x."""
    return _like(_draws("normal", [mean, scale], seed), x, name)


def gumbel_like(x: Tensor, loc: float = 0.0, scale: float = 1.0, seed: int | None = None, name: str = "") -> Function:
    """`gumbel` with the shape and dynamic axes of x."""
    return _like(_draws("gumbel", [loc, scale], seed), x, name)


def bernoulli_like(x: Tensor, mean: float = 0.5, seed: int | None = None, name: str = "") -> Function:
    """`bernoulli` with the shape and dynamic axes of x."""
    return _like(_draws("bernoulli", [mean], seed), x, name)
