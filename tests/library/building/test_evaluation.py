"""Values, gradients, and the state that evaluation reads from the graph and writes back."""

import gc
import json

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import cntk2onnx as C
from cntk2onnx.backend import onnx_file
from cntk2onnx.execution import cache, request
from cntk2onnx.execution import settings as process

ONES = np.ones((1, 200), np.float32)


@pytest.fixture
def conversions(monkeypatch):
    cache.clear()
    made, export = [], request.export
    monkeypatch.setattr(request, "export", lambda *args, **kwargs: made.append(1) or export(*args, **kwargs))
    return made


def test_changing_a_value_converts_only_once_more(conversions):
    scale = C.parameter(1, 2)
    result = C.input_variable(1) * C.square(scale)
    assert [result.eval([[3]]).item() for _ in range(2)] == [12, 12]
    assert len(conversions) == 1
    for value in (3, 4, 5):
        scale.value = np.array([value])
        assert result.eval([[1]]) == value**2
    assert len(conversions) == 2


def test_a_value_is_copied_both_ways_and_keeps_its_shape():
    given = np.ones(2, np.float32)
    parameter = C.parameter(init=given)
    given[0] = parameter.value[1] = 7
    assert_array_equal(parameter.value, [1, 1])
    with pytest.raises(C.GraphError, match=r"\(2,\), and the new value has \(3,\)"):
        parameter.value = np.ones(3)


def test_assignments_reach_the_parameter_and_other_functions():
    count = C.parameter((), 1)
    step, reader = C.assign(count, count * 2), count + 0
    assert [reader.eval(), step.eval(), step.eval(), reader.eval(), count.value] == [1, 2, 4, 4, 4]


def test_random_state_advances_and_is_saved(tmp_path):
    noise = C.random.normal(5, seed=3)
    first = noise.eval()
    noise.save(tmp_path / "model")
    second = noise.eval()
    assert not np.array_equal(first, second)
    assert_array_equal(C.load_model(tmp_path / "model").eval(), second)
    noise.set_attribute("rngSeed", 3)
    assert_array_equal(noise.eval(), first)


def test_backward_repeats_the_masks_and_values_of_its_forward_pass():
    x, scale = C.input_variable(200, needs_gradient=True), C.parameter((), 3)
    both = C.combine(C.dropout(x, 0.5) * scale, C.dropout(x, 0.5))
    a, b = both.outputs
    state, values = both.forward(ONES, keep_for_backward=both.outputs)
    assert set(values[a].ravel()) == {0, 6}
    both.forward(ONES, keep_for_backward=both.outputs)
    scale.value = np.array(5)
    assert_allclose(both.backward(state, {a: ONES, b: 2 * ONES}, {x})[x], values[a] + 2 * values[b])
    assert_allclose(both.eval(ONES)[a], 5 * ONES)


def test_the_dropout_rate_can_change():
    dropped = C.dropout(C.input_variable(200), 0.5)
    assert dropped.forward(ONES, keep_for_backward=dropped)[1][dropped].max() == 2
    dropped.set_attribute("dropoutRate", 0.75)
    assert dropped.forward(ONES, keep_for_backward=dropped)[1][dropped].max() == 4


def test_grad_defaults_to_the_inputs_that_need_one():
    x = C.sequence.input_variable(1, needs_gradient=True)
    result = C.square(x) * C.input_variable(1, name="factor")
    at = {x: [np.float32([[1], [2]]), np.float32([[3]])], "factor": [[1], [10]]}
    gradient, value = result.grad(at, outputs=[result])
    assert [each.tolist() for each in gradient] == [[[2], [4]], [[60]]]
    assert [each.tolist() for each in value] == [[[1], [4]], [[90]]]


def test_calling_on_data_evaluates():
    a, b = C.input_variable(1, name="a"), C.input_variable(1, name="b")
    assert C.combine(a - b, a * b)([[5]], b=[[2]]) == (3, 10)


