import gzip
import io
import shutil

import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cntk2onnx.api import convert
from cntk2onnx.errors import FormatError
from cntk2onnx.formats.load import is_onnx, read_model
from cntk2onnx.formats.v2.dictionary_writer import write_dictionary
from tests.formats.v2_files import recurrent_model
from tests.recorded import CASES, EXAMPLE


def serialized(dictionary):
    file = io.BytesIO()
    write_dictionary(dictionary, file)
    return file.getvalue()


def onnx_bytes(**fields):
    return onnx.ModelProto(graph=onnx.GraphProto(name="g"), **fields).SerializeToString()


MODEL = serialized(recurrent_model())


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("load") / "модель.onnx"


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("first_entry_size", [0, 9000, 1_100_000])
def test_content_decides_the_format(path, version, first_entry_size):
    content = serialized({"name": "n" * first_entry_size} | recurrent_model())
    path.write_bytes(bytes([8, version]) + content[2:])
    assert read_model(path).op == "TransposeAxes"
    assert not is_onnx(path)


@pytest.mark.parametrize(
    ("content", "description"),
    [
        (b"", "an empty file"),
        (onnx_bytes(ir_version=10), "an ONNX file"),
        (onnx_bytes(ir_version=10, producer_name="cntk2onnx1"), "an ONNX file"),
        (onnx_bytes(ir_version=2, producer_name="CNTK"), "an ONNX file"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "a Git LFS pointer"),
        (serialized({"Version": 1, "Learners": []}), "a trainer's checkpoint"),
        ("BVersion\0".encode("utf-16-le"), "a legacy trainer's checkpoint"),
        (serialized({"position": 1}), "not a model: its keys include .'position'"),
        (gzip.compress(MODEL, mtime=0), "a gzip archive"),
        (b"\n<!DOCTYPE html>", "a web page"),
        ("|größe 1 2\r\n".encode(), "a text file"),
        ("|x 1 2".encode("utf-16"), "a text file"),
        (MODEL.replace(b"\n", b"\r\n"), "copied as text"),
        (MODEL.decode(errors="replace").encode(), "saved as text"),
        (MODEL[:-9], "cut short"),
        (b"\0\1\2", "starts with the bytes 00 01 02"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_names_what_is_not_a_model(path, content, description):
    path.write_bytes(content)
    with pytest.raises(FormatError, match=f"модель.onnx: .*{description}"):
        read_model(path)
    assert is_onnx(path) == ("ONNX" in description)


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_names_an_archive(tmp_path, kind):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder" / "model").write_bytes(MODEL)
    with pytest.raises(FormatError, match=f"a {kind} archive"):
        read_model(shutil.make_archive(tmp_path / "packed", kind, tmp_path / "folder"))


def test_names_a_directory(tmp_path):
    with pytest.raises(FormatError, match="a directory"):
        read_model(tmp_path)
    assert not is_onnx(tmp_path)


@settings(max_examples=400)
@given(st.lists(st.tuples(st.integers(0, len(MODEL) - 1), st.integers(1, 255)), min_size=1, max_size=3))
def test_damage_gives_a_graph_or_a_format_error(path, changes):
    content = bytearray(MODEL)
    for position, bits in changes:
        content[position] ^= bits
    path.write_bytes(content)
    try:
        root = read_model(path)
    except FormatError as error:
        assert str(error).startswith(f"{path}: ")
    else:
        assert root.uid == "y"


@given(st.integers(0, len(MODEL) - 1))
def test_a_shortened_file_never_loads(path, length):
    path.write_bytes(MODEL[:length])
    with pytest.raises(FormatError):
        read_model(path)


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview])
@pytest.mark.parametrize("path", [EXAMPLE / "model.cntk", next(CASES.glob("files/legacy*/model.*"))])
def test_a_model_can_be_given_as_bytes(path, kind):
    assert convert(kind(path.read_bytes())) == convert(path)


def test_bytes_that_are_no_model_are_described():
    with pytest.raises(FormatError, match="the given bytes: not a CNTK model, but a text file"):
        read_model(b"model.cntk")
