import errno
import gc
import os
import signal
import subprocess
import sys
from importlib.metadata import version

import numpy as np
import onnx
import onnxruntime
import pytest

from cntk2onnx import Session, convert
from cntk2onnx.backend import onnx_file
from cntk2onnx.formats.v2.writer import write_model
from cntk2onnx.graph.model import FREE, GraphVariable
from cntk2onnx_conformance import selfcheck
from tests.plain_graphs import fed, node, times

posix_only = pytest.mark.skipif(os.name != "posix", reason="it needs links, owners or signals")


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_tags(model):
    result = Session(model).run({"words": [np.eye(300, dtype=np.float32)[[2, 5]]]})["z"]
    np.testing.assert_array_equal(result[0], [[0, 0, 0], [6, 7, 8]])


def test_no_options_give_the_checked_prediction(cli, tagger):
    status, out, err = cli("convert", tagger)
    assert (status, err) == (0, "")
    for text in ("[batch, time, 3]", "Dropped losses and metrics: ce", "Dropped label inputs: tags", "Checked"):
        assert text in out
    assert_tags(tagger.with_suffix(".onnx"))


@pytest.mark.parametrize(
    ("name", "expected"), [("a.DNN", "a.onnx"), ("a.dnn.7", "a.dnn.7.onnx"), ("a", "a.onnx"), ("a.onnx", "a.onnx.onnx")]
)
def test_default_output_differs_for_each_epoch_and_from_the_input(cli, tagger, name, expected):
    assert cli("convert", tagger.rename(tagger.with_name(name)), "--no-check")[0] == 0
    assert set(files(tagger.parent)) == {name, expected}


@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        ("--outputs embedded --outputs ce", {"outputs": ["embedded", "ce"]}),
        ("--inputs embedded", {"inputs": ["embedded"]}),
        ("--rename z=scores words=text", {"rename": {"z": "scores", "words": "text"}}),
        ("--outputs embedded --keep-sequence-axis", {"outputs": ["embedded"], "keep_sequence_axis": True}),
        ("--sequences packed", {"sequences": "packed"}),
        ("--ids words", {"ids": ["words"]}),
        ("--dense words", {"dense": ["words"]}),
        ("--batch-size 2", {"batch_size": 2}),
        ("--gradients all", {"gradients": "all"}),
        ("--gradients W", {"gradients": ["W"]}),
        ("--streaming", {"streaming": True}),
        ("--no-optimize", {"optimize": False}),
        ("--inline-functions", {"inline_functions": True}),
    ],
)
def test_flags_mean_what_the_keywords_do(cli, tagger, flags, keywords):
    assert cli("convert", tagger, *flags.split())[0] == 0
    written = tagger.with_suffix(".onnx").read_bytes()
    assert written == convert(tagger, **keywords).SerializeToString() != convert(tagger).SerializeToString()


def test_shape_and_training_flags(cli, save):
    model = save(node("Dropout", fed("a=b", (3, FREE)), dropoutRate=0.5, rngSeed=1, rngOffset=0))
    status, out, _ = cli("convert", model, "--shape", "a=b=3,32", "--training")
    assert status == 0
    assert "[batch, 3, 32]" in out
    assert "rng" in out


def test_a_portable_file_is_described_and_checked(cli, tagger):
    status, out, _ = cli("convert", tagger, "--target", "portable")
    assert status == 0
    assert "equally long sequences" in out and "a batch agrees" in out


