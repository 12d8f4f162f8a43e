"""Every reader and transform gives the minibatches that were recorded from real CNTK."""

import functools

import numpy as np
import pytest

from tests.library.io.scenarios import RECORDED, SCENARIOS

# The OpenCV 3.1 in CNTK rounds some cubic pixels the other way. Colours, up to 255, differ by float32 rounding.
PIXEL_TOLERANCE = {"transformed-cubic": 1, "transformed-color": 1e-4, "transformed-saturation": 1e-4}


@functools.cache
def recorded():
    with np.load(RECORDED) as file:
        return dict(zip(file["names"], np.split(file["values"], file["ends"]), strict=False))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_minibatches_are_those_of_cntk(scenario, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = {key.split("/")[1]: value for key, value in recorded().items() if key.startswith(f"{scenario}/")}
    seen = SCENARIOS[scenario]()
    assert seen.keys() == expected.keys()
    for name, value in seen.items():
        tolerance = PIXEL_TOLERANCE.get(scenario, 0) if name == "pixels" else 0
        np.testing.assert_allclose(value, expected[name], rtol=0, atol=tolerance, err_msg=name)
