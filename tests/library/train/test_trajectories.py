"""Every step against what CNTK 2.7 did from the same start. conformance/make_trajectories.py recorded it."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import cntk as C
from cntk2onnx.core.costs import Costs
from cntk2onnx.core.target import ONNXRUNTIME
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


@pytest.mark.parametrize(("network", "learner"), [run for run in RUNS if run[0] in ("dense", "embedding")])
def test_updating_one_slice_at_a_time_follows_cntk(network, learner, monkeypatch):
    monkeypatch.setattr(
        training_step, "ONNXRUNTIME", replace(ONNXRUNTIME, costs=Costs(cached_cells=2, uncached_cells=4))
    )
    assert_follows(network, learner)


def test_a_large_parameter_is_updated_in_slices(monkeypatch):
    shapes, viewed_as = [], buffers.Buffer.viewed_as
    monkeypatch.setattr(buffers.Buffer, "viewed_as", lambda *args: shapes.append(args[1]) or viewed_as(*args))
    x, w = C.input_variable(1024), C.parameter((1024, 1536), init=1)
    trainer = C.Trainer(None, C.reduce_sum(C.times(x, w)), C.momentum_sgd([w], 0.5, 0.5, unit_gain=False))
    for _ in range(3):
        trainer.train_minibatch(np.arange(1024, dtype="f")[None])
    assert shapes.count([3, 2**19]) > 2
    moved = 0.5 * (1 + 1.5 + 1.75) * np.arange(1024)
    np.testing.assert_array_equal(w.value, np.broadcast_to(1 - moved[:, None], w.shape))


@pytest.mark.parametrize("largest", [0.004, 0.03, np.inf])
def test_rmsprop_limits_only_the_step_sizes_that_grow(largest):
    x, w = C.input_variable(3), C.parameter(3)
    learner = C.rmsprop([w], 1, 0.5, 1.5, 0.7, largest, 0.003, need_ave_multiplier=False)
    trainer = C.Trainer(None, C.reduce_sum(x * w), learner)
    steps, before, expected = np.full(3, 0.02), np.zeros(3), np.zeros(3)
    for signs in np.random.default_rng(0).choice([-1.0, 1.0], (12, 3)):
        steps = np.where(signs == before, np.minimum(steps * 1.5, largest), np.maximum(steps * 0.7, 0.003))
        before, expected = signs, expected - signs * steps
        trainer.train_minibatch(signs[None].astype("f"))
    np.testing.assert_allclose(w.value, expected, atol=1e-6)


@pytest.mark.parametrize(("network", "learner"), CHECKPOINTS)
def test_goes_on_from_a_checkpoint_of_cntk(network, learner):
    assert assert_follows(network, learner, TRAJECTORIES / f"{network}-{learner}.checkpoint") == 20 - CHECKPOINT_STEP


def test_goes_on_from_a_checkpoint_of_the_first_release():
    """cntk2onnx 0.1 wrote it, after the first steps of the same run."""
    assert assert_follows("convolutional", "adam", TRAJECTORIES / "format-1.checkpoint") == 20 - CHECKPOINT_STEP
