"""The runner of CI's checks on other runtimes, with a made-up runtime that negates its input."""

import os
import signal
import sys

import numpy as np
import onnx
import pytest

import other_runtimes
from cntk2onnx.backend.onnx_test_data import write_test

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="the runner forks"),
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
]
MODEL = onnx.parser.parse_model("negate (float[n] x) => (float[n] y) { y = Neg(x) }")
RUNS = {
    "right": lambda x: -x,
    "wrong": lambda x: -x * 1.001,
    "misshapen": lambda x: -x[None],
    "rejected": lambda x: 1 / 0,
    "crashed": lambda x: signal.raise_signal(signal.SIGKILL),
}


@pytest.mark.parametrize(
    ("second", "at_least", "status"),
    [("right", 2, 0), ("wrong", 1, 1), ("misshapen", 1, 1), ("rejected", 1, 0), ("rejected", 2, 1), ("crashed", 2, 1)],
)
def test_a_wrong_number_or_too_few_right_ones_fail(tmp_path, monkeypatch, second, at_least, status):
    def run(module, path, inputs, count):
        return [RUNS[second if path.endswith(os.path.join("b", "model.onnx")) else "right"](inputs["x"])]

    monkeypatch.setitem(other_runtimes.RUNTIMES, "math", (run, 0))
    monkeypatch.setitem(sys.modules, "openvino.tools.ovc", None)
    for name in "ab":
        tensors = {"x": np.float32([1, 2]), "y": np.float32([-1, -2])}
        write_test(tmp_path / name, MODEL, [tensors], {"rtol": 1e-4, "atol": 0})
    assert other_runtimes.main(["math", str(tmp_path), "--at-least", str(at_least)]) == status
