from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cntk2onnx as C
from tests.user_functions import SEQUENCES, Custom, SumAndProduct, assert_sequences, each, like, square

BATCH = SEQUENCES[0]


def sequence(name="x"):
    return C.sequence.input_variable(2, needs_gradient=True, name=name)


def running_sum(x):
    before = C.placeholder(2)
    total = x + C.sequence.past_value(before)
    return total.replace_placeholders({before: total.output})


@settings(max_examples=2)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=3))
def test_between_recurrences_it_equals_the_op(lengths):
    data = [np.random.default_rng(i).normal(size=(n, 2)).astype(np.float32) for i, n in enumerate(lengths)]
    x = sequence()
    ours, op = (running_sum(f(C.tanh(running_sum(f(x))))) for f in (square, C.square))
    for result, expected in zip(ours.grad(data, outputs=ours), op.grad(data, outputs=op), strict=True):
        assert_sequences(result, expected)


@pytest.mark.parametrize("used", [0, 1])
def test_either_of_two_outputs_can_be_used_alone(used):
    a, b = sequence("a"), sequence("b")
    function = SumAndProduct(a, b)
    y = C.user_function(function).outputs[used] * 3
    others = [s + 1 for s in SEQUENCES]
    gradient, value = y.grad({a: SEQUENCES, b: others}, wrt=[a], outputs=y)
    assert_sequences(value, [3 * s * t if used else 3 * (s + t) for s, t in zip(SEQUENCES, others, strict=True)])
    assert_sequences(gradient, [3 * t if used else np.full_like(t, 3) for t in others])
    assert function.asked == [{a}]


def test_an_input_used_twice_has_one_gradient_from_one_call():
    x = sequence()
    function = SumAndProduct(x, x)
    total, product = C.user_function(function).outputs
    assert_sequences((product - total).grad(SEQUENCES), [2 * s - 2 for s in SEQUENCES])
    assert function.asked == [{x}]


def test_an_output_brings_a_new_axis():
    def declare(x):
        return C.output_variable(2, x.dtype, [x.dynamic_axes[0], C.Axis.new_unique_dynamic_axis("doubled")])

    twice = Custom(
        sequence(), lambda x: [s.repeat(2, 0) for s in x], lambda _, g: [s[::2] + s[1::2] for s in g], declare
    )
    y = running_sum(C.user_function(twice))
    assert_sequences(y.eval(SEQUENCES), [s.repeat(2, 0).cumsum(0) for s in SEQUENCES])
    assert_sequences(y.grad(SEQUENCES), [np.float32([[11, 11], [7, 7], [3, 3]]), np.float32([[3, 3]])])


def test_outputs_drop_axes_or_have_free_sizes():
    lengths = Custom(sequence(), lambda x: [len(s) for s in x], None, lambda x: like(C.input_variable(())))
    assert (C.user_function(lengths) * 2).eval(SEQUENCES).tolist() == [6, 2]
    large = Custom(
        C.input_variable(2), lambda x: x[x > 3], None, lambda x: C.output_variable(C.FreeDimension, x.dtype, [])
    )
    assert C.reduce_mean(C.user_function(large)).eval(BATCH) == 5


def test_clones_and_blocks_keep_the_code():
    inner = C.placeholder()
    template = square(inner)
    assert template(C.input_variable(1, np.float64)).eval(np.array([[3.0]])).tolist() == [[9]]
    block = C.as_block(template, [(inner, sequence())], "Squared")
    assert block.shape == (2,)
    assert_sequences(block.clone("share").grad(SEQUENCES), [2 * s for s in SEQUENCES])


def test_code_that_writes_into_its_argument_disturbs_nothing():
    x = C.input_variable(2) + 1
    y = C.user_function(Custom(x, lambda x: np.negative(x, out=x))) + x
    assert not y.eval(BATCH).any()


def test_a_trainer_learns_through_it():
    x, w = C.input_variable(2), C.parameter(2, 1)
    trainer = C.Trainer(None, C.reduce_sum(square(square(w) * x)), C.sgd([w], 0.01))
    expected = np.ones(2)
    for _ in range(3):
        trainer.train_minibatch(BATCH)
        expected -= 0.01 * 4 * expected**3 * (BATCH**2).mean(0)
    np.testing.assert_allclose(w.value, expected, rtol=1e-5)


