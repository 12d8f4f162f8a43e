"""Trains small networks and records every step into trajectories/. Run it with a Python that has CNTK 2.7."""

from pathlib import Path

import cntk as C
import numpy as np

from recipes.learners import EVERYWHERE, ON_SPARSE, STEPS, VARIANTS, batches_of, trajectory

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
    data = random_data(x)
    for name in learners:
        data[name] = np.array(list(trajectory(C, C.load_model(path + ".cntk"), name, batches_of(data))), np.float32)
    np.savez_compressed(path + ".npz", **data)


if __name__ == "__main__":
    TRAJECTORIES.mkdir(exist_ok=True)
    record(dense, [*EVERYWHERE, *VARIANTS])
    record(convolutional, EVERYWHERE)
    record(lstm, EVERYWHERE)
    record(embedding, ON_SPARSE)