def test_one_hot_can_skip_and_refuses_other_strangers():
    assert_array_equal(C.Value.one_hot([[1, C.Value.ONE_HOT_SKIP]], 2).asarray(), [[[0, 1], [0, 0]]])
    with pytest.raises(C.Error, match="from 0 to 1, not 2"):
        C.Value.one_hot([[2]], 2)


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda x: C.relu(x).eval(), "no value was given for the input 'x'"),
        (lambda x: C.relu(x).eval({"y": 1}), "the arguments are 'x'"),
        (lambda x: (x + C.placeholder(name="p")).eval({x: [[1]]}), "'p' is not bound"),
        (lambda x: C.relu(x).eval(({x: [[1]]}, [False])), "has no sequence axis"),
        (lambda x: C.relu(x).grad([[1]]), "name the variables in wrt"),
        (lambda x: C.relu(C.parameter(-1, name="w")).eval(), "'w' has no value yet"),
    ],
)
def test_a_request_that_cannot_run_says_why(run, message):
    with pytest.raises(C.Error, match=message):
        run(C.input_variable(1, name="x"))


def test_a_graph_too_large_to_serialize_is_evaluated(monkeypatch):
    def serialize(model, real=onnx.ModelProto.SerializeToString):
        assert model.ByteSize() < 20_000, "this stands for protobuf's limit"
        return real(model)

    monkeypatch.setattr(onnx_file, "MAX_INLINE_BYTES", 20_000)
    monkeypatch.setattr(onnx.ModelProto, "SerializeToString", serialize)
    weights = np.arange(200 * 50, dtype=np.float32).reshape(200, 50)
    result = C.times(C.input_variable(200, name="x"), C.constant(weights), name="y")
    assert_array_equal(result.eval(ONES), ONES @ weights)
    assert_array_equal(C.Session(result).run({"x": ONES})["y"], ONES @ weights)


def test_arguments_follow_a_placeholder_that_was_bound_through_another_function():
    open_end = C.placeholder(name="x")
    inner = C.negate(open_end)
    outer = C.square(inner)
    with pytest.raises(C.GraphError, match="not bound"):
        outer.eval({"x": [[3]]})
    inner.replace_placeholder(C.input_variable(1, name="x"))
    assert outer.eval({"x": [[3]]}) == 9


def test_graphs_of_one_structure_share_a_conversion(conversions):
    x = C.input_variable(200)
    z = C.times(x, C.parameter((200, 30), 1))
    assert all(C.negate(z).eval(ONES)[0, 0] == -200 for _ in range(3))
    assert len(conversions) == 1
    for value in range(10):
        z.parameters[0].value = np.full((200, 30), value)
        assert (z.clone("freeze") + value).eval(ONES)[0, 0] == 201 * value
    assert len(conversions) <= 5


def test_graphs_that_differ_do_not(conversions):
    x, data = C.input_variable(3), np.float32([[1, 2, 4]])
    y = x * 2
    results = [f.eval(data).tolist() for f in (x[0], x[1], y - x, x - y, C.minus(y, y))]
    assert results == [[[1]], [[2]], [[1, 2, 4]], [[-1, -2, -4]], [[0, 0, 0]]]
    for size in range(1, 2 + cache.MAX_STRUCTURES):
        C.relu(C.parameter(size)).eval()
    assert len(cache._recent) == cache.MAX_STRUCTURES


def test_a_shared_conversion_draws_with_each_graphs_own_seed():
    first, second, third = (C.random.uniform(4, seed=seed).eval() for seed in (1, 2, 1))
    assert_array_equal(first, third)
    assert not np.array_equal(first, second)


def test_a_dropped_model_leaves_no_session(conversions):
    C.times(C.input_variable(200), C.parameter((200, 30), 1)).eval(ONES)
    gc.collect()
    assert [latest.compiled for latest in cache._recent.values()] == [None]


def test_an_expression_of_constants_needs_no_conversion(conversions):
    expression = C.exp(C.constant([0, 1])) * 2
    expression.eval()[0] = 7
    assert_allclose(expression.eval(), [2, 2 * np.e])
    assert not conversions


def test_backward_does_not_call_a_user_function_again():
    calls = []

    class Doubling(C.UserFunction):
        def infer_outputs(self):
            return [C.output_variable((1,), np.float32, self.inputs[0].dynamic_axes)]

        def forward(self, argument, device=None, outputs_to_retain=None):
            calls.append(argument)
            return None, 2 * argument

        def backward(self, state, root_gradients):
            return 2 * root_gradients

    x, w = C.input_variable(1, needs_gradient=True), C.parameter(1, 3)
    z = C.square(C.user_function(Doubling([x * w])))
    state, values = z.forward([[1]], keep_for_backward=[z])
    values[z][...] = 0
    assert [z.backward(state, np.float32([[1]]), [each])[each].item() for each in (x, w)] == [72, 24]
    assert len(calls) == 1


