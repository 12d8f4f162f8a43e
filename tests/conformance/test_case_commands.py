"""The commands that make and pass on cases: `recorder` and `export-cases`."""

import ast
import json
import runpy
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest

from cntk2onnx.cli import main
from tests.recorded import CASES, EXAMPLE


def test_the_recorder_stands_alone_on_an_old_python(tmp_path):
    assert main(["recorder", "-o", str(tmp_path / "record.py")]) == 0
    nodes = list(ast.walk(ast.parse((tmp_path / "record.py").read_text("ascii"), feature_version=(3, 5))))
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    assert {name.partition(".")[0] for name in modules} - sys.stdlib_module_names == {"cntk", "numpy", "scipy"}
    assert not [node for node in nodes if isinstance(node, ast.JoinedStr | ast.AnnAssign | ast.Nonlocal)]


@pytest.mark.parametrize(("flags", "shortest"), [([], 1), (["--shortest", "5"], 5)])
def test_the_recorder_makes_up_sequences_as_short_as_allowed(monkeypatch, flags, shortest):
    monkeypatch.setitem(sys.modules, "cntk", SimpleNamespace())
    monkeypatch.setattr(sys, "argv", ["record.py", "model", "folder", *flags])
    recorder = runpy.run_module("cntk2onnx_conformance.recorder")
    x = SimpleNamespace(shape=(2,), is_sparse=False, dynamic_axes=[SimpleNamespace(name=n) for n in ("batch", "time")])
    feeds = recorder["random_feeds"]([x], recorder["parse_arguments"]())
    assert [min(map(len, sequences)) for (sequences,) in feeds] == [shortest, shortest]


def tensors(data_set, side, count):
    return [onnx.numpy_helper.to_array(onnx.load_tensor(data_set / f"{side}_{i}.pb")) for i in range(count)]


@pytest.mark.parametrize("sequences", ["padded", "packed"])
@pytest.mark.parametrize("case", [EXAMPLE, CASES / "sequences" / "two-axes", CASES / "linear" / "dense-layers"])
def test_exported_cases_pass_on_plain_onnx_runtime(tmp_path, case, sequences):
    assert main(["export-cases", str(case), "-o", str(tmp_path / "test"), "--sequences", sequences]) == 0
    session = onnxruntime.InferenceSession(tmp_path / "test" / "model.onnx")
    names = [each.name for each in session.get_inputs()]
    data_sets = list(tmp_path.glob("test/test_data_set_*"))
    assert len(data_sets) == json.loads((case / "case.json").read_text())["feeds"]
    tolerances = json.loads((tmp_path / "test" / "data.json").read_text())
    for data_set in data_sets:
        results = session.run(None, dict(zip(names, tensors(data_set, "input", len(names)), strict=True)))
        for result, expected in zip(results, tensors(data_set, "output", len(results)), strict=True):
            np.testing.assert_allclose(result, expected, **tolerances, strict=True)


def test_export_leaves_an_existing_folder_alone(tmp_path):
    (tmp_path / "mine").write_text("keep")
    assert main(["export-cases", str(EXAMPLE), "-o", str(tmp_path)]) == 2
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


def test_a_model_with_state_is_left_out_and_leaves_nothing(tmp_path, capsys):
    assert main(["export-cases", str(CASES / "elementwise" / "assign"), "-o", str(tmp_path / "test")]) == 2
    assert "which CNTK does not record" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
