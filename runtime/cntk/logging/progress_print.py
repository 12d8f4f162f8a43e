"""`ProgressPrinter`. Its lines are CNTK's to the character, because people's tools parse them."""

from __future__ import annotations

import math
import os
import time
from typing import Any

from cntk.logging.tensorboard import TensorBoardProgressWriter
from cntk.logging.writer import NEVER, ProgressWriter, Span, TrainingSummaryProgressCallback, average, is_due

__all__ = [
    "ProgressPrinter",
    "TensorBoardProgressWriter",
    "TrainingSummaryProgressCallback",
    "log_number_of_parameters",
]

_TABLE_HEAD = """\
 average      since    average      since      examples
    loss       last     metric       last              \n\
 ------------------------------------------------------"""
_HEARTBEAT_SECONDS = 10


class ProgressPrinter(ProgressWriter):
    """Prints the loss and the metric of every `freq` minibatches, of the `first` few, and of each epoch.

    With `freq=0` it prints a table whose rows lie ever further apart. Give it to a trainer, or call `update` or
    `update_with_trainer` after each minibatch and `epoch_summary` after each epoch.
    """

    def __init__(
        self,
        freq: int | None = None,
        first: int = 0,
        tag: str = "",
        log_to_file: str | os.PathLike[str] | None = None,
        rank: int | None = None,
        gen_heartbeat: bool = False,
        num_epochs: int | None = None,
        test_freq: int | None = None,
        test_first: int = 0,
        metric_is_pct: bool = True,
        distributed_freq: int | None = None,
        distributed_first: int = 0,
    ) -> None:
        self.freq, self.test_freq, sync_freq = (NEVER if n is None else n for n in (freq, test_freq, distributed_freq))
        super().__init__(self.freq, first, self.test_freq, test_first, sync_freq, distributed_first)
        self.first, self.num_epochs, self.metric_is_pct = first, num_epochs, metric_is_pct
        self.tag = f"[{tag}] " if tag else ""
        self.gen_heartbeat, self._last_heartbeat = gen_heartbeat, 0.0
        self.loss_since_start = self.metric_since_start = self.loss_since_last = self.metric_since_last = 0.0
        self.samples_since_start = self.samples_since_last = self.updates_since_start = 0
        self.total_updates = self.epochs = 0
        self.epoch_start_time = time.time()
        self.log_to_file, self.logfilename = log_to_file, None
        if log_to_file is not None:
            self.logfilename = os.fspath(log_to_file) + ("" if rank is None else f"rank{rank}")
            print("Redirecting log to file", self.logfilename)
            epochs = 300 if num_epochs is None else num_epochs
            self._print(self.logfilename, mode="w")
            self._print(f"CNTKCommandTrainInfo: train : {epochs}")
            self._print(f"CNTKCommandTrainInfo: CNTKNoMoreCommands_Total : {epochs}")
            self._print("CNTKCommandTrainBegin: train")
        if freq == 0:
            self._print(_TABLE_HEAD)

    def _print(self, line: object, mode: str = "a") -> None:
        if self.logfilename is None:
            print(line)
        else:
            with open(self.logfilename, mode, encoding="utf-8") as file:
                print(line, file=file)

    def log(self, message: object) -> None:
        self._print(message)

    def write(self, key: str, value: float) -> None:
        self._print(f"{key}: {value}")

    def end_progress_print(self, msg: str = "") -> None:
        self._print("CNTKCommandTrainEnd: train")
        if msg and self.logfilename is not None:
            self._print(msg)

    def on_training_update_end(self) -> None:
        if self.gen_heartbeat and time.time() - self._last_heartbeat > _HEARTBEAT_SECONDS:
            print("PROGRESS: 0.00%")
            self._last_heartbeat = time.time()

    def on_write_training_update(
        self, samples: Span, updates: Span, aggregate_loss: Span, aggregate_metric: Any
    ) -> None:
        self._report("", self.freq, samples, updates, aggregate_loss, aggregate_metric)

    def on_write_test_update(self, samples: Span, updates: Span, aggregate_metric: Span) -> None:
        self._report("Evaluation ", self.test_freq, samples, updates, None, aggregate_metric)

    def on_write_distributed_sync_update(self, samples: Span, updates: Span, aggregate_metric: Span) -> None:
        syncs, count = updates[1] - updates[0], samples[1] - samples[0]
        self._print(f"Distributed training: #Syncs elapsed = {syncs}, #Samples elapsed = {count}")

    def on_write_training_summary(
        self,
        samples: int,
        updates: int,
        summaries: int,
        aggregate_loss: float,
        aggregate_metric: Any,
        elapsed_milliseconds: float,
    ) -> None:
        if self.freq != 0:
            epoch = summaries if self.num_epochs is None else f"{summaries} of {self.num_epochs}"
            seconds = elapsed_milliseconds / 1000
            self._print(
                f"Finished Epoch[{epoch}]: {self.tag}{self._figures(samples, aggregate_loss, aggregate_metric)}"
                f" {seconds:0.3f}s ({average(samples, seconds):5.1f} samples/s);"
            )

    def on_write_test_summary(
        self, samples: int, updates: int, summaries: int, aggregate_metric: float, elapsed_milliseconds: float
    ) -> None:
        figures = self._figures(samples, None, aggregate_metric)
        self._print(f"Finished Evaluation [{summaries}]: Minibatch[1-{updates}]: {figures};")

    def _report(
        self, kind: str, freq: int, samples: Span, updates: Span, loss: Span | None, metric: Span | None
    ) -> None:
        if freq == 0:
            columns = [
                " " * 22 if span is None else f"{average(span[1], samples[1]):8.3g}   {average(span, samples):8.3g}   "
                for span in (loss, metric)
            ]
            self._print(f" {''.join(columns)} {samples[1]:10d}")
        else:
            figures = self._figures(samples[1] - samples[0], loss, metric)
            self._print(f" {kind}Minibatch[{updates[0] + 1:4d}-{updates[1]:4d}]: {figures};")

    def _figures(self, samples: int, loss: float | Span | None, metric: float | Span | None) -> str:
        parts = [] if loss is None else [f"loss = {average(loss, samples):0.6f}"]
        if metric is not None:
            mean = average(metric, samples)
            parts.append(f"metric = {mean * 100:0.2f}%" if self.metric_is_pct else f"metric = {mean:0.6f}")
        return ", ".join(f"{part} * {samples}" for part in parts)

    # The methods below are for scripts that feed the printer themselves.

    def update_with_trainer(self, trainer: Any, with_metric: bool = False) -> None:
        if trainer is not None and (samples := trainer.previous_minibatch_sample_count):
            metric = trainer.previous_minibatch_evaluation_average if with_metric else None
            self.update(trainer.previous_minibatch_loss_average, samples, metric)

    def update(self, loss: float, minibatch_size: int, metric: float | None = None) -> None:
        """Counts a minibatch with this mean loss and metric."""
        if not minibatch_size:
            return
        self.total_updates += 1
        self.updates_since_start += 1
        for since in ("start", "last"):
            for name, mean in (("samples", 1), ("loss", loss), ("metric", metric or 0)):
                vars(self)[f"{name}_since_{since}"] += mean * minibatch_size
        self.on_training_update_end()
        if is_due(update := self.updates_since_start, self.freq, self.first):
            self.on_write_training_update(
                (self.samples_since_start - self.samples_since_last, self.samples_since_start),
                (update if update <= self.first else max(update - self.freq, self.first), update),
                (self.loss_since_start - self.loss_since_last, self.loss_since_start),
                None if metric is None else (self.metric_since_start - self.metric_since_last, self.metric_since_start),
            )
            self.reset_last()

    def epoch_summary(self, with_metric: bool = False) -> tuple[float, float, int] | None:
        """Prints the epoch's line and returns its mean loss, mean metric and samples. A table has no epochs."""
        self.epochs += 1
        began, self.epoch_start_time = self.epoch_start_time, time.time()
        self.on_write_training_summary(
            self.samples_since_start,
            self.updates_since_start,
            self.epochs,
            self.loss_since_start,
            self.metric_since_start if with_metric else None,
            (self.epoch_start_time - began) * 1000,
        )
        return self.reset_start() if self.freq else None

    def avg_loss_since_start(self) -> float:
        return average(self.loss_since_start, self.samples_since_start)

    def avg_metric_since_start(self) -> float:
        return average(self.metric_since_start, self.samples_since_start)

    def avg_loss_since_last(self) -> float:
        return average(self.loss_since_last, self.samples_since_last)

    def avg_metric_since_last(self) -> float:
        return average(self.metric_since_last, self.samples_since_last)

    def reset_start(self) -> tuple[float, float, int]:
        result = self.avg_loss_since_start(), self.avg_metric_since_start(), self.samples_since_start
        self.loss_since_start = self.metric_since_start = self.samples_since_start = self.updates_since_start = 0
        return result

    def reset_last(self) -> tuple[float, float, int]:
        result = self.avg_loss_since_last(), self.avg_metric_since_last(), self.samples_since_last
        self.loss_since_last = self.metric_since_last = self.samples_since_last = 0
        return result


def log_number_of_parameters(model: Any, trace_level: int = 0) -> None:
    """Prints how many numbers the model learns and, with `trace_level` above 0, each parameter's shape."""
    shapes = [parameter.shape for parameter in model.parameters]
    known = all(size >= 0 for shape in shapes for size in shape)
    count = sum(map(math.prod, shapes)) if known else "so far unspecified number of"
    print(f"Training {count} parameters in {len(shapes)} parameter tensors.")
    if trace_level > 0:
        print("", *(f"\t{shape}" for shape in shapes), sep="\n")