def test_assign_waits_for_the_backward_pass():
    w = C.parameter((), 1)
    step = C.assign(w, w + 1)
    state, values = step.forward({}, keep_for_backward=[step])
    assert w.value == 1
    step.backward(state, values, [w])
    assert w.value == 2


def test_what_cntk_keeps_sparse_comes_as_a_sparse_matrix():
    rows = C.one_hot(C.sequence.input_variable(()), 3, sparse_output=True).eval([np.float32([2, 0])])
    assert rows[0].indices.tolist() == [2, 0]


@settings(max_examples=8)
@given(st.lists(st.tuples(*[st.tuples(st.integers(1, 3), st.booleans())] * 2), min_size=1, max_size=4), st.booleans())
def test_start_flags_continue_sequences(calls, first_has_flags):
    x = C.sequence.input_variable(1)
    sums = C.layers.Recurrence(C.plus)(C.sequence.past_value(x, time_step=2))
    whole = [np.float32([[1], [2]]), np.float32([[3]])]
    buffers = [each.copy() for each in whole]
    sums.eval((buffers, [True, True]) if first_has_flags else buffers)
    buffers[0][...] = 0
    for number, call in enumerate(calls):
        chunks, starts = [np.full((n, 1), number + n, np.float32) for n, _ in call], [start for _, start in call]
        whole = [new if start else np.vstack([old, new]) for old, new, start in zip(whole, chunks, starts, strict=True)]
        for result, frames in zip(sums.eval((chunks, starts)), whole, strict=True):
            assert_array_equal(result.ravel(), np.r_[0, 0, frames.cumsum()][len(frames) - len(result) : len(frames)])


@pytest.mark.parametrize(("op", "cause"), [(C.sequence.past_value, "no sequence 0"), (C.sequence.reduce_sum, "whole")])
def test_a_sequence_that_cannot_go_on_is_refused(op, cause):
    with pytest.raises(C.GraphError, match=cause):
        op(C.sequence.input_variable(1)).eval(([np.float32([[1]])], [False]))


def test_the_profiler_records_only_while_it_is_enabled(tmp_path):
    z = C.tanh(C.input_variable(200))
    process.start_profiler(tmp_path)
    for enabled in (False, True, True, False):
        process.enable_profiler(enabled)
        z.eval(ONES)
    (trace,) = process.stop_profiler()
    assert [event["name"] for event in json.loads(trace.read_text())].count("model_run") == 2


@pytest.mark.parametrize("roots", [1, 2])  # With two, the backward pass repeats the forward one.
@pytest.mark.parametrize("sequence", [False, True])
def test_backward_is_for_the_data_of_its_forward_pass_when_the_array_is_filled_again(roots, sequence):
    x = (C.sequence if sequence else C).input_variable(2, needs_gradient=True)
    f, data = C.combine([x * x * x, x * x]), np.float32([[1, 2]])
    given, ones = ([data], [np.ones_like(data)]) if sequence else (data, np.ones_like(data))
    state, _ = f.forward({x: given}, f.outputs, f.outputs[:roots])
    data *= 10
    assert np.ravel(f.backward(state, {f.outputs[0]: ones}, [x])[x]).tolist() == [3, 12]


def test_checked_mode_refuses_nan_and_keeps_the_parameters(request):
    request.addfinalizer(lambda: C.debugging.set_checked_mode(False))
    x, w = C.input_variable(1), C.parameter(1, 2)
    product, good, bad = x * w, np.float32([[1]]), np.float32([[np.nan]])
    trainer = C.Trainer(None, (product, product), C.sgd([w], 0.5))
    assert np.isnan(product.eval(bad)).all()
    C.debugging.set_checked_mode(True)
    for call in (product.eval, trainer.train_minibatch, trainer.test_minibatch):
        with pytest.raises(ValueError, match="checked mode found a NaN"):
            call({x: bad})
    with pytest.raises(ValueError, match="checked mode found a NaN"):
        product.forward({x: bad}, keep_for_backward=[product])
    trainer.train_minibatch({x: good})
    assert w.value.tolist() == [1.5]
