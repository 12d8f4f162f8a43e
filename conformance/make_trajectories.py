"""Trains small networks and records every step into trajectories/. Run it with a Python that has CNTK 2.7."""

import sys
from pathlib import Path

import numpy as np

import cntk as C
from recipes.learners import (
    CHECKPOINT_STEP,
    CHECKPOINTS,
    EVERYWHERE,
    ON_SPARSE,
    STEPS,
    VARIANTS,
    batches_of,
    trainer_of,
    trajectory,
)

TRAJECTORIES = Path(__file__).parent / "trajectories"
CLASSES = 3


def dense():
    x = C.input_variable(4, name="x")
    return x, C.layers.Dense(CLASSES)(C.layers.Dense(4, activation=C.tanh)(x))


def convolutional():
    x = C.input_variable((2, 5, 5), name="x")
    maps = C.layers.Convolution2D(3, 3, pad=True, bias=False)(x)
    normalized = C.layers.BatchNormalization(map_rank=1, normalization_time_constant=40)(maps)
    return x, C.layers.Dense(CLASSES)(C.layers.MaxPooling((2, 2), strides=2)(C.relu(normalized)))


def lstm():
    x = C.sequence.input_variable(3, name="x")
    return x, C.layers.Dense(CLASSES)(C.layers.Recurrence(C.layers.LSTM(3))(x))


def embedding():
    x = C.input_variable(12, is_sparse=True, name="x")
    return x, C.layers.Dense(CLASSES)(C.layers.Embedding(3)(x))


def truncated():
    """Its start flags continue sequences, through a delay inside a recurrence and a longer one outside."""
    x = C.sequence.input_variable(3, name="x")
    recurrence = C.layers.Recurrence(C.layers.GRU(3), initial_state=C.parameter(3, 0.1))
    return x, C.layers.Dense(CLASSES)(recurrence(x + C.sequence.past_value(x, time_step=2)))


def chunked_data():
    random, sequences, frames = np.random.RandomState(0), 3, 4
    data = {"step": np.repeat(np.arange(STEPS), sequences * frames), "starts": random.rand(STEPS, sequences) < 0.3}
    data["starts"][0] = True
    data["sequence"] = np.tile(np.repeat(np.arange(sequences), frames), STEPS)
    data["x"] = random.randn(len(data["step"]), 3).astype(np.float32)
    data["y"] = np.eye(CLASSES, dtype=np.float32)[np.roll(data["x"], 1, 0).argmax(1)]
    return data


def random_data(x):
    random = np.random.RandomState(0)
    data = {"step": np.repeat(np.arange(STEPS), random.randint(3, 8, STEPS))}
    if len(x.dynamic_axes) == 2:
        lengths = random.randint(1, 7, len(data["step"]))
        within_step = np.arange(len(lengths)) - np.searchsorted(data["step"], data["step"])
        data = {"step": np.repeat(data["step"], lengths), "sequence": np.repeat(within_step, lengths)}
    rows = len(data["step"])
    data["x"] = random.randn(rows, *x.shape).astype(np.float32)
    if x.is_sparse:
        data["x"] *= data["x"] > 1.2
    data["y"] = np.eye(CLASSES, dtype=np.float32)[data["x"].reshape(rows, -1)[:, :CLASSES].argmax(1)]
    return data


def record(network, learners):
    x, z = network()
    y = C.input_variable(CLASSES, dynamic_axes=x.dynamic_axes, name="y")
    path = str(TRAJECTORIES / network.__name__)
    C.combine([z, C.cross_entropy_with_softmax(z, y), C.classification_error(z, y)]).save(path + ".cntk")
    data = chunked_data() if network is truncated else random_data(x)
    for name in learners:
        model, steps = C.load_model(path + ".cntk"), []
        trainer = trainer_of(C, model, name)
        for report in trajectory(C, model, trainer, name, batches_of(data)):
            steps.append(report)
            if len(steps) == CHECKPOINT_STEP and (network.__name__, name) in CHECKPOINTS:
                trainer.save_checkpoint(f"{path}-{name}.checkpoint", {"step": CHECKPOINT_STEP})
        data[name] = np.array(steps, np.float32)
    np.savez_compressed(path + ".npz", **data)


if __name__ == "__main__":
    if getattr(C, "IS_CNTK2ONNX", False):
        sys.exit("expected values must come from Microsoft's CNTK, and this Python has cntk2onnx's cntk package")
    TRAJECTORIES.mkdir(exist_ok=True)
    record(dense, [*EVERYWHERE, *VARIANTS])
    record(convolutional, EVERYWHERE)
    record(lstm, EVERYWHERE)
    record(embedding, ON_SPARSE)
    record(truncated, ["sgd", "adam"])
