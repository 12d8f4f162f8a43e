"""Layers have the parts that real CNTK gave them, take the weights that it saved, and then compute what it did."""

import json

import numpy as np
import pytest

from tests import layer_scripts
from tests.cntk_scripts import evaluate

RECORDED = dict(np.load(layer_scripts.RECORDED))
DESCRIPTIONS = json.loads(RECORDED["descriptions"].item())


@pytest.mark.parametrize("name", layer_scripts.MODELS)
def test_layers_restore_cntks_weights_and_give_its_values(name):
    model = layer_scripts.MODELS[name]()
    assert layer_scripts.described(model) == DESCRIPTIONS[name]["parts"]
    if name not in layer_scripts.KEEP_WEIGHTS:
        model.restore(RECORDED["files"][slice(*DESCRIPTIONS[name]["file"])].tobytes())
    for i, value in enumerate(evaluate(model)):
        np.testing.assert_allclose(value, RECORDED[f"{name} {i}"], rtol=1e-4, atol=1e-5, strict=True)
