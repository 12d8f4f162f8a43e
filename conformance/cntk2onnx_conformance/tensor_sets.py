"""A recorded case as the raw tensors of an exported file, for runtimes that know nothing of its signature."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from cntk2onnx_conformance.calls import calls
from cntk2onnx_conformance.cases import Case
from cntk2onnx_conformance.comparison import Tolerance
from cntk2onnx_conformance.values import RecordedValue, with_role
from cntk2onnx_runtime import DataError, Entry, OrtBackend, Signature
from cntk2onnx_runtime.backend import Model
from cntk2onnx_runtime.errors import quoted
from cntk2onnx_runtime.grouping import batch_of, chunk_length, first_state
from cntk2onnx_runtime.independence import given_by_caller
from cntk2onnx_runtime.inputs import Input
from cntk2onnx_runtime.sparse import Array
from cntk2onnx_runtime.values import pad


def tensor_sets(case: Case, model: Model, signature: Signature) -> Iterator[dict[str, Array]]:
    """For each call that the recorded batches make, the inputs and CNTK's outputs by their ONNX names."""
    if carried := [entry for entry in signature.outputs if entry.is_carried and not entry.recurrent]:
        raise DataError(f"the file also returns the state {carried[0].name!r}, which CNTK does not record")
    keys = _keys(case, signature)
    stream = OrtBackend(model) if signature.streaming else None
    for call in calls(case, signature):
        fed: dict[str, Array] = {}
        expected: dict[str, Array] = {}
        inputs = call.inputs()
        for entry in given_by_caller(signature.inputs):
            Input(replace(entry, sequence_length=None)).encode(inputs[entry.name].as_input(entry, padding=0), fed)
        for entry, key in zip(with_role(signature.outputs, "value"), keys, strict=True):
            expected |= _output_tensors(entry, call.expected(entry, key))
        yield from _in_chunks(stream, signature, fed, expected) if stream else [fed | expected]


def _in_chunks(
    stream: OrtBackend, signature: Signature, fed: dict[str, Array], expected: dict[str, Array]
) -> Iterator[dict[str, Array]]:
    """The calls of a stream. CNTK records no state, and no summary before the last frame: those are ONNX Runtime's."""
    chunk, ends = chunk_length(signature), (*signature.inputs, *signature.outputs)
    sequences = [name for entry in ends if entry.layout == "uniform" for name in entry.tensors.values()]
    time = fed[sequences[0]].shape[1] if chunk else 1
    state = {
        name: first_state(entry, batch_of(signature, fed))
        for entry in signature.inputs
        if entry.recurrent and (name := entry.tensors["values"]) in stream.required_inputs
    }
    for start in range(0, time, chunk or time):
        part = {name: (fed | expected)[name][:, start : start + chunk] for name in sequences} if chunk else {}
        given = {name: part.get(name, whole) for name, whole in fed.items()} | state
        results = stream.run(given)
        yield given | results | (expected if start + (chunk or time) == time else {}) | part
        state = {name: results[output] for name, output in signature.links(recurrent=True).items()}


def tolerances(case: Case, signature: Signature, tolerance: Tolerance) -> dict[str, float]:
    """One `rtol` and `atol` for the whole case, as ONNX's test runner takes them."""
    tolerance = tolerance.for_reference((each.dtype for each in case.inputs + case.outputs), case.rtol, case.atol)
    bounds = [tolerance.bounds(feed.value(key).array) for feed in case.feeds() for key in _keys(case, signature)]
    rtol, atol = np.max(bounds, axis=0).tolist()
    return {"rtol": rtol, "atol": atol}


def _keys(case: Case, signature: Signature) -> list[str]:
    """The recorded array of each output. A prediction that was saved only inside its loss is an inner node."""
    keys = {variable.id: variable.key for variable in case.nodes + case.outputs if not variable.random}
    outputs = with_role(signature.outputs, "value")
    if missing := [entry.name for entry in outputs if entry.id not in keys]:
        recorded = quoted(variable.name or variable.id for variable in case.outputs if not variable.random)
        raise DataError(f"it has no values for the output {quoted(missing)}; its outputs are {recorded}")
    return [keys[entry.id] for entry in outputs]


def _output_tensors(entry: Entry, value: RecordedValue) -> dict[str, Array]:
    if value.lengths is None or entry.layout == "frames":
        return {entry.tensors["values"]: value.array}
    array = value.array if entry.layout == "packed" else pad(value.array, value.lengths)
    lengths = {entry.tensors["lengths"]: value.lengths} if "lengths" in entry.tensors else {}
    return {entry.tensors["values"]: array, **lengths}
