import numpy as np
import pytest

from cntk2onnx.cli import main
from cntk2onnx.formats.v2.writer import write_model
from tests.plain_graphs import SEQUENCE, combine, fed, node, stored, times


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def save(tmp_path):
    def write(*outputs, name="model.cmf"):
        write_model(combine(*outputs), tmp_path / name)
        return tmp_path / name

    return write


@pytest.fixture
def tagger(save):
    """Scores the previous word: z = past_value(words @ W), with W = arange(300 * 3)."""
    embedded = times(fed("words", (300,), SEQUENCE, sparse=True), np.arange(900).reshape(300, 3), "embedded")
    z = node("PastValue", embedded, stored(0), name="z", offset=1)
    return save(node("CrossEntropyWithSoftmax", z, fed("tags", (3,), SEQUENCE), name="ce"), z)
