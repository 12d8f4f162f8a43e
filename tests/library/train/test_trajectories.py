"""Every step against what CNTK 2.7 did from the same start. conformance/make_trajectories.py recorded it."""

from pathlib import Path

import numpy as np
import pytest

import cntk as C
from cntk2onnx.execution import buffers, training_step
from recipes.learners import (
    CHECKPOINT_STEP,
    CHECKPOINTS,
    EVERYWHERE,
    ON_SPARSE,
    VARIANTS,
    batches_of,
    trainer_of,
    trajectory,
)

TRAJECTORIES = Path(__file__).parents[3] / "conformance/trajectories"
RUNS = [(network, learner) for network in ("dense", "convolutional", "lstm") for learner in EVERYWHERE]
RUNS += [("dense", learner) for learner in VARIANTS] + [("embedding", learner) for learner in ON_SPARSE]
RUNS += [("truncated", "sgd"), ("truncated", "adam")]


def assert_follows(network, learner, checkpoint=None):
    with np.load(TRAJECTORIES / f"{network}.npz") as file:
        recording = dict(file)
    model = C.load_model(TRAJECTORIES / f"{network}.cntk")
    trainer = trainer_of(C, model, learner)
    first = trainer.restore_from_checkpoint(checkpoint)["step"] if checkpoint else 0
    steps = np.array(list(trajectory(C, model, trainer, learner, list(batches_of(recording))[first:])))
    np.testing.assert_allclose(steps, recording[learner][first:], rtol=0, atol=1e-4)
    return len(steps)


@pytest.mark.parametrize(("network", "learner"), RUNS)
def test_follows_cntk(network, learner):
    assert_follows(network, learner)


@pytest.mark.parametrize("learner", ["sgd", "late-momentum", "truncated", "adagrad", "adagrad-unscaled"])
def test_updating_only_the_rows_that_were_read_follows_cntk(learner, monkeypatch):
    written, write_rows = [], buffers.write_rows
    monkeypatch.setattr(training_step, "_LARGE_TABLE", 0)
    monkeypatch.setattr(buffers, "write_rows", lambda *args: written.append(len(args[1])) or write_rows(*args))
    assert_follows("embedding", learner)
    assert 0 < max(written) < 12


@pytest.mark.parametrize(("network", "learner"), CHECKPOINTS)
def test_goes_on_from_a_checkpoint_of_cntk(network, learner):
    assert assert_follows(network, learner, TRAJECTORIES / f"{network}-{learner}.checkpoint") == 20 - CHECKPOINT_STEP


def test_goes_on_from_a_checkpoint_of_the_first_release():
    """cntk2onnx 0.1 wrote it, after the first steps of the same run."""
    assert assert_follows("convolutional", "adam", TRAJECTORIES / "format-1.checkpoint") == 20 - CHECKPOINT_STEP
