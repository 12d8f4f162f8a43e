"""Connects a conversion to one graph: feeds the graph's stored values and random state, and writes back new ones."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cntk2onnx.core.node import Array
from cntk2onnx.execution import buffers, settings
from cntk2onnx.execution.buffers import BoundSession, Buffer, Content
from cntk2onnx.execution.compiled import Compiled
from cntk2onnx.execution.request import Parts
from cntk2onnx.execution.stages import TwoPasses
from cntk2onnx.graph.model import GraphVariable
from cntk2onnx_runtime import Session
from cntk2onnx_runtime.backend import OrtBackend
from cntk2onnx_runtime.errors import RunError
from cntk2onnx_runtime.signature import Entry, Signature

Tensors = Mapping[str, Any]


@dataclass(slots=True)
class RunInputs:
    """Everything that one run depends on."""

    arguments: Mapping[GraphVariable, Any]
    contents: Sequence[Content]
    """Those of `Parts.stored`."""
    draws: Sequence[tuple[int, int]]
    """The seed and the offset of each of `Parts.random`."""
    histories: Sequence[Array | None] = ()
    """What each of `Parts.delays` had left after the previous call."""
    origins: Array | None = None
    root_gradient: Any = None


@dataclass(slots=True)
class Outcome:
    results: list[Any]
    tensors: Tensors


class _Checked:
    """Checks the caller's values as a Session does, and hands their tensors to a function."""

    def __init__(self, inputs: Sequence[Entry], outputs: Sequence[Entry], device: str) -> None:
        self.signature = Signature(tuple(inputs), tuple(outputs))
        self._names = [entry.name for entry in inputs]
        self._backend = _Relay(self.signature)
        self._session = Session.from_backend(self._backend, device)

    def __call__(self, values: Sequence[Any], compute: Callable[[Tensors], Tensors]) -> Outcome:
        relay = self._backend
        relay.compute = compute
        try:
            results = self._session.run(dict(zip(self._names, values, strict=False)))
            return Outcome(list(results.values()), relay.tensors)
        finally:
            relay.compute, relay.tensors = dict, {}


class _Relay:
    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self.compute: Callable[[Tensors], Tensors] = dict
        self.tensors: Tensors = {}

    def run(self, tensors: Tensors, resident: Collection[str] = ()) -> Tensors:
        self.tensors = self.compute(tensors)
        return self.tensors


