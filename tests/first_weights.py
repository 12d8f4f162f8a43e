"""Starting weights. Run under CNTK 2.7 as `python -m tests.first_weights`, this file records those that CNTK draws."""

import os
import sys

import numpy as np

import cntk as C
from cntk import layers as L

RECORDED = os.path.join(os.path.dirname(__file__), "library", "layers", "first_weights.npz")


def drawn(initializer, dtype=np.float32):
    """One wrong draw shifts all that follow, so the last values of a large parameter vouch for the rest."""
    return [C.parameter((50, 400, 10), initializer, dtype).value.ravel()[-20:]]


def weights(*layers, shape=(3,)):
    return [x.value for x in L.Sequential(list(layers))(C.sequence.input_variable(shape)).parameters]


def with_fixed_seed():
    C.cntk_py.set_fixed_random_seed(3)
    return weights(L.Dense(3), L.Dense(3))


CASES = {
    "uniform": lambda: drawn(C.uniform(0.3, seed=5)),
    "uniform float64": lambda: drawn(C.uniform(0.3, seed=5), np.float64),
    "normal": lambda: drawn(C.normal(0.7, seed=6)),
    "truncated normal": lambda: drawn(C.truncated_normal(0.3, seed=7)),
    "xavier": lambda: drawn(C.xavier(3)),
    "glorot normal with a long seed": lambda: drawn(C.glorot_normal(seed=2**40)),
    "he uniform with ranks": lambda: drawn(C.he_uniform(2, -1, 1)),
    "he normal": lambda: drawn(C.he_normal(0.1)),
    "dropout takes a seed": lambda: weights(L.Dense(2), L.Dropout(0.5), L.Dense(2)),
    "recurrences": lambda: weights(
        L.Embedding(2), L.Recurrence(L.LSTM(2, 3, use_peepholes=True)), L.Recurrence(L.GRU(2)), L.Fold(L.RNNStep(2))
    ),
    "convolutions": lambda: weights(L.Convolution((2, 2), 2), L.ConvolutionTranspose((2, 2), 2), shape=(2, 3, 3)),
    "fixed seed": with_fixed_seed,
}


def values_of(name):
    C.cntk_py.reset_random_seed(0)
    try:
        return np.concatenate([x.ravel() for x in CASES[name]()])
    finally:
        C.cntk_py.reset_random_seed(0)


if __name__ == "__main__":
    if getattr(C, "IS_CNTK2ONNX", False):
        sys.exit("expected values come from Microsoft's CNTK, and this is cntk2onnx's own cntk package")
    np.savez_compressed(RECORDED, **{name: values_of(name) for name in CASES})
