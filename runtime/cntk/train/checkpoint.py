"""Checkpoints in CNTK's format: a model file, and beside it a dictionary with the learners' state.

Ids change each time a script builds its graph, so everything is matched by its position in the graph.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cntk import _mpi, ops
from cntk._building import search
from cntk._building.function import Function
from cntk._building.running import variable_of
from cntk.axis import Axis
from cntk.learners.learner import Learner
from cntk.train.distributed import DistributedLearner
from cntk.train.npz_checkpoint import MAGIC, Contents, read_npz
from cntk.variables import Variable
from cntk2onnx.core.node import Array
from cntk2onnx.errors import Error, FormatError, GraphError, UnsupportedError
from cntk2onnx.formats.load import read_model
from cntk2onnx.formats.v2.dictionary import read_dictionary
from cntk2onnx.formats.v2.dictionary_schema import Size
from cntk2onnx.formats.v2.dictionary_writer import write_dictionary
from cntk2onnx.formats.v2.schema import RANDOM_OPS
from cntk2onnx.graph.edit import STORED, combine, label
from cntk2onnx.graph.index import GraphIndex
from cntk2onnx.graph.model import GraphFunction, GraphVariable, Kind
from cntk2onnx.lowering.steps import Steps
from cntk2onnx_runtime.files import atomic_write

_VERSION = 1
_RANDOM_STATE = ("rngSeed", "rngOffset")
# Keys that CNTK does not have, and ignores.
_OWN_RANDOM_STATE = "RandomState"
"""For a graph that a model file cannot hold."""
_OWN_PLACES = "ParameterPlaces"
"""Which of the graph's parameters each learner has, so that a script may list them in another order."""
_ASSIGNED_INPUTS = {"Assign": slice(1), "BatchNormalization": slice(3, None)}


def state_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.ckp")


class Checkpointer:
    """Saves and restores all that decides the next step of training."""

    def __init__(
        self,
        model: Sequence[GraphVariable],
        criteria: Sequence[GraphVariable],
        learners: Sequence[Learner],
        in_several_processes: bool,
    ) -> None:
        self._model, self._criteria, self._learners = model, criteria, learners
        self._root, self._in_several_processes = combine([*model, *criteria]), in_several_processes

    def save(self, path: Path, external_state: Mapping[str, Any]) -> None:
        external = _storable(external_state)
        if not self._in_several_processes:
            self._write(path, [external])
            return
        externals = _mpi.everyones(external)
        if _mpi.rank() == 0:
            self._write(path, externals)
        _mpi.barrier()

    def _write(self, path: Path, externals: Sequence[Any]) -> None:
        workers = ({"external_worker_state": each, "internal_worker_state": {}} for each in externals)
        is_distributed = isinstance(self._learners[0], DistributedLearner)
        state = {
            "Version": Size(_VERSION),
            "Learners": [learner.create_checkpoint() for learner in self._learners],
            "ExternalState": externals[0],
            "DistributedState": {str(rank): each for rank, each in enumerate(workers)} if is_distributed else {},
            _OWN_PLACES: self._places(),
            _OWN_RANDOM_STATE: [list(map(Size, _random_state(op))) for op in _random_ops(self._root)],
        }
        path.parent.mkdir(parents=True, exist_ok=True)
        # Both files are written in full before either takes the place of an older one.
        with atomic_write(state_path(path)) as file:
            write_dictionary(state, file)
            file.flush()
            try:
                Function.of(self._with_sums()).save(path)
            except UnsupportedError as error:
                warnings.warn(f"the checkpoint holds the model's values without its graph: {error}", stacklevel=4)
                Function.of(combine(_stored(self._root))).save(path)

    def _places(self) -> list[list[int]]:
        places = {x: i for i, x in enumerate(x for x in _stored(self._root) if x.kind == Kind.PARAMETER)}
        return [[places[x] for x in learner.graph_parameters] for learner in self._learners]

    def _with_sums(self) -> GraphFunction:
        """The outputs that CNTK saves, which scripts pick by their position. So one may be there twice."""
        outputs = list(self._model)
        for criterion, name in zip(
            map(Variable.of, self._criteria), ("aggregateLoss", "aggregateEvalMetric"), strict=False
        ):
            outputs.append(criterion.node)
            if criterion.dynamic_axes:
                outputs.append(variable_of(ops.reduce_sum(criterion, Axis.all_axes(), name=name)))
        return combine(outputs)

    def restore(self, path: Path) -> dict[str, Any]:
        """Returns the external state. Nothing changes unless all of the checkpoint fits."""
        with open(path, "rb") as file:
            is_npz = file.read(len(MAGIC)) == MAGIC
        try:
            if is_npz:
                contents = read_npz(path, combine([*self._criteria, *self._model]), self._learners)
            else:
                contents = self._read(path)
            self._apply(contents)
        except FormatError:
            raise
        except Error as error:
            raise GraphError(f"the checkpoint {path} is of another model or other learners: {error}") from error
        except (LookupError, TypeError, ValueError, AttributeError) as error:  # A file can hold anything.
            raise FormatError(f"the checkpoint {path} is damaged: {error!r}") from error
        return contents.external_state

    def _read(self, path: Path) -> Contents:
        saved = read_model(path)
        with open(state_path(path), "rb") as file:
            try:
                state = read_dictionary(file)
            except FormatError as error:
                raise FormatError(f"{state_path(path)} is damaged, or is not a checkpoint: {error}") from error
        if state.get("Version", 0) > _VERSION:
            raise FormatError(f"the checkpoint {path} has version {state['Version']}: it needs a newer cntk2onnx")
        drawing = _random_ops(self._root)
        random = state.get(_OWN_RANDOM_STATE, list(map(_random_state, _random_ops(saved))))
        for what, there, here in (("random nodes", random, drawing), ("learners", state["Learners"], self._learners)):
            if len(there) != len(here):
                raise GraphError(f"it has {len(there)} {what}, and the trainer has {len(here)}")
        own = state.get("DistributedState", {}).get(str(_mpi.rank())) if self._in_several_processes else None
        external = own["external_worker_state"] if own else state["ExternalState"]
        values, learners = _matched(self._root, saved), [each.get("localLearners", each) for each in state["Learners"]]
        for learner, before, now in zip(learners, state.get(_OWN_PLACES, ()), self._places(), strict=False):
            if sorted(before) != sorted(now):
                raise GraphError("its learners have other parameters")
            if by_place := dict(zip(before, learner.get("smoothed_gradients", ()), strict=False)):
                learner["smoothed_gradients"] = [by_place[place] for place in now]
        return Contents(values, dict(zip(drawing, random, strict=True)), learners, dict(external))

    def _apply(self, contents: Contents) -> None:
        for x, value in contents.values.items():
            if (value.shape, value.dtype) != (x.shape, x.dtype):
                raise GraphError(
                    f"it has {value.dtype} {value.shape} for {x.name or x.uid!r}, which is {x.dtype} {x.shape}"
                )
        random = {op: dict(zip(_RANDOM_STATE, map(int, pair), strict=True)) for op, pair in contents.random.items()}
        before = [learner.create_checkpoint() for learner in self._learners]
        try:
            for learner, state in zip(self._learners, contents.learners, strict=True):
                learner.restore_from_checkpoint(state)
        except BaseException:
            for learner, state in zip(self._learners, before, strict=True):
                learner.restore_from_checkpoint(state)
            raise
        for x, value in contents.values.items():
            x.value = value
        for op, attributes in random.items():
            op.attributes.update(attributes)


