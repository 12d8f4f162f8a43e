"""`Evaluator`: averages a metric over minibatches."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from cntk import _mpi
from cntk._building.feeding import is_empty
from cntk._building.function import Function
from cntk._building.running import variable_of
from cntk.device import session_device
from cntk.logging import ProgressWriter
from cntk2onnx.errors import Error
from cntk2onnx.execution.program import Programs
from cntk2onnx.execution.training_step import MetricStep
from cntk2onnx.graph.edit import combine


class Evaluator:
    def __init__(self, eval_function: Any, progress_writers: Any = None) -> None:
        if eval_function is None:
            raise Error("an evaluator needs a function to evaluate")
        metric = as_function(eval_function)
        self._start(metric, metric, progress_writers)

    def _start(self, metric: Function | None, whole: Function, progress_writers: Any) -> None:
        """`whole` has all the inputs that data may be given for."""
        self.evaluation_function, self._whole = metric, whole
        self._writers: list[ProgressWriter] = as_list(progress_writers)
        if strangers := [x for x in self._writers if not isinstance(x, ProgressWriter)]:
            raise TypeError(f"expected a progress writer, not {strangers[0]!r:.80}")
        self._programs = Programs(whole.node)
        self._test_total = 0.0

    def test_minibatch(self, arguments: Any, device: object = None, distributed: bool = False) -> float:
        """The metric's average over the samples, with dropout and batch normalization as at inference.

        With `distributed`, it is over the samples of all processes, each of which must call this.
        """
        total, samples = self.measure(arguments, device, distributed)
        if not samples and not distributed:
            raise Error("the test minibatch is empty, so it has no average; a reader gives {} once its data has ended")
        return total / samples if samples else math.nan

    def measure(self, arguments: Any, device: object = None, distributed: bool = False) -> tuple[float, int]:
        """Like `test_minibatch`, but gives the metric's sum and the number of samples."""
        if self.evaluation_function is None:
            raise Error("the trainer has no metric; give its criterion as (loss, metric)")
        results: Any = 0, 0
        if not is_empty(arguments):
            minibatch, place = self._whole.bind(arguments), session_device(device)
            request = MetricStep((variable_of(self.evaluation_function),))
            results = self._programs.select(request, minibatch, place).run(minibatch, place)
        if distributed:
            (results,) = _mpi.sums([np.array(results, np.float64)])
        total, samples = float(results[0]), int(results[1])
        if samples:
            self._test_total += total
            for writer in self._writers:
                writer.update_test(samples, self._test_total)
        return total, samples

    def summarize_test_progress(self) -> None:
        """Has the progress writers report all minibatches that were tested since the last summary."""
        for writer in self._writers:
            writer.write_test_summary(self._test_total)
        self._test_total = 0.0

    def print_node_timing(self) -> None:
        """Prints nothing, like CNTK while node timing is off. `cntk.debugging.start_profiler` times each node."""


def as_function(given: Any) -> Function:
    """A function with one output, from such a function or from a variable."""
    output = variable_of(given)
    return given if isinstance(given, Function) else Function.of(combine([output], output.name))


def as_list(items: Any) -> list[Any]:
    if items is None:
        return []
    return list(items) if isinstance(items, list | tuple) else [items]