class Runner:
    """It serves one call at a time."""

    def __init__(self, parts: Parts, compiled: Compiled, device: str) -> None:
        self.compiled, self.device, self._parts = compiled, device, parts
        wiring, signature = compiled.wiring, compiled.signature
        self._matching: list[Content] = []
        self._data = [parts.inputs[place] for place in wiring.data]
        data = (entry for entry in signature.inputs if entry.role == "data")
        # Messages name an input, and a shared conversion has the ids of another graph.
        self._inputs = [
            entry if x.name else replace(entry, name=x.uid) for entry, x in zip(data, self._data, strict=True)
        ]
        self._seed = [entry for entry in signature.inputs if entry.role == "output_gradient"]
        self._outputs = [entry for entry in signature.outputs if not entry.is_carried]
        self._whole = _Checked(self._inputs + self._seed, self._outputs, device)
        self._passes: dict[tuple[int, ...] | None, _Checked] = {}

        self._state = list(wiring.state.values())
        self._written = [(parts.stored[place], self._state.index(place)) for place in wiring.written.values()]
        self._bound = None
        if isinstance(compiled.backend, OrtBackend) and (wiring.written or device != "cpu"):
            names = (name for entry in signature.outputs for name in entry.tensors.values())
            results = [name for name in names if name not in wiring.written]
            self._bound = BoundSession(compiled.backend, list(wiring.state), list(wiring.written), results)

    def differences(self, contents: Sequence[Content]) -> set[int]:
        """The places of the stored values that are not what the conversion has built in."""
        built_in = self.compiled.built_in
        now = list(map(contents.__getitem__, built_in.places))
        if len(now) == len(self._matching) and all(map(operator.is_, now, self._matching)):
            return set()
        if not (differences := built_in.differences(contents)):
            self._matching = now
        return differences

    def run(self, call: RunInputs, *, write: bool) -> Outcome:
        """Without `write`, the graph is left as it is."""
        backend = self.compiled.backend
        if isinstance(backend, list):
            return Outcome([array.copy() for array in backend], {})

        def compute(tensors: Tensors) -> Tensors:
            tensors = self._with_random_and_recurrent_state(tensors, call)
            if self._bound:
                return self._run_bound(self._bound, tensors, call.contents, write)
            results = backend.run(self._with_stored_values(tensors, call.contents, buffers.peek))
            self._check_for_nan(results)
            if write:
                self._assign(results)
            return results

        outcome = self._whole([*map(call.arguments.__getitem__, self._data), call.root_gradient], compute)
        if write:
            self._write_rows_and_random_state(outcome.tensors, call)
        return outcome

    def forward(self, call: RunInputs) -> Outcome:
        """The first half of a split request. The outcome's tensors are what `backward` needs."""
        backend = self.compiled.backend
        assert isinstance(backend, TwoPasses)
        if None not in self._passes:
            self._passes[None] = _Checked(self._inputs, [x for x in self._outputs if x.role == "value"], self.device)
        kept: dict[str, Any] = {}

        def compute(tensors: Tensors) -> Tensors:
            tensors = self._with_random_and_recurrent_state(tensors, call)
            kept.update(backend.forward(self._with_stored_values(tensors, call.contents, buffers.read)))
            self._check_for_nan(kept)
            return {name: np.array(kept[name]) for name in backend.forward_outputs}  # The caller may write into these.

        outcome = self._passes[None](list(map(call.arguments.__getitem__, self._data)), compute)
        self._assign(outcome.tensors)
        self._write_rows_and_random_state(outcome.tensors, call)
        return Outcome(outcome.results, kept)

    def backward(self, call: RunInputs, kept: Tensors, wanted: tuple[int, ...]) -> list[Any]:
        """The gradients at these places of the request's `wrt`."""
        backend = self.compiled.backend
        assert isinstance(backend, TwoPasses)
        gradients = [entry for entry in self._outputs if entry.role == "gradient"]
        entries = [gradients[place] for place in wanted]
        if wanted not in self._passes:
            self._passes[wanted] = _Checked(self._inputs + self._seed, entries, self.device)
        names = tuple(name for entry in entries for name in entry.tensors.values())
        values = [*map(call.arguments.__getitem__, self._data), call.root_gradient]
        return self._passes[wanted](values, lambda tensors: backend.backward({**tensors, **kept}, names)).results

    def _with_random_and_recurrent_state(self, tensors: Tensors, call: RunInputs) -> Tensors:
        wiring = self.compiled.wiring
        if wiring.rng:
            tensors = {**tensors, wiring.rng[0]: np.array(call.draws[wiring.drawing[0]], np.uint64).view(np.int64)}
        if wiring.origins and call.origins is not None:
            histories = {name: call.histories[place] for name, place in wiring.resumed.items()}
            if (call.origins < 0).all():
                entries = (entry for entry in self.compiled.signature.inputs if entry.tensors["values"] in histories)
                histories = {x.tensors["values"]: np.zeros([0, *filter(None, x.shape)], x.dtype) for x in entries}
            before = max((len(rows) for rows in histories.values() if rows is not None), default=0)
            origins = np.where(call.origins < 0, before + np.arange(len(call.origins)), call.origins)
            tensors = {**tensors, **histories, wiring.origins: origins}
        return tensors

    def _with_stored_values(
        self, tensors: Tensors, contents: Sequence[Content], array_of: Callable[[Content], Array]
    ) -> Tensors:
        state = self.compiled.wiring.state
        return {**tensors, **{name: array_of(contents[place]) for name, place in state.items()}} if state else tensors

    def _run_bound(self, session: BoundSession, tensors: Tensors, contents: Sequence[Content], write: bool) -> Tensors:
        device, stored = self.device, self._parts.stored
        current = [
            content
            if type(content := contents[place]) is Buffer and content.device == device
            else buffers.on_device(stored[place], content, device)
            for place in self._state
        ]
        following = [current[i].spare or current[i].successor(x) for x, i in self._written]
        results = session.run(tensors, current + following)
        self._check_for_nan(results, following)
        if write:
            for (x, i), successor in zip(self._written, following, strict=True):
                current[i].hand_over(x, successor)
        return results

    def _check_for_nan(self, results: Tensors, written: Sequence[Buffer] = ()) -> None:
        """It comes before anything is written back, so that the graph keeps its last good values."""
        if not settings.refuses_nan:
            return
        if written:
            results = {**results, **dict(zip(self.compiled.wiring.written, map(buffers.peek, written), strict=True))}
        for entry in self.compiled.signature.outputs:
            if np.isnan(results.get(entry.tensors["values"], 0)).any():
                raise RunError(f"checked mode found a NaN in {entry.name!r}")

    def _assign(self, results: Tensors) -> None:
        for name, place in self.compiled.wiring.written.items():
            variable = self._parts.stored[place]
            variable.value = np.array(results[name], variable.dtype).reshape(variable.shape or ())

    def _write_rows_and_random_state(self, results: Tensors, call: RunInputs) -> None:
        wiring = self.compiled.wiring
        for (numbers, rows), place in wiring.patched.items():
            buffers.write_rows(self._parts.stored[place], results[numbers], results[rows])
        if wiring.rng:
            advance = int(results[wiring.rng[1]].view(np.uint64)[1]) - call.draws[wiring.drawing[0]][1]
            for attributes in (self._parts.random[place].attributes for place in wiring.drawing):
                attributes["rngOffset"] = (attributes.get("rngOffset", 0) + advance) % 2**64
