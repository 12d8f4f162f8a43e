"""The script that runs under real CNTK. Here only its own logic is tested, on stand-ins."""

import ast
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cntk
from cntk2onnx.cli import main
from cntk2onnx_conformance.cases import Case

ROOT = Path(__file__).parents[2]
RECORDING_SCRIPTS = [
    "conformance/cntk2onnx_conformance/recorder.py",
    "conformance/make_cases.py",
    "conformance/make_example.py",
    "conformance/random_graphs.py",
]


@pytest.fixture(scope="module")
def recorder():
    """Its functions, with our own package in the place of CNTK."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cntk, "IS_CNTK2ONNX", False)
        return SimpleNamespace(**runpy.run_module("cntk2onnx_conformance.recorder"))


@pytest.mark.parametrize("script", RECORDING_SCRIPTS)
def test_nothing_is_recorded_with_our_own_cntk(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(str(ROOT / script))
    assert stop.value.code == 2
    assert "would prove nothing" in capsys.readouterr().err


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


def test_keras_is_recorded_as_it_predicts_and_without_its_training_branch(recorder, tmp_path):
    x = cntk.input_variable(2, name="x")
    noisy = cntk.plus(x, cntk.random.normal_like(x), name="noisy")
    phase = cntk.constant(1.0, name="_keras_learning_phase")
    cntk.element_select(phase, noisy, cntk.negate(x, name="clean"), name="y").save(str(tmp_path / "model"))
    model = recorder.ModelFile(str(tmp_path / "model"))
    recorder.record(model, [[np.array([[1.0, 2.0]])]], str(tmp_path / "case"), nodes=True)
    case = Case.read(tmp_path / "case")
    assert [feed.value("output/0").array.tolist() for feed in case.feeds()] == [[[-1, -2]]]
    assert not case.outputs[0].random
    assert [node.name for node in case.nodes] == ["clean", "y"]
    assert case.model.read_bytes() == (tmp_path / "model").read_bytes()


@given(st.lists(st.integers(1, 1000), max_size=50), st.integers(1, 20_000))
def test_inner_nodes_stay_within_their_budget(recorder, sizes, budget):
    chosen = recorder.within_budget(sizes, budget)
    assert sum(sizes[position] for position in chosen) <= budget
    assert sum(sizes) > budget or len(chosen) == len(sizes)


def test_the_nodes_that_fit_are_spread_out_and_stay_linked(recorder):
    chain = [{"id": str(n), "operands": [str(n - 1)] * (n > 0)} for n in range(9)]
    kept = recorder.thinned(chain, recorder.within_budget([3] * 9, 9))
    assert [(node["id"], node["operands"]) for node in kept] == [("2", []), ("5", ["2"]), ("8", ["5"])]