def test_inlined_file_has_only_standard_ops(tagger):
    assert convert(tagger).functions
    model = convert(tagger, inline_functions=True)
    onnx.checker.check_model(model, full_check=True)
    assert (len(model.functions), [opset.domain for opset in model.opset_import]) == (0, [""])
    assert_tags(model)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.cmf", "missing.cmf: No such file"),
        (".", "a directory"),
        ("model.cmf -o model.cmf", "is the model itself"),
        ("model.cmf -o .", "not a regular file"),
        ("model.cmf -o folder/", "end the path with a file's name"),
        ("model.cmf -o model.cmf/", "end the path with a file's name"),
        ("model.cmf -o model.cmf/a.onnx", "Not a directory"),
        ("model.cmf --output=", "end the path with a file's name"),
        ("model.cmf -o -", "standard output"),
        ("model.cmf -o nowhere/a.onnx", "a.onnx: No such file"),
        ("model.cmf --outputs embeded", "did you mean 'embedded'"),
        ("model.cmf --shape words", "image=3,32,32"),
        ("model.cmf --shape words=0", "above 0"),
        ("model.cmf --rename z", "OLD=NEW"),
        ("model.cmf --rename z=a z=b", "two different values"),
        ("model.cmf --batch-size 0", "above 0"),
    ],
)
def test_mistakes_get_a_message_and_change_nothing(cli, tagger, monkeypatch, arguments, message):
    monkeypatch.chdir(tagger.parent)
    before = files(tagger.parent)
    status, _, err = cli("convert", *arguments.split())
    assert status == 2
    assert message in err
    assert files(tagger.parent) == before


@pytest.fixture(params=["one file", "external data"])
def old_output(request, tagger, monkeypatch):
    """Returns what the folder holds before a conversion."""
    if request.param == "external data":
        monkeypatch.setattr(onnx_file, "MAX_INLINE_BYTES", 100)
        tagger.with_name("model.onnx.data").write_bytes(b"old weights")
    tagger.with_name("model.onnx").write_bytes(b"old graph")
    return files(tagger.parent)


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.mark.parametrize(
    ("fault", "expected", "message"),
    [
        (raising(OSError(errno.ENOSPC, "No space left on device")), 2, "model.onnx: No space left"),
        (raising(MemoryError()), 2, "out of memory"),
        (raising(KeyboardInterrupt()), 130, "interrupted"),
        (lambda _: signal.raise_signal(signal.SIGTERM), 143, ""),
        pytest.param(lambda _: signal.raise_signal(signal.SIGHUP), 129, "", marks=posix_only),
        (raising(ValueError("cannot reshape")), 70, "a bug in cntk2onnx"),
        (raising(KeyError("x")), 70, "Traceback"),
    ],
)
def test_a_failed_write_leaves_the_old_output(cli, tagger, old_output, monkeypatch, fault, expected, message):
    monkeypatch.setattr(os, "fsync", fault)
    status, _, err = cli("convert", tagger, "--no-check")
    assert status == expected
    assert message in err
    assert files(tagger.parent) == old_output


def test_a_failed_check_leaves_the_old_output(cli, tagger, old_output, monkeypatch):
    monkeypatch.setattr(selfcheck, "check", raising(selfcheck.SelfCheckError("sample 1 differs")))
    status, _, err = cli("convert", tagger)
    assert status == 1
    assert "sample 1 differs" in err
    assert files(tagger.parent) == old_output
    assert cli("convert", tagger, "--no-check")[0] == 0


@pytest.mark.parametrize("method", ["__init__", "run"])
@pytest.mark.parametrize("message", ["Exception during initialization: std::bad_alloc", "Failed to allocate memory"])
def test_a_check_that_runs_out_of_memory_says_so(cli, tagger, monkeypatch, method, message):
    before = files(tagger.parent)
    monkeypatch.setattr(onnxruntime.InferenceSession, method, raising(RuntimeError(message)))
    status, _, err = cli("convert", tagger)
    assert status == 2
    assert "out of memory" in err and "fault" not in err
    assert files(tagger.parent) == before


def test_the_weights_are_freed_before_the_check(cli, tagger, monkeypatch):
    def check(path):
        graphs = (x for x in gc.get_objects() if type(x) is GraphVariable)
        return f"{sum(x not in known for x in graphs)} variables"

    known = {x for x in gc.get_objects() if type(x) is GraphVariable}
    monkeypatch.setattr(selfcheck, "check", check)
    assert "Checked: 0 variables" in cli("convert", tagger)[1]


