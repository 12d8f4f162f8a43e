"""Whole ONNX models: their files, and inlining their functions. Protobuf serializes nothing of 2 GiB or more."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from cntk2onnx.core.subgraphs import graphs_in
from cntk2onnx.errors import FormatError
from cntk2onnx_runtime.files import FilePath, draft_of

MAX_INLINE_BYTES = 2_000_000_000
"""More weights than this go to a second file. The rest of protobuf's 2 GiB is left for the graph."""
_SMALL_BYTES = 1024  # Shape inference must be able to read axes and sizes, so they stay in the graph.
_ALIGNMENT = 65536  # Lets runtimes map a tensor into memory, on Windows too.


def data_path(path: Path) -> Path:
    """Where the weights of a large model go."""
    return Path(f"{path}.data")


def is_large(model: onnx.ModelProto) -> bool:
    return sum(map(_byte_count, model.graph.initializer)) > MAX_INLINE_BYTES


def read_onnx(path: str | os.PathLike[str]) -> onnx.ModelProto:
    """Leaves external data where it is."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise FormatError(f"{os.fspath(path)}: the ONNX file is damaged or cut short") from error
    if not model.graph.output or not all(dtype_name(tensor.data_type) for tensor in model.graph.initializer):
        raise FormatError(f"{os.fspath(path)}: the ONNX file has no outputs, or weights of unknown type")
    return model


def write_onnx(model: onnx.ModelProto, path: FilePath) -> list[Path]:
    """Returns the files that it wrote. Neither replaces an old one until both are complete."""
    with draft_of(path) as draft:
        return [Path(path).with_name(file.name) for file in write_draft(model, draft)]


def write_draft(model: onnx.ModelProto, draft: Path) -> list[Path]:
    """Writes straight to `draft`, which must be in a folder where a partial file does no harm."""
    if not is_large(model):
        with open(draft, "wb") as file:
            file.writelines(_serialized(model))
        data_path(draft).unlink(missing_ok=True)  # An earlier draft may have been large.
        return [draft]
    skeleton, offsets = _externalized(model, data_path(draft).name)
    draft.write_bytes(skeleton.SerializeToString())
    with open(data_path(draft), "wb") as weights:
        for offset, tensor in offsets.items():
            weights.seek(offset)
            weights.write(tensor.raw_data)
    return [draft, data_path(draft)]


def inline_functions(model: onnx.ModelProto) -> None:
    """Replaces each call of a model-local function by its body."""
    from onnx.inliner import inline_local_functions

    inlined = inline_local_functions(without_weights(model))
    del model.graph.node[:], model.functions[:], model.opset_import[:]
    model.graph.node.extend(inlined.graph.node)
    domains = {"", *(node.domain for graph in graphs_in(model.graph) for node in graph.node)}
    model.opset_import.extend(opset for opset in inlined.opset_import if opset.domain in domains)


def without_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy for ONNX's own tools, which serialize what they are given."""
    return _externalized(model, "absent")[0]


def dtype_name(element_type: int) -> str | None:
    known = element_type in onnx.helper.get_all_tensor_dtypes()
    return onnx.helper.tensor_dtype_to_np_dtype(element_type).name if known else None


def _byte_count(tensor: onnx.TensorProto) -> int:
    """Reading `raw_data` would copy it."""
    return math.prod(tensor.dims) * int(onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize)


def _externalized(model: onnx.ModelProto, location: str) -> tuple[onnx.ModelProto, dict[int, onnx.TensorProto]]:
    """A copy that looks for its weights in the file `location`, and the tensor that belongs at each offset there."""
    graph = onnx.GraphProto(**_fields(model.graph, but="initializer"))
    offsets, end = {}, 0
    for tensor in model.graph.initializer:
        length = _byte_count(tensor)
        if length <= _SMALL_BYTES:
            graph.initializer.append(tensor)
            continue
        offset = -(-end // _ALIGNMENT) * _ALIGNMENT
        offsets[offset], end = tensor, offset + length
        reference = graph.initializer.add(
            name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, data_location=tensor.EXTERNAL
        )
        for key, value in {"location": location, "offset": offset, "length": length}.items():
            reference.external_data.add(key=key, value=str(value))
    return onnx.ModelProto(**_fields(model, but="graph"), graph=graph), offsets


def _serialized(model: onnx.ModelProto) -> Iterator[bytes]:
    """The bytes of `model.SerializeToString()`, which holds two more copies of the weights, a tensor at a time."""
    model_start, model_end = _around(model, model.GRAPH_FIELD_NUMBER)
    graph_start, graph_end = _around(model.graph, model.graph.INITIALIZER_FIELD_NUMBER)
    sizes = [tensor.ByteSize() for tensor in model.graph.initializer]
    headers = [_header(model.graph.INITIALIZER_FIELD_NUMBER, size) for size in sizes]
    graph_size = sum(sizes) + sum(map(len, (graph_start, *headers, graph_end)))
    yield from (model_start, _header(model.GRAPH_FIELD_NUMBER, graph_size), graph_start)
    for header, tensor in zip(headers, model.graph.initializer, strict=True):
        yield from (header, tensor.SerializeToString())
    yield from (graph_end, model_end)


def _around(message: onnx.ModelProto | onnx.GraphProto, number: int) -> list[bytes]:
    """The serialized fields before and after one field."""
    sides: list[dict[str, Any]] = [{}, {}]
    for field, value in message.ListFields():
        if field.number != number:
            sides[field.number > number][field.name] = value
    return [type(message)(**fields).SerializeToString() for fields in sides]


def _header(number: int, size: int) -> bytes:
    """What precedes a nested message: its field number below 16 with wire type 2, and its size as a varint."""
    *low, high = (size >> shift & 0x7F for shift in range(0, size.bit_length() or 1, 7))
    return bytes([number << 3 | 2, *(digit | 0x80 for digit in low), high])


def _fields(message: onnx.ModelProto | onnx.GraphProto, but: str) -> dict[str, Any]:
    return {field.name: value for field, value in message.ListFields() if field.name != but}
