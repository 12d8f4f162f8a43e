"""Runs a graph on ONNX Runtime while its values and random state stay in the graph, where scripts change them."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cntk2onnx.core.node import Array
from cntk2onnx.errors import Error, GraphError
from cntk2onnx.execution import settings
from cntk2onnx.execution.buffers import Buffer
from cntk2onnx.execution.cache import compiled_for
from cntk2onnx.execution.request import Parts, Request
from cntk2onnx.execution.runner import RunInputs, Runner, Tensors
from cntk2onnx.graph.edit import label
from cntk2onnx.graph.model import GraphFunction, GraphVariable
from cntk2onnx_runtime.sparse import is_sparse

Histories = dict[GraphFunction, Array]
"""For each PastValue, the last frames of each sequence of the previous call."""


@dataclass(frozen=True, slots=True)
class Minibatch:
    values: Mapping[GraphVariable, Any]
    origins: Array | None = None
    """If there are start flags: for each sequence, the one of the previous call that it goes on from, or -1."""
    mostly_zeros: tuple[GraphVariable, ...] = ()
    """The dense inputs whose values are sparse matrices with few numbers."""

    def copy(self) -> Minibatch:
        """For use after the call has returned, when the script may have filled the same arrays with other data."""
        return replace(self, values={x: _copied(data) for x, data in self.values.items()})


@dataclass(frozen=True)
class ForwardPass:
    """What a backward pass needs, whatever has happened to the graph since."""

    program: Program
    runner: Runner
    call: RunInputs
    kept: Tensors | None
    """The values inside a split request. Without them, the backward pass repeats the forward one."""
    assignments: dict[GraphVariable, Any]

    def assign(self) -> None:
        """As in CNTK, `assign` takes effect after the backward pass, if there is to be one."""
        while self.assignments:
            variable, value = self.assignments.popitem()
            variable.value = value

    def gradients(self, wrt: Sequence[GraphVariable], root_gradient: Any) -> list[Any]:
        """Of a split request, for some of its own `wrt`."""
        assert self.kept is not None
        places = tuple(map(self.program.request.wrt.index, wrt))
        with self.program.lock:
            return self.runner.backward(replace(self.call, root_gradient=root_gradient), self.kept, places)


class Program:
    """One request, converted once.

    Stored values are built into the ONNX graph, where they can be folded. Those that are seen to change become
    inputs in a second conversion, so a script that sets them on every step does not convert on every step.
    """

    def __init__(self, parts: Parts, histories: Histories) -> None:
        self.request, self.parts, self._histories = parts.request, parts, histories
        self.lock = threading.Lock()
        self._changing: set[int] = set()
        self._runner: Runner | None = None
        self._refused = False
        self._settings: tuple[settings.Settings, list[dict[str, Any]]] | None = None

    def run(self, minibatch: Minibatch, device: str, draws_ahead: int = 0) -> list[Any]:
        """The request's results. With `draws_ahead` the random ops draw from another part of their streams."""
        with self.lock:
            call = self._call(minibatch, draws_ahead)
            runner = self._runner_for(call, device)
            outcome = self._checked(runner, call).run(call, write=True)
            self._remember(runner, outcome.tensors)
            return outcome.results

    def forward(self, minibatch: Minibatch, device: str) -> tuple[ForwardPass, list[Any]]:
        """The values of the outputs."""
        with self.lock:
            call = self._call(minibatch.copy(), 0)
            for content in call.contents:
                if type(content) is Buffer:
                    content.lent = True
            runner = self._checked(self._runner_for(call, device), call)
            outcome = runner.forward(call) if self.request.split else runner.run(call, write=True)
            self._remember(runner, outcome.tensors)
            before, assignments = dict(zip(self.parts.stored, call.contents, strict=True)), {}
            for x in dict.fromkeys(self.parts.assigned):
                assignments[x], x.content = x.value, before[x]
            kept = outcome.tensors if self.request.split else None
            return ForwardPass(self, runner, call, kept, assignments), outcome.results

    def converts(self, device: str) -> bool:
        """False if the request cannot be converted, such as for an op without a gradient."""
        with self.lock:
            if self._runner is None and not self._refused:
                try:
                    self._runner_for(self._call(Minibatch(dict.fromkeys(self.parts.inputs)), 0), device)
                except Error:
                    self._refused = True
            return not self._refused

    def repeat(self, earlier: ForwardPass, root_gradient: Any) -> list[Any]:
        """The results with the data, stored values and random draws of an earlier pass. The graph is left alone."""
        before, parts = earlier.program.parts, self.parts
        contents = dict(zip(before.stored, earlier.call.contents, strict=True))
        draws = dict(zip(before.random, earlier.call.draws, strict=True))
        histories = dict(zip(before.delays, earlier.call.histories, strict=False))
        self._require_inputs(earlier.call.arguments)
        call = RunInputs(
            earlier.call.arguments,
            [contents.get(x, x.content) for x in parts.stored],
            [draws[function] for function in parts.random],
            [histories.get(function) for function in parts.delays],
            earlier.call.origins,
            root_gradient,
        )
        with self.lock:
            return self._runner_for(call, earlier.runner.device).run(call, write=False).results

    def _require_inputs(self, values: Mapping[GraphVariable, Any]) -> None:
        if missing := [x for x in self.parts.inputs if x not in values]:
            raise GraphError(f"no value was given for {' and '.join(map(label, missing))}")

    def _call(self, minibatch: Minibatch, draws_ahead: int) -> RunInputs:
        parts = self.parts
        self._require_inputs(minibatch.values)
        draws = [
            (f.attributes.get("rngSeed", 0) % 2**64, (f.attributes.get("rngOffset", 0) + draws_ahead) % 2**64)
            for f in parts.random
        ]
        histories = [self._histories.get(function) for function in parts.delays] if self.request.continuing else ()
        return RunInputs(minibatch.values, [x.content for x in parts.stored], draws, histories, minibatch.origins)

    def _runner_for(self, call: RunInputs, device: str) -> Runner:
        runner, parts = self._runner, self.parts
        wanted = settings.current, parts.random_settings()
        differences = runner.differences(call.contents) if runner else set()
        if runner is None or differences or runner.device != device or wanted != self._settings:
            earlier = (i for i, x in enumerate(parts.stored) if x.content is not call.contents[i])
            self._changing.update(differences, earlier)
            compiled = compiled_for(parts, call.contents, self._changing, device)
            runner = self._runner = Runner(parts, compiled, device)
            self._settings = wanted
        return runner

    def _checked(self, runner: Runner, call: RunInputs) -> Runner:
        """Raises unless the sequences that are to go on can do so."""
        wiring = runner.compiled.wiring
        if call.origins is None or (last := call.origins.max(initial=-1)) < 0:
            return runner
        if wiring.needs_whole_sequences:
            raise GraphError(f"{wiring.needs_whole_sequences} needs whole sequences, but a start flag is False")
        histories = [call.histories[place] for place in wiring.resumed.values()]
        sizes = {0 if rows is None else len(rows) for rows in histories}
        if len(sizes) > 1 or min(sizes, default=last + 1) <= last:
            raise GraphError(
                f"a start flag is False, but there is no sequence {last} of the previous call to go on from. "
                "In training, the first part of a sequence needs its start flag too."
            )
        return runner

    def _remember(self, runner: Runner, tensors: Tensors) -> None:
        for name, place in runner.compiled.wiring.suspended.items():
            self._histories[self.parts.delays[place]] = tensors[name]


