import struct
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from cntk2onnx.errors import FormatError, UnsupportedError
from cntk2onnx.formats.v2 import dictionary_schema as schema
from cntk2onnx.formats.v2.dictionary import read_dictionary
from cntk2onnx.formats.v2.dictionary_schema import Single, Size
from cntk2onnx.graph.axis import BATCH_AXIS, AxisKind, GraphAxis
from tests.formats.v2_files import save


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("dictionary") / "file"


def read(path):
    with open(path, "rb") as file:
        return read_dictionary(file)


def field(number, payload):
    """A length-delimited protobuf field, written by hand to be independent of our descriptors."""
    length, prefix = len(payload), b""
    while length > 127:
        length, prefix = length >> 7, prefix + bytes([length & 127 | 128])
    return bytes([number << 3 | 2]) + prefix + bytes([length]) + payload


def entry(value, key=b"key"):
    return field(2, field(1, key) + field(2, value))


def tensor(dimensions, numbers=b"", data_type=1):
    return b"\x10\x0b" + field(13, bytes([8, data_type]) + field(3, field(1, dimensions)) + numbers)


def large(message, numbers):
    return b"ktnc" + struct.pack("<I", len(message)) + message + numbers


def comparable(value):
    if isinstance(value, dict):
        return {key: comparable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [comparable(item) for item in value]
    return (value.dtype, value.tolist(), value.shape) if isinstance(value, np.ndarray) else (type(value), value)


SIX_FLOATS = struct.pack("<6f", *range(6))
MATRIX = np.float32([[0, 1, 2], [3, 4, 5]])


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (entry(b"\x10\x03\x28\x07"), Size(7)),
        (entry(b"\x10\x04\x35" + struct.pack("<f", 0.5)), Single(0.5)),
        (entry(b"\x10\x07" + field(9, field(1, b"\x04\xfd" + b"\xff" * 8 + b"\x01"))), (-3, 4)),
        (entry(b"\x10\x08" + field(10, b"\x08\x01")), GraphAxis.static(-2)),
        (entry(b"\x10\x08" + field(10, b"\x08\xfe\xff\xff\xff\x07")), GraphAxis(AxisKind.ALL_STATIC)),
        (entry(b"\x10\x08" + field(10, b"\x08\xff\xff\xff\xff\x07\x12\x01t\x18\x01")), GraphAxis.sequence("t")),
        (entry(tensor(b"\x03\x02", field(4, field(1, SIX_FLOATS)))), MATRIX),
        (entry(tensor(b"\x03\x02", field(4, field(1, SIX_FLOATS)), data_type=4)), np.float16(MATRIX)),
        (entry(tensor(b"\x02", field(7, field(1, b"\x02\x03")), data_type=6)), np.int16([1, -2])),
        (large(entry(tensor(b"\x03\x02")), SIX_FLOATS), MATRIX),
    ],
)
def test_reads_the_wire_format(path, content, expected):
    path.write_bytes(content)
    assert comparable(read(path)) == comparable({"key": expected})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (entry(tensor(b"\x03\x02"))[:-1], "cut short or damaged"),
        (entry(tensor(b"\x07", field(4, field(1, SIX_FLOATS)))), r"key: .* \(7,\) needs 28 bytes, but the file has 24"),
        (entry(tensor(b"\x7f" * 6)), "but the file has 0"),
        (entry(tensor(b"\x7f" * 20)), "is impossible"),
        (entry(tensor(b"\x01" * 40)), "40 dimensions"),
        (entry(tensor(b"\x01", data_type=9)), "9 is not a data type"),
        (entry(b"\x10\x09" + field(11, field(1, b"") + field(1, b"\x10\x63"))), r"key\[1\]: 99 is not a type"),
        (entry(b"\x10\x06" + field(8, b"\xff")), "not UTF-8"),
        (entry(b"") + entry(b""), "occurs twice"),
        (large(entry(tensor(b"\x03\x02")), SIX_FLOATS[:-1]), "needs 24 bytes, but the file has 23"),
        (large(entry(tensor(b"\x03\x02")), SIX_FLOATS + b"\0\0"), "2 bytes follow"),
        (b"ktnc\xff\xff\xff\x7f", "cut short"),
    ],
)
def test_says_what_is_damaged(path, content, message):
    path.write_bytes(content)
    with pytest.raises(FormatError, match=message):
        read(path)


def test_refuses_deep_nesting(path):
    value = b""
    for _ in range(2000):
        value = b"\x10\x09" + field(11, field(1, value))
    path.write_bytes(entry(value))
    with pytest.raises(FormatError, match="nested too deep"):
        read(path)


VALUES = st.recursive(
    st.one_of(
        st.none(),
        st.booleans(),
        st.integers(-(2**31), 2**31 - 1),
        st.integers(0, 2**64 - 1).map(Size),
        st.floats(allow_nan=False),
        st.floats(allow_nan=False, width=32).map(Single),
        st.text(),
        st.lists(st.integers(-3, 99), max_size=4).map(tuple),
        st.integers(-5, 5).map(GraphAxis.static),
        st.sampled_from(
            [BATCH_AXIS, GraphAxis.sequence("t"), GraphAxis(AxisKind.OPERAND_SEQUENCE), GraphAxis(AxisKind.NEW_LEADING)]
        ),
        arrays.arrays(
            st.sampled_from([np.float16, np.float32, np.float64]),
            arrays.array_shapes(min_dims=0, min_side=0, max_side=3),
            elements=st.integers(-9, 9),
        ).map(np.transpose),
    ),
    lambda values: st.lists(values) | st.dictionaries(st.text(), values),
    max_leaves=8,
)


@pytest.mark.parametrize("is_large", [False, True])
@given(value=VALUES)
def test_values_survive_writing(path, is_large, value):
    dictionary = {"first": MATRIX, "value": value, "last": -MATRIX.T}
    with mock.patch.object(schema, "MAX_MESSAGE_BYTES", 0 if is_large else schema.MAX_MESSAGE_BYTES):
        save(dictionary, path)
    assert path.read_bytes().startswith(b"ktnc") == is_large
    assert comparable(read(path)) == comparable(dictionary)


@pytest.mark.parametrize("value", [object(), {1: 2}, 2**64, np.zeros(1, np.complex64)])
def test_refuses_to_write_what_cntk_has_no_type_for(path, value):
    with pytest.raises(UnsupportedError, match="CNTK"):
        save({"key": value}, path)


@pytest.mark.parametrize("dtype", [np.int8, np.int16])
def test_integer_tensors_are_for_small_files_only(path, dtype, monkeypatch):
    dictionary = {"key": np.array([[-128], [127]], dtype)}
    assert comparable(read(save(dictionary, path))) == comparable(dictionary)
    monkeypatch.setattr(schema, "MAX_MESSAGE_BYTES", 0)
    with pytest.raises(UnsupportedError, match="over 2 GB"):
        save(dictionary, path)
