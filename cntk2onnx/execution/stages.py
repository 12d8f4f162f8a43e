"""Loads an export into ONNX Runtime, whole or in stages: cut around calls of Python, or before its backward pass."""

from __future__ import annotations

import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from cntk2onnx.backend.onnx_file import is_large, write_onnx
from cntk2onnx.core.primitives.foreign import PYTHON_DOMAIN
from cntk2onnx.core.subgraphs import graphs_in, reads
from cntk2onnx.execution.settings import Settings
from cntk2onnx.export.pipeline import Export
from cntk2onnx_runtime.backend import Backend, OrtBackend
from cntk2onnx_runtime.signature import Signature
from cntk2onnx_runtime.values import to_array

Load = Callable[[onnx.ModelProto], OrtBackend]
Configure = Callable[[Any], None] | None
Functions = Mapping[str, Callable[..., Any]]


def backend_of(exported: Export, device: str = "cpu", threads: int | None = None) -> Backend:
    """What runs an export, whether it calls Python or not."""
    return staged_if_needed(exported, partial(_load, device=device, threads=threads))


def staged_if_needed(exported: Export, load: Load) -> Backend:
    if not exported.python_calls:
        return load(exported.model)
    return StagedBackend(exported.model, _functions(exported), load, [x.name for x in exported.model.graph.output])


def load_through_file(
    model: onnx.ModelProto, device: str, threads: int | None, configure: Configure = None
) -> OrtBackend:
    """It works for a model of any size, and leaves no serialized copy in the session's memory."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        return OrtBackend(write_onnx(model, Path(folder, "model.onnx"))[0], device, threads, configure=configure)


def _load(model: onnx.ModelProto, device: str, threads: int | None, configure: Configure = None) -> OrtBackend:
    return (load_through_file if is_large(model) else OrtBackend)(model, device, threads, configure=configure)


def load_live(model: onnx.ModelProto, device: str, settings: Settings) -> OrtBackend:
    """For `eval` and training."""

    def configure(options: Any) -> None:
        # A script goes back and forth between sessions, and the idle threads of one would take the next one's cores.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.use_deterministic_compute = settings.deterministic
        if settings.profile:
            options.enable_profiling, options.profile_file_prefix = True, settings.profile.next_prefix()

    backend = _load(model, device, settings.threads, configure)
    if settings.profile:
        settings.profile.sessions.append(backend.session)
    return backend


def _functions(exported: Export) -> Functions:
    return {call.op_type: call.function for call in exported.python_calls}


class StagedBackend:
    """Each node runs in the first stage that has its inputs, and the Python calls run between the stages."""

    def __init__(
        self,
        model: onnx.ModelProto,
        functions: Functions,
        load: Load,
        outputs: Collection[str],
        given: Collection[str] = (),
    ) -> None:
        """It computes `outputs`, which may be any values. Besides the inputs, it is fed the values `given`."""
        self.signature = Signature.of(model)
        self._functions, self._outputs = functions, outputs

        ready: defaultdict[str, int] = defaultdict(int)
        nodes: defaultdict[int, list[onnx.NodeProto]] = defaultdict(list)
        self._calls: defaultdict[int, list[onnx.NodeProto]] = defaultdict(list)
        last_read: dict[str, float] = dict.fromkeys(outputs, float("inf"))
        for node in _needed(model.graph, outputs, given):
            needs, in_python = _reads(node), node.domain == PYTHON_DOMAIN
            level = max((ready[name] for name in needs), default=0)
            (self._calls if in_python else nodes)[level].append(node)
            ready.update(dict.fromkeys(node.output, level + in_python))
            last_read.update((name, max(last_read.get(name, 0), level + in_python)) for name in needs)

        self._stages = []
        for level in range(max(ready.values(), default=0) + 1):
            results = [name for node in nodes[level] for name in node.output if last_read.get(name, 0) > level]
            self._stages.append(_Stage(model, nodes[level], results, load))
        stored = {tensor.name: tensor for tensor in model.graph.initializer}
        passed = {name for calls_here in self._calls.values() for node in calls_here for name in node.input}
        self._stored = {name: onnx.numpy_helper.to_array(stored[name]) for name in passed & stored.keys()}

    def run(self, tensors: Mapping[str, Any], resident: Collection[str] = ()) -> dict[str, Any]:
        return self.compute({name: to_array(tensor) for name, tensor in tensors.items()})

    def compute(self, given: Mapping[str, Any]) -> dict[str, Any]:
        values = {**self._stored, **given}
        for level, stage in enumerate(self._stages):
            values.update(stage.run(values))
            for call in self._calls.get(level, ()):
                results = self._functions[call.op_type](*(values[name] for name in call.input))
                values.update(zip(call.output, results, strict=True))
        return {name: values[name] for name in self._outputs}


class TwoPasses:
    """An export with gradients, whose backward pass can run later, or again, on the values of its forward pass."""

    def __init__(self, exported: Export, load: Load) -> None:
        model = exported.model
        self.signature = Signature.of(model)
        entries = (entry for entry in self.signature.outputs if entry.role != "gradient")
        self.forward_outputs = [name for entry in entries for name in entry.tensors.values()]
        computed = {name for node in _needed(model.graph, self.forward_outputs, ()) for name in node.output}
        later = _needed(model.graph, [x.name for x in model.graph.output], computed)
        self._kept = sorted({name for node in later for name in _reads(node)} & computed | {*self.forward_outputs})
        self._staged = partial(StagedBackend, model, _functions(exported), load)
        self._forward = self._staged(self._kept)
        self._backward: dict[tuple[str, ...], StagedBackend] = {}

    def forward(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """The `forward_outputs`, and all else that `backward` needs."""
        return {**tensors, **self._forward.run(tensors)}

    def backward(self, values: Mapping[str, Any], outputs: tuple[str, ...]) -> dict[str, Any]:
        if outputs not in self._backward:
            self._backward[outputs] = self._staged(outputs, self._kept)
        return self._backward[outputs].compute(values)

    def run(self, tensors: Mapping[str, Any], resident: Collection[str] = ()) -> dict[str, Any]:
        names = tuple(name for entry in self.signature.outputs for name in entry.tensors.values())
        return self.backward(self.forward(tensors), names)


def _needed(graph: onnx.GraphProto, outputs: Iterable[str], given: Collection[str]) -> list[onnx.NodeProto]:
    """The nodes that compute `outputs` from the inputs and the values `given`, in the graph's order."""
    known = set(given)
    wanted, nodes = set(outputs) - known, []
    for node in reversed(graph.node):
        if not wanted.isdisjoint(node.output):
            nodes.append(node)
            wanted.update(name for name in _reads(node) if name not in known)
    return nodes[::-1]


