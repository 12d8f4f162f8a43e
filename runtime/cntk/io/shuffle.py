"""CNTK's order of sequences in a sweep. A checkpoint holds only a position in it, so it has to be exactly CNTK's.

The chunks of a file are shuffled. Then each sequence in turn changes places with a random one nearby, such that no
sequence leaves the *window* of chunks around its place. Only that window has to be in memory.
"""

from __future__ import annotations

import array
import itertools
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from cntk._twister import batches
from cntk2onnx_runtime.sparse import Array, offsets

_FEWEST_IN_A_RUN = 4096


def _draws(seed: int) -> Iterator[int]:
    return itertools.chain.from_iterable(batch.tolist() for batch in batches(seed))


def permutation(count: int, seed: int, *, forward_only: bool = False) -> Array:
    """Each place in turn is swapped with any place or, if `forward_only`, with one that is not before it."""
    result = np.arange(count)
    items, done = result.data, 0  # A memory view is several times as fast to index as its array.
    for draws in batches(seed):
        places = np.arange(done, min(done + len(draws), count), dtype=np.uint64)
        others = (
            places + draws[: len(places)] % (count - places) if forward_only else draws[: len(places)] % max(count, 1)
        )
        for place, other in enumerate(others.tolist(), done):
            items[place], items[other] = items[other], items[place]
        if (done := done + len(places)) == count:
            break
    return result


@dataclass(frozen=True)
class Randomization:
    seed: int
    window: int
    in_samples: bool
    """Whether `window` counts samples. Otherwise it counts chunks."""

    def sweep(self, number: int, bounds: Array, samples: Array) -> Iterator[tuple[Array, Array]]:
        """The sequences of a sweep in order, a run at a time, each with its chunk's place among the shuffled chunks.

        Chunk `i` holds sequences `bounds[i]` to `bounds[i + 1]`, which have `samples[i]` samples.
        """
        seed = self.seed + number
        chunks = permutation(len(samples), seed)
        starts = offsets(np.diff(bounds)[chunks])
        low, high = self._windows(samples[chunks])
        if low[-1] == 0 and high[0] == len(chunks):
            shuffled: Iterator[Array] = iter([permutation(int(starts[-1]), seed)])
        else:
            shuffled = _within_windows(starts, low, high, seed)
        for origins in shuffled:
            places = np.searchsorted(starts, origins, "right") - 1
            yield bounds[chunks[places]] + origins - starts[places], places

    def _windows(self, samples: Array) -> tuple[Array, Array]:
        """For each chunk, the first chunk of its window and the one after the last."""
        count, places = len(samples), np.arange(len(samples))
        if self.in_samples:
            before = offsets(samples)
            half = min(self.window // 2, int(before[-1]) + 1)
            low = np.searchsorted(before, before[:-1] - half)
            return low, np.maximum(places + 1, np.searchsorted(before[1:], before[:-1] + half))
        size = min(self.window, count)
        low = np.clip(places - min(self.window // 2, count), 0, count - size)
        return low, low + size


def _within_windows(starts: Array, low: Array, high: Array, seed: int) -> Iterator[Array]:
    """A permutation of the places, in runs. A swap that would take either sequence out of a window is drawn again."""
    chunks = np.arange(len(low))
    # The places that a chunk's sequences can reach: those of the chunks whose windows hold it.
    reach_from = starts[np.searchsorted(high, chunks, "right")].data
    reach_to = starts[np.searchsorted(low, chunks, "right")].data
    bounds, draws = starts.data, _draws(seed)
    items, base = array.array("q"), 0  # What is at each place from `base` on.
    for chunk, (begin, end) in enumerate(zip(starts[low].data, starts[high].data, strict=True)):
        if begin - base >= _FEWEST_IN_A_RUN:
            yield np.array(items[: begin - base])
            del items[: begin - base]
            base = begin
        items.extend(range(base + len(items), end))
        span = end - begin
        for place in range(bounds[chunk] - base, bounds[chunk + 1] - base):
            home = bisect_right(bounds, items[place]) - 1
            first, stop = reach_from[home], reach_to[home]
            for draw in draws:
                other = begin + draw % span
                if first <= other < stop and begin <= items[other - base] < end:
                    items[place], items[other - base] = items[other - base], items[place]
                    break
    yield np.array(items)
