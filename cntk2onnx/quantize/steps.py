"""The order of work: round the layers, run both models, and report."""

from __future__ import annotations

import os
import tempfile
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import onnx

from cntk2onnx.backend.onnx_file import write_onnx
from cntk2onnx.core.subgraphs import graphs_in
from cntk2onnx.core.target import ONNXRUNTIME, Target
from cntk2onnx.errors import UnsupportedError
from cntk2onnx.quantize.convolutions import absorb_scales_and_biases, convolutions, quantize_convolutions
from cntk2onnx.quantize.editing import MIN_WEIGHTS
from cntk2onnx.quantize.half import halve_layers
from cntk2onnx.quantize.products import quantize_products
from cntk2onnx.quantize.report import Report
from cntk2onnx.quantize.samples import Samples, TappedBackend, compare
from cntk2onnx.quantize.storage import store_in_int8
from cntk2onnx_runtime import Session, Signature

DataFile = str | os.PathLike[str] | None


def quantize_int8(
    model: onnx.ModelProto, calibrate: DataFile = None, streams: Mapping[str, str] | None = None
) -> tuple[onnx.ModelProto, Report]:
    """An int8 copy, for ONNX Runtime on a CPU, of a float model that `convert` made."""
    return quantize(model, replace(ONNXRUNTIME, precision="int8"), calibrate, streams)


def quantize(
    model: onnx.ModelProto, target: Target, calibrate: DataFile = None, streams: Mapping[str, str] | None = None
) -> tuple[onnx.ModelProto, Report]:
    """A copy in the target's precision, and a report, which is also the copy's `doc_string`.

    Args:
        model: It is left as it is.
        calibrate: An .npz, .npy or Text Format file of typical inputs. int8 convolutions need it.
        streams: The file's stream or array for an input, by the input's name, where the two differ.
    """
    result = onnx.ModelProto()
    result.CopyFrom(model)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        # By way of files, because a model over 2 GB cannot be passed in memory.
        backend = TappedBackend(write_onnx(model, Path(folder, "float.onnx"))[0])
        exact = Session.from_backend(backend)
        _refuse_unsuitable(exact.signature)
        data = None if calibrate is None else Samples(Path(calibrate), streams or {}, exact)
        layers: Counter[str] = Counter()
        if target.precision == "float16":
            absorb_scales_and_biases(result)
            layers.update(halve_layers(result))
        else:
            if target.cpu_kernels:
                layers.update(quantize_products(result, target.costs))
            if target.cpu_kernels and data and (count := len(convolutions(result))):
                absorb_scales_and_biases(result)
                quantize_convolutions(result, (backend.tensors for _ in data.results()), Path(folder))
                layers["Conv"] = count
            layers.update(store_in_int8(result, target))
        rounded = Session(write_onnx(result, Path(folder, "rounded.onnx"))[0])
        drifts, samples = compare(exact, rounded, data)
    report = Report(
        dict(layers), _left_in_float(model, layers, target), drifts if layers else {}, samples, target.precision
    )
    result.doc_string = "\n".join(report.lines())
    return result, report


def _refuse_unsuitable(signature: Signature) -> None:
    if any(entry.role == "gradient" for entry in signature.outputs):
        raise UnsupportedError("an export with gradients cannot be quantized: rounding has no useful gradient")
    if any(entry.dtype == "float64" for entry in (*signature.inputs, *signature.outputs)):
        raise UnsupportedError("a float64 model cannot be quantized: the narrow kernels work beside float32")


def _left_in_float(model: onnx.ModelProto, layers: Mapping[str, int], target: Target) -> list[str]:
    notes = []
    if target.precision == "int8" and target.cpu_kernels:
        op_types = [node.op_type for graph in graphs_in(model.graph) for node in graph.node]
        possible = len(convolutions(model))
        if possible and "Conv" not in layers:
            notes.append(f"Convolutions ({possible}) stay in float: they need typical inputs, from --calibrate DATA.")
        if op_types.count("Conv") > possible:
            notes.append("Convolutions in loops, or with computed kernels, stay in float.")
        if "ConvTranspose" in op_types:
            notes.append("ConvTranspose layers stay in float: ONNX Runtime has no int8 kernel for them.")
    if not layers:
        wanted = f"{MIN_WEIGHTS} weights or more" if target.precision == "int8" else "weights in the range of float16"
        notes.append(f"Nothing was quantized: no other layer has a constant matrix of {wanted}.")
    return notes
