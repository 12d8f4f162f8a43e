"""Recurrent cells, written once for numpy and for core nodes."""

from types import SimpleNamespace

import numpy as np
from scipy.special import expit

from cntk2onnx import core

SIZE = 3
RNG = np.random.default_rng(2)
MATRICES, VECTORS = RNG.uniform(-0.7, 0.7, (8, SIZE, SIZE)), RNG.uniform(-1, 1, (8, SIZE))
NUMPY = SimpleNamespace(
    sigmoid=expit,
    tanh=np.tanh,
    relu=lambda x: np.maximum(x, 0),
    matmul=np.matmul,
    concat=np.concatenate,
    split=lambda x, axis, parts: np.split(x, parts, axis),
)


def gate(m, w, v, i, x, h):
    return m.matmul(x, w[i]) + m.matmul(h, w[i + 4]) + v[i]


def lstm(m, w, v, x, h, c):
    i, f, o, g = (gate(m, w, v, k, x, h) for k in range(4))
    c = m.sigmoid(f) * c + m.tanh(g) * m.sigmoid(i)
    return m.sigmoid(o) * m.tanh(c), c


def lstm_on_one_matrix(m, w, v, x, h, c):
    whole = m.concat([m.concat(w[:4], 1), m.concat(w[4:], 1)], 0)
    g, i, o, f = m.split(m.matmul(m.concat([x, 1.5 * h], 1), whole), 1, 4)
    c = m.sigmoid(i) * m.relu(g) + c * m.sigmoid(f + 1)
    return m.tanh(c) * m.sigmoid(o), c


def lstm_with_peepholes(m, w, v, x, h, c):
    i, f, o, g = (gate(m, w, v, k, x, h) for k in range(4))
    c = m.sigmoid(f + v[4] * c) * c + m.sigmoid(i + v[5] * (0.9 * c)) * m.tanh(g)
    return m.sigmoid(o + c * v[6]) * m.tanh(c), c


def lstm_with_coupled_gates(m, w, v, x, h, c):
    f = m.sigmoid(gate(m, w, v, 0, x, h))
    c = f * c + (1 - f) * m.tanh(gate(m, w, v, 1, x, h))
    return m.sigmoid(gate(m, w, v, 2, x, h)) * m.tanh(c), c


def lstm_peeping_at_the_old_cell(m, w, v, x, h, c):
    i, f, o, g = (gate(m, w, v, k, x, h) for k in range(4))
    new = m.sigmoid(f) * c + m.sigmoid(i) * m.tanh(g)
    return m.sigmoid(o + c * v[6]) * m.tanh(new), new


def lstm_with_projection(m, w, v, x, h, c):
    h, c = lstm(m, w, v, x, h, c)
    return m.matmul(h, w[0]), c


def gru(m, w, v, x, h):
    z, r = (m.sigmoid(gate(m, w, v, k, x, h)) for k in range(2))
    return ((1 - z) * m.tanh(gate(m, w, v, 2, x, h * r)) + z * h,)


def gru_resetting_last(m, w, v, x, h):
    z, r = (m.sigmoid(gate(m, w, v, k, x, h)) for k in range(2))
    return (h + z * (m.tanh(m.matmul(x, w[2]) + r * (m.matmul(h, w[6]) + v[2])) - h),)


def gru_that_leaks(m, w, v, x, h):
    return (0.9 * gru(m, w, v, x, h)[0],)


def rnn(m, w, v, x, h):
    return (m.relu(gate(m, w, v, 0, x, h)),)


def running_sum(m, w, v, x, h):
    return (h + x,)


CELLS = {
    lstm: "LSTM",
    lstm_on_one_matrix: "LSTM",
    lstm_with_peepholes: "LSTM",
    lstm_with_coupled_gates: "LSTM",
    lstm_peeping_at_the_old_cell: None,
    lstm_with_projection: None,
    gru: "GRU",
    gru_resetting_last: "GRU",
    gru_that_leaks: None,
    rnn: "RNN",
    running_sum: None,
}


def build(cell, reverse, dtype, matrices=None):
    """The leaves (frames, lengths, a value for each sequence) and the loop, whose initial states that value is."""
    batch, frames = core.symbol("batch"), core.symbol("frames")
    leaves = [
        core.leaf("x", dtype, (frames, SIZE)),
        core.leaf("n", np.int64, [batch]),
        core.leaf("s", dtype, (batch, SIZE)),
    ]
    x, lengths, start = leaves
    w = (
        [core.constant(a, dtype) for a in MATRICES]
        if matrices is None
        else [core.squeeze(a, 0) for a in core.split(matrices, 0, 8)]
    )
    carries = [core.carry(np.dtype(dtype), x.shape) for _ in range(cell.__code__.co_argcount - 4)]
    updates = cell(
        core, w, [core.constant(a, dtype) for a in VECTORS], x + core.spread(start, lengths, frames), *carries
    )
    return leaves, core.Loop.close(lengths, carries, [start] * len(carries), updates, reverse=reverse)


def stepwise(cell, reverse, x, lengths, start):
    values, finals = np.zeros_like(x), []
    for end, length, first in zip(np.cumsum(lengths), lengths, start[:, None], strict=True):
        states = [first] * (cell.__code__.co_argcount - 4)
        for row in range(end - length, end)[:: -1 if reverse else 1]:
            states = cell(NUMPY, MATRICES, VECTORS, x[row] + first, *states)
            values[row] = states[0]
        finals.append(np.concatenate(states))
    return [values, *np.reshape(finals, (len(lengths), cell.__code__.co_argcount - 4, SIZE)).swapaxes(0, 1)]


def data(lengths, dtype):
    rng = np.random.default_rng(3)
    return (
        rng.normal(size=(sum(lengths), SIZE)).astype(dtype),
        np.int64(lengths),
        rng.normal(size=(len(lengths), SIZE)).astype(dtype),
    )