@posix_only
def test_a_hangup_that_is_ignored_stays_ignored(cli, tagger, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(signal.SIGHUP))
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert cli("convert", tagger, "--no-check")[0] == 0
    finally:
        signal.signal(signal.SIGHUP, previous)


@posix_only
@pytest.mark.parametrize("arguments", ["convert model.cmf -o", "recorder -o", "verify . --json", "export-cases . -o"])
def test_a_link_to_itself_is_no_output(cli, tagger, monkeypatch, arguments):
    monkeypatch.chdir(tagger.parent)
    os.symlink("loop", "loop")
    status, _, err = cli(*arguments.split(), "loop")
    assert status == 2
    assert "loop" in err


@posix_only
def test_a_replaced_file_keeps_its_link_owner_and_mode(cli, tagger):
    real, link = tagger.with_name("real.onnx"), tagger.with_name("link.onnx")
    real.write_bytes(b"old")
    real.chmod(0o640)
    owner = (1234, 4321) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(real, *owner)
    link.symlink_to(real)
    assert cli("convert", tagger, "-o", link)[0] == 0
    assert link.is_symlink()
    assert (real.stat().st_uid, real.stat().st_gid, real.stat().st_mode & 0o777) == (*owner, 0o640)
    assert_tags(real)


def test_the_output_is_replaced_by_the_same_bytes_each_time(cli, tagger, old_output):
    assert cli("convert", tagger)[0] == 0
    first = files(tagger.parent)
    assert first.keys() == old_output.keys()
    onnx.checker.check_model(tagger.with_suffix(".onnx"), full_check=True)
    assert_tags(tagger.with_suffix(".onnx"))
    assert_tags(convert(tagger, tagger.with_suffix(".onnx")))
    assert files(tagger.parent) == first


def test_external_data_never_overwrites_the_model(cli, tagger):
    model = tagger.rename(tagger.with_name("a.onnx.data"))
    assert "is the model itself" in cli("convert", model, "-o", model.with_name("a.onnx"))[2]


def test_without_onnx_runtime_the_check_is_skipped(cli, tagger, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    status, out, _ = cli("convert", tagger)
    assert status == 0
    assert "Not checked" in out


@pytest.mark.parametrize("arguments", ["convert", "inspect", "inspect --json", "convert --outputs nothing"])
def test_control_characters_in_names_are_escaped(cli, save, arguments):
    name = "\x1b]0;title\x07\r\x9b\u202e名"
    z = times(fed(name, (2,)), np.eye(2), name + "z")
    model = save(z, node("SquaredError", z, fed(name + "label", (2,)), name=name + "loss"))
    command, *flags = arguments.split()
    _, out, err = cli(command, model, *flags)
    assert out + err
    assert (out + err).replace("\n", "").isprintable()


def test_version_and_missing_command(cli):
    assert cli("--version") == (0, f"cntk2onnx {version('cntk2onnx')}\n", "")
    assert cli()[0] == 2


@pytest.mark.skipif(sys.platform == "win32", reason="Windows reports a closed pipe as another error")
def test_a_closed_pipe_ends_quietly(save):
    model = save(times(fed("x", (2,)), np.eye(2)))
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as pipe:
        result = subprocess.run(
            [sys.executable, "-m", "cntk2onnx", "inspect", model], stdout=pipe, stderr=subprocess.PIPE
        )
    assert (result.returncode, result.stderr) == (141, b"")


def test_a_shape_too_large_to_run_is_written_unchecked(cli, tmp_path):
    write_model(node("Tanh", fed("x", (2**31,))).owner, tmp_path / "huge.model")
    status, out, _ = cli("convert", tmp_path / "huge.model")
    assert status == 0 and (tmp_path / "huge.onnx").exists()
    assert "Not checked" in out and "2,147,483,648" in out
