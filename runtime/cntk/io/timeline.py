"""The sequences of sweep after sweep in the order of reading, and how minibatches are cut from them.

Sequences are gathered many at a time, into pages, so that a minibatch is only a slice of a page.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cntk.io.column import Column, join_streams
from cntk.io.corpus import Corpus, CorpusFile
from cntk.io.shuffle import Randomization
from cntk.io.streams import FULL_DATA_SWEEP, INFINITELY_REPEAT
from cntk.io.threads import one_ahead
from cntk2onnx_runtime.sparse import Array, offsets

State = Mapping[str, int]
POSITION = "minibatchSourcePosition"

_CHUNKS_KEPT_UNSHUFFLED = 4
_PAGE_BYTES = 4 << 20
_PAGES_IN_A_WINDOW = 16
_MOST_IN_A_PAGE = 1 << 18


@dataclass
class Page:
    """Some of one worker's sequences, all of the same sweep."""

    columns: Sequence[Column]
    before: Array
    """The samples before each sequence, and last their sum."""
    state_at: Callable[[int], State]
    """The checkpoint of a `Cursor` with this `place`."""
    ends_sweep: bool
    lingers: bool = False
    """Whether a minibatch that the last sequence fills leaves it to the next one to report the sweep's end."""
    skips: bool = False
    """Whether a full minibatch still passes over other workers' sequences in later pages."""
    later: Iterator[Page] | None = None
    _next: Page | None = None

    def following(self) -> Page | None:
        if self.later is not None:
            self._next = next(self.later, None)
            if self._next:
                self._next.later = self.later
            self.later = None
        return self._next


class Cursor(NamedTuple):
    """A place on the timeline. Reading gives a new cursor, so reading ahead is undone by keeping the old one."""

    page: Page
    place: int
    """How many of the page's sequences have been read, plus 1 once its end has been passed."""

    @staticmethod
    def before(pages: Iterator[Page], state: State) -> Cursor:
        return Cursor(Page([], np.zeros(1, np.int64), lambda _: state, False, later=pages), 1)

    def state(self) -> State:
        return self.page.state_at(self.place)

    def read(self, samples: int) -> tuple[list[Column], bool, Cursor]:
        """The sequences that fit in `samples`, but at least one; whether a sweep ended; and where to go on."""
        page, place = self
        parts: list[list[Column]] = []
        sweep_ended = False
        while True:
            if place == len(page.before):
                if (following := page.following()) is None:
                    break
                page, place = following, 0
            count, passed = len(page.before) - 1, page.before.item(place)
            stop = int(page.before.searchsorted(min(passed + max(samples, 0), page.before.item(-1)), "right")) - 1
            if not parts:
                stop = min(max(stop, place + 1), count)
            if stop > place:
                parts.append([column.cut(place, stop) for column in page.columns])
                samples -= page.before.item(stop) - passed
            if (place := stop) < count or (samples <= 0 and page.lingers):
                break
            place += 1
            sweep_ended |= page.ends_sweep
            if samples <= 0 and (page.ends_sweep or not page.skips):
                break
        return join_streams(parts), sweep_ended, Cursor(page, place)


@dataclass(frozen=True)
class ReadingPlan:
    """How much is read, and in what order."""

    max_samples: int
    max_sweeps: int
    randomization: Randomization | None

    @property
    def sweeps(self) -> int:
        return 1 if self.max_samples == FULL_DATA_SWEEP else self.max_sweeps


class FileTimeline:
    """A position is the number of samples before it, over all sweeps and workers."""

    def __init__(self, files: Sequence[CorpusFile], plan: ReadingPlan, thread: Executor) -> None:
        self._files, self._plan, self._thread = files, plan, thread
        self._corpus: Corpus | None = None
        self.start: State = {POSITION: 0}

    def pages(self, state: State, workers: int, rank: int) -> Iterator[Page]:
        shuffle = self._plan.randomization
        chunks = shuffle.window // workers if shuffle and not shuffle.in_samples else _CHUNKS_KEPT_UNSHUFFLED
        window_bytes = chunks * self._files[0].chunk_size
        corpus = self._corpus = self._corpus or Corpus(self._files, window_bytes)
        # A shuffled page draws on every block of the window, so it has to grow with it to be worth the visits.
        page_bytes = max(_PAGE_BYTES, min(window_bytes, corpus.bytes) // _PAGES_IN_A_WINDOW if shuffle else 0)
        size = min(page_bytes * len(corpus.sizes) // corpus.bytes + 1, _MOST_IN_A_PAGE)
        return one_ahead(self._pages(corpus, state[POSITION], size, workers, rank), self._thread)

    def _pages(self, corpus: Corpus, start: int, size: int, workers: int, rank: int) -> Iterator[Page]:
        plan, shuffled = self._plan, self._plan.randomization is not None
        limit = plan.max_samples if plan.sweeps == INFINITELY_REPEAT else plan.sweeps * corpus.total
        limit = min(limit, 2**62)
        if start >= limit or (shuffled and rank >= len(corpus.chunk_samples)):
            return
        for sweep in itertools.count(start // corpus.total):
            corpus.begin_sweep()
            end = sweep * corpus.total
            for numbers, turns in self._order(corpus, sweep, size):
                positions = end + offsets(corpus.sizes[numbers])
                first, stop = np.searchsorted(positions[:-1], [start, limit])
                end = int(positions[stop])
                own = first + np.flatnonzero(turns[first:stop] % workers == rank)
                columns = corpus.fetch(numbers[own]) if len(own) else []
                corpus.release(numbers)
                if first < stop:
                    yield Page(
                        columns,
                        offsets(corpus.sizes[numbers[own]]),
                        functools.partial(_position, np.append(positions[own], [end, end])),
                        ends_sweep=end % corpus.total == 0,
                        lingers=not shuffled and stop - 1 not in own[-1:],
                        skips=shuffled and workers > 1,
                    )
                if end >= limit:
                    return

    def _order(self, corpus: Corpus, sweep: int, size: int) -> Iterator[tuple[Array, Array]]:
        """Up to `size` sequences at a time, each with a number that says, modulo the workers, whose turn it is."""
        count = len(corpus.sizes)
        if shuffle := self._plan.randomization:
            for numbers, places in shuffle.sweep(sweep, corpus.chunks, corpus.chunk_samples):
                for first in range(0, len(numbers), size):
                    yield numbers[first : first + size], places[first : first + size]
        else:
            for first in range(0, count, size):
                numbers = np.arange(first, min(first + size, count))
                yield numbers, numbers + sweep * count


def _position(positions: Array, place: int) -> State:
    return {POSITION: positions.item(place)}
