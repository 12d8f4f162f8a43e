"""Values, gradients, and the state that evaluation reads from the graph and writes back."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cntk2onnx as C
from cntk2onnx.backend import onnx_file
from cntk2onnx.execution import cache, request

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
