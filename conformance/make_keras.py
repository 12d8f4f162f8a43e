"""Saves small Keras models as CNTK files in keras-models/, with what `predict` gives for two calls in a row.

Run it with a Python that has CNTK 2.7 and Keras 2.2.4. A model that exists is left alone.
"""

import os
import sys
from pathlib import Path

import numpy as np

import cntk as C

if hasattr(C, "IS_CNTK2ONNX"):
    sys.exit("this is the cntk package of cntk2onnx; expected values must come from Microsoft's CNTK")

os.environ["KERAS_BACKEND"] = "cntk"
import keras
from keras import layers as L
from keras.backend import cntk_backend

FOLDER = Path(__file__).parent / "keras-models"
Each = L.TimeDistributed

MODELS = {
    # The shape of the input with its batch axis, and the layers.
    "normalized": ((None, 3), lambda: [L.Dense(4), L.BatchNormalization(), L.Dropout(0.5), L.Dense(2)]),
    "stacked": (
        (None, 3, 2),
        lambda: [L.SimpleRNN(3, return_sequences=True, dropout=0.5), Each(L.Dense(2)), L.SimpleRNN(2)],
    ),
    "stateful": (
        (2, 3, 2),
        lambda: [L.LSTM(2, stateful=True, return_sequences=True), L.SimpleRNN(2, go_backwards=True)],
    ),
    "printing": ((None, 3), lambda: [L.Dense(2), L.Lambda(keras.backend.print_tensor)]),
    "old-time-distributed": (
        (None, 2, 5, 5, 1),
        lambda: [Each(L.Conv2D(2, 2)), Each(L.MaxPooling2D()), Each(L.Flatten()), Each(L.Dense(2))],
    ),
    "old-flattened": ((None, 3, 2), lambda: [old_reshape(6), L.Dense(2)]),
    "old-reshaped": ((None, 3, 2), lambda: [old_reshape(2, 3), L.Dense(2)]),
}


def reshape_by_user_function(x, shape):
    """What the backend does on CNTK before 2.2."""
    return C.user_function(cntk_backend.ReshapeBatch(x, shape[1:]))


def old_reshape(*shape):
    return L.Lambda(lambda x: keras.backend.reshape(x, (-1, *shape)), output_shape=shape)


def make(name):
    shape, layers = MODELS[name]
    rng = np.random.RandomState(0)
    y = x = L.Input(batch_shape=shape, name="x")
    for layer in layers():
        y = layer(y)
    model = keras.Model(x, y)
    model.set_weights([rng.uniform(0.1, 0.8, w.shape) * (-1) ** (w.ndim > 1) for w in model.get_weights()])
    keras.backend.clear_session()  # The learning phase is 1 again, as after `fit`.
    C.combine(model.outputs).save(str(FOLDER / (name + ".cntk")))
    calls = rng.normal(size=(2, shape[0] or 3, *shape[1:])).astype(np.float32)
    np.savez(str(FOLDER / name), x=calls, y=[model.predict(call, batch_size=len(call)) for call in calls])


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    usual = cntk_backend._reshape_batch
    for name in MODELS:
        cntk_backend._reshape_batch = reshape_by_user_function if name.startswith("old-") else usual
        if not (FOLDER / (name + ".cntk")).exists():
            make(name)
