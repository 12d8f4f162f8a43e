"""What `save_as_legacy_model` writes computes the values that real CNTK gave for the same model."""

import numpy as np
import pytest

import cntk as C
from tests.cntk_scripts import evaluate
from tests.library.layers.test_recorded import DESCRIPTIONS, RECORDED

NOT_WRITTEN = ("sequential convolution", "sequential convolution without channels", "unpooling", "attention", "decoder")
ONE_OUTPUT = [name for name, each in DESCRIPTIONS.items() if len(each["parts"]["outputs"]) == 1]


@pytest.mark.parametrize("name", [name for name in ONE_OUTPUT if name not in NOT_WRITTEN][::2])
def test_it_reads_back_with_cntks_values(name, tmp_path):
    C.debugging.save_as_legacy_model(C.load_model(saved(name)), tmp_path / "model.dnn")
    (value,) = evaluate(C.load_model(tmp_path / "model.dnn"))
    np.testing.assert_allclose(value, RECORDED[f"{name} 0"], rtol=1e-4, atol=1e-5, strict=True)


def saved(name):
    return RECORDED["files"][slice(*DESCRIPTIONS[name]["file"])].tobytes()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: C.load_model(saved("unpooling")), "not written for Unpooling"),
        (lambda: C.relu(C.input_variable(C.FreeDimension)), "no free or inferred dimensions"),
        (lambda: C.relu(C.input_variable(2, dynamic_axes=[])), "every input has a batch axis"),
    ],
)
def test_what_it_cannot_hold_leaves_no_file(build, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        C.debugging.save_as_legacy_model(build(), tmp_path / "model.dnn")
    assert not list(tmp_path.iterdir())
