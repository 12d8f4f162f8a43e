"""Every step against what CNTK 2.7 did from the same start. conformance/make_trajectories.py recorded it."""

from pathlib import Path

import numpy as np
import pytest

import cntk2onnx as C
from recipes.learners import EVERYWHERE, ON_SPARSE, VARIANTS, batches_of, trajectory

TRAJECTORIES = Path(__file__).parents[3] / "conformance/trajectories"
RUNS = [(network, learner) for network in ("dense", "convolutional", "lstm") for learner in EVERYWHERE]
RUNS += [("dense", learner) for learner in VARIANTS] + [("embedding", learner) for learner in ON_SPARSE]


@pytest.mark.parametrize(("network", "learner"), RUNS)
def test_follows_cntk(network, learner):
    with np.load(TRAJECTORIES / f"{network}.npz") as file:
        recording = dict(file)
    model = C.load_model(TRAJECTORIES / f"{network}.cntk")
    steps = list(trajectory(C, model, learner, batches_of(recording)))
    np.testing.assert_allclose(steps, recording[learner], rtol=0, atol=1e-4)
