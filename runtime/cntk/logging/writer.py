"""The base of all progress writers: it counts minibatches and decides when one is reported."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from typing import Any

NEVER = sys.maxsize
Span = tuple[Any, Any]
"""A running total as it was at the previous report, and as it is now."""


def average(total: float | Span, count: float | Span) -> float:
    total, count = (x[1] - x[0] if isinstance(x, tuple) else x for x in (total, count))
    return total / count if count > 0 else 0.0


class _Tally:
    """The minibatches of one activity, such as training, since its last summary."""

    def __init__(self, frequency: int, first: int) -> None:
        self.frequency, self.first = frequency, first
        self.total_updates = self.summaries = 0
        self._restart()

    def _restart(self) -> None:
        self.samples = self.updates = 0
        self.reported = (0, 0, 0.0, 0.0)
        self.began = time.perf_counter()

    def add(self, samples: int, loss: float | None, metric: float | None) -> list[Span] | None:
        """The spans of samples, updates, loss and metric, if a report is due."""
        if not samples:
            return None
        self.samples += int(samples)
        self.updates += 1
        self.total_updates += 1
        if not is_due(self.updates, self.frequency, self.first):
            return None
        before, self.reported = self.reported, (self.samples, self.updates, float(loss or 0), float(metric or 0))
        return list(zip(before, self.reported, strict=True))

    def summary(self, loss: float | None, metric: float | None) -> tuple[int, int, int, float, float, int]:
        self.summaries += 1
        loss, metric = (float(loss or 0), float(metric or 0)) if self.samples else (0.0, 0.0)
        result = (
            self.samples,
            self.updates,
            self.summaries,
            loss,
            metric,
            int((time.perf_counter() - self.began) * 1000),
        )
        self._restart()
        return result


def is_due(update: int, frequency: int, first: int) -> bool:
    """With frequency 0, updates 1, 3, 7, 15 and so on are reported."""
    if frequency == 0:
        return (update + 1) & update == 0
    return update % frequency == 0 or update <= first


class ProgressWriter:
    """A subclass overrides the `on_` methods and `write`. A trainer or an evaluator calls the others.

    A loss or metric that is passed in is the sum over all samples since the last summary. None counts as 0.
    """

    def __init__(
        self,
        trainingUpdateWriteFrequency: int = NEVER,
        trainingFirstUpdatesToWrite: int = 0,
        testUpdateWriteFrequency: int = NEVER,
        testFirstUpdatesToWrite: int = 0,
        distributedSyncUpdateWriteFrequency: int = NEVER,
        distributedSyncFirstUpdatesToWrite: int = 0,
    ) -> None:
        self.__training = _Tally(trainingUpdateWriteFrequency, trainingFirstUpdatesToWrite)
        self.__test = _Tally(testUpdateWriteFrequency, testFirstUpdatesToWrite)
        self.__sync = _Tally(distributedSyncUpdateWriteFrequency, distributedSyncFirstUpdatesToWrite)

    def update_training(self, samples: int, loss: float | None, metric: float | None) -> None:
        if spans := self.__training.add(samples, loss, metric):
            self.on_write_training_update(*spans)
        self.on_training_update_end()

    def update_test(self, samples: int, metric: float | None) -> None:
        if spans := self.__test.add(samples, None, metric):
            self.on_write_test_update(spans[0], spans[1], spans[3])

    def update_distributed_sync(self, samples: int, metric: float | None = None) -> None:
        if spans := self.__sync.add(samples, None, metric):
            self.on_write_distributed_sync_update(spans[0], spans[1], spans[3])

    def write_training_summary(self, loss: float | None, metric: float | None) -> None:
        self.on_write_training_summary(*self.__training.summary(loss, metric))

    def write_test_summary(self, metric: float | None) -> None:
        samples, updates, summaries, _, metric, elapsed = self.__test.summary(None, metric)
        self.on_write_test_summary(samples, updates, summaries, metric, elapsed)

    def total_training_updates(self) -> int:
        return self.__training.total_updates

    def total_test_updates(self) -> int:
        return self.__test.total_updates

    def __disown__(self) -> None:
        """Subclasses written for CNTK call this to hand the object to its C++ side."""

    def write(self, key: str, value: float) -> None:
        """Reports one value, such as a new learning rate."""

    def on_training_update_end(self) -> None:
        """Called after every training minibatch, reported or not."""

    def on_write_training_update(
        self, samples: Span, updates: Span, aggregate_loss: Span, aggregate_metric: Any
    ) -> None:
        pass

    def on_write_test_update(self, samples: Span, updates: Span, aggregate_metric: Span) -> None:
        pass

    def on_write_distributed_sync_update(self, samples: Span, updates: Span, aggregate_metric: Span) -> None:
        pass

    def on_write_training_summary(
        self,
        samples: int,
        updates: int,
        summaries: int,
        aggregate_loss: float,
        aggregate_metric: Any,
        elapsed_milliseconds: float,
    ) -> None:
        pass

    def on_write_test_summary(
        self, samples: int, updates: int, summaries: int, aggregate_metric: float, elapsed_milliseconds: float
    ) -> None:
        pass


class TrainingSummaryProgressCallback(ProgressWriter):
    """Calls `callback(epoch index, summed loss, summed metric, samples)` at each training summary."""

    def __init__(self, epoch_size: int, callback: Callable[[int, float, float, int], object]) -> None:
        super().__init__()
        self._callback = callback

    def on_write_training_summary(
        self,
        samples: int,
        updates: int,
        summaries: int,
        aggregate_loss: float,
        aggregate_metric: Any,
        elapsed_milliseconds: float,
    ) -> None:
        self._callback(summaries - 1, aggregate_loss, aggregate_metric, samples)
