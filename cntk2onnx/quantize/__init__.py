"""From an exported model to one that computes in int8, on ONNX Runtime's quantization tools and kernels."""

from __future__ import annotations

import os
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from cntk2onnx.backend.loops.tables import TABLE_BRANCH
from cntk2onnx.backend.onnx_file import write_onnx
from cntk2onnx.core.subgraphs import graphs_in
from cntk2onnx.errors import Error, UnsupportedError
from cntk2onnx.quantize.dynamic import MIN_WEIGHTS, quantize_products
from cntk2onnx.quantize.editing import inline_else
from cntk2onnx.quantize.report import Drift, Report
from cntk2onnx.quantize.static import convolutions, quantize_convolutions
from cntk2onnx_runtime import InputError, OrtBackend, RunError, Session, Signature
from cntk2onnx_runtime.data import Batch, match_streams, open_data
from cntk2onnx_runtime.independence import given_by_caller
from cntk2onnx_runtime.made_up import made_up_batches
from cntk2onnx_runtime.signature import METADATA_KEY

__all__ = ["Drift", "Report", "quantize_int8"]

MAX_SAMPLES = 1024
"""No more of the data is read. Ranges hardly grow after that, and time and memory stay bounded."""
_BATCH_SIZE = 8  # Calibration may hold all of a batch's activations at once.


def quantize_int8(
    model: onnx.ModelProto, calibrate: str | os.PathLike[str] | None = None, streams: Mapping[str, str] | None = None
) -> tuple[onnx.ModelProto, Report]:
    """An int8 copy of a model that `convert` made, and a report, which is also the copy's `doc_string`.

    Args:
        model: It is left as it is.
        calibrate: An .npz, .npy or Text Format file of typical inputs. Convolutions stay in float without it.
        streams: The file's stream or array for an input, by the input's name, where the two differ.
    """
    result = onnx.ModelProto()
    result.CopyFrom(model)
    inline_else(result, TABLE_BRANCH)  # Tables would keep the embedding in float, and several times over.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        # By way of files, because a model over 2 GB cannot be passed in memory.
        backend = _Tapped(write_onnx(model, Path(folder, "float.onnx"))[0])
        exact = Session.from_backend(backend)
        _refuse_unsuitable(exact.signature)
        data = None if calibrate is None else _Data(Path(calibrate), streams or {}, exact)
        layers = {}
        if data and (count := len(convolutions(result))):
            quantize_convolutions(result, (backend.tensors for _ in data.results()), Path(folder))
            layers["Conv"] = count
        layers |= quantize_products(result)
        if layers.keys() & {"MatMul", "LSTM"}:  # All the samples of a call share their dynamic scales.
            described = next(entry for entry in result.metadata_props if entry.key == METADATA_KEY)
            described.value = replace(exact.signature, mixes_batch=True).to_json()
        rounded = Session(write_onnx(result, Path(folder, "int8.onnx"))[0])
        drifts, samples = _compare(exact, rounded, data)
    report = Report(layers, _left_in_float(model, layers), drifts if layers else {}, samples)
    result.doc_string = "\n".join(report.lines())
    return result, report


def _refuse_unsuitable(signature: Signature) -> None:
    if any(entry.role == "gradient" for entry in signature.outputs):
        raise UnsupportedError("an export with gradients cannot be quantized: rounding has no useful gradient")
    if any(entry.dtype == "float64" for entry in (*signature.inputs, *signature.outputs)):
        raise UnsupportedError("a float64 model cannot be quantized: ONNX Runtime's int8 kernels take float32")


def _left_in_float(model: onnx.ModelProto, layers: Mapping[str, int]) -> list[str]:
    op_types = [node.op_type for graph in graphs_in(model.graph) for node in graph.node]
    possible = len(convolutions(model))
    notes = []
    if possible and "Conv" not in layers:
        notes.append(f"Convolutions ({possible}) stay in float: they need typical inputs, given by --calibrate DATA.")
    if op_types.count("Conv") > possible:
        notes.append("Convolutions in loops, or with computed kernels, stay in float.")
    notes += [
        f"{op_type} layers stay in float: ONNX Runtime has no int8 kernel for them."
        for op_type in ("ConvTranspose", "GRU", "RNN")
        if op_type in op_types
    ]
    if not layers:
        notes.append(f"Nothing was quantized: no other layer has a constant matrix of {MIN_WEIGHTS} weights or more.")
    return notes


class _Tapped(OrtBackend):
    """Keeps the tensors of the last call, which is the form in which calibration takes its data."""

    def run(self, tensors: Mapping[str, Any], resident: Collection[str] = ()) -> dict[str, Any]:
        self.tensors = tensors
        if not all(np.isfinite(tensor).all() for tensor in tensors.values()):
            raise InputError("the data holds NaN or infinity, for which there is no int8 scale")
        return super().run(tensors, resident)


@dataclass(frozen=True)
class _Data:
    path: Path
    streams: Mapping[str, str]
    session: Session

    def results(self) -> Iterator[tuple[Batch, dict[str, Any]]]:
        """The first batches of the file, each with the session's outputs."""
        if self.path.exists() and not self.path.is_file():
            raise Error(f"{self.path} is not a regular file, which calibration needs in order to read it twice")
        signature = self.session.signature
        inputs, size = given_by_caller(signature.inputs), signature.batch_size or _BATCH_SIZE
        self.session.restore_state({})
        empty = True
        with open_data(self.path) as file:
            batches = file.read(inputs, match_streams(file, inputs, self.streams), size)
            for batch in islice(batches, max(MAX_SAMPLES // size, 1)):
                if signature.batch_size not in (None, len(batch)):
                    break
                try:
                    outputs = self.session.run(batch.values)
                except (InputError, RunError) as error:
                    raise Error(f"{self.path}, in sequences {batch.ids[0]} to {batch.ids[-1]}: {error}") from None
                empty = False
                yield batch, outputs
        if empty:
            raise Error(f"{self.path} has too few samples: calibration needs at least {signature.batch_size or 1}")


def _compare(exact: Session, rounded: Session, data: _Data | None) -> tuple[dict[str, Drift], int | None]:
    drifts: defaultdict[str, Drift] = defaultdict(Drift)

    def add(feed: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
        for name, value in rounded.run(feed).items():
            drifts[name].add(outputs[name], value)

    if data:
        samples = 0
        for batch, outputs in data.results():
            add(batch.values, outputs)
            samples += len(batch)
        return dict(drifts), samples
    for feed, _ in made_up_batches(exact.signature):
        try:
            outputs = exact.run(feed)
        except (InputError, RunError):
            continue
        add(feed, outputs)
        break
    return dict(drifts), None
