import argparse
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cntk2onnx.cli import run
from cntk2onnx.formats.v2.writer import write_model
from cntk2onnx.graph.model import Kind
from tests.plain_graphs import SEQUENCE, combine, fed, node, stored
from tests.runtime import models

DATA = "4 |S0 0:1 |other 1\n4 |S0 1:1.5\n6 |S0 1:-1\n9 |S0 0:3\n"
PRINTED = "4 |y 2 0\n4 |y 0 3\n6 |y 0 -2\n9 |y 6 0\n"


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data.ctf").write_text(DATA)

    def command(model, *arguments):
        if not isinstance(model, str):
            (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
            model = "model.onnx"
        parser = argparse.ArgumentParser()
        run.configure(parser)
        return run.execute(parser.parse_args([model, *arguments]))

    return command


@pytest.mark.parametrize("batch_size", ["1", "2", "64"])
@pytest.mark.parametrize("layout", ["frames", "sequence", "packed", "uniform"])
def test_prints_outputs_under_the_files_ids(command, capsys, layout, batch_size):
    model = models.doubler(layout, shape=(2,))
    assert command(model, "data.ctf", "--stream", "S0=x", "--batch-size", batch_size) == 0
    assert capsys.readouterr() == (PRINTED, "")


def test_the_last_batch_of_a_fixed_size_is_filled_up(command, capsys):
    command(models.doubler("sequence", "sparse", (2,), batch_size=2), "data.ctf", "--stream", "S0=x")
    assert capsys.readouterr().out == PRINTED
    with pytest.raises(ValueError, match=r"sequences 9 to 9: .* exported for a batch of 2"):
        command(models.doubler("packed", shape=(2,), batch_size=2, mixes_batch=True), "data.ctf", "--stream", "S0=x")


def test_writes_chosen_outputs_with_a_progress_bar(command, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    samples = np.arange(400).reshape(200, 2)
    np.savez("data.npz", a=-samples, b=samples)
    command(models.adder("batch", "batch"), "data.npz", "--outputs", "z", "-o", "out.npy")
    assert_array_equal(np.load("out.npy"), 2 * samples)
    printed = capsys.readouterr()
    assert printed.out == ""
    assert "%|" in printed.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "./data.ctf"], "is the input data.ctf"),
        (["-o", "model.onnx"], "is the input model.onnx"),
        (["--outputs", "q"], "no output 'q'; it has 'y'"),
        (["--stream", "S0=x", "--stream", "other=x"], "two different streams"),
        (["--stream", "other=x", "-o", "out.npz"], "data.ctf, line 3"),
        (["--device", "tpu"], "unknown device"),
    ],
)
def test_mistakes_leave_no_file(command, tmp_path, arguments, message):
    with pytest.raises(ValueError, match=message):
        command(models.doubler("packed", shape=(2,)), "data.ctf", *arguments)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data.ctf", "model.onnx"]
    assert (tmp_path / "data.ctf").read_text() == DATA


@pytest.fixture
def regression(command, tmp_path):
    """y = 2 x, saved with its squared error, which CNTK sums over the batch."""
    y = node("ElementTimes", stored([2, 2], Kind.PARAMETER), fed("x", (2,), SEQUENCE), name="y")
    loss = node("SquaredError", y, fed("target", (2,), SEQUENCE), name="loss")
    write_model(combine(y, loss), tmp_path / "model.cmf")
    (tmp_path / "labelled.ctf").write_text(DATA.replace("\n", " |S1 0 1\n"))
    return "model.cmf"


@pytest.mark.parametrize("batch_size", ["1", "64"])
def test_reports_criteria_over_the_whole_file(command, regression, capsys, batch_size):
    streams = ["--stream", "S0=x", "--stream", "S1=target"]
    command(regression, "labelled.ctf", *streams, "--batch-size", batch_size, "-o", "out.npz")
    # The squared distances of the four frames of PRINTED from (0, 1) are 5, 4, 9 and 37.
    assert capsys.readouterr().out.splitlines()[1].split() == ["loss", "55", "4", "13.75"]
    with np.load("out.npz") as saved:
        assert {name: array.tolist() for name, array in saved.items()} == {
            "y": [[2, 0], [0, 3], [0, -2], [6, 0]],
            "y.lengths": [2, 1, 1],
        }


def test_without_labels_a_cntk_model_gives_its_predictions(command, regression, capsys):
    command(regression, "data.ctf", "--stream", "S0=x")
    assert capsys.readouterr() == (PRINTED, "Criteria are left out: the data has no stream for target.\n")


def test_labels_that_the_chosen_outputs_do_not_need_are_skipped(command, regression, capsys):
    command(regression, "labelled.ctf", "--stream", "S0=x", "--stream", "S1=target", "--outputs", "y")
    assert capsys.readouterr() == (PRINTED, "")
