"""A normalization keeps its digits however large the mean is, whichever layer comes before or after it."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cntk2onnx as C
from tests.core_runs import op_types

CHANNELS = 8
EYE = np.eye(CHANNELS, dtype=np.float32)
GAIN, BIAS, EPSILON = np.float32(1.3), np.float32(0.1), 1e-5


def batch_norm(x, mean):
    statistics = C.constant(mean.ravel()), C.constant(1, CHANNELS)
    gain, bias = C.parameter(CHANNELS, GAIN), C.parameter(CHANNELS, BIAS)
    return C.batch_normalization(x, gain, bias, *statistics, len(x.shape) > 1, running_count=C.constant(1e4))


FACTOR = np.float32(GAIN / np.sqrt(1 + EPSILON))
FORMS = {
    "batch norm": batch_norm,
    "per dim": lambda x, mean: C.per_dim_mean_variance_normalize(x, mean, np.full_like(mean, FACTOR)) + BIAS,
    "negated mean": lambda x, mean: (x + C.constant(-mean)) * np.full_like(mean, FACTOR) + np.full_like(mean, BIAS),
    "bias, then batch norm": lambda x, mean: batch_norm(x + C.constant(-mean), 0 * mean),
}


def dense(x):
    return C.times(x, C.parameter(init=EYE))


def convolution(x):
    return C.convolution(C.parameter(init=EYE[:, :, None, None]), x, auto_padding=[False])


def recurrent(x):
    state = C.placeholder(CHANNELS)
    y = C.tanh(x + C.times(C.sequence.past_value(state), C.parameter(init=0 * EYE)))
    return y.replace_placeholders({state: y.output})


# Each layer is the identity, so that it adds no rounding of its own.
PLACES = {
    "alone": ((), lambda x: x, lambda x: x),
    "between dense layers": ((), dense, dense),
    "on an image": ((2, 2), lambda x: x, convolution),
    "between convolutions": ((2, 2), convolution, convolution),
    "before a recurrence": ((), dense, recurrent),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=3)
@given(st.sampled_from([101325, 2017, -3e5, 500, 20]), st.booleans())
def test_the_mean_cancels_before_anything_is_rounded(form, place, centre, optimize):
    image, before, after = PLACES[place]
    rng = np.random.default_rng(0)
    mean = np.float32(centre + rng.normal(size=(CHANNELS,) + (1,) * len(image)))
    data = np.float32(mean + rng.normal(size=(3, CHANNELS, *image)))
    x = C.sequence.input_variable(data.shape[1:], name="x")
    model = C.convert(after(FORMS[form](before(x), mean)), optimize=optimize, keep_sequence_axis=True)
    ((found,),) = C.Session(model).run({"x": [data]}).values()
    wanted = (data.astype("d") - mean) * FACTOR + BIAS
    np.testing.assert_allclose(found, np.tanh(wanted) if after is recurrent else wanted, atol=1e-5)


@pytest.mark.parametrize("form", ["layer", "mean and variance", "batch"])
def test_statistics_of_the_data_itself_keep_their_digits(form):
    data = np.float32(2048 + np.random.default_rng(0).integers(-4, 5, (16, 1, 4, 4)) / 4)
    x, axes = C.input_variable((1, 4, 4), name="x"), (0, 2, 3) if form == "batch" else (1, 2, 3)
    centred = x - C.reduce_mean(x)
    y = {
        "layer": centred / C.sqrt(C.reduce_mean(centred * centred) + 1e-12) * C.parameter(4, 1) + C.parameter(4, 0),
        "mean and variance": C.mean_variance_normalization(x, 0),
        "batch": C.batch_normalization(
            x, C.parameter(1, 1), C.parameter(1, 0), [0], [0], True, epsilon=1e-12, running_count=0
        ),
    }[form]
    (found,) = C.Session(C.convert(y, training=form == "batch")).run({"x": data}).values()
    wide = data.astype("d")
    np.testing.assert_allclose(
        found, (wide - wide.mean(axes, keepdims=True)) / wide.std(axes, keepdims=True), atol=1e-5
    )


def test_an_ordinary_mean_is_still_folded():
    mean = np.linspace(-3, 3, CHANNELS, dtype=np.float32)
    assert len(op_types(C.convert(batch_norm(dense(C.input_variable(CHANNELS)), mean)))) <= 2
    image = C.input_variable((CHANNELS, 2, 2))
    assert not {"Sub", "LeakyRelu"} & set(op_types(C.convert(batch_norm(convolution(image), mean))))