class Programs:
    """The programs of one function or trainer. They share what its recurrences remember between calls."""

    def __init__(self, root: GraphFunction | None = None) -> None:
        """Requests may be for variables inside the blocks under `root`."""
        self._root = root
        self._programs: dict[Request, Program] = {}
        self._histories: Histories = {}
        self._unflagged: tuple[Request, Minibatch, str] | None = None

    def __getitem__(self, request: Request) -> Program:
        if (program := self._programs.get(request)) is None:
            program = self._programs[request] = Program(Parts(request, self._root), self._histories)
        return program

    def clear(self) -> None:
        self._programs.clear()

    def select(self, request: Request, minibatch: Minibatch, device: str) -> Program:
        """The program for the next call.

        Handing out recurrent state takes time, so only calls with start flags do. CNTK also goes on from a call
        without them. If that call changed nothing, it is made again for its state.
        """
        program = self[request]
        if minibatch.mostly_zeros:
            request = replace(request, fed_sparse=tuple(x for x in program.parts.inputs if x in minibatch.mostly_zeros))
            program = self[request]
        goes_on = minibatch.origins is not None and (minibatch.origins >= 0).any()
        if not program.parts.delays and not goes_on:
            return program
        unflagged, self._unflagged = self._unflagged, None
        if minibatch.origins is None:
            self._histories.clear()
            if not program.parts.has_effects:
                self._unflagged = request, minibatch.copy(), device
            return program
        if unflagged and goes_on:
            self._replay(*unflagged)
        return self[replace(request, continuing=True)]

    def _replay(self, request: Request, minibatch: Minibatch, device: str) -> None:
        sequences = [x for x in self[request].parts.inputs if len(x.dynamic_axes or ()) == 2]
        if sequences:
            given = minibatch.values[sequences[0]]
            lone = not isinstance(given, Sequence) and len(given.shape) <= len(sequences[0].shape or ()) + 1
            origins = np.full(1 if lone else len(given), -1)
            self[replace(request, continuing=True)].run(Minibatch(minibatch.values, origins), device)


def _copied(data: Any) -> Any:
    if type(data) in (list, tuple):
        return type(data)(map(_copied, data))
    if isinstance(data, np.ndarray) and data.dtype == object:  # Its `copy` would share the sequences.
        return [_copied(sequence) for sequence in data]
    return data.copy() if isinstance(data, np.ndarray) or is_sparse(data) else data
