"""Dropout, distributions and weighted sampling. The draws have CNTK's distributions, not its bits."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from cntk2onnx import core
from cntk2onnx.core import Node
from cntk2onnx.core.primitives import random
from cntk2onnx.errors import GraphError, UnsupportedError
from cntk2onnx.lowering.ops.context import Call
from cntk2onnx.lowering.ops.operand import Level, Operand
from cntk2onnx.lowering.ops.registry import cntk_op

_REQUIREMENTS: dict[str, tuple[Callable[..., bool], str]] = {
    "uniform": (lambda low, high: low < high, "a low end below its high end"),
    "normal": (lambda mean, scale: scale >= 0, "a scale that is not negative"),
    "gumbel": (lambda location, scale: scale >= 0, "a scale that is not negative"),
    "bernoulli": (lambda mean: 0 <= mean <= 1, "a mean between 0 and 1"),
}


def _as_int64(value: int) -> int:
    """CNTK's seeds are unsigned."""
    return (int(value) + 2**63) % 2**64 - 2**63


def _stream(call: Call) -> random.RandomStream:
    """The node's own stream of the graph's one state, which starts as that of the first node to draw."""
    context, seed = call.context, _as_int64(call.get("rngSeed", 0))
    context.saved_rng[call.uid] = seed, _as_int64(call.get("rngOffset", 0))
    first_seed, _ = next(iter(context.saved_rng.values()))
    # The position keeps apart nodes with equal seeds. Neither it nor the distance between automatic seeds changes
    # when a script builds its graph again, as ids do, so a checkpoint's state resumes the same draws.
    position = context.rng_positions.setdefault(call.uid, len(context.rng_positions))
    return random.RandomStream(context.rng, _as_int64((seed - first_seed) * 2**20 + position))


@cntk_op("RandomDistribution", broadcasts=True)
def random_distribution(call: Call, like: Operand | None = None) -> Operand:
    """Uniform, normal, Gumbel or Bernoulli draws, of a given shape or like an operand."""
    name, parameters = call["randomDistributionType"], [float(x) for x in call["randomDistributionArgs"]]
    if name not in _REQUIREMENTS:
        raise UnsupportedError(f"the distribution {name!r} is not one of {', '.join(_REQUIREMENTS)}")
    holds, requirement = _REQUIREMENTS[name]
    if len(parameters) != holds.__code__.co_argcount or not holds(*parameters):
        raise GraphError(f"a {name} distribution needs {requirement}, but its parameters are {parameters}")
    if like is None:
        layout, shape, dtype = None, (1, *call["newShape"]), np.dtype(call["newDataType"])
    else:
        layout, shape, dtype = like.layout, like.all_rows().shape, like.dtype
    # As in CNTK, two evaluations of n values draw what one evaluation of 2 n values does.
    stream = _stream(call).continued(math.prod(call["newShape"])) if like is None else _stream(call)
    return Operand.of(random.draw(stream, name.capitalize(), parameters, shape, dtype), layout)


@cntk_op("Dropout", broadcasts=True)
def dropout(call: Call, x: Operand) -> Operand:
    """The identity, except in training, where it zeroes values at random and scales up the rest."""
    rate = call["dropoutRate"]
    if not 0 <= rate < 1:
        raise GraphError(f"the dropout rate must be at least 0 and less than 1, not {rate}")
    if rate == 0 or not call.context.training:
        return x
    value = x.all_rows()
    kept = random.draw(_stream(call), "Bernoulli", [1 - rate], value.shape, x.dtype)
    return Operand.of(value * (kept * (1 / (1 - rate))), x.layout)


def _sampling_weights(call: Call, operand: Operand) -> Node:
    """The weights as a vector. What cannot be checked now, the sampling domain checks on each run."""
    count, distinct = call["numSamples"], not call["allowDuplicates"]
    if count < 1:
        raise GraphError(f"the number of samples must be at least 1, not {count}")
    if operand.level != Level.STATIC:  # CNTK too builds such a graph, and refuses to run it.
        raise UnsupportedError("the sampling weights must be the same for all samples, but they have dynamic axes")
    classes = core.size(operand.shape)
    if any(size != 1 for size in operand.shape[:-1]):
        raise GraphError(f"the sampling weights must be one row, but have the shape {core.describe(operand.shape)}")
    if distinct and isinstance(classes, int) and classes <= count:
        raise GraphError(
            f"without duplicates, the number of samples ({count}) must be less than the number of classes ({classes})"
        )
    weights = core.reshape(operand.only_row(), (classes,))
    if weights.array is not None:
        unusable = weights.array[~np.isfinite(weights.array) | (weights.array < 0)]
        if unusable.size:
            raise GraphError(f"sampling weights must be finite and not negative, but one is {unusable[0]}")
        weighted, needed = np.count_nonzero(weights.array), count if distinct else 1
        if weighted < needed:
            raise GraphError(f"not enough classes: {weighted} have a weight above zero, and the samples need {needed}")
    return weights


@cntk_op("RandomSample")
def random_sample(call: Call, operand: Operand) -> Operand:
    """One-hot rows for classes drawn by weight, with or without duplicates."""
    weights = _sampling_weights(call, operand)
    classes = random.sample(_stream(call), weights, call["numSamples"], distinct=not call["allowDuplicates"])
    return Operand.static(core.one_hot(classes, weights.shape[0], weights.dtype))


@cntk_op("RandomSampleInclusionFrequency")
def inclusion_frequency(call: Call, operand: Operand) -> Operand:
    """How often each class is expected in a RandomSample, by CNTK's estimate."""
    weights = _sampling_weights(call, operand)
    if call["allowDuplicates"]:
        frequencies = random.frequency(weights, call["numSamples"])
    else:
        # CNTK estimates again only when the weights change.
        stream = _stream(call) if weights.array is None else _stream(call).frozen()
        frequencies = random.frequency_distinct(stream, weights, call["numSamples"])
    return Operand.static(core.reshape(frequencies, operand.shape))
