import json

import numpy as np
import onnx
import pytest

from cntk2onnx import convert
from cntk2onnx.backend.cuda_kernels import nodes_without_kernel
from tests.plain_graphs import block, fed, node, times


@pytest.fixture
def report(cli):
    def inspect(*arguments):
        status, out, err = cli("inspect", *arguments, "--json")
        assert (status, err) == (0, "")
        return json.loads(out)

    return inspect


def columns(rows, *keys):
    return [tuple(row[key] for key in keys) for row in rows]


def test_json_describes_the_model_and_its_export(report, tagger):
    found = report(tagger)
    assert columns(found["inputs"], "name", "role", "sparse") == [("words", "data", True), ("tags", "label", False)]
    assert columns(found["outputs"], "name", "role") == [("z", "prediction"), ("ce", "criterion")]
    assert columns(found["nodes"], "name", "shape", "dynamic_axes") == [
        ("embedded", [3], ["batch", "sequence"]),
        ("z", [3], ["batch", "sequence"]),
        ("ce", [], []),
    ]
    assert columns([found["parameters"]], "tensors", "values", "bytes") == [(1, 900, 3600)]
    assert found["dropped"] == {"criteria": ["ce"], "labels": ["tags"]}
    assert columns(found["onnx"]["outputs"], "name", "shape") == [("z", ["batch", "time", 3]), ("z_lengths", ["batch"])]
    assert list(tagger.parent.iterdir()) == [tagger]


def test_tables(cli, tagger):
    status, out, _ = cli("inspect", tagger, "--ids", "words")
    assert status == 0
    for text in ("embedded", "900 values", "Unsupported nodes: none", "token ids", "Dropped label inputs: tags"):
        assert text in out


def test_an_exported_file_is_what_was_announced(cli, report, tagger):
    path = tagger.with_suffix(".onnx")
    convert(tagger, path, sequences="packed")
    assert report(path)["onnx"] == report(tagger, "--sequences", "packed")["onnx"]
    assert "packed" in cli("inspect", path)[1]
    assert "exported already" in cli("inspect", path, "--streaming")[2]
    path.write_bytes(path.read_bytes()[:200])
    status, _, err = cli("inspect", path)
    assert status == 2
    assert "damaged" in err


def test_unsupported_nodes_are_listed_without_failing(cli, report, save):
    hidden = times(fed("x", (2,)), np.ones((2, 5)), "hidden")
    model = save(block("Decoder", lambda x: node("LatticeSequenceWithSoftmax", x, name="odd"), hidden, name="last"))
    found = report(model, "--outputs", "last")
    (unsupported,) = found["unsupported"]
    assert "'odd'" in unsupported
    assert unsupported.endswith("in last")
    assert columns(found["nodes"], "name", "shape", "block") == [
        ("hidden", [5], ""),
        ("odd", None, "last"),
        ("last", None, ""),
    ]
    assert found["onnx"] is None
    status, out, _ = cli("inspect", model, "--outputs", "last")
    assert status == 0
    assert "Convert would refuse it" in out


def test_missing_cuda_kernels_are_found_in_branches_and_functions():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 18, "local": 1]>
        main (float[2] x, int64[2] n, bool c) => (float[2] y, int64[2] m) {
            relu = Relu(x)
            y = local.Bend(relu)
            m = If(c) <
                then_branch = yes () => (int64[2] a) { shifted = Add(n, n) a = Relu(shifted) },
                else_branch = no () => (int64[2] b) { b = Where(c, n, n) }>
        }
        <domain: "local", opset_import: ["": 18]>
        Bend (x) => (y) { t = Atan(x) y = Atan(t) }
    """)
    assert nodes_without_kernel(model) == {("Atan", "float32"): 2, ("Relu", "int64"): 1}
    assert len(model.functions) == 1
