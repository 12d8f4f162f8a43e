import argparse
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cntk2onnx.cli import run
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
@pytest.mark.parametrize("layout", ["frames", "sequence", "packed"])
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
