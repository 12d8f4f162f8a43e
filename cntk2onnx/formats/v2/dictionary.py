"""Reads a CNTK Dictionary, the container of a v2 file, into Python values.

A shape becomes a tuple, a vector a list, and a tensor a NumPy array. Shapes, axes and tensors are made row-major.
"""

from __future__ import annotations

import io
import math
import mmap
from collections import defaultdict
from collections.abc import Callable
from operator import attrgetter
from typing import Any, BinaryIO

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from cntk2onnx.errors import FormatError
from cntk2onnx.formats.v2 import dictionary_schema as schema
from cntk2onnx.formats.v2.dictionary_schema import Single, Size, ValueType
from cntk2onnx.graph.axis import BATCH_AXIS, AxisKind, GraphAxis

MAX_RANK = 32
MAX_ELEMENTS = 2**48


def read_dictionary(file: BinaryIO) -> dict[str, Any]:
    """Reads a whole file, on disk or in memory. At most two copies of its numbers are in memory at any time."""
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    header = file.read(schema.LARGE_HEADER.size)
    is_large = header.startswith(schema.LARGE_MAGIC) and len(header) == schema.LARGE_HEADER.size
    if is_large:
        _, length = schema.LARGE_HEADER.unpack(header)
        if length > size - len(header):
            raise FormatError(f"the file is cut short: it has {size:,} bytes, but its graph alone needs {length:,}")
    elif size > schema.MAX_MESSAGE_BYTES:
        raise FormatError("the file is over 2 GB, but lacks the header that CNTK gives such files")
    else:
        length = size
        file.seek(0)

    decoder = _Decoder(file, size - file.tell() - length)
    try:
        dictionary = decoder.dictionary(_parse(file, length))
    except _Fault as fault:
        raise FormatError(f"{''.join(reversed(fault.path)).lstrip('.') or 'the top level'}: {fault}") from None
    if decoder.bytes_left:
        raise FormatError(f"{decoder.bytes_left:,} bytes follow the last tensor")
    return dictionary


def _parse(file: BinaryIO, length: int) -> Any:
    """Parses the next bytes through a mapping, which spares a copy of the weights and is gone on return."""
    start = file.tell()
    whole = file.getvalue() if isinstance(file, io.BytesIO) else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    content = memoryview(whole)[start : start + length]
    file.seek(start + length)
    try:
        return schema.DictionaryMessage.FromString(content)
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise FormatError("its values are nested too deep: protobuf allows 100 levels of messages") from None
        raise FormatError(
            f"the file is cut short or damaged: its {length:,} bytes of graph are not a whole protobuf message"
        ) from None


class _Fault(Exception):
    """A bad value. Each container that it passes through adds its step to `path`, innermost first."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.path: list[str] = []


class _Decoder:
    """Turns messages into values. The recursion is as deep as the messages, which protobuf limits to 100 levels."""

    def __init__(self, file: BinaryIO, bytes_left: int) -> None:
        self._file = file
        self.bytes_left = bytes_left
        """How many bytes of tensor data follow the protobuf message in a large file, and are still unread."""
        decoders: dict[int, Callable[[Any], Any]] = {
            ValueType.NONE: lambda value: None,
            ValueType.BOOL: attrgetter("bool"),
            ValueType.INT: attrgetter("int"),
            ValueType.SIZE: lambda value: Size(value.size),
            ValueType.FLOAT: lambda value: Single(value.float),
            ValueType.DOUBLE: attrgetter("double"),
            ValueType.STRING: lambda value: _text(value.string),
            ValueType.SHAPE: lambda value: _shape(value.shape),
            ValueType.AXIS: lambda value: _axis(value.axis),
            ValueType.VECTOR: lambda value: self._vector(value.vector),
            ValueType.DICTIONARY: lambda value: self.dictionary(value.dictionary),
            ValueType.TENSOR: lambda value: self._tensor(value.tensor),
        }
        self._decoders: dict[int, Callable[[Any], Any]] = defaultdict(lambda: _refuse_type, decoders)

    def dictionary(self, message: Any) -> dict[str, Any]:
        result = {}
        for entry in message.entries:
            key, value = _text(entry.key), entry.value
            try:
                if key in result:
                    raise _Fault("the key occurs twice")
                result[key] = self._decoders[value.type](value)
            except _Fault as fault:
                fault.path.append(f".{key}" if key.isidentifier() else f"[{key!r}]")
                raise
        return result

    def _vector(self, message: Any) -> list[Any]:
        result: list[Any] = []
        try:
            for value in message.values:
                result.append(self._decoders[value.type](value))
        except _Fault as fault:
            fault.path.append(f"[{len(result)}]")
            raise
        return result

    def _tensor(self, message: Any) -> NDArray[Any]:
        shape, data_type = _shape(message.shape), message.data_type
        if data_type not in schema.DTYPES:
            raise _Fault(f"{data_type} is not a data type")
        if message.storage:
            raise _Fault("the tensor is marked as sparse, but CNTK stores every tensor dense")
        if min(shape, default=0) < 0:
            raise _Fault(f"the tensor's shape {shape} has an open dimension")

        count = math.prod(shape)
        if data_type in schema.PACKED_FIELDS:
            field, stored_dtype = schema.PACKED_FIELDS[data_type]
            needed = count * stored_dtype.itemsize
            packed = getattr(message, field).packed or self._take(needed)
            if len(packed) != needed:
                raise _Fault(f"a tensor of shape {shape} needs {needed:,} bytes, but the file has {len(packed):,}")
            numbers = np.frombuffer(packed, stored_dtype)
        else:
            numbers = np.array(message.int16s.values)
            if numbers.size != count:
                raise _Fault(f"a tensor of shape {shape} needs {count:,} numbers, but the file has {numbers.size:,}")
        with np.errstate(over="ignore", invalid="ignore"):
            return numbers.astype(schema.DTYPES[data_type], copy=False).reshape(shape)

    def _take(self, size: int) -> bytes:
        """The next bytes of the tensor data that follows the message. At the end of the file there may be fewer."""
        taken = self._file.read(min(size, self.bytes_left))
        self.bytes_left -= len(taken)
        return taken


def _refuse_type(value: Any) -> Any:
    raise _Fault(f"{value.type} is not a type of value")


def _text(encoded: bytes) -> str:
    try:
        return encoded.decode()
    except UnicodeDecodeError:
        raise _Fault(f"the text {encoded[:60]!r} is not UTF-8") from None


def _shape(message: Any) -> tuple[int, ...]:
    if len(message.dimensions) > MAX_RANK:
        raise _Fault(f"a shape has {len(message.dimensions):,} dimensions, and the limit is {MAX_RANK}")
    shape = tuple(message.dimensions)[::-1]
    if min(shape, default=0) < schema.LOWEST_DIMENSION or math.prod(size for size in shape if size > 0) > MAX_ELEMENTS:
        raise _Fault(f"the shape {shape} is impossible")
    return shape


def _axis(message: Any) -> GraphAxis:
    index = message.index
    if index in schema.SPECIAL_AXES:
        return GraphAxis(schema.SPECIAL_AXES[index])
    if index != schema.DYNAMIC_AXIS_INDEX:
        if abs(index) > MAX_RANK:
            raise _Fault(f"there is no axis {-index - 1}")
        return GraphAxis.static(-index - 1)
    if not message.is_ordered:
        return BATCH_AXIS
    name = _text(message.name)
    return GraphAxis(AxisKind.OPERAND_SEQUENCE) if name == schema.OPERAND_SEQUENCE_NAME else GraphAxis.sequence(name)
