"""`universal`: a learner whose rule is a graph of CNTK's ops."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from cntk._building.running import variables_of
from cntk._building.seeds import chosen_seed
from cntk.device import session_device
from cntk.learners.learner import Arrays, Learner, learnable
from cntk.learners.schedules import Schedule
from cntk.variables import constant
from cntk2onnx.errors import Error
from cntk2onnx.execution.program import Minibatch, Programs
from cntk2onnx.execution.request import Request
from cntk2onnx.graph.edit import label
from cntk2onnx.graph.model import GraphVariable, Kind


def universal(update_func: Callable[..., Any], parameters: Iterable[Any]) -> Learner:
    """`update_func(parameters, gradients)` returns a function that assigns the parameters their next values."""
    if len(inspect.signature(update_func).parameters) != 2:
        raise Error("update_func must take two arguments: the parameters and their gradients")
    parameters = list(parameters)
    gradients = [constant(0, x.shape, x.dtype, name="grad") for x in learnable(parameters)]
    return universal_learner(parameters, gradients, update_func(parameters, gradients))


def universal_learner(parameters: Iterable[Any], gradients: Iterable[Any], update_function: Any) -> Learner:
    """Each update gives the constants `gradients` their values, and evaluates `update_function`."""
    return _GraphLearner(parameters, gradients, update_function)


class _GraphLearner(Learner):
    def __init__(self, parameters: Iterable[Any], gradients: Iterable[Any], update_function: Any) -> None:
        super().__init__(parameters, Schedule((1.0,)))
        chosen_seed(None)  # CNTK takes one here, which decides the first weights of later models.
        request = Request(tuple(variables_of(update_function)))
        self._gradients, self._program = variables_of(gradients), Programs()[request]
        if [(x.kind, x.shape) for x in self._gradients] != [(Kind.CONSTANT, x.shape) for x in self.graph_parameters]:
            raise Error("each parameter needs a constant of its shape for its gradient")
        if unused := [x for x in self.graph_parameters if x not in self._program.parts.stored]:
            raise Error(f"the update function does not use {label(unused[0])}")

    def apply_gradients(self, gradients: Arrays, marks: Arrays, samples: int, sweep_end: bool, device: Any) -> bool:
        progress = self.progress_made
        if not progress.report("Learning rate", progress.rate):
            return False
        for x, gradient in zip(self.graph_parameters, self._gradients, strict=True):
            gradient.value = np.array(gradients[x], x.dtype)
        self._program.run(Minibatch({}), session_device(device))
        progress.advance(samples, sweep_end)
        return True

    def create_checkpoint(self) -> dict[str, Any]:
        """Unlike CNTK's, it has what the update function remembers, such as a velocity."""
        zeros = [np.zeros((), x.dtype) for x in self.graph_parameters]
        remembered = [np.array(x.value) for x in self._remembered()]
        return super().create_checkpoint() | {"smoothed_gradients": zeros, "assigned_values": remembered}

    def restore_from_checkpoint(self, checkpoint: Any) -> None:
        variables = self._remembered()
        saved = checkpoint.get("assigned_values", [x.value for x in variables])
        if [(x.shape, x.dtype) for x in saved] != [(x.shape, x.dtype) for x in variables]:
            raise Error("its universal learner has another update function")
        super().restore_from_checkpoint(checkpoint)
        for variable, value in zip(variables, saved, strict=True):
            variable.value = np.array(value)

    def _remembered(self) -> list[GraphVariable]:
        return [x for x in dict.fromkeys(self._program.parts.assigned) if x not in self.graph_parameters]
