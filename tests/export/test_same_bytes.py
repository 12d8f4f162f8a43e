"""The same model gives the same file, whatever the process, and the file holds each weight once."""

import os
import subprocess
import sys

import numpy as np
import pytest

from cntk2onnx.api import convert
from cntk2onnx.graph.model import Kind
from tests.plain_graphs import SEQUENCE, fed, node, stored, times
from tests.recorded import CASES

DIGESTS = """
import hashlib, sys
from cntk2onnx.api import convert
from cntk2onnx.errors import Error

for path in sys.argv[1:]:
    for options in ({}, {"gradients": "all"}):
        try:
            print(path, options, hashlib.sha256(convert(path, **options).SerializeToString()).hexdigest())
        except Error as error:
            print(path, options, error)
assert "onnxscript" not in sys.modules
"""


def digests(paths, hash_seed):
    command, environment = [sys.executable, "-c", DIGESTS, *paths], os.environ | {"PYTHONHASHSEED": str(hash_seed)}
    return sorted(subprocess.check_output(command, env=environment, text=True).splitlines())


def test_neither_the_hash_seed_nor_earlier_conversions_matter():
    paths = sorted(CASES.rglob("model.*"))[::8]
    first = digests(paths, 1)
    assert len(first) >= 2 * len(paths) > 40
    assert digests(paths[::-1], 2) == first


@pytest.mark.parametrize("columns", [1, 27, 32, 4096, 600_000])
def test_the_file_holds_what_protobuf_would_write(tmp_path, columns):
    delayed = node("PastValue", fed("x", (1,), SEQUENCE), stored(0), offset=1)
    model = convert(times(delayed, np.ones((1, columns))).owner, tmp_path / "model.onnx")
    assert (tmp_path / "model.onnx").read_bytes() == model.SerializeToString()


@pytest.mark.parametrize("op", ["Times", "TransposeTimes"])
@pytest.mark.parametrize("gradients", [None, "all"])
def test_a_shared_weight_is_stored_once(op, gradients):
    x, weight = fed("x", (20,)), stored(np.arange(400.0).reshape(20, 20), Kind.PARAMETER)
    for _ in range(5):
        x = node("Tanh", node(op, weight, x, outputRank=1, inferInputRankToMap=-1))
    initializers = convert(x.owner, gradients=gradients).graph.initializer
    assert sum(np.prod(tensor.dims) == 400 for tensor in initializers) == 1
