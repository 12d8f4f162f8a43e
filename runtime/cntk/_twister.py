"""CNTK's random numbers: C++'s `mt19937_64`, and Boost's uniform and normal distributions on top of it.

A distribution is an endless series of arrays, so that a large parameter is filled without large temporaries.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Words = Callable[[int], NDArray[np.uint64]]
"""Gives the next so many 64-bit numbers of a generator."""
Draws = Iterator[NDArray[Any]]

_STATE_WORDS = 312
_FIRST_BATCH, _LARGEST_BATCH = 1 << 9, 1 << 15

# The ziggurat of Marsaglia and Tsang covers the bell curve with layers of equal area. The lowest includes the tail.
_LAYERS, _TAIL_START, _LAYER_AREA = 128, 3.4426198558966521, 9.9125630353364611e-3


def twister(seed: int) -> Words:
    # Imported here, since a script that only evaluates does not need it.
    from randomgen import MT64  # type: ignore[import-untyped]

    key = [seed % 2**64]
    for place in range(1, _STATE_WORDS):  # This is how C++ spreads a seed over the state; randomgen hashes it instead.
        key.append((6364136223846793005 * (key[-1] ^ key[-1] >> 62) + place) % 2**64)
    generator: Any = MT64(0)
    generator.state = generator.state | {"state": {"key": np.array(key, np.uint64), "pos": _STATE_WORDS}}
    words: Words = generator.random_raw
    return words


def batches(seed: int) -> Iterator[NDArray[np.uint64]]:
    """The generator's numbers, in arrays that start small and grow."""
    words, size = twister(seed), _FIRST_BATCH
    while True:
        yield words(size)
        size = min(4 * size, _LARGEST_BATCH)


def uniform(seed: int, bound: Any) -> Draws:
    """In [-bound, bound), with the type of `bound`."""
    for words in batches(seed):
        yield (words * 2.0**-64 * (2 * float(bound)) - float(bound)).astype(bound.dtype)


def normal(seed: int, deviation: Any) -> Draws:
    """Around 0, with the type of `deviation`."""
    left = np.empty(0, np.uint64)
    for words in batches(seed):
        values, left = _standard_normal(np.concatenate([left, words]))
        yield (values * float(deviation)).astype(deviation.dtype)


def truncated_normal(seed: int, deviation: Any) -> Draws:
    """Like `normal`, without the values beyond two deviations."""
    for values in normal(seed, deviation):
        yield values[np.abs(values) <= 2 * deviation]


@functools.cache
def _ziggurat() -> tuple[NDArray[Any], NDArray[Any]]:
    """The width of each layer and the height of its lower edge, from the bottom up, and then those of the peak."""
    widths, heights = [_TAIL_START], [math.exp(-(_TAIL_START**2) / 2)]
    for _ in range(_LAYERS - 2):
        heights.append(heights[-1] + _LAYER_AREA / widths[-1])
        widths.append(math.sqrt(-2 * math.log(heights[-1])))
    return np.array([_LAYER_AREA / heights[0], *widths, 0]), np.array([0, *heights, 1])


def _standard_normal(words: NDArray[np.uint64]) -> tuple[NDArray[Any], NDArray[np.uint64]]:
    """The values that these words give, and the words at the end that are too few to finish a draw.

    A word holds a sign, a layer and a place along that layer. Nearly all places lie under the layer above, and are
    taken at once. The others are in doubt, and use up more words. We draw as if every word began a draw, and then drop
    the words that an earlier draw used up.
    """
    widths, heights = _ziggurat()
    low_byte = (words & 255).astype(np.intp)
    layers = low_byte >> 1
    values = (words >> 8).view(np.int64) * 2.0**-56 * widths[layers]
    taken = values < widths[1:][layers]

    doubtful = np.flatnonzero(~taken)
    layer, ends = layers[doubtful], doubtful + 2
    height = heights[layer] + words.take(doubtful + 1, mode="clip") * 2.0**-64 * np.diff(heights)[layer]
    taken[doubtful] = (height < np.exp(-(values[doubtful] ** 2) / 2)) | (layer == 0)
    for i in np.flatnonzero(layer == 0):
        values[doubtful[i]], ends[i] = _tail(words, doubtful[i] + 1)

    begins = _not_used_up(doubtful, ends)
    starts, ends = doubtful[begins], ends[begins]
    usable = starts[-1] if len(starts) and ends[-1] > len(words) else len(words)
    while len(starts := starts + 1):
        inside = starts < np.minimum(ends, len(words))
        starts, ends = starts[inside], ends[inside]
        taken[starts] = False
    values *= (low_byte & 1) * 2 - 1
    return values[:usable][taken[:usable]], words[usable:]


def _tail(words: NDArray[np.uint64], start: int) -> tuple[float, int]:
    """A value beyond the lowest layer, and where its words end, which is past the last word if they run out."""
    for place in range(start, len(words) - 1, 2):
        x, y = (-math.log1p(-int(word) / 2**64) for word in words[place : place + 2])
        if 2 * y > (x / _TAIL_START) ** 2:
            return _TAIL_START + x / _TAIL_START, place + 2
    return math.nan, len(words) + 1


def _not_used_up(starts: NDArray[Any], ends: NDArray[Any]) -> NDArray[np.bool_]:
    """Which ranges are taken, going from left to right and skipping any that begins inside a taken one."""
    taken = np.ones(len(starts), bool)
    while not np.array_equal(free := starts[1:] >= np.maximum.accumulate(ends * taken)[:-1], taken[1:]):
        taken[1:] = free
    return taken
