"""Inference requests and responses of the Open Inference Protocol v2, with its binary tensor extension."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Annotated, Any

import numpy as np
import pydantic_core
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

from cntk2onnx_runtime.errors import quoted
from cntk2onnx_runtime.server.limits import RefusalError
from cntk2onnx_runtime.sparse import Array

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
DATATYPES = {"float16": "FP16", "float32": "FP32", "float64": "FP64", "int64": "INT64"}
# JSON has no such numbers. These are the spellings of Protocol Buffers, which numpy and JavaScript's Number() read.
_NOT_FINITE = {"NaN", "Infinity", "-Infinity"}
_MAX_TENSORS, _MAX_RANK = 10_000, 32


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: str
    shape: tuple[int | None, ...]

    def metadata(self) -> dict[str, Any]:
        shape = [-1 if size is None else size for size in self.shape]
        return {"name": self.name, "datatype": DATATYPES[self.dtype], "shape": shape}


@dataclass(frozen=True)
class InferenceRequest:
    id: str | None
    tensors: dict[str, Array]
    outputs: dict[str, bool]
    """The tensors to return, and whether each goes as binary data."""


class _Message(BaseModel):
    model_config = ConfigDict(strict=True)


class _TensorOptions(_Message):
    binary_data_size: NonNegativeInt | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    # Extensions that we lack. Ignoring them would give a different answer than the client expects.
    classification: Any = None
    shared_memory_region: Any = None
    sequence_id: Any = None


_NO_PARAMETERS = _TensorOptions()


class _Input(_Message):
    name: str
    shape: Annotated[list[int], Field(max_length=_MAX_RANK, fail_fast=True)]
    datatype: str
    parameters: _TensorOptions | None = None
    data: list[Any] | None = None


class _Output(_Message):
    name: str
    parameters: _TensorOptions | None = None


class _Request(_Message):
    id: str | None = None
    parameters: _TensorOptions | None = None
    inputs: Annotated[list[_Input], Field(max_length=_MAX_TENSORS, fail_fast=True)]
    outputs: Annotated[list[_Output], Field(max_length=_MAX_TENSORS, fail_fast=True)] | None = None


def decode_request(
    body: bytearray, json_length: str | None, inputs: Mapping[str, TensorSpec], outputs: Mapping[str, TensorSpec]
) -> InferenceRequest:
    """`json_length` is the header that says where the JSON ends and binary tensors begin."""
    offset = len(body) if json_length is None else _json_end(json_length, len(body))
    message = _parse(body[:offset])
    binary = memoryview(body)[offset:]
    if sorted(given.name for given in message.inputs) != sorted(inputs):
        raise RefusalError(f"the model takes {quoted(inputs)}, not {quoted(given.name for given in message.inputs)}")
    tensors = {}
    for given in message.inputs:
        size = _parameters(given).binary_data_size
        try:
            tensors[given.name] = _tensor(given, inputs[given.name], size, binary)
        except ValueError as error:
            raise RefusalError(f"input {given.name!r}: {error}") from None
        binary = binary[size or 0 :]
    if binary:
        raise RefusalError(f"the body ends in {len(binary)} bytes that belong to no input")
    return InferenceRequest(message.id, tensors, _wanted(message, outputs))


def encode_response(model: str, request: InferenceRequest, tensors: Mapping[str, Array]) -> tuple[bytes, int | None]:
    """The body and, if binary tensors follow the JSON, the length of the JSON."""
    outputs, blocks = [], []
    for name, binary in request.outputs.items():
        tensor = tensors[name]
        output: dict[str, Any] = {"name": name, "datatype": DATATYPES[tensor.dtype.name], "shape": tensor.shape}
        if binary:
            blocks.append(tensor.astype(tensor.dtype.newbyteorder("<"), copy=False).tobytes())
            output["parameters"] = {"binary_data_size": tensor.nbytes}
        else:
            output["data"] = tensor.ravel().tolist()
        outputs.append(output)
    identity = {} if request.id is None else {"id": request.id}
    text = pydantic_core.to_json({"model_name": model, **identity, "outputs": outputs}, inf_nan_mode="strings")
    return b"".join([text, *blocks]), len(text) if blocks else None


def _json_end(header: str, size: int) -> int:
    if not (header.isdecimal() and len(header) < 20 and int(header) <= size):
        raise RefusalError(f"{JSON_LENGTH_HEADER} is {header!r}, not a number up to the body's {size} bytes")
    return int(header)


def _parse(text: bytearray) -> _Request:
    try:
        return _Request.model_validate(pydantic_core.from_json(text.removeprefix(b"\xef\xbb\xbf")))
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        cause = "Input should be an object" if first["type"] == "model_type" else first["msg"]
        raise RefusalError(f"{'.'.join(map(str, ('request', *first['loc'])))}: {cause}") from None
    except ValueError as error:
        raise RefusalError(f"the request is not JSON: {error}") from None


def _parameters(message: _Request | _Input | _Output) -> _TensorOptions:
    parameters = message.parameters or _NO_PARAMETERS
    for name in ("classification", "shared_memory_region", "sequence_id"):
        if getattr(parameters, name):
            raise RefusalError(f"the parameter {name!r} belongs to an extension that this server does not have")
    return parameters


def _wanted(message: _Request, outputs: Mapping[str, TensorSpec]) -> dict[str, bool]:
    default = _parameters(message).binary_data_output
    if not message.outputs:
        return dict.fromkeys(outputs, default)
    if unknown := [output.name for output in message.outputs if output.name not in outputs]:
        raise RefusalError(f"the model returns {quoted(outputs)}, not {quoted(unknown)}")
    choices = {output.name: _parameters(output).binary_data for output in message.outputs}
    return {name: default if choice is None else choice for name, choice in choices.items()}


def _tensor(given: _Input, spec: TensorSpec, size: int | None, binary: memoryview) -> Array:
    if given.datatype != DATATYPES[spec.dtype]:
        raise ValueError(f"the datatype is {given.datatype!r}, not {DATATYPES[spec.dtype]}")
    if len(given.shape) != len(spec.shape) or any(
        wanted not in (None, actual) for actual, wanted in zip(given.shape, spec.shape, strict=True)
    ):
        raise ValueError(f"the shape {given.shape} does not fit {spec.metadata()['shape']}")
    if min(given.shape, default=1) < 1:
        raise ValueError(f"every size must be at least 1, but the shape is {given.shape}")
    if (given.data is None) == (size is None):
        raise ValueError("it needs either data or the parameter binary_data_size")
    dtype = np.dtype(spec.dtype)
    if given.data is not None:
        return _from_json(given.data, given.shape, dtype)
    if size != (needed := math.prod(given.shape) * dtype.itemsize):
        raise ValueError(f"the shape {given.shape} takes {needed} bytes, but binary_data_size is {size}")
    if needed > len(binary):
        raise ValueError(f"it takes {needed} bytes, but the body has {len(binary)} left")
    # The copy is aligned, which bytes that follow JSON are not.
    return np.frombuffer(binary[:needed], dtype.newbyteorder("<")).astype(dtype).reshape(given.shape)


def _from_json(data: list[Any], shape: list[int], dtype: np.dtype[Any]) -> Array:
    """The data is flat or nested. Numpy alone would read null as NaN, 1.5 as the index 1 and "2" as a number."""
    if data and type(data[0]) is list:
        data = [data]
        for size in shape:
            if any(type(row) is not list or len(row) != size for row in data):
                raise ValueError(f"the nested data does not have the shape {shape}")
            data = list(chain.from_iterable(data))
    if len(data) != math.prod(shape):
        raise ValueError(f"the shape {shape} takes {math.prod(shape)} numbers, but the data has {len(data)}")
    numbers, words = ({int, float}, _NOT_FINITE) if dtype.kind == "f" else ({int}, set())
    if not set(map(type, data)) <= numbers:
        for position, item in enumerate(data):
            if type(item) not in numbers and not (type(item) is str and item in words):
                raise ValueError(f"item {position} of the data is no {DATATYPES[dtype.name]} number")
    try:
        with np.errstate(over="raise"):
            return np.array(data, dtype).reshape(shape)
    except ArithmeticError:
        raise ValueError(f"a number is too large for {DATATYPES[dtype.name]}") from None
