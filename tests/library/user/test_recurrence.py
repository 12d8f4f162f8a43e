"""A recurrence with Python code inside computes what it does with the same op built in."""

import numpy as np
import pytest

import cntk as C
from tests.user_functions import Custom, assert_sequences, each, square

RANDOM = np.random.default_rng(0)
DATA = [RANDOM.normal(size=(n, 2)).astype(np.float32) for n in (2, 5, 1, 3)]
FIRST = RANDOM.normal(size=(len(DATA), 2)).astype(np.float32)


def cell(op, x, first):
    lstm = C.layers.LSTM(2, init=C.glorot_uniform(seed=1))

    def step(h, c, frame):
        h, c = lstm(h, c, frame).outputs
        return C.softplus(op(h)), c

    return C.layers.RecurrenceFrom(step)(first, first * 2, x)


def looking_ahead(op, x, first):
    state, weight = C.placeholder(2), C.parameter(init=np.float32([0.5, -1]))
    near, far = C.sequence.future_value(state, 0.25), C.sequence.future_value(state, first, time_step=2)
    y = C.tanh(op(near * weight) + x * far)
    return y.replace_placeholders({state: y.output}) + far


@pytest.mark.parametrize("build", [cell, looking_ahead])
def test_values_and_gradients(build):
    results = []
    for op in (square, C.square):
        x, first = C.sequence.input_variable(2, needs_gradient=True), C.input_variable(2, needs_gradient=True)
        y = build(op, x, first)
        wrt = [x, first, *y.parameters]
        gradients, value = y.grad({x: DATA, first: FIRST}, wrt, y)
        results.append([value, y.eval({x: DATA, first: FIRST}), *(gradients[each] for each in wrt)])
    for ours, expected in zip(*results, strict=True):
        np.testing.assert_allclose(*(np.concatenate(x, axis=None) for x in (ours, expected)), rtol=1e-4, atol=1e-5)


def recurrence(op):
    return C.layers.Recurrence(lambda h, x: op(h) + x)(C.sequence.input_variable(2, needs_gradient=True))


def test_each_step_is_one_call_with_a_frame_of_each_running_sequence():
    calls = []

    def forward(frames):
        calls.append([len(x) for x in frames])
        return frames

    total = recurrence(lambda h: C.user_function(Custom(h, forward, lambda _, g: each(np.copy, g))))
    gradient, value = total.grad(DATA, outputs=total)
    assert calls == [[1] * n for n in (4, 3, 2, 1, 1)]
    assert_sequences(value, [x.cumsum(0) for x in DATA])
    assert_sequences(gradient, [np.ones_like(x).cumsum(0)[::-1] for x in DATA])


def test_start_flags_continue_it():
    ours, whole = recurrence(lambda h: C.tanh(square(h))), recurrence(lambda h: C.tanh(h * h)).eval([DATA[1]])
    ours.eval(([DATA[1][:2]], [True]))
    assert_sequences(ours.eval(([DATA[1][2:]], [False])), [whole[0][2:]])


def test_ops_with_state_are_refused():
    with pytest.raises(ValueError, match="cannot hold Dropout"):
        recurrence(lambda h: C.dropout(square(h), 0.5)).eval(DATA)
