"""`Trainer`: runs training steps on a graph's parameters."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx

from cntk import _mpi
from cntk._building.feeding import ends_sweep, is_empty
from cntk._building.function import Function
from cntk._building.running import results_of, shown, variables_of
from cntk.device import session_device
from cntk.eval.evaluator import Evaluator, as_function, as_list
from cntk.learners.built_in import BuiltInLearner, UpdateForm
from cntk.learners.exported import SelfScheduling, sweep_end_input
from cntk.learners.learner import DataUnit, Learner
from cntk.train.checkpoint import Checkpointer
from cntk.train.distributed import DistributedLearner
from cntk2onnx.backend import onnx_file
from cntk2onnx.errors import Error, GraphError, UnsupportedError
from cntk2onnx.execution.request import prepare
from cntk2onnx.execution.tables import sparse_tables
from cntk2onnx.execution.training_step import TrainingStep
from cntk2onnx.graph.edit import combine, label
from cntk2onnx.graph.index import GraphIndex
from cntk2onnx.graph.model import GraphVariable

__all__ = ["Trainer"]

_DRAWS_PER_PROCESS = 2**40
"""How far apart the processes are in each random stream, so that they drop different units."""


class Trainer(Evaluator):
    """Tunes the learners' parameters to lower a loss. Other parameters stay as they are.

    `criterion` is the loss, a pair of the loss and a metric, or a function with these outputs. `model` may be None.
    """

    def __init__(self, model: Any, criterion: Any, parameter_learners: Any, progress_writers: Any = None) -> None:
        self.loss_function, metric = self._get_loss_metric(criterion)
        self.model = model if model is None or isinstance(model, Function) else as_function(model)
        self._criteria = tuple(variables_of([x for x in (self.loss_function, metric) if x is not None]))
        whole = Function.of(combine([*self._criteria, *variables_of(() if model is None else model)]))
        prepare(whole.node)
        self._start(metric, whole, progress_writers)

        self.parameter_learners: tuple[Learner, ...] = tuple(as_list(parameter_learners))
        self._check_learners()
        distributed = [x for x in self.parameter_learners if isinstance(x, DistributedLearner)]
        self._local = tuple(x.local for x in distributed) or self.parameter_learners
        self._is_distributed = bool(distributed) and _mpi.size() > 1
        self._distributed_after = max((x.parallelization_after() for x in distributed), default=0)
        self._processes_agree = False
        self._report_rates_to(self._writers)

        self._sparse = sparse_tables(self._criteria[0], _parameters_of(self._local))
        self._steps: dict[object, TrainingStep] = {}
        self._sums, self._totals = [0.0, 0.0], [0.0, 0.0]
        self.previous_minibatch_sample_count = 0

    @staticmethod
    def _get_loss_metric(criterion: Any) -> tuple[Function, Function | None]:
        """CNTK's examples call this by name, to build a trainer that only tests."""
        given = [x for x in as_list(criterion) if x is not None]
        if len(given) == 1 and isinstance(given[0], Function) and len(given[0].outputs) > 1:
            given = list(given[0].outputs)
        if len(given) not in (1, 2):
            raise GraphError(f"the criterion is a loss, or a loss and a metric, but it has {len(given)} outputs")
        loss, *metric = map(as_function, given)
        return loss, metric[0] if metric else None

    def _check_learners(self) -> None:
        learners = self.parameter_learners
        if not learners or not all(isinstance(x, Learner) for x in learners):
            raise Error("a trainer needs one or more learners, such as sgd, momentum_sgd or adam")
        if len({isinstance(x, DistributedLearner) for x in learners}) > 1:
            raise Error("the learners of a trainer must all be distributed, or none of them")
        known = GraphIndex(self._whole.node).variables
        for parameter, count in Counter(_parameters_of(learners)).items():
            if count > 1:
                raise GraphError(f"{label(parameter)} belongs to {count} learners")
            if parameter not in known:
                raise GraphError(f"{label(parameter)} has a learner, but is not part of the model or the criterion")

    @property
    def processes(self) -> tuple[int, int]:
        """How many processes share a test, and the rank of this one."""
        return (_mpi.size(), _mpi.rank()) if self._is_distributed else (1, 0)

    @property
    def shares_minibatches(self) -> bool:
        """Whether each process is to be given only its own part of the next minibatch."""
        return self._is_distributed and self.total_number_of_samples_seen >= self._distributed_after

    def train_minibatch(
        self, arguments: Any, outputs: Any = None, device: object = None, is_sweep_end: bool | None = None
    ) -> Any:
        """Returns whether a learner made an update, and with `outputs` also their values from before it."""
        from_reader = ends_sweep(arguments)
        if from_reader is not None and is_sweep_end is not None:
            raise Error("a reader's minibatch says itself whether it ends a sweep, so leave out is_sweep_end")
        wanted, sweep_end = tuple(variables_of(outputs or ())), bool(from_reader or is_sweep_end)
        if self._is_distributed and not self._processes_agree:
            self._take_values_of_main_process()
        train = self._train_together if self.shares_minibatches else self._train_alone
        updated, values = train(arguments, wanted, device, sweep_end)
        if self.previous_minibatch_sample_count:
            self._totals = [self._totals[0] + self._sums[0], self._totals[1] + self._sums[1]]
            for writer in self._writers:
                writer.update_training(self.previous_minibatch_sample_count, *self._reported_totals())
        return (updated, results_of(wanted, shown(values))) if wanted else updated

    def _train_alone(
        self, arguments: Any, wanted: tuple[GraphVariable, ...], device: object, sweep_end: bool
    ) -> tuple[bool, list[Any]]:
        """The built-in learners update inside the step's graph, and any others are given their gradients."""
        if is_empty(arguments):
            self.previous_minibatch_sample_count = 0
            return False, []
        built_in = [x for x in self._local if isinstance(x, BuiltInLearner) and x.begin_update()]
        others = tuple(x for x in self._local if not isinstance(x, BuiltInLearner))
        values, handed_out = self._run(arguments, wanted, tuple(x.form for x in built_in), others, device)
        for learner in built_in:
            learner.progress_made.advance(self.previous_minibatch_sample_count, sweep_end)
        return (bool(others) and self._apply(others, handed_out, sweep_end, device)) or bool(built_in), values

    def _train_together(
        self, arguments: Any, wanted: tuple[GraphVariable, ...], device: object, sweep_end: bool
    ) -> tuple[bool, list[Any]]:
        values: list[Any] = []
        if is_empty(arguments):  # The other processes may still have samples.
            self._sums, self.previous_minibatch_sample_count = [0.0, 0.0], 0
            handed_out = [np.zeros(x.shape or (), x.dtype) for x in _parameters_of(self._local)]
            handed_out += [np.zeros((x.shape or ())[:1], np.float32) for x in self._sparse]
        else:
            values, handed_out = self._run(arguments, wanted, (), self._local, device)
        report = np.array([*self._sums, self.previous_minibatch_sample_count, sweep_end], np.float64)
        report, *handed_out = _mpi.sums([report, *handed_out])
        self._sums, self.previous_minibatch_sample_count = report[:2].tolist(), int(report[2])
        if not self.previous_minibatch_sample_count:
            return False, values
        updated = self._apply(self._local, handed_out, bool(report[3]), device)
        for writer in self._writers:
            writer.update_distributed_sync(self.previous_minibatch_sample_count)
        return updated, values

    def _take_values_of_main_process(self) -> None:
        """Each process has drawn first values of its own."""
        for parameter in self._whole.parameters:
            parameter.node.value = _mpi.from_main(parameter.value)
        self._processes_agree = True

    def _run(
        self,
        arguments: Any,
        wanted: tuple[GraphVariable, ...],
        forms: tuple[UpdateForm, ...],
        others: tuple[Learner, ...],
        device: object,
    ) -> tuple[list[Any], list[Any]]:
        """The values of `wanted`, and the gradients and the marks of rows for the learners `others`."""
        key, count = (wanted, forms, len(others)), len(self._criteria)
        if (step := self._steps.get(key)) is None:
            handed_out = _parameters_of(others)
            wrt = (*(x for form in forms for x in form.variables), *handed_out)
            step = TrainingStep(
                (*self._criteria, *wanted), True, wrt, criteria=count, learners=forms, handed_out=handed_out
            )
            self._steps[key] = step
        minibatch, place = self._whole.bind(arguments), session_device(device)
        draws_ahead = _mpi.rank() * _DRAWS_PER_PROCESS if self.shares_minibatches else 0
        results = self._programs.select(step, minibatch, place).run(minibatch, place, draws_ahead)
        self._sums = [float(results[0]), float(results[1]) if count == 2 else 0.0]
        self.previous_minibatch_sample_count = int(results[count])
        end = count + 1 + len(wanted)
        return results[count + 1 : end], results[end:]

    def _apply(self, learners: Sequence[Learner], handed_out: list[Any], sweep_end: bool, device: object) -> bool:
        parameters = _parameters_of(learners)
        gradients = dict(zip(parameters, handed_out, strict=False))
        marks = dict(zip((x for x in parameters if x in self._sparse), handed_out[len(parameters) :], strict=True))
        samples = self.previous_minibatch_sample_count
        updated = [learner.apply_gradients(gradients, marks, samples, sweep_end, device) for learner in learners]
        return any(updated)

    def _reported_totals(self) -> tuple[float, float | None]:
        return self._totals[0], self._totals[1] if self.evaluation_function is not None else None

    def summarize_training_progress(self) -> None:
        """Has the progress writers report all minibatches that were trained on since the last summary."""
        for writer in self._writers:
            writer.write_training_summary(*self._reported_totals())
        self._totals = [0.0, 0.0]

    def add_progress_writers(self, progress_writers: Any) -> None:
        self._writers += as_list(progress_writers)
        self._report_rates_to(self._writers)

    def _report_rates_to(self, writers: Sequence[Any]) -> None:
        for learner in self.parameter_learners:
            if not isinstance(learner, DistributedLearner):  # As in CNTK, these report nothing.
                learner.progress_made.writers += [x for x in writers if x not in learner.progress_made.writers]

    @property
    def previous_minibatch_loss_average(self) -> float:
        return self._average(0)

    @property
    def previous_minibatch_evaluation_average(self) -> float:
        """It is 0 if there is no metric."""
        return self._average(1)

    def _average(self, index: int) -> float:
        if not self.previous_minibatch_sample_count:
            raise Error("there is no previous minibatch, or it was empty")
        return self._sums[index] / self.previous_minibatch_sample_count

    @property
    def total_number_of_samples_seen(self) -> int:
        return self.parameter_learners[0].progress_made.samples

    def total_number_of_units_seen(self, unit: DataUnit) -> int:
        return self.parameter_learners[0].progress_made.seen(unit)

    def _checkpointer(self) -> Checkpointer:
        model = variables_of(() if self.model is None else self.model)
        return Checkpointer(model, self._criteria, self.parameter_learners, self._is_distributed)

    def save_checkpoint(
        self, filename: str | os.PathLike[str], external_state: Mapping[str, Any] | None = None
    ) -> None:
        """Saves the model with its criteria as `filename`, and the learners and `external_state` beside it."""
        self._checkpointer().save(Path(filename), external_state or {})

    def restore_from_checkpoint(self, filename: str | os.PathLike[str]) -> dict[str, Any]:
        """Returns the external state. The graph and the learners must be like those that the file was saved from."""
        return self._checkpointer().restore(Path(filename))

    def export_step(
        self, path: str | os.PathLike[str] | None = None, *, sequences: Literal["padded", "packed"] = "padded"
    ) -> onnx.ModelProto:
        """The training step as plain ONNX, whose state starts from where this trainer is now."""
        sweep_end = sweep_end_input()
        learners = tuple(SelfScheduling(x, sweep_end) for x in self._local if isinstance(x, BuiltInLearner))
        if len(learners) < len(self._local):
            raise UnsupportedError("a step with a UserLearner or a universal learner cannot be exported")
        wrt, count = _parameters_of(self._local), len(self._criteria)
        step = TrainingStep(self._criteria, True, wrt, criteria=count, learners=learners).as_file(sequences)
        if path is not None:
            onnx_file.write_onnx(step, Path(path))
        return step


def _parameters_of(learners: Sequence[Learner]) -> tuple[GraphVariable, ...]:
    return tuple(x for learner in learners for x in learner.graph_parameters)
