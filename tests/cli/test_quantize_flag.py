import json

import numpy as np

from cntk2onnx import Session
from cntk2onnx.quantize.samples import MAX_SAMPLES
from tests.plain_graphs import fed, times


def test_it_reports_on_the_start_of_the_users_data_or_on_made_up_data(cli, save, tmp_path):
    model = save(times(fed("x", (64,)), np.eye(64)[::-1], "y"))
    status, out, err = cli("convert", model, "--quantize", "int8")
    assert (status, err) == (0, "")
    assert "Checked in float" in out and "matrix products (1)" in out and "on made-up data" in out
    assert not Session(model.with_suffix(".onnx")).signature.mixes_batch

    (tmp_path / "data.ctf").write_text("|S0 3:1 |S1 0\n" * (MAX_SAMPLES + 50))
    status, out, _ = cli("convert", model, "--quantize=int8", "--calibrate", tmp_path / "data.ctf", "--stream=S0=x")
    assert status == 0 and f"the first {MAX_SAMPLES} samples" in out and "y: 0.00% in norm" in out


def test_nothing_is_written_when_the_data_is_missing(cli, tagger):
    status, _, err = cli("convert", tagger, "--quantize", "int8", "--calibrate", tagger.with_name("absent.npy"))
    assert status == 2 and "absent.npy" in err
    assert list(tagger.parent.iterdir()) == [tagger]


def test_inspect_describes_the_quantized_file(cli, save):
    model = save(times(fed("x", (64,)), np.eye(64)[::-1], "y"))
    assert cli("convert", model, "--quantize", "int8")[0] == 0
    planned, written = (
        json.loads(cli("inspect", *arguments, "--json")[1])["onnx"]
        for arguments in [(model, "--quantize", "int8"), (model.with_suffix(".onnx"),)]
    )
    assert planned == written != json.loads(cli("inspect", model, "--json")[1])["onnx"]
