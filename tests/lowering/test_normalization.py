import math

import numpy as np
import pytest

from cntk2onnx import Session, convert
from cntk2onnx.graph.model import Kind
from tests.plain_graphs import SEQUENCE, fed, node, stored
from tests.window_graphs import counting, evaluate

EPSILON = 0.01
MEAN, VARIANCE = np.float32([1, -2]), np.float32([4, 9])
IMAGES = np.sin(counting(4, 2, 2, 3)) * 3
BATCH_MEAN, BATCH_VARIANCE = IMAGES.mean((0, 2, 3)), IMAGES.var((0, 2, 3))


def normalization(x, seen, time_constant=10.0, blend=0.0):
    inputs = [stored([2, 3], Kind.PARAMETER), stored([5, 7], Kind.PARAMETER)]
    inputs += [stored(MEAN, name="mean"), stored(VARIANCE, name="variance")]
    inputs += [] if seen is None else [stored(seen, name="seen")]
    constants = {"normalizationTimeConstant": time_constant, "blendTimeConstant": blend}
    return node("BatchNormalization", x, *inputs, name="y", spatial=True, epsilon=EPSILON, **constants)


def normalized(mean, variance):
    return ((IMAGES.T - mean[:, None]) / np.sqrt(variance + EPSILON)[:, None] * [[2], [3]] + [[5], [7]]).T


def train(y, x):
    session = Session(convert(y.owner, training=True))
    return session.run({"x": x})["y"], session.save_state()


def test_inference_uses_the_stored_statistics():
    y = normalization(fed("x", (2, 2, 3)), seen=0)
    np.testing.assert_allclose(evaluate(y, x=IMAGES), normalized(MEAN, VARIANCE), rtol=1e-5)


@pytest.mark.parametrize(
    ("time_constant", "seen", "share"),
    [
        (10.0, 100, -math.expm1(-0.4)),
        (10.0, None, -math.expm1(-0.4)),
        (10.0, 0, 1),
        (0.0, 7, 1),
        (-1.0, 7, 4 / 11),
        (math.inf, 7, 0),
        (math.inf, 0, 1),
    ],
)
def test_training_uses_the_batch_and_updates_the_stored_statistics(time_constant, seen, share):
    y, state = train(normalization(fed("x", (2, 2, 3)), seen, time_constant), IMAGES)
    np.testing.assert_allclose(y, normalized(BATCH_MEAN, BATCH_VARIANCE), rtol=1e-5)
    np.testing.assert_allclose(state["mean"], MEAN + share * (BATCH_MEAN - MEAN), rtol=1e-5)
    np.testing.assert_allclose(state["variance"], VARIANCE + share * (BATCH_VARIANCE * 24 / 23 - VARIANCE), rtol=1e-5)
    assert state.get("seen") == (None if seen is None else seen + 4)


def test_a_portable_file_trains_too():
    y = normalization(fed("x", (2, 2, 3)), 100)
    session = Session(convert(y.owner, training=True, target="portable"))
    np.testing.assert_allclose(session.run({"x": IMAGES})["y"], normalized(BATCH_MEAN, BATCH_VARIANCE), rtol=1e-5)
    np.testing.assert_allclose(session.save_state()["mean"], MEAN - math.expm1(-0.4) * (BATCH_MEAN - MEAN), rtol=1e-5)


def test_infinite_time_constants_freeze_the_layer():
    y, state = train(normalization(fed("x", (2, 2, 3)), 7, math.inf, math.inf), IMAGES)
    np.testing.assert_allclose(y, normalized(MEAN, VARIANCE), rtol=1e-5)
    assert (state["mean"].tolist(), state["seen"]) == (MEAN.tolist(), 7)


def test_blending_mixes_the_means_and_the_inverse_deviations():
    y, _ = train(normalization(fed("x", (2, 2, 3)), 7, math.inf, blend=12.0), IMAGES)
    inverse = 0.75 / np.sqrt(VARIANCE + EPSILON) + 0.25 / np.sqrt(BATCH_VARIANCE + EPSILON)
    np.testing.assert_allclose(y, normalized(0.75 * MEAN + 0.25 * BATCH_MEAN, inverse**-2 - EPSILON), rtol=1e-5)


def test_padding_does_not_count():
    y, _ = train(normalization(fed("x", (2, 2, 3), SEQUENCE), 7), [IMAGES[:3], IMAGES[3:]])
    np.testing.assert_allclose(np.concatenate(y), normalized(BATCH_MEAN, BATCH_VARIANCE), rtol=1e-5)
