"""`@Function`, its types, default options, and what layers refuse."""

import itertools
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import cntk as C
from cntk import layers as L
from cntk.layers.typing import ParameterTensor, Sequence, SequenceOver, Signature, SparseTensor, Tensor


@pytest.mark.parametrize("order", list(itertools.permutations("abc")))
def test_arguments_keep_their_order_whichever_is_used_first(order):
    @C.Function
    def digits(a, b, c):
        first, second, third = ({"a": 100 * a, "b": 10 * b, "c": c}[name] for name in order)
        return first + second + third

    assert [x.name for x in digits.signature] == ["a", "b", "c"]
    assert digits(C.constant(1), c=C.constant(3), b=C.constant(2)).eval() == 123


def test_the_body_runs_once_and_arguments_with_defaults_stay_out():
    calls = []

    @C.Function.with_signature(Tensor[2], y=float)
    def scaled(x, y, factor=3):
        calls.append(x)
        return y * x * factor, x, x

    product, same, again = scaled(np.float32([[1, 2]]), np.float32([2]))
    assert_array_equal([product, same, again], [[[6, 12]], [[1, 2]], [[1, 2]]])
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("declared", "text"),  # As real CNTK prints these types.
    [
        (Tensor[3, 4], "Tensor[3,4]"),
        (Tensor[np.float64, 3], "Tensor[np.float64,3]"),
        (ParameterTensor[3], "ParameterTensor[3]"),
        (Sequence[SparseTensor[9]], "Sequence[SparseTensor[9]]"),
        (SequenceOver[C.Axis("words")][np.float32], "SequenceOver[words][np.float32]"),
    ],
    ids=str,
)
def test_a_type_becomes_an_input(declared, text):
    function = C.Function(Signature(declared)(lambda x: C.alias(x)))
    assert function.arguments[0].is_input
    assert str(declared) == text
    assert str(function).startswith(f"NoOp(x: {text}) -> ")


def test_default_options_nest_and_end():
    with C.default_options(bias=False, init=2), C.default_options_for(L.Dense, init=3):
        dense, embedding, given_bias = L.Dense(1), L.Embedding(1), L.Dense(1, bias=True)
    x = C.input_variable(1)
    values = [[p.value.item() for p in layer(x).parameters] for layer in (dense, embedding, given_bias)]
    assert values == [[3], [2], [3, 0]]
    assert len(L.Dense(1).parameters) == 2


@settings(max_examples=10, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 5), min_size=1, max_size=3), st.booleans(), st.integers(-3, 3))
def test_a_recurrence_of_plus_is_a_running_sum(lengths, backwards, start):
    data = [np.arange(n, dtype=np.float32)[:, None] + n for n in lengths]
    sums = L.Recurrence(C.plus, backwards, start)(C.sequence.input_variable(1)).eval(data)
    step = -1 if backwards else 1
    for frames, result in zip(data, sums, strict=True):
        assert_allclose(result, start + frames[::step].cumsum(0)[::step])


def test_clones_made_before_the_shapes_are_known_start_out_equal():
    layer, x = L.Dense(3), C.input_variable(2)
    twin, other = layer.clone("clone"), L.Dense(3)
    assert_array_equal(layer(x).W.value, twin(x).W.value)
    assert not np.allclose(layer.W.value, other(x).W.value)


def test_layers_and_ops_know_their_names():
    for function in (C.relu, C.plus, C.reduce_sum, C.he_normal, L.Convolution2D):
        assert pickle.loads(pickle.dumps(function)) is function


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: L.Dense(2, input_rank=1, map_rank=1), "not both"),
        (lambda: L.Embedding(2, weights=np.eye(2)), "either a shape"),
        (lambda: L.Dropout(0.5, keep_prob=0.5), "either a dropout_rate"),
        (lambda: L.Convolution((3, 3), 2, strides=(1, 1, 1)), "strides must be one value"),
        (lambda: L.Convolution((3, 3), 2, groups=2), "cntk.convolution takes more"),
        (lambda: L.Convolution((3, 3), 2)(C.input_variable((8, 8))), "reduction_rank=0"),
        (lambda: L.LSTM((2, 2)), "are vectors"),
        (lambda: L.Recurrence(lambda h, c, x: h + c + x), "returns 1 values"),
        (lambda: L.Recurrence(L.LSTM(2), initial_state=(0, 0, 0)), "2 states"),
        (lambda: L.Recurrence(lambda h, x: h + x * C.input_variable(1)), "not its arguments"),
        (lambda: L.Recurrence(lambda h, x: L.Dense(1)(h + x)), "cannot create parameters"),
        (lambda: L.Recurrence(L.GRU(2), initial_state=C.input_variable(2)), "needs RecurrenceFrom"),
        (lambda: L.AttentionModel(2, attention_span=3), "together with an attention_axis"),
        (lambda: L.Dense(2)(), "one value for each of"),
        (lambda: C.Function(lambda x: None), "must return"),
        (lambda: Sequence[Sequence[float]], "a sequence holds tensors"),
    ],
)
def test_a_mistake_is_named(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


def test_a_layer_written_after_cntks_own_can_refuse_an_option():
    with pytest.raises(NotImplementedError, match="input_rank"):
        C.layers.blocks.UntestedBranchError("input_rank")
