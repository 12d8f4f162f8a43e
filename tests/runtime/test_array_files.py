import io
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from cntk2onnx_runtime import DataError, PackedValue
from cntk2onnx_runtime.data import match_streams, open_data, open_writer
from tests.runtime.models import entry

FRAMES = np.arange(24, dtype=np.float32).reshape(6, 2, 2)
LENGTHS = [1, 3, 2]
SEQUENCES = [FRAMES[:1].tolist(), FRAMES[1:4].tolist(), FRAMES[4:].tolist()]
PADDED = PackedValue(FRAMES, LENGTHS).data
X = entry("x", "packed", (2, 2))


def read(path, *entries):
    with open_data(path) as data:
        batches = data.read(entries, match_streams(data, entries), 2)
        return [each.tolist() for batch in batches for each in batch.values[entries[0].name]]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    ("arrays", "model_input", "expected"),
    [
        ({"x": FRAMES, "x.lengths": LENGTHS, "other": [0]}, X, SEQUENCES),
        ({"x": PADDED, "x.lengths": LENGTHS}, X, SEQUENCES),
        ({"x": PADDED, "x_lengths": LENGTHS}, X, SEQUENCES),
        ({"x": PADDED, "time_lengths": LENGTHS}, X, SEQUENCES),
        ({"x": PADDED.reshape(3, 3, 4), "lengths": LENGTHS}, X, SEQUENCES),
        ({"only": np.asfortranarray(FRAMES, ">f8"), "only.lengths": LENGTHS}, X, SEQUENCES),
        ({"x": FRAMES[:, None], "x.lengths": [1] * 6}, X, FRAMES[:, None].tolist()),
        ({"x": FRAMES, "x.lengths": [1] * 6}, X, FRAMES[:, None].tolist()),
        ({"x": PADDED}, X, PADDED.tolist()),
        ({"x": FRAMES}, X, [FRAMES.tolist()]),
        ({"x": FRAMES.reshape(6, 4)}, entry("x", "frames", (2, 2)), FRAMES.tolist()),
        ({"x": FRAMES[0]}, entry("x", "batch", (2, 2)), FRAMES[:1].tolist()),
        ({"x": [3, 1, 2], "x.lengths": [2, 1]}, entry("x", "packed", (4,), "ids"), [[3, 1], [2]]),
        ({"x": [[3, 1], [2, 0]], "x.lengths": [2, 1]}, entry("x", "packed", (4,), "ids"), [[3, 1], [2]]),
    ],
)
def test_npz(tmp_path, save, arrays, model_input, expected):
    save(tmp_path / "data.npz", **arrays)
    assert read(tmp_path / "data.npz", model_input) == expected


def test_a_static_input_goes_with_every_batch(tmp_path):
    np.savez(tmp_path / "data.npz", scale=[1, 2], x=PADDED)
    assert read(tmp_path / "data.npz", entry("scale", "static", (2,)), X) == [1, 2, 1, 2]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.array([[1], [1, 2]], object), "y": FRAMES}, "array 'x' holds Python objects"),
        ({"x": ["a"], "y": FRAMES}, "not real numbers"),
        ({"x": FRAMES[:0], "y": FRAMES}, "is empty"),
        ({"x": FRAMES, "x.lengths": [1, 3], "y": FRAMES}, "does not fit 2 sequences of 4 frames"),
        ({"x": FRAMES, "x.lengths": [7, -1], "y": FRAMES}, "'x.lengths' cannot be read: .* none negative"),
        ({"x": PADDED, "y": FRAMES}, "different numbers of samples or sequences"),
        ({}, "no arrays"),
    ],
)
def test_bad_npz(tmp_path, arrays, message):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(DataError, match=message):
        read(tmp_path / "data.npz", X, entry("y", "batch", (2, 2)))


def test_a_shape_is_checked_against_the_file(tmp_path):
    with open(tmp_path / "data.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": True, "shape": (2**40, 2, 2)})
    with pytest.raises(DataError, match="cut short"):
        read(tmp_path / "data.npy", X)


@given(st.integers(0, 10**6), st.integers(0, 255), st.booleans())
def test_a_damaged_npz_is_refused_or_read_right(tmp_path_factory, position, byte, truncate):
    saved = io.BytesIO()
    np.savez_compressed(saved, x=PADDED)
    content = bytearray(saved.getvalue())
    position %= len(content)
    content[position : None if truncate else position + 1] = [byte]
    path = tmp_path_factory.getbasetemp() / "damaged.npz"
    path.write_bytes(content)
    try:
        result = read(path, X)
    except DataError as error:
        assert str(path) in str(error)
    else:
        assert result == PADDED.tolist()


@pytest.mark.parametrize("name", ["out.npz", "out.ctf"])
def test_what_is_written_reads_back(tmp_path, name):
    thirds, other = FRAMES / 3, entry("a|b c", "batch", ())
    with open_writer(tmp_path / name, [X, other]) as writer:
        writer.write(np.arange(2), {"x": PackedValue(thirds[:4], [1, 3]), other.name: np.float32([1, 2])})
        writer.write(np.array([2]), {"x": PackedValue.from_padded(thirds[None, 4:], [2]), other.name: np.float32([3])})
    assert read(tmp_path / name, X) == [each.tolist() for each in PackedValue(thirds, LENGTHS)]
    assert read(tmp_path / name, entry(other.name if name == "out.npz" else "a_b_c", "batch", ())) == [1, 2, 3]
    assert [path.name for path in tmp_path.iterdir()] == [name]
    if name == "out.npz":
        assert zipfile.ZipFile(tmp_path / name).testzip() is None
        assert_array_equal(np.load(tmp_path / name)["x"], thirds, strict=True)


@pytest.mark.parametrize(
    ("name", "entries", "message"),
    [("out.csv", [X], "cannot tell a format"), ("out.npy", [X, X], "one output"), ("out.npy", [X], "lengths")],
)
def test_a_failed_write_changes_nothing(tmp_path, name, entries, message):
    (tmp_path / name).write_text("before")
    with pytest.raises(DataError, match=message), open_writer(tmp_path / name, entries) as writer:
        writer.write(np.arange(3), {"x": PackedValue(FRAMES, LENGTHS)})
    assert [path.read_text() for path in tmp_path.iterdir()] == ["before"]
