"""A recorded case as the raw tensors of an exported file, for runtimes that know nothing of its signature."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from cntk2onnx_conformance.calls import calls
from cntk2onnx_conformance.cases import Case
from cntk2onnx_conformance.comparison import Tolerance
from cntk2onnx_conformance.values import RecordedValue, with_role
from cntk2onnx_runtime import DataError, Entry, Signature
from cntk2onnx_runtime.errors import quoted
from cntk2onnx_runtime.inputs import Input
from cntk2onnx_runtime.sparse import Array
from cntk2onnx_runtime.values import pad


def tensor_sets(case: Case, signature: Signature) -> Iterator[dict[str, Array]]:
    """For each call that the recorded batches make, the inputs and CNTK's outputs by their ONNX names."""
    if carried := with_role(signature.outputs, "state", "rng"):
        raise DataError(f"the file also returns the state {carried[0].name!r}, which CNTK does not record")
    keys = _keys(case, signature)
    for call in calls(case, signature):
        tensors: dict[str, Array] = {}
        inputs = call.inputs()
        for entry in signature.inputs:
            Input(entry).encode(inputs[entry.name].as_input(entry, padding=0), tensors)
        for entry, key in zip(signature.outputs, keys, strict=True):
            tensors |= _output_tensors(entry, call.expected(entry, key))
        yield tensors


def tolerances(case: Case, signature: Signature, tolerance: Tolerance) -> dict[str, float]:
    """One `rtol` and `atol` for the whole case, as ONNX's test runner takes them."""
    tolerance = tolerance.for_reference((each.dtype for each in case.inputs + case.outputs), case.rtol, case.atol)
    bounds = [tolerance.bounds(feed.value(key).array) for feed in case.feeds() for key in _keys(case, signature)]
    rtol, atol = np.max(bounds, axis=0).tolist()
    return {"rtol": rtol, "atol": atol}


def _keys(case: Case, signature: Signature) -> list[str]:
    """The recorded array of each output. A prediction that was saved only inside its loss is an inner node."""
    keys = {variable.id: variable.key for variable in case.nodes + case.outputs if not variable.random}
    if missing := [entry.name for entry in signature.outputs if entry.id not in keys]:
        recorded = quoted(variable.name or variable.id for variable in case.outputs if not variable.random)
        raise DataError(f"it has no values for the output {quoted(missing)}; its outputs are {recorded}")
    return [keys[entry.id] for entry in signature.outputs]


def _output_tensors(entry: Entry, value: RecordedValue) -> dict[str, Array]:
    if value.lengths is None or entry.layout == "frames":
        return {entry.tensors["values"]: value.array}
    array = value.array if entry.layout == "packed" else pad(value.array, value.lengths)
    lengths = {entry.tensors["lengths"]: value.lengths} if "lengths" in entry.tensors else {}
    return {entry.tensors["values"]: array, **lengths}
