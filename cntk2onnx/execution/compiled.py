"""A request, converted and loaded. It names parts by their place, so any graph of the same structure can run it."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from cntk2onnx.core.node import Array
from cntk2onnx.execution import settings
from cntk2onnx.execution.buffers import Content, read
from cntk2onnx.execution.request import Parts, Request
from cntk2onnx.execution.stages import TwoPasses, load_live, staged_if_needed
from cntk2onnx.export.choice import choose
from cntk2onnx.export.pipeline import Export
from cntk2onnx.graph.model import GraphFunction, GraphVariable
from cntk2onnx.lowering.idioms import IDIOMS
from cntk2onnx.lowering.ops.context import ORIGINS
from cntk2onnx.lowering.translation import Translation
from cntk2onnx_runtime.backend import Backend
from cntk2onnx_runtime.signature import Signature

ROWS, ROW_NUMBERS = "rows of ", "row numbers of "
"""With a table's id, the ids of the state outputs that give some of its rows a new value."""
_SMALL = 4096
"""Arrays up to this size are compared by their contents, and larger ones by identity."""
_NUMPY_LIMIT = 2**16
"""The most stored numbers for which NumPy is tried in place of a session."""


class BuiltIn:
    """The stored values that a conversion has made part of the ONNX graph. It does not keep large ones alive."""

    def __init__(self, arrays: dict[int, Array]) -> None:
        self.on_loss: Callable[[], None] | None = None
        """Called once a value is gone, after which no graph can have it."""
        itself = weakref.ref(self)

        def lost(_: object) -> None:
            if (built_in := itself()) and built_in.on_loss:
                built_in.on_loss()

        self.places = list(arrays)
        self._small = {place: array.tobytes() for place, array in arrays.items() if array.size <= _SMALL}
        self._large = {place: weakref.ref(array, lost) for place, array in arrays.items() if array.size > _SMALL}

    def differences(self, contents: Sequence[Content]) -> set[int]:
        small = {place for place, saved in self._small.items() if read(contents[place]).tobytes() != saved}
        return small | {place for place, saved in self._large.items() if read(contents[place]) is not saved()}


@dataclass
class Wiring:
    """For the tensors that are no concern of the caller, what each stands for: a place in a list of `Parts`."""

    data: list[int] = field(default_factory=list)
    """The input for each `data` entry of the signature."""
    state: dict[str, int] = field(default_factory=dict)
    written: dict[str, int] = field(default_factory=dict)
    patched: dict[tuple[str, str], int] = field(default_factory=dict)
    """The keys are the outputs with a table's row numbers and its rows."""
    rng: tuple[str, str] | None = None
    drawing: list[int] = field(default_factory=list)
    origins: str | None = None
    resumed: dict[str, int] = field(default_factory=dict)
    suspended: dict[str, int] = field(default_factory=dict)
    needs_whole_sequences: str | None = None
    """An op that makes no sense on a part of a sequence."""


@dataclass(frozen=True)
class Compiled:
    backend: Backend | list[Array]
    """Or the results themselves, if they are known without a run."""
    signature: Signature
    wiring: Wiring
    built_in: BuiltIn
    changing: frozenset[int]


def compile_request(parts: Parts, changing: set[int], device: str) -> Compiled:
    """`changing` are the places of the stored values to feed on each run."""
    backend: Backend | list[Array] | None = None if changing or device != "cpu" else _known_results(parts)
    signature, wiring = Signature((), ()), Wiring()
    if backend is None:
        exported = parts.request.export(parts.root, [parts.stored[place] for place in changing], device)
        signature = Signature.of(exported.model)
        wiring = _wiring(parts, exported, signature)
        load = partial(load_live, device=device, settings=settings.current)
        backend = TwoPasses(exported, load) if parts.request.split else staged_if_needed(exported, load)
    fed = set(wiring.state.values())
    built_in = BuiltIn({place: read(x.content) for place, x in enumerate(parts.stored) if place not in fed})
    return Compiled(backend, signature, wiring, built_in, frozenset(changing))


def _known_results(parts: Parts) -> list[Array] | None:
    """Translation computes with NumPy what depends only on constants, which is much quicker than loading a session."""
    request = parts.request
    if type(request) is not Request or parts.inputs or parts.has_effects:
        return None
    if sum(math.prod(x.shape or ()) for x in parts.stored) > _NUMPY_LIMIT:
        return None
    translation = Translation(choose(parts.root, request.options("cpu"))[0])
    sinks = translation.boundary.sinks
    known = [x.value.array.astype(x.value.dtype) for x in sinks if x.value.array is not None and x.layout is None]
    return known if len(known) == len(sinks) and not translation.boundary.sources else None


def _wiring(parts: Parts, exported: Export, signature: Signature) -> Wiring:
    inputs, stored = _places(parts.inputs), _places(parts.stored)
    random, delays = _places(parts.random), _places(parts.delays)
    following = {entry.id: entry.tensors["values"] for entry in signature.outputs if entry.is_carried}
    translation, wiring = exported.translation, Wiring()
    for entry in signature.inputs:
        tensor = entry.tensors.get("values", "")
        if entry.role == "data":
            wiring.data.append(inputs[entry.id])
        elif entry.role == "rng":
            wiring.rng = tensor, following[entry.id]
            wiring.drawing = [random[uid] for uid in translation.context.saved_rng]
        elif entry.role == "state" and entry.id == ORIGINS:
            wiring.origins = tensor
        elif entry.recurrent:
            wiring.resumed[tensor] = wiring.suspended[following[entry.id]] = delays[entry.id]
        elif entry.role == "state":
            place = wiring.state[tensor] = stored[entry.id]
            if entry.id in following:
                wiring.written[following[entry.id]] = place
            elif ROWS + entry.id in following:
                wiring.patched[following[ROW_NUMBERS + entry.id], following[ROWS + entry.id]] = place
    if parts.request.continuing:
        whole = (step for step in translation.steps.values() if step.op in (*IDIOMS, "UnpackSequence"))
        wiring.needs_whole_sequences = next((translation.index.describe(step.function) for step in whole), None)
    return wiring


def _places(nodes: Sequence[GraphVariable | GraphFunction]) -> dict[str, int]:
    return {node.uid: place for place, node in enumerate(nodes)}