def test_a_session_runs_it_from_many_threads():
    session = C.Session(C.plus(square(C.input_variable(2, name="x") + 1), 1, name="y"))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda i: session.run({"x": BATCH * i})["y"], range(8)))
    np.testing.assert_equal(results, [(BATCH * i + 1) ** 2 + 1 for i in range(8)])


def test_an_exception_reaches_the_caller():
    def fail(*_):
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        C.user_function(Custom(sequence(), fail)).eval(SEQUENCES)
    w = C.parameter(2, 1)
    trainer = C.Trainer(None, C.user_function(Custom(w * C.input_variable(2), lambda x: x, fail)), C.sgd([w], 1))
    with pytest.raises(KeyError, match="mine"):
        trainer.train_minibatch(BATCH)
    assert w.value.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda x: each(np.complex64, x), "complex64 values, but the declared type is float32"),
        (lambda x: [s[:, :1] for s in x], r"shape \(3, 1\), but the declared shape is \(time, 2\)"),
        (lambda x: x[::-1], r"lengths \[1 3\], but those on its declared axis have \[3 1\]"),
        (lambda x: x[:1], "a batch of 1, but it was given a batch of 2"),
        (lambda x: [s[:0] for s in x], "an empty sequence"),
        (lambda x: 1.0, "no sequences"),
        (lambda x: None, "nothing"),
    ],
)
def test_results_must_be_as_declared(forward, cause):
    with pytest.raises(C.GraphError, match=f"Custom .'custom'. returned, for its output '0', .*{cause}"):
        C.user_function(Custom(sequence(), forward)).eval(SEQUENCES)


@pytest.mark.parametrize(
    "loosely", [np.float64, np.int64, lambda x: x[0], lambda x: x[:, None]], ids=["double", "int", "lone", "wrapped"]
)
def test_results_and_gradients_are_read_like_inputs(loosely):
    """Real CNTK accepts each of these, and its Faster R-CNN example returns a lone sample."""
    x, data = C.input_variable((1, 2), needs_gradient=True), np.float32([[[1, 2]]])
    tripled = C.user_function(Custom(x, lambda x: loosely(3 * x), lambda _, g: loosely(3 * g)))
    np.testing.assert_array_equal(tripled.eval(data), 3 * data, strict=True)
    np.testing.assert_array_equal(tripled.grad(data), np.full_like(data, 3), strict=True)


def test_a_lone_sequence_and_frames_of_one_number_may_lack_an_axis():
    assert_sequences(C.user_function(Custom(sequence(), lambda x: x[0])).eval(SEQUENCES[:1]), SEQUENCES[:1])
    firsts = C.user_function(Custom(sequence()[0], lambda x: each(np.ravel, x)))
    assert_sequences(firsts.eval(SEQUENCES), [frames[:, :1] for frames in SEQUENCES])


def test_a_static_result_may_come_as_a_batch_of_one_and_an_instance_has_its_shape():
    function = Custom(C.constant([1, 2]), lambda x: x[None])
    assert function.shape == (2,)
    assert C.user_function(function).eval().tolist() == [1, 2]


def test_gradients_must_exist_and_fit():
    with pytest.raises(C.UnsupportedError, match="does not define backward"):
        C.user_function(Custom(sequence(), list)).grad(SEQUENCES)
    with pytest.raises(C.GraphError, match=r"gradient of its input 0, sequences of lengths \[1 3\]"):
        C.user_function(Custom(sequence(), list, lambda _, g: g[::-1])).grad(SEQUENCES)


def test_with_several_outputs_forward_must_take_them():
    class Two(Custom):
        def infer_outputs(self):
            return [like(self.inputs[0]), like(self.inputs[0])]

    with pytest.raises(RuntimeError, match="several outputs, so its forward must take"):
        C.user_function(Two(sequence(), list)).eval(SEQUENCES)
