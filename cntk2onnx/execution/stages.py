"""Loads an export into ONNX Runtime. A graph that calls Python is cut into stages around the calls."""

from __future__ import annotations

import tempfile
import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from cntk2onnx.backend.onnx_file import is_large, write_onnx
from cntk2onnx.core.primitives.foreign import PYTHON_DOMAIN, PythonCall
from cntk2onnx.core.subgraphs import graphs_in, reads
from cntk2onnx.export.pipeline import Export
from cntk2onnx_runtime.backend import Backend, OrtBackend
from cntk2onnx_runtime.signature import Signature
from cntk2onnx_runtime.values import to_array


def backend_of(exported: Export, device: str = "cpu", threads: int | None = None) -> Backend:
    """What runs an export, whether it calls Python or not."""
    model, calls = exported.model, exported.python_calls
    return StagedBackend(model, calls, device, threads) if calls else _load(model, device, threads)


def load_through_file(model: onnx.ModelProto, device: str, threads: int | None) -> OrtBackend:
    """It works for a model of any size, and leaves no serialized copy in the session's memory."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        return OrtBackend(write_onnx(model, Path(folder, "model.onnx"))[0], device, threads)


def _load(model: onnx.ModelProto, device: str, threads: int | None) -> OrtBackend:
    return (load_through_file if is_large(model) else OrtBackend)(model, device, threads)


class StagedBackend:
    """Each node runs in the first stage that has its inputs, and the Python calls run between the stages."""

    def __init__(
        self, model: onnx.ModelProto, calls: Iterable[PythonCall], device: str = "cpu", threads: int | None = None
    ) -> None:
        self.signature = Signature.of(model)
        self._functions = {call.op_type: call.function for call in calls}
        self._outputs = [output.name for output in model.graph.output]

        ready: defaultdict[str, int] = defaultdict(int)
        nodes: defaultdict[int, list[onnx.NodeProto]] = defaultdict(list)
        self._calls: defaultdict[int, list[onnx.NodeProto]] = defaultdict(list)
        last_read: dict[str, float] = dict.fromkeys(self._outputs, float("inf"))
        for node in model.graph.node:
            needs, in_python = _reads(node), node.domain == PYTHON_DOMAIN
            level = max((ready[name] for name in needs), default=0)
            (self._calls if in_python else nodes)[level].append(node)
            ready.update(dict.fromkeys(node.output, level + in_python))
            last_read.update((name, max(last_read.get(name, 0), level + in_python)) for name in needs)

        self._stages = []
        for level in range(max(ready.values()) + 1):
            results = [name for node in nodes[level] for name in node.output if last_read.get(name, 0) > level]
            self._stages.append(_Stage(model, nodes[level], results, device, threads))
        stored = {tensor.name: tensor for tensor in model.graph.initializer}
        passed = {name for calls_here in self._calls.values() for node in calls_here for name in node.input}
        self._stored = {name: onnx.numpy_helper.to_array(stored[name]) for name in passed & stored.keys()}

    def run(self, tensors: Mapping[str, Any], resident: Collection[str] = ()) -> dict[str, Any]:
        values = self._stored | {name: to_array(tensor) for name, tensor in tensors.items()}
        for level, stage in enumerate(self._stages):
            values.update(stage.run(values))
            for call in self._calls.get(level, ()):
                results = self._functions[call.op_type](*(values[name] for name in call.input))
                values.update(zip(call.output, results, strict=True))
        return {name: values[name] for name in self._outputs}


def _reads(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and what its subgraphs take from outside. No name is used twice in a graph of ours."""
    inner = [graph for attribute in node.attribute if attribute.HasField("g") for graph in graphs_in(attribute.g)]
    nodes = [each for graph in inner for each in graph.node]
    own = {"", *(x.name for graph in inner for x in graph.input), *(name for each in nodes for name in each.output)}
    return [name for name in reads(node) if name not in own]


class _Stage:
    """It is loaded on its first run, because only the values that cross a cut tell their types."""

    def __init__(
        self, whole: onnx.ModelProto, nodes: list[onnx.NodeProto], results: list[str], device: str, threads: int | None
    ) -> None:
        self._device, self._threads, self._idle = device, threads, not results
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
        for name in self._crossing:
            kind = helper.np_dtype_to_tensor_dtype(values[name].dtype)
            inputs.append(helper.make_tensor_value_info(name, kind, [None] * np.ndim(values[name])))
        backend = _load(self._model, self._device, self._threads)
        self._model.Clear()
        return backend
