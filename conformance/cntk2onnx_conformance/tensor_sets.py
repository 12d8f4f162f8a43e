"""A recorded case as the raw tensors of an exported file, for runtimes that know nothing of its signature."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from cntk2onnx_conformance.cases import Case
from cntk2onnx_conformance.comparison import Tolerance
from cntk2onnx_conformance.values import RecordedValue, with_role
from cntk2onnx_runtime import DataError, Entry, Signature
from cntk2onnx_runtime.inputs import Input
from cntk2onnx_runtime.sparse import Array
from cntk2onnx_runtime.values import pad


def tensor_sets(case: Case, signature: Signature) -> Iterator[dict[str, Array]]:
    """For each recorded batch, the inputs and CNTK's outputs by their ONNX names."""
    if carried := with_role(signature.outputs, "state", "rng"):
        raise DataError(f"the file also returns the state {carried[0].name!r}, which CNTK does not record")
    keys = {variable.id: variable.key for variable in case.outputs}
    for feed in case.feeds():
        tensors: dict[str, Array] = {}
        inputs = feed.inputs(signature.inputs)
        for entry in signature.inputs:
            Input(entry).encode(inputs[entry.name].as_input(entry, padding=0), tensors)
        for entry in signature.outputs:
            tensors |= _output_tensors(entry, feed.value(keys[entry.id]))
        yield tensors


def tolerances(case: Case) -> dict[str, float]:
    """One `rtol` and `atol` for the whole case, as ONNX's test runner takes them."""
    tolerance = Tolerance().for_reference((each.dtype for each in case.inputs + case.outputs), case.rtol, case.atol)
    bounds = [tolerance.bounds(feed.value(output.key).array) for feed in case.feeds() for output in case.outputs]
    rtol, atol = np.max(bounds, axis=0).tolist()
    return {"rtol": rtol, "atol": atol}


def _output_tensors(entry: Entry, value: RecordedValue) -> dict[str, Array]:
    if value.lengths is None or entry.layout == "frames":
        return {entry.tensors["values"]: value.array}
    array = pad(value.array, value.lengths) if entry.layout == "sequence" else value.array
    return {entry.tensors["values"]: array, entry.tensors["lengths"]: value.lengths}
