"""Writes Python values as a CNTK Dictionary: the inverse of `dictionary.read_dictionary`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from cntk2onnx.errors import UnsupportedError
from cntk2onnx.formats.v2 import dictionary_schema as schema
from cntk2onnx.formats.v2.dictionary_schema import Single, Size, ValueType
from cntk2onnx.graph.axis import BATCH_AXIS, AxisKind, GraphAxis

_VERSION = 2
# Each nested dictionary or list takes up to three nested messages, and protobuf readers refuse more than 100.
_MAX_DEPTH = 30
_FRAMING_BYTES = 4096  # Far more than the tags and lengths that one tensor's numbers add to the messages around them.
_SPECIAL_AXIS_INDICES = {kind: index for index, kind in schema.SPECIAL_AXES.items()}


def write_dictionary(dictionary: Mapping[str, Any], file: BinaryIO) -> None:
    encoder = _Encoder()
    message = schema.DictionaryMessage()
    encoder.dictionary(dictionary, message, depth=0)

    # Four bytes a number covers float16, which is stored as float32, and the varints of int16.
    tensor_bytes = sum(array.size * max(array.itemsize, 4) + _FRAMING_BYTES for array, _ in encoder.tensors)
    if message.ByteSize() + tensor_bytes <= schema.MAX_MESSAGE_BYTES:
        for array, tensor in encoder.tensors:
            if tensor.data_type in schema.PACKED_FIELDS:
                field, stored_dtype = schema.PACKED_FIELDS[tensor.data_type]
                getattr(tensor, field).packed = array.astype(stored_dtype, copy=False).tobytes()
            else:
                tensor.int16s.values.extend(array.ravel().tolist())
        file.write(message.SerializeToString())
        return

    graph = message.SerializeToString()
    file.write(schema.LARGE_HEADER.pack(schema.LARGE_MAGIC, len(graph)))
    file.write(graph)
    for array, tensor in encoder.tensors:
        if array.dtype.kind != "f":  # CNTK 2.7 aborts on loading int8 from this layout, and int16 has no known form.
            raise UnsupportedError(f"a file over 2 GB cannot hold {array.dtype} values")
        file.write(np.ascontiguousarray(array, schema.PACKED_FIELDS[tensor.data_type][1]).data)


def data_type_number(dtype: np.dtype[Any] | None) -> int:
    if dtype is None:
        return 0
    for number, known in schema.DTYPES.items():
        if known == dtype:
            return number
    raise UnsupportedError(f"CNTK has no data type {dtype}")


class _Encoder:
    """Fills in messages, but for the numbers of tensors: where those go depends on their total size."""

    def __init__(self) -> None:
        self.tensors: list[tuple[NDArray[Any], Any]] = []

    def dictionary(self, dictionary: Mapping[str, Any], message: Any, depth: int) -> None:
        message.version = _VERSION
        for key, value in dictionary.items():
            if not isinstance(key, str):
                raise UnsupportedError(f"a CNTK file cannot hold the key {key!r}, which is not a string")
            self._value(value, message.entries.add(key=key.encode()).value, depth + 1)

    def _value(self, value: Any, message: Any, depth: int) -> None:
        if depth > _MAX_DEPTH:
            raise UnsupportedError(f"a CNTK file cannot hold values nested more than {_MAX_DEPTH} deep")
        message.version = _VERSION
        match value.item() if isinstance(value, np.generic) else value:
            case str(text):
                message.type, message.string = ValueType.STRING, text.encode()
            case bool(flag):
                message.type, message.bool = ValueType.BOOL, flag
            case int(number) if not isinstance(number, Size) and -(2**31) <= number < 2**31:
                message.type, message.int = ValueType.INT, number
            case int(number) if 0 <= number < 2**64:
                message.type, message.size = ValueType.SIZE, number
            case Single():
                message.type, message.float = ValueType.FLOAT, value
            case float(number):
                message.type, message.double = ValueType.DOUBLE, number
            case tuple() if all(
                isinstance(size, int | np.integer) and size >= schema.LOWEST_DIMENSION for size in value
            ):
                message.type = ValueType.SHAPE
                message.shape.dimensions.extend(reversed(value))
            case list() | tuple():
                message.type = ValueType.VECTOR
                for item in value:
                    self._value(item, message.vector.values.add(), depth + 1)
            case dict():
                message.type = ValueType.DICTIONARY
                self.dictionary(value, message.dictionary, depth)
            case GraphAxis():
                message.type = ValueType.AXIS
                _axis(value, message.axis)
            case np.ndarray():
                message.type = ValueType.TENSOR
                message.tensor.data_type = data_type_number(value.dtype)
                message.tensor.shape.dimensions.extend(reversed(value.shape))
                self.tensors.append((value, message.tensor))
            case None:
                message.type = ValueType.NONE
            case _:
                raise UnsupportedError(f"a CNTK file cannot hold the {type(value).__name__} {value!r}")


def _axis(axis: GraphAxis, message: Any) -> None:
    if axis.kind is AxisKind.STATIC:
        message.index = -axis.index - 1
    elif axis.kind in _SPECIAL_AXIS_INDICES:
        message.index = _SPECIAL_AXIS_INDICES[axis.kind]
    else:
        names = {AxisKind.BATCH: BATCH_AXIS.name, AxisKind.OPERAND_SEQUENCE: schema.OPERAND_SEQUENCE_NAME}
        message.index = schema.DYNAMIC_AXIS_INDEX
        message.name = names.get(axis.kind, axis.name).encode()
        message.is_ordered = axis.kind is not AxisKind.BATCH
