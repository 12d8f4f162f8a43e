"""`Trainer`: runs training steps on a graph's parameters."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import onnx

from cntk._building.function import Function
from cntk._building.running import results_of, variable_of, variables_of
from cntk.learners.learner import Learner
from cntk.train.checkpoint import Checkpointer
from cntk2onnx.backend import onnx_file
from cntk2onnx.errors import Error, GraphError, UnsupportedError
from cntk2onnx.execution.program import Program, Request, prepare
from cntk2onnx.execution.training_step import SWEEP_END, MetricStep, TrainingStep
from cntk2onnx.export.options import Options
from cntk2onnx.graph.edit import combine, label
from cntk2onnx.graph.index import GraphIndex
from cntk2onnx.graph.model import GraphVariable


class Trainer:
    """Tunes the learners' parameters to lower a loss. Other parameters stay as they are.

    `criterion` is the loss, a pair of the loss and a metric, or a function with these outputs. `model` may be None.
    """

    def __init__(
        self,
        model: Function | None,
        criterion: Any,
        parameter_learners: Learner | Sequence[Learner],
        progress_writers: object = None,
    ) -> None:
        if progress_writers:
            raise UnsupportedError("progress writers are not supported; print previous_minibatch_loss_average instead")
        given = criterion if isinstance(criterion, tuple | list) else [criterion]
        self._criteria = tuple(variables_of([x for x in given if x is not None]))
        if len(self._criteria) not in (1, 2):
            raise GraphError(
                f"the criterion is a loss, or a loss and a metric, but it has {len(self._criteria)} outputs"
            )
        self.model = model
        self.loss_function = _function(given[0], self._criteria[0])
        self.evaluation_function = _function(given[-1], self._criteria[1]) if len(self._criteria) == 2 else None
        self.parameter_learners = tuple(
            parameter_learners if isinstance(parameter_learners, Sequence) else [parameter_learners]
        )

        self._whole = Function.of(combine([*self._criteria, *variables_of(() if model is None else model)]))
        prepare(self._whole.node)
        self._parameters = self._checked_parameters()
        self._programs: dict[Request, Program] = {}
        self._averages: list[float] = []
        self.previous_minibatch_sample_count = 0

    def _checked_parameters(self) -> tuple[GraphVariable, ...]:
        if not self.parameter_learners or not all(isinstance(x, Learner) for x in self.parameter_learners):
            raise Error("a trainer needs one or more learners, such as sgd, momentum_sgd or adam")
        counts = Counter(x for learner in self.parameter_learners for x in learner.variables)
        known = GraphIndex(self._whole.node).variables
        for parameter, count in counts.items():
            if count > 1:
                raise GraphError(f"{label(parameter)} belongs to {count} learners")
            if parameter not in known:
                raise GraphError(f"{label(parameter)} has a learner, but is not part of the model or the criterion")
        return tuple(counts)

    def _step(self, outputs: Sequence[GraphVariable] = ()) -> TrainingStep:
        learners, criteria = self.parameter_learners, self._criteria
        forms = tuple(learner.form for learner in learners)
        return TrainingStep(
            (*criteria, *outputs), True, self._parameters, criteria=len(criteria), learners=learners, forms=forms
        )

    def _run(self, request: Request, data: Mapping[GraphVariable, Any]) -> list[Any]:
        if request not in self._programs:
            self._programs[request] = Program(request)
        return self._programs[request].run(data)[1]

    def train_minibatch(
        self, arguments: Any, outputs: Any = None, device: object = None, is_sweep_end: bool | None = None
    ) -> Any:
        """Returns whether a learner made an update, and with `outputs` also their values from before it."""
        if isinstance(arguments, Mapping) and not arguments:
            self._averages, self.previous_minibatch_sample_count = [], 0
            return (False, {}) if outputs else False
        wanted, count = variables_of(outputs or ()), len(self._criteria)
        updated = any(learner.learning_rate() > 0 for learner in self.parameter_learners)
        results = self._run(self._step(wanted), {**self._whole.bind(arguments), SWEEP_END: int(bool(is_sweep_end))})
        self._averages, self.previous_minibatch_sample_count = list(map(float, results[:count])), int(results[count])
        return (updated, results_of(wanted, results[count + 1 :], as_numpy=True)) if wanted else updated

    def test_minibatch(self, arguments: Any, device: object = None) -> float:
        """The metric's average over the samples, with dropout and batch normalization as at inference."""
        if len(self._criteria) < 2:
            raise Error("the trainer has no metric; give its criterion as (loss, metric)")
        return float(self._run(MetricStep(self._criteria[1:]), self._whole.bind(arguments))[0])

    @property
    def previous_minibatch_loss_average(self) -> float:
        return self._average(0)

    @property
    def previous_minibatch_evaluation_average(self) -> float:
        """It is 0 if there is no metric."""
        return self._average(1)

    def _average(self, index: int) -> float:
        if not self._averages:
            raise Error("there is no previous minibatch")
        return self._averages[index] if index < len(self._averages) else 0.0

    @property
    def total_number_of_samples_seen(self) -> int:
        return self.parameter_learners[0].total_number_of_samples_seen

    def save_checkpoint(
        self, filename: str | os.PathLike[str], external_state: Mapping[str, Any] | None = None
    ) -> None:
        """Writes the stored values, the learners' state, the random state and `external_state`, which is JSON data."""
        Checkpointer(self._whole.node, self.parameter_learners).save(filename, external_state or {})

    def restore_from_checkpoint(self, filename: str | os.PathLike[str]) -> dict[str, Any]:
        """Returns the external state. The graph and the learners must be like those that the file was saved from."""
        return Checkpointer(self._whole.node, self.parameter_learners).restore(filename)

    def export_step(
        self, path: str | os.PathLike[str] | None = None, *, sequences: Literal["padded", "packed"] = "padded"
    ) -> onnx.ModelProto:
        """The training step as plain ONNX, whose state starts from where this trainer is now."""
        step = self._step().export(set(), Options(sequences=sequences)).model
        if path is not None:
            onnx_file.write_onnx(step, Path(path))
        return step


def _function(given: Any, output: GraphVariable) -> Function:
    if isinstance(given, Function) and len(given.outputs) == 1 and variable_of(given) is output:
        return given
    return Function.of(combine([output]))
