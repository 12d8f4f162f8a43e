"""Saves the benchmark's models, with seeded random weights, into a folder. It runs under either `cntk` package."""

import os
import sys

import numpy as np

import cntk as C
from cntk import layers as L

ARCHITECTURES = []


def architecture(build):
    ARCHITECTURES.append(build)
    return build


def _normalised(x):
    channels = x.shape[0]
    rng = np.random.RandomState(channels)
    scale, bias, mean, variance = (rng.uniform(0.5, 1.5, channels).astype(np.float32) for _ in range(4))
    stored = C.constant(mean - 1), C.constant(variance)
    learned = C.parameter(init=scale), C.parameter(init=bias - 1)
    return C.batch_normalization(x, *learned, *stored, spatial=True, running_count=C.constant(1000))


def _words(count):
    return C.sequence.input_variable(count, is_sparse=True, name="words")


@architecture
def click_model():
    terms = L.Embedding(64)(C.input_variable(100000, is_sparse=True, name="terms"))
    h = C.splice(terms, C.input_variable(40, name="counts"))
    for width in (256, 128, 64):
        h = L.Dropout(0.2)(L.Dense(width, activation=C.relu)(h))
    return L.Dense(1, activation=C.sigmoid)(h)


@architecture
def detector():
    h = C.input_variable((3, 128, 128), name="image")
    for channels in (16, 32, 64, 128, 256):
        h = C.leaky_relu(_normalised(L.Convolution2D(3, channels, pad=True, bias=False)(h)), 0.1)
        h = L.MaxPooling((2, 2), strides=2)(h)
    return L.Convolution2D(1, 30)(h)


@architecture
def mobile_net():
    h = C.relu(L.Convolution2D(3, 32, strides=2, pad=True)(C.input_variable((3, 97, 97), name="image")))
    for channels, stride in ((64, 1), (128, 2), (128, 1), (256, 2), (256, 1)):
        kernels = C.parameter((h.shape[0], 1, 3, 3), init=C.he_normal())
        h = C.convolution(kernels, h, (stride, stride), auto_padding=[False, True, True], groups=h.shape[0])
        h = C.relu(_normalised(L.Convolution2D(1, channels, bias=False)(C.relu(_normalised(h)))))
    return C.softmax(L.Dense(100)(L.GlobalAveragePooling()(h)))


@architecture
def u_net():
    h, skips = C.input_variable((1, 64, 64), name="image"), []
    for channels in (16, 32, 64):
        skips.append(L.Convolution2D(3, channels, pad=True, activation=C.relu)(h))
        h = L.MaxPooling((2, 2), strides=2)(skips[-1])
    for skip in reversed(skips):
        h = C.splice(L.ConvolutionTranspose2D(2, skip.shape[0], strides=2)(h), skip, axis=0)
        h = L.Convolution2D(3, skip.shape[0], pad=True, activation=C.relu)(h)
    return L.Convolution2D(1, 1, activation=C.sigmoid)(h)


@architecture
def text_convolution():
    h = L.Embedding(128)(_words(30000))
    windows = [L.Convolution((n,), 128, sequential=True, pad=True, activation=C.relu)(h) for n in (3, 5)]
    return L.Dense(4)(C.splice(*map(C.sequence.reduce_max, windows)))


@architecture
def self_attention():
    h = L.Embedding(128)(_words(8000))
    for _ in range(2):
        queries, keys, values = (C.sequence.unpack(L.Dense(128)(h), 0).outputs for _ in range(3))
        scores = C.times_transpose(queries[0], keys[0]) / 11.3 + (keys[1] - 1) * 1e9
        mixed = C.to_sequence_like(C.times(C.softmax(scores, axis=-1), values[0]), h)
        h = L.LayerNormalization()(h + mixed)
        h = L.LayerNormalization()(h + L.Dense(128)(L.Dense(512, activation=C.relu)(h)))
    return L.Dense(9)(h)


@architecture
def keyword_gru():
    h = C.sequence.input_variable(40, name="frames")
    for _ in range(2):
        h = L.Recurrence(L.GRU(128))(h)
    return C.softmax(L.Dense(12)(C.sequence.last(h)))


@architecture
def acoustic_bilstm():
    h = C.sequence.input_variable(80, name="frames")
    for _ in range(3):
        both = [L.Recurrence(L.LSTM(192, use_peepholes=True), go_backwards=back)(h) for back in (False, True)]
        h = L.LayerNormalization()(C.splice(*both))
    return C.log_softmax(L.Dense(500)(h))


@architecture
def sensor_rnn():
    h = L.Recurrence(L.RNNStep(64, activation=C.tanh))(C.sequence.input_variable(6, name="frames"))
    return L.Dense(3)(C.sequence.reduce_sum(h))


if __name__ == "__main__":
    C.cntk_py.set_fixed_random_seed(1)
    for build in ARCHITECTURES:
        build().save(os.path.join(sys.argv[1], build.__name__ + ".model"))
