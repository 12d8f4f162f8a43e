"""`Function.train` and `Function.test`: a whole training session, or a whole test, in one call."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from cntk._building.function import Function
from cntk.eval.evaluator import Evaluator, as_list
from cntk.logging.writer import ProgressWriter, Span, average
from cntk.train.feed import count_of, feed_of, is_source
from cntk.train.trainer import Trainer
from cntk.train.training_session import (
    CheckpointConfig,
    CrossValidationConfig,
    Frequency,
    TestConfig,
    minibatch_size_schedule,
    run_test,
    training_session,
)
from cntk.variables import Record
from cntk2onnx.errors import Error

_CONFIGURATIONS = {"checkpoint_config": CheckpointConfig, "cv_config": CrossValidationConfig, "test_config": TestConfig}


class _Collector(ProgressWriter):
    def __init__(self, frequency: int) -> None:
        super().__init__(frequency)
        self.updates: list[Record] = []
        self.summaries: list[Record] = []
        self.tests: list[Record] = []

    def on_write_training_update(self, samples: Span, updates: Span, loss: Span, metric: Any) -> None:
        count = samples[1] - samples[0]
        self.updates.append(Record(loss=average(loss, count), metric=average(metric, count), samples=count))

    def on_write_training_summary(
        self, samples: int, updates: int, summaries: int, loss: float, metric: Any, elapsed: float
    ) -> None:
        self.summaries.append(Record(loss=average(loss, samples), metric=average(metric, samples), samples=samples))

    def on_write_test_summary(self, samples: int, updates: int, summaries: int, metric: float, elapsed: float) -> None:
        self.tests.append(Record(metric=average(metric, samples), samples=samples))


def train(
    criterion: Function,
    minibatch_source: Any,
    minibatch_size: Any = 32,
    streams: Sequence[Any] | None = None,
    model_inputs_to_streams: Mapping[Any, Any] | None = None,
    parameter_learners: Any = (),
    callbacks: Any = (),
    progress_frequency: Frequency = None,
    max_epochs: float | None = None,
    epoch_size: int | None = None,
    max_samples: int | None = None,
) -> Record:
    """Trains on this function's outputs, a loss and perhaps a metric.

    `callbacks` are progress writers and the configurations of a training session. The result has `updates` and
    `epoch_summaries`, lists of `loss`, `metric` and `samples`, and with a TestConfig also `test_summary`.
    """
    sizes, callbacks = minibatch_size_schedule(minibatch_size), as_list(callbacks)
    if max_samples is not None and max_epochs is not None:
        raise Error("give max_epochs or max_samples, not both")
    if max_samples is None:
        if epoch_size is None and is_source(minibatch_source):
            raise Error("training from a minibatch source needs epoch_size or max_samples")
        epoch_size = count_of(minibatch_source, criterion) if epoch_size is None else epoch_size
        max_samples = int((1 if max_epochs is None else max_epochs) * epoch_size)
    frequency = epoch_size if progress_frequency is None else progress_frequency

    configurations: dict[str, Any] = {}
    for name, kind in _CONFIGURATIONS.items():
        if len(given := [x for x in callbacks if isinstance(x, kind)]) > 1:
            raise Error(f"callbacks can hold only one {kind.__name__}")
        configurations[name] = given[0] if given else None
    writers = [x for x in callbacks if not isinstance(x, tuple(_CONFIGURATIONS.values()))]
    per_summary = frequency // int(sizes[0]) if isinstance(frequency, int) else sys.maxsize
    collector = _Collector(getattr(writers[0], "freq", per_summary) if writers else per_summary)

    trainer = Trainer(None, criterion, parameter_learners, [*writers, collector])
    inputs = _inputs(criterion, streams, model_inputs_to_streams)
    # The data follows the arguments of the whole criterion, which its loss alone may have in another order.
    feed = feed_of(minibatch_source, inputs, criterion, repeat=True)
    training_session(trainer, feed.source, sizes, feed.streams, frequency, max_samples, **configurations).train()
    nothing = [Record(loss=0, metric=0, samples=0)]
    tested = {"test_summary": collector.tests[-1]} if configurations["test_config"] and collector.tests else {}
    updates = collector.updates if collector.summaries else nothing
    return Record(updates=updates, epoch_summaries=collector.summaries or nothing, **tested)


def test(
    criterion: Function,
    minibatch_source: Any,
    minibatch_size: Any = 32,
    streams: Sequence[Any] | None = None,
    model_inputs_to_streams: Mapping[Any, Any] | None = None,
    callbacks: Any = None,
) -> Record:
    """The average `metric` over all of the data, and the `samples`. Of two outputs, the second is the metric."""
    feed = feed_of(minibatch_source, _inputs(criterion, streams, model_inputs_to_streams), criterion, repeat=False)
    if not feed.streams:
        raise Error("streams or model_inputs_to_streams must say which stream feeds each input")
    evaluator = Evaluator(criterion.outputs[:2][-1], callbacks)
    metric, samples, _ = run_test(evaluator, feed, minibatch_size_schedule(minibatch_size))
    return Record(metric=metric if samples else 0.0, samples=samples)


def _inputs(
    criterion: Function, streams: Sequence[Any] | None, inputs: Mapping[Any, Any] | None
) -> Mapping[Any, Any] | None:
    if streams and inputs:
        raise Error("give streams or model_inputs_to_streams, not both")
    return criterion.argument_map(*streams) if streams else inputs
