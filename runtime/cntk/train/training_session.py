"""`training_session`: the usual loop, with progress reports, checkpoints, cross-validation and a final test."""

from __future__ import annotations

import math
import os
import sys
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

from cntk.eval.evaluator import Evaluator
from cntk.learners.learner import DataUnit as DataUnit
from cntk.learners.schedules import Schedule, learning_parameter_schedule, whole_number
from cntk.train.checkpoint import state_path
from cntk.train.feed import MappedSource, feed_of
from cntk.train.trainer import Trainer
from cntk2onnx.errors import Error
from cntk2onnx.execution import settings

__all__ = [
    "CheckpointConfig", "CrossValidationConfig", "DataUnit", "TestConfig", "TrainingSession",
    "minibatch_size_schedule", "training_session",
]  # fmt: skip

Frequency = int | tuple[int, DataUnit] | None
"""A number of samples, or a number with its unit. None means once, at the end, and 0 means never."""
_SOURCE_STATE = "TrainingMinibatchSource"


def minibatch_size_schedule(schedule: Any, epoch_size: int = 1) -> Schedule:
    """One size, or a size for each epoch of `epoch_size` samples, where (n, size) stands for n epochs."""
    if isinstance(schedule, Schedule):
        return schedule
    if not isinstance(schedule, list) and epoch_size != 1:
        raise Error("a single minibatch size never changes, so it cannot have an epoch_size")
    sizes = learning_parameter_schedule(schedule if isinstance(schedule, list) else [schedule], None, epoch_size)
    if not all(size >= 1 and size.is_integer() for size in sizes.values):
        raise Error(f"a minibatch size is a whole number above 0, unlike those of {schedule!r}")
    sizes.values = tuple(map(int, sizes.values))
    return sizes


def _period(frequency: Frequency) -> tuple[int, DataUnit]:
    if frequency is None:
        return sys.maxsize, DataUnit.sample
    count, unit = (frequency, DataUnit.sample) if isinstance(frequency, Integral) else frequency  # type: ignore[misc]
    return whole_number("a frequency", count), DataUnit(unit)


def _renamed(value: Any, name: str, old_value: Any, old_name: str) -> Any:
    if old_value is None:
        return value
    warnings.warn(f"{old_name} is now called {name}", DeprecationWarning, stacklevel=3)
    return old_value


class CheckpointConfig:
    """With `preserve_all`, each checkpoint has a file of its own, with its number after the name."""

    def __init__(
        self,
        filename: str | os.PathLike[str] | None,
        frequency: Frequency = None,
        restore: bool = True,
        preserve_all: bool = False,
    ) -> None:
        if not filename and (frequency or preserve_all):
            raise Error("checkpoints need a filename")
        self.path = Path(filename) if filename else None
        self.period = _period(frequency if filename else 0)
        self.restore, self.preserve_all = restore, preserve_all

    def latest(self) -> Path | None:
        if self.path is None or self.path.exists():
            return self.path
        siblings = self.path.parent.iterdir() if self.path.parent.is_dir() else ()
        suffixes = {x.name[len(self.path.name) :]: x for x in siblings if x.name.startswith(self.path.name)}
        numbered = {int(n): x for n, x in suffixes.items() if n.isdecimal() and state_path(x).exists()}
        return numbered[max(numbered)] if numbered else None


class CrossValidationConfig:
    """`callback(index, average error, samples, minibatches)` is called after each round. False stops the training."""

    def __init__(
        self,
        minibatch_source: Any = None,
        frequency: Frequency = None,
        minibatch_size: Any = 32,
        callback: Callable[[int, float, int, int], Any] | None = None,
        max_samples: int | None = None,
        model_inputs_to_streams: Mapping[Any, Any] | None = None,
        criterion: Any = None,
        source: Any = None,
        mb_size: Any = None,
    ) -> None:
        source = _renamed(minibatch_source, "minibatch_source", source, "source")
        self.sizes = minibatch_size_schedule(_renamed(minibatch_size, "minibatch_size", mb_size, "mb_size") or 1)
        if source is None and callback is None and frequency:
            raise Error("cross-validation needs a minibatch source or a callback")
        self.feed = None if source is None else feed_of(source, model_inputs_to_streams, criterion, repeat=False)
        self.period = _period(0 if source is None and callback is None else frequency)
        self.callback, self.max_samples = callback, max_samples