def _stored(root: GraphFunction) -> list[GraphVariable]:
    return [x for x in search.leaves(root, python_order=False) if x.kind in STORED]


def _steps(root: GraphFunction) -> Steps:
    return Steps(GraphIndex(root), root.outputs)


def _random_ops(root: GraphFunction) -> list[GraphFunction]:
    return [function for function in _steps(root) if function.op in RANDOM_OPS]


def _random_state(op: GraphFunction) -> list[int]:
    return [op.attributes.get(key, 0) for key in _RANDOM_STATE]


def _changed_by_training(root: GraphFunction) -> list[GraphVariable]:
    assigned = {x for step in _steps(root).values() for x in step.inputs[_ASSIGNED_INPUTS.get(step.op, slice(0))]}
    return [x for x in _stored(root) if x.kind == Kind.PARAMETER or x in assigned]


def _matched(root: GraphFunction, saved_root: GraphFunction) -> dict[GraphVariable, Array]:
    """CNTK builds some ops with other constants than we do. Then only what training changes is taken from the file."""
    for listed in (_stored, _changed_by_training):
        ours, saved = listed(root), listed(saved_root)
        if [(x.kind, x.shape) for x in ours] == [(x.kind, x.shape) for x in saved]:
            break
    if len(ours) != len(saved):
        raise GraphError(f"it has {len(saved)} parameters and constants to learn, and the trainer has {len(ours)}")
    for x, other in zip(ours, saved, strict=True):
        if x.name and other.name and x.name != other.name:
            raise GraphError(f"it has {other.name!r} where the trainer has {label(x)}")
    return {x: np.asarray(other.value) for x, other in zip(ours, saved, strict=True)}


def _storable(value: Any) -> Any:
    """Python's and NumPy's plain data, as the types that a CNTK dictionary has."""
    if isinstance(value, Mapping):
        return {str(key): _storable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_storable, value))
    if isinstance(value, np.ndarray) and value.dtype in (np.float32, np.float64):
        return value
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    raise Error(
        f"external state holds numbers, strings, arrays, lists and dictionaries, unlike this {type(value).__name__}"
    )
