"""Runs a graph on ONNX Runtime while its values and random state stay in the graph, where scripts change them."""

from __future__ import annotations

import operator
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cntk2onnx.errors import GraphError
from cntk2onnx.execution.stages import backend_of
from cntk2onnx.export.options import Options
from cntk2onnx.export.pipeline import Export, add_gradients, export
from cntk2onnx.formats.v2.schema import RANDOM_OPS
from cntk2onnx.graph.edit import STORED, combine, label, make_uids_unique, new_function
from cntk2onnx.graph.index import GraphIndex
from cntk2onnx.graph.model import GraphFunction, GraphVariable, Kind
from cntk2onnx.lowering.infer import infer_types, note_edit
from cntk2onnx.lowering.steps import Steps
from cntk2onnx_runtime import Session


@dataclass(frozen=True)
class Request:
    outputs: tuple[GraphVariable, ...]
    training: bool = False
    wrt: tuple[GraphVariable, ...] = ()
    root: GraphVariable | None = None
    """The output to differentiate."""
    summed: bool = False
    """Whether the root's gradient is all ones, rather than fed."""
    scope: tuple[GraphVariable, ...] = field(default=(), kw_only=True)
    """The outputs of a graph in whose blocks the wanted ones may lie."""

    @property
    def added_leaves(self) -> list[GraphVariable]:
        """Inputs and stored values that `export` uses although they are no part of the graph."""
        return []

    def export(self, changing: set[GraphVariable]) -> Export:
        outputs = list(self.outputs)
        if self.root is not None:
            outputs.append(new_function("SumAll", [self.root]).outputs[0] if self.summed else self.root)
        root = combine([*self.scope, *outputs, *self.wrt])
        make_uids_unique(root)
        options = Options(outputs, gradients=self.wrt, training=self.training, keep_sequence_axis=True)
        # The root comes last, so that the random ops are met in the order of the forward pass and draw the same.
        derive = partial(add_gradients, of_output=len(self.outputs))
        return export(root, options, carried=changing, derive=derive, allow_python=True)


@dataclass(frozen=True)
class Snapshot:
    """Everything besides the inputs that a run depends on, so that a backward pass can repeat the forward one."""

    values: Mapping[GraphVariable, NDArray[Any] | None]
    attributes: Mapping[GraphFunction, Mapping[str, Any]]
    """Those of the random ops."""


def prepare(root: GraphFunction) -> None:
    """Gives parameters the sizes that are still to be inferred, and nodes distinct ids."""
    if any(x.kind in STORED and x.value is None for x in GraphIndex(root).variables):
        note_edit()
        infer_types(root.outputs)
    make_uids_unique(root)


class Program:
    """One request, converted once.

    Stored values are built into the ONNX graph, where they can be folded. Those that are seen to change become
    inputs in a second conversion, so a script that sets them on every step does not convert on every step.
    """

    def __init__(self, request: Request) -> None:
        self._request, self._root = request, combine([*request.scope, *request.outputs])
        prepare(self._root)
        steps = Steps(GraphIndex(self._root), [*request.outputs, *request.wrt])
        if unbound := [x for x in steps.leaves if x.kind == Kind.PLACEHOLDER]:
            raise GraphError(f"{label(unbound[0])} is not bound; call the function on a variable, or replace it")
        leaves = [*steps.leaves, *request.added_leaves]
        self._inputs = [x for x in leaves if x.kind == Kind.INPUT]
        self._stored = [x for x in leaves if x.kind in STORED]
        self._random = [function for function in steps if function.op in RANDOM_OPS]
        self._changing: set[GraphVariable] = set()
        self._converted: _Conversion | None = None
        self._lock = threading.Lock()

    def snapshot(self) -> Snapshot:
        return Snapshot({x: x.value for x in self._stored}, {f: dict(f.attributes) for f in self._random})

    def run(
        self, arguments: Mapping[GraphVariable, Any], root_gradient: Any = None, repeat: Snapshot | None = None
    ) -> tuple[Snapshot, list[Any]]:
        """The state before the run, and the outputs followed by the gradients. A repeat leaves the graph alone."""
        if missing := [x for x in self._inputs if x not in arguments]:
            raise GraphError(f"no value was given for {' and '.join(map(label, missing))}")
        with self._lock:
            now = self.snapshot()
            state = now if repeat is None else Snapshot({**now.values, **repeat.values}, repeat.attributes)
            converted = self._converted
            if converted is None or converted.outdated(state):
                built_in = now if converted is None else converted.built_in
                self._changing |= {
                    x for x in self._stored if not state.values[x] is built_in.values[x] is now.values[x]
                }
                converted = self._converted = _Conversion(self._request, self._changing, now)
            results = converted.run(arguments, root_gradient, state)
            if repeat is None:
                converted.write_back()
            return state, results


class _Conversion:
    def __init__(self, request: Request, changing: set[GraphVariable], built_in: Snapshot) -> None:
        self.built_in = built_in
        exported = request.export(changing)
        translation = exported.translation
        self._root_place = None if request.root is None else len(request.outputs)
        self._session = Session.from_backend(backend_of(exported))

        by_id = {x.uid: x for x in (*translation.steps.leaves, *request.wrt, *request.added_leaves)}
        entries, context = self._session.signature.inputs, translation.context
        self._fed = {entry.name: by_id[entry.id] for entry in entries if entry.role == "data"}
        self._carried = {entry.name: by_id[entry.id] for entry in entries if entry.role == "state"}
        self._assigned = {name: x for name, x in self._carried.items() if x.uid in context.assigned}
        self._root_gradient = [entry.name for entry in entries if entry.role == "output_gradient"]
        self._rng = [entry.name for entry in entries if entry.role == "rng"]
        random = {function.uid: function for function in built_in.attributes}
        self._drawing = [random[uid] for uid in context.saved_rng]
        self._summed = request.summed
        carried = set(self._carried.values())
        self._folded = [x for x in built_in.values if x not in carried]
        self._folded_values = [built_in.values[x] for x in self._folded]
        self._offset = 0

    def outdated(self, state: Snapshot) -> bool:
        values = map(state.values.__getitem__, self._folded)
        return any(map(operator.is_not, values, self._folded_values)) or any(
            {**state.attributes[f], "rngOffset": 0} != {**attributes, "rngOffset": 0}
            for f, attributes in self.built_in.attributes.items()
        )

    def run(self, arguments: Mapping[GraphVariable, Any], root_gradient: Any, state: Snapshot) -> list[Any]:
        carried: dict[str, Any] = {name: state.values[x] for name, x in self._carried.items()}
        for name in self._rng:
            first = state.attributes[self._drawing[0]]
            self._offset = first.get("rngOffset", 0)
            carried[name] = np.array([first.get("rngSeed", 0), self._offset], np.uint64).view(np.int64)
        if carried:
            self._session.restore_state(carried, copy=False)  # A graph's arrays are never written into.
        inputs = {name: arguments[x] for name, x in self._fed.items()}
        inputs |= dict.fromkeys(self._root_gradient, 1.0 if self._summed else root_gradient)
        return [x for place, x in enumerate(self._session.run(inputs).values()) if place != self._root_place]

    def write_back(self) -> None:
        if not self._assigned and not self._rng:
            return
        after = self._session.save_state(copy=False)
        for name, variable in self._assigned.items():
            variable.value = after[name].astype(variable.dtype, copy=False)
        for name in self._rng:
            advance = int(after[name].view(np.uint64)[1]) - self._offset
            for function in self._drawing:
                function.attributes["rngOffset"] = (function.attributes.get("rngOffset", 0) + advance) % 2**64
