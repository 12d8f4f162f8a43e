"""`export-cases`: recorded cases as ONNX test data."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest

from cntk2onnx.cli import main
from tests.recorded import CASES, EXAMPLE

DENSE = CASES / "linear" / "dense-layers"


def tensors(data_set, side, count):
    return [onnx.numpy_helper.to_array(onnx.load_tensor(data_set / f"{side}_{i}.pb")) for i in range(count)]


def export_and_run(case, folder, flags):
    """Checks every data set on plain ONNX Runtime, and returns the batch size of each."""
    assert main(["export-cases", str(case), "-o", str(folder), *flags.split()]) == 0
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    names = [each.name for each in session.get_inputs()]
    tolerances = json.loads((folder / "data.json").read_text())
    sizes = []
    for data_set in sorted(folder.glob("test_data_set_*")):
        inputs = tensors(data_set, "input", len(names))
        results = session.run(None, dict(zip(names, inputs, strict=True)))
        for result, expected in zip(results, tensors(data_set, "output", len(results)), strict=True):
            np.testing.assert_allclose(result, expected, **tolerances, strict=True)
        sizes.append(len(inputs[0]))
    return sizes


@pytest.mark.parametrize("sequences", ["padded", "packed"])
@pytest.mark.parametrize("case", [EXAMPLE, CASES / "sequences" / "two-axes", DENSE])
def test_exported_cases_pass_on_plain_onnx_runtime(tmp_path, case, sequences):
    sizes = export_and_run(case, tmp_path / "test", f"--all-outputs --sequences {sequences}")
    assert len(sizes) == json.loads((case / "case.json").read_text())["feeds"]


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--ids words --rename tags=scores",
        "--outputs loss --dense labels",
        "--batch-size 3",
        "--target portable",
        "--opset 12 --batch-size 2 --ids words",
        "--quantize float16",
        "--streaming",
        "--streaming --target portable",
    ],
)
def test_the_file_is_the_one_that_convert_writes(tmp_path, flags):
    assert export_and_run(EXAMPLE, tmp_path / "test", flags)
    assert main(["convert", str(EXAMPLE / "model.cntk"), "-o", str(tmp_path / "model.onnx"), *flags.split()]) == 0
    assert (tmp_path / "model.onnx").read_bytes() == (tmp_path / "test" / "model.onnx").read_bytes()


def test_a_fixed_length_takes_the_sequences_of_that_length(tmp_path, capsys):
    case = CASES / "sequences" / "time-slice-head"
    assert export_and_run(case, tmp_path / "test", "--all-outputs --target portable --sequence-length 4") == [1]
    assert main(["export-cases", str(case), "-o", str(tmp_path / "none"), "--opset=15", "--sequence-length=99"]) == 2
    assert "no batch or sequence of a size that the file takes" in capsys.readouterr().err


@pytest.mark.parametrize("sequences", ["padded", "packed"])
def test_a_fixed_length_does_so_for_every_target(tmp_path, sequences):
    case = CASES / "sequences" / "time-slice-head"
    assert export_and_run(case, tmp_path / "test", f"--all-outputs --sequences {sequences} --sequence-length 4")
    assert main(["verify", str(tmp_path / "test" / "model.onnx"), str(case)]) == 0


def test_a_file_of_one_step_is_checked_on_every_recorded_frame(tmp_path):
    sizes = export_and_run(EXAMPLE, tmp_path / "test", "--target portable --streaming --sequence-length 1")
    recorded = np.load(EXAMPLE / "data.npz")
    assert sum(sizes) == sum(len(recorded[key]) for key in recorded if key.endswith("/input/0"))
    assert main(["verify", str(tmp_path / "test" / "model.onnx"), str(EXAMPLE)]) == 0


def test_a_length_that_depends_on_the_data_is_recorded_for_each_sample(tmp_path):
    case = CASES / "sequences" / "to-sequence-with-lengths"
    assert set(export_and_run(case, tmp_path / "test", "--all-outputs --target portable")) == {1}


def test_a_fixed_batch_size_cuts_the_recorded_batches(tmp_path):
    assert export_and_run(DENSE, tmp_path / "test", "--batch-size 2") == [2] * 4  # Each of the 8 frames is a row.


def test_export_leaves_an_existing_folder_alone(tmp_path):
    (tmp_path / "mine").write_text("keep")
    assert main(["export-cases", str(EXAMPLE), "-o", str(tmp_path)]) == 2
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


def test_a_model_with_state_is_left_out_and_leaves_nothing(tmp_path, capsys):
    assert main(["export-cases", str(CASES / "elementwise" / "assign"), "-o", str(tmp_path / "test")]) == 2
    assert "which CNTK does not record" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