class TestConfig:
    __test__ = False  # Keeps pytest from collecting it in the tests that import it.

    def __init__(
        self,
        minibatch_source: Any = None,
        minibatch_size: Any = 32,
        model_inputs_to_streams: Mapping[Any, Any] | None = None,
        criterion: Any = None,
        source: Any = None,
        mb_size: Any = None,
    ) -> None:
        source = _renamed(minibatch_source, "minibatch_source", source, "source")
        self.sizes = minibatch_size_schedule(_renamed(minibatch_size, "minibatch_size", mb_size, "mb_size"))
        self.feed = None if source is None else feed_of(source, model_inputs_to_streams, criterion, repeat=False)


def run_test(
    evaluator: Evaluator,
    feed: MappedSource,
    sizes: Schedule,
    device: object = None,
    max_samples: int | None = None,
    processes: tuple[int, int] = (1, 0),
    purpose: str = "Test",
) -> tuple[float, int, int]:
    """Tests on all of the feed and has that summarized. Returns the average, the samples and the minibatches."""
    limit = feed.limit(max_samples, purpose)
    total, samples, minibatches = 0.0, 0, 0
    while True:
        data = feed.next(min(int(sizes[samples]), limit - samples), *processes)
        more, count = evaluator.measure(data, device, distributed=processes[0] > 1)
        if not count:
            evaluator.summarize_test_progress()
            return total / samples if samples else math.nan, samples, minibatches
        total, samples, minibatches = total + more, samples + count, minibatches + 1


@dataclass
class _Duty:
    """Something that is done each time a count passes a multiple of `period`."""

    period: int
    unit: DataUnit
    action: Callable[[int], bool]
    """It is given how many periods had passed before, and returns whether training goes on."""
    index: int = 0
    done_at: int = 0


