"""The seeds of initializers and random ops that were given none. They count up, so each run of a script is the same."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

AUTOMATIC_SEED = 2**64 - 3
"""CNTK's way to say that no seed is given. None means the same."""

_seeds: Iterator[int] = itertools.count()


def chosen_seed(seed: int | None) -> int:
    return next(_seeds) if seed is None or seed == AUTOMATIC_SEED else int(seed) % 2**64


def reset_random_seed(value: int = 0) -> None:
    """From now on, automatic seeds count up from `value`."""
    global _seeds
    _seeds = itertools.count(value)


def set_fixed_random_seed(value: int) -> None:
    """From now on, every automatic seed is `value`. As in CNTK, parameters of one shape then start out equal."""
    global _seeds
    _seeds = itertools.repeat(value)


def is_random_seed_fixed() -> bool:
    return isinstance(_seeds, itertools.repeat)
