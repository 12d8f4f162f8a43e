"""Keeps Python's cycle collector out of work that builds large graphs and keeps them."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def paused_collection() -> Iterator[None]:
    """Its passes would free next to nothing, and their share of the time grows with the graph. Also a decorator."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
