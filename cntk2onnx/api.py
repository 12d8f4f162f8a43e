"""`convert`: from a CNTK model to an ONNX model."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

import onnx

from cntk2onnx.backend import onnx_file
from cntk2onnx.errors import Error
from cntk2onnx.execution.request import prepare
from cntk2onnx.export.options import Options
from cntk2onnx.export.options import Selector as PlainSelector
from cntk2onnx.export.pipeline import export
from cntk2onnx.formats.load import ModelBytes, ModelSource, read_model
from cntk2onnx.graph.edit import combine
from cntk2onnx.graph.handle import Handle, node_of, variable_behind, variables_behind
from cntk2onnx.graph.model import GraphFunction
from cntk2onnx.lowering.selection import ALL_PARAMETERS
from cntk2onnx_runtime.files import writable_target

T = TypeVar("T")
Model = ModelSource | GraphFunction | Handle
Selector = PlainSelector | Handle


def root_of(model: Model) -> GraphFunction:
    if isinstance(model, str | os.PathLike | ModelBytes):
        return read_model(model)
    if isinstance(model, GraphFunction):
        return model
    nodes = [node_of(each) for each in (model if isinstance(model, list | tuple) else [model])]
    if len(nodes) == 1 and isinstance(nodes[0], GraphFunction):
        root = nodes[0]
    else:
        root = combine([x for node in nodes for x in variables_behind(node)])
    prepare(root)
    return root


def _listed(selectors: Selector | Sequence[Selector]) -> Sequence[PlainSelector]:
    items = selectors if isinstance(selectors, Sequence) and not isinstance(selectors, str) else [selectors]
    return [x for item in items for x in ([item] if isinstance(item, str) else variables_behind(item))]


def _by_id(values: Mapping[Any, T]) -> dict[str, T]:
    return {key if isinstance(key, str) else variable_behind(key).uid: value for key, value in values.items()}


def convert(
    model: Model,
    path: str | os.PathLike[str] | None = None,
    *,
    outputs: Sequence[Selector] | None = None,
    gradients: Sequence[Selector] | Literal["all"] | None = None,
    sequences: Literal["padded", "packed"] = "padded",
    inputs: Sequence[Selector] = (),
    ids: Sequence[Selector] = (),
    dense: Sequence[Selector] = (),
    shapes: Mapping[Any, Sequence[int]] | None = None,
    rename: Mapping[str, str] | None = None,
    keep_sequence_axis: bool = False,
    batch_size: int | None = None,
    sequence_length: int | Mapping[Any, int] | None = None,
    streaming: bool = False,
    training: bool = False,
    optimize: bool = True,
    inline_functions: bool = False,
    target: Literal["onnxruntime", "cuda", "portable"] | None = None,
    opset: int | None = None,
    quantize: Literal["int8", "float16"] | None = None,
    calibrate: str | os.PathLike[str] | None = None,
    streams: Mapping[str, str] | None = None,
) -> onnx.ModelProto:
    """Converts a CNTK model, and writes the result to `path` if there is one. Variables are selected by name or id.

    Args:
        model: A file in either of CNTK's formats, its bytes, or a graph built or loaded in Python.
        outputs: What to compute, in this order. The default is the model's predictions.
        gradients: Parameters or inputs, or "all" for all parameters. The graph then runs in training mode, takes a
            gradient for the first output, and also returns the gradient of each of these.
        sequences: Whether sequences are [batch, time, ...] with padding, or [frames, ...] end to end.
        inputs: Inner nodes at which to cut the graph. They become inputs.
        ids: One-hot inputs to feed as token ids.
        dense: Sparse inputs to feed as dense tensors.
        shapes: Sample shapes for inputs whose shape is free or unknown, or a new size for a fully convolutional model.
        rename: New names for inputs and outputs.
        keep_sequence_axis: Keep a sequence axis even though nothing looks along it.
        batch_size: Fix the size of the batch axis.
        sequence_length: Fix the size of the time axis: for all inputs, or for each one named.
        streaming: Make recurrent state inputs and outputs, so that sequences can be fed in chunks.
        training: Run dropout and batch normalization in training mode, even without gradients.
        optimize: Turn it off to get each op as CNTK saved it, with no rewrites and no fused cells.
        inline_functions: Use no model-local functions, for runtimes that lack them.
        target: Where the file will run. The default is tuned for ONNX Runtime on a CPU, and right on any provider.
        opset: The ONNX opset, from 9 up. It implies the portable target, whose default is 15.
        quantize: Compute the large layers in this type. The result's `doc_string` says how far the outputs moved.
        calibrate: With `quantize`, a data file of typical inputs. int8 convolutions stay in float without it.
        streams: The stream or array of that file for an input, by the input's name, where the two differ.
    """
    options = Options(
        outputs=None if outputs is None else _listed(outputs),
        inputs=_listed(inputs),
        gradients=ALL_PARAMETERS if gradients == ALL_PARAMETERS else _listed(gradients or ()),
        sequences=sequences,
        keep_sequence_axis=keep_sequence_axis,
        ids=_listed(ids),
        dense=_listed(dense),
        shapes=_by_id(shapes or {}),
        rename=rename or {},
        batch_size=batch_size,
        sequence_length=_by_id(sequence_length) if isinstance(sequence_length, Mapping) else sequence_length,
        streaming=streaming,
        training=training,
        optimize=optimize,
        inline_functions=inline_functions,
        target=target,
        opset=opset,
        quantize=quantize,
    )
    check_quantization(quantize, calibrate, streams)
    if path is not None:
        writable_target(path)
        refuse_to_overwrite(model, path, calibrate)
    result = export(root_of(model), options).model
    if quantize:
        from cntk2onnx.quantize import quantize as quantized

        result, report = quantized(result, options.resolved_target(), calibrate, streams)
        for warning in report.warnings:
            warnings.warn(warning, stacklevel=2)
    if path is not None:
        onnx_file.write_onnx(result, path)
    return result


def check_quantization(
    quantize: str | None, calibrate: str | os.PathLike[str] | None, streams: Mapping[str, str] | None
) -> None:
    if calibrate is not None and not quantize:
        raise Error("calibration data is only for quantizing: add --quantize int8")
    if streams and calibrate is None:
        raise Error("streams are those of the calibration data: add --calibrate DATA")


def refuse_to_overwrite(model: Model, path: str | os.PathLike[str], data: str | os.PathLike[str] | None = None) -> None:
    for written in (Path(path), onnx_file.data_path(Path(path))):
        for source, what in ((model, "the model itself"), (data, "the calibration data")):
            if isinstance(source, str | os.PathLike) and written.exists() and written.samefile(source):
                raise Error(f"the output {written} is {what}; choose another path")
