"""The stored form of a CNTK Dictionary. Its messages are described in code so that no build needs protoc.

The wire format is CNTK's, but four declarations are chosen to suit us:

- A tensor's packed numbers are `bytes`, which NumPy views without a Python object per number.
- A map is its list of entries. That keeps the file's order, which is the order of tensors stored behind the message.
- Text is `bytes`, so that a badly encoded name is told apart from a broken message.
- Enumerations are plain integers, and dimensions are signed, as CNTK means them.
"""

from __future__ import annotations

import enum
import struct
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from cntk2onnx.graph.axis import AxisKind

MAX_MESSAGE_BYTES = 2**31 - 1
LARGE_MAGIC = b"ktnc"
LARGE_HEADER = struct.Struct("<4sI")
"""A file over protobuf's limit is this magic and length, the message without its numbers, and then the numbers."""

LOWEST_DIMENSION = -3
"""The negative dimensions mean inferred, unknown and free."""

DTYPES: dict[int, np.dtype[Any]] = {
    1: np.dtype(np.float32),
    2: np.dtype(np.float64),
    4: np.dtype(np.float16),
    5: np.dtype(np.int8),
    6: np.dtype(np.int16),
}
"""CNTK's data types by number. 0 is unknown."""

PACKED_FIELDS: dict[int, tuple[str, np.dtype[Any]]] = {
    1: ("floats", np.dtype("<f4")),
    2: ("doubles", np.dtype("<f8")),
    4: ("floats", np.dtype("<f4")),
    5: ("int8s", np.dtype("i1")),
}
"""The field and the type that hold the numbers of each data type. Those of int16 are varints instead."""

DYNAMIC_AXIS_INDEX = 2**31 - 1
SPECIAL_AXES = {
    DYNAMIC_AXIS_INDEX - 1: AxisKind.ALL_STATIC,
    DYNAMIC_AXIS_INDEX - 2: AxisKind.UNKNOWN,
    DYNAMIC_AXIS_INDEX - 3: AxisKind.NEW_LEADING,
    DYNAMIC_AXIS_INDEX - 4: AxisKind.ALL,
}
OPERAND_SEQUENCE_NAME = "__operandSequenceAxis"


class Size(int):
    """An integer that is stored as size_t. CNTK refuses an int in its place."""

    __slots__ = ()


class Single(float):
    """A number that is stored as float. CNTK refuses a double in its place."""

    __slots__ = ()


class ValueType(enum.IntEnum):
    """The tag of a value. Its payload is in the field numbered two higher."""

    NONE = 0
    BOOL = 1
    INT = 2
    SIZE = 3
    FLOAT = 4
    DOUBLE = 5
    STRING = 6
    SHAPE = 7
    AXIS = 8
    VECTOR = 9
    DICTIONARY = 10
    TENSOR = 11


# Fields are numbered from 1 in the order given. A capital names a message, and a star makes a list.
_MESSAGES = {
    "Shape": {"dimensions": "*int64"},
    "Axis": {"index": "int32", "name": "bytes", "is_ordered": "bool"},
    "Numbers": {"packed": "bytes"},
    "Integers": {"values": "*sint32"},
    "Tensor": {
        "data_type": "int32",
        "storage": "int32",
        "shape": "Shape",
        "floats": "Numbers",
        "doubles": "Numbers",
        "int8s": "Numbers",
        "int16s": "Integers",
    },
    "Vector": {"values": "*Value"},
    "Entry": {"key": "bytes", "value": "Value"},
    "Dictionary": {"version": "uint64", "entries": "*Entry"},
    "Value": {
        "version": "uint64",
        "type": "int32",
        "bool": "bool",
        "int": "int32",
        "size": "uint64",
        "float": "float",
        "double": "double",
        "string": "bytes",
        "shape": "Shape",
        "axis": "Axis",
        "vector": "Vector",
        "dictionary": "Dictionary",
        "tensor": "Tensor",
    },
}


def _build_dictionary_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="cntk_dictionary.proto", syntax="proto3")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, (name, declaration) in enumerate(fields.items(), start=1):
            field = message.field.add(name=name, number=number)
            field.label = field.LABEL_REPEATED if declaration.startswith("*") else field.LABEL_OPTIONAL
            type_name = declaration.removeprefix("*")
            if type_name in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, type_name
            else:
                field.type = getattr(field, f"TYPE_{type_name.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Dictionary"))


DictionaryMessage = _build_dictionary_class()