class TrainingSession:
    def __init__(
        self,
        trainer: Trainer,
        mb_source: Any,
        mb_size: Any,
        model_inputs_to_streams: Mapping[Any, Any] | None,
        max_samples: int | None,
        progress_frequency: Frequency,
        checkpoint_config: CheckpointConfig | None,
        cv_config: CrossValidationConfig | None,
        test_config: TestConfig | None,
    ) -> None:
        if trainer is None or mb_source is None:
            raise Error("a training session needs a trainer and a minibatch source")
        self._trainer, self._sizes = trainer, minibatch_size_schedule(mb_size)
        self._feed = feed_of(mb_source, model_inputs_to_streams, trainer.loss_function, repeat=True)
        if not self._feed.streams:
            raise Error("model_inputs_to_streams must say which stream feeds each input")
        self._max_samples = None if max_samples is None else whole_number("max_samples", max_samples, least=1)
        self._checkpoints = checkpoint_config or CheckpointConfig(None)
        self._validation, self._test = cv_config or CrossValidationConfig(), test_config or TestConfig()
        self._device: object = None
        duties = (
            _Duty(*self._checkpoints.period, self._save),
            _Duty(*_period(progress_frequency), self._summarize),
            _Duty(*self._validation.period, self._validate),
        )
        self._duties = [duty for duty in duties if duty.period]

    def train(self, device: object = None) -> None:
        """Goes on from the latest checkpoint, if there is one, until the data ends or `max_samples` have been seen."""
        trainer, checkpoints, self._device = self._trainer, self._checkpoints, device
        restored = 0
        if checkpoints.restore and (latest := checkpoints.latest()):
            print(f"Restoring training session from the checkpoint '{latest}'", file=sys.stderr)
            self.restore_from_checkpoint(latest)
            restored = trainer.total_number_of_samples_seen
        self._train_until(self._feed.limit(self._max_samples, "Train"))
        if trainer.total_number_of_samples_seen != restored:
            for duty in self._duties:
                seen = trainer.total_number_of_units_seen(duty.unit)
                if seen % duty.period and seen != duty.done_at:
                    duty.action(duty.index)
        if checkpoints.path and checkpoints.preserve_all and checkpoints.period[0]:
            self._save_as(checkpoints.path)
        if self._test.feed:
            feed = self._test.feed.like(self._feed)
            run_test(trainer, feed, self._test.sizes, device, None, trainer.processes)

    def _train_until(self, limit: int) -> None:
        trainer, goes_on = self._trainer, True
        while goes_on:
            seen = trainer.total_number_of_samples_seen
            size = self._sizes[trainer.total_number_of_units_seen(DataUnit.sweep) if self._sizes.by_sweep else seen]
            data = self._feed.next(
                min(int(size), limit - seen), *(trainer.processes if trainer.shares_minibatches else ())
            )
            goes_on = trainer.train_minibatch(data, device=self._device)
            for duty in self._duties:
                seen = trainer.total_number_of_units_seen(duty.unit)
                if seen // duty.period != duty.index:
                    goes_on = duty.action(duty.index) and goes_on
                    duty.index, duty.done_at = seen // duty.period, seen

    def restore_from_checkpoint(self, filename: str | os.PathLike[str]) -> None:
        external = self._trainer.restore_from_checkpoint(filename)
        if _SOURCE_STATE not in external:
            raise Error(
                f"{os.fspath(filename)} is not the checkpoint of a training session: it has no reader's position"
            )
        self._feed.source.restore_from_checkpoint(external[_SOURCE_STATE])
        for duty in self._duties:
            duty.index = self._trainer.total_number_of_units_seen(duty.unit) // duty.period
            duty.done_at = duty.index * duty.period

    def on_cross_validation_end(self, index: int, average_error: float, num_samples: int, num_minibatches: int) -> bool:
        callback = self._validation.callback
        verdict = callback(index, average_error, num_samples, num_minibatches) if callback else None
        return verdict is None or bool(verdict)

    def _save(self, index: int) -> bool:
        self._save_as(f"{self._checkpoints.path}{index if self._checkpoints.preserve_all else ''}")
        settings.enable_profiler(True)  # As in CNTK, a started profiler leaves out the first epoch.
        return True

    def _save_as(self, path: str | Path) -> None:
        self._trainer.save_checkpoint(path, {_SOURCE_STATE: self._feed.source.get_checkpoint_state()})

    def _summarize(self, index: int) -> bool:
        self._trainer.summarize_training_progress()
        return True

    def _validate(self, index: int) -> bool:
        config, trainer = self._validation, self._trainer
        with self._feed.rewound():  # A callback may read from the same source.
            results: tuple[float, int, int] = 0, 0, 0
            if config.feed:
                with (feed := config.feed.like(self._feed)).rewound():
                    results = run_test(
                        trainer,
                        feed,
                        config.sizes,
                        self._device,
                        config.max_samples,
                        trainer.processes,
                        "Cross validation",
                    )
            return self.on_cross_validation_end(index, *results)


def training_session(
    trainer: Trainer,
    mb_source: Any,
    mb_size: Any,
    model_inputs_to_streams: Mapping[Any, Any] | None,
    progress_frequency: Frequency = None,
    max_samples: int | None = None,
    checkpoint_config: CheckpointConfig | None = None,
    cv_config: CrossValidationConfig | None = None,
    test_config: TestConfig | None = None,
) -> TrainingSession:
    """`mb_source` is a minibatch source, or a tuple with the data for each argument of the loss."""
    return TrainingSession(
        trainer, mb_source, mb_size, model_inputs_to_streams, max_samples, progress_frequency,
        checkpoint_config, cv_config, test_config,
    )  # fmt: skip
