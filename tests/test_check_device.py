"""The script for owners of a GPU, as far as a CPU can run it."""

import sys

import pytest

import check_device


def run(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["check_device.py", *arguments])
    return check_device.main()


def test_streaming_and_training_pass_on_the_cpu(monkeypatch, capsys):
    assert run(monkeypatch, "--device", "cpu", "--steps", "streaming", "training") == 0
    assert capsys.readouterr().out == "streaming: passed\ntraining: passed\n"


def test_the_training_run_learns():
    first, *_, last = check_device.losses(check_device.cntk.cpu())
    assert last < first / 2


@pytest.mark.parametrize("step", ["streaming", "training"])
def test_a_gpu_that_is_not_there_fails_the_check(monkeypatch, capsys, step):
    assert run(monkeypatch, "--device", "cuda:99", "--steps", step) == 1
    assert f"{step}: FAILED" in capsys.readouterr().out