def _reads(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and what its subgraphs take from outside. No name is used twice in a graph of ours."""
    inner = [graph for attribute in node.attribute if attribute.HasField("g") for graph in graphs_in(attribute.g)]
    nodes = [each for graph in inner for each in graph.node]
    own = {"", *(x.name for graph in inner for x in graph.input), *(name for each in nodes for name in each.output)}
    return [name for name in reads(node) if name not in own]


class _Stage:
    """It is loaded on its first run, because only the values that cross a cut tell their types."""

    def __init__(self, whole: onnx.ModelProto, nodes: list[onnx.NodeProto], results: list[str], load: Load) -> None:
        self._load, self._idle = load, not results
        needs = {name for node in nodes for name in _reads(node)} - {name for node in nodes for name in node.output}
        self._model = onnx.ModelProto(
            ir_version=whole.ir_version,
            opset_import=[opset for opset in whole.opset_import if opset.domain != PYTHON_DOMAIN],
            functions=[function for function in whole.functions if function.domain != PYTHON_DOMAIN],
        )
        graph = self._model.graph
        graph.name = whole.graph.name
        graph.node.extend(nodes)
        graph.input.extend(x for x in whole.graph.input if x.name in needs)
        graph.initializer.extend(x for x in whole.graph.initializer if x.name in needs)
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in results)
        self._crossing = sorted(needs - {x.name for x in graph.input} - {x.name for x in graph.initializer})
        self._inputs = [*(x.name for x in graph.input), *self._crossing]
        self._backend: OrtBackend | None = None
        self._lock = threading.Lock()

    def run(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        if self._idle:
            return {}
        with self._lock:
            self._backend = self._backend or self._load_for(values)
        return self._backend.run({name: values[name] for name in self._inputs if name in values})

    def _load_for(self, values: Mapping[str, Any]) -> OrtBackend:
        inputs = self._model.graph.input
        del inputs[len(self._inputs) - len(self._crossing) :]  # An earlier attempt may have failed.
        inputs.extend(_declared(name, values[name]) for name in self._crossing)
        backend = self._load(self._model)
        self._model.Clear()
        return backend


def _declared(name: str, value: Any) -> onnx.ValueInfoProto:
    """ONNX Runtime hands out a sequence of tensors as a list."""
    tensor = value[0] if isinstance(value, list) else value
    declare = helper.make_tensor_sequence_value_info if isinstance(value, list) else helper.make_tensor_value_info
    return declare(name, helper.np_dtype_to_tensor_dtype(tensor.dtype), [None] * np.ndim(tensor))
