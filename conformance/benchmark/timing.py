"""The one way that both sides are timed."""

import time

SECONDS = 0.7


def fastest(calls):
    """Takes the calls in turn, since CNTK would skip work on an input that it has just seen."""
    times, end = [], time.perf_counter() + SECONDS
    while len(times) < 4 or time.perf_counter() < end:
        start = time.perf_counter()
        calls[len(times) % len(calls)]()
        times.append(time.perf_counter() - start)
    return min(times)
