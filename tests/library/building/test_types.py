"""Types are known as a graph is built, and parameters get their sizes and first values."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cntk2onnx as C

SHAPES = st.lists(st.integers(1, 3), max_size=3).map(tuple)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(SHAPES, SHAPES, st.booleans())
def test_broadcasting_is_numpys_whether_bound_early_or_late(left, right, late):
    def build():
        a, b = C.input_variable(left), C.sequence.input_variable(right)
        return (C.placeholder() / C.placeholder())(a, b) if late else a / b

    try:
        expected = np.broadcast_shapes(left, right)
    except ValueError:
        with pytest.raises(C.GraphError, match="do not match"):
            build()
    else:
        result = build()
        assert (result.shape, result.dynamic_axes) == (expected, C.Axis.default_input_variable_dynamic_axes())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: x + C.input_variable(4), r"Plus.*\(3,\) and \(4,\)"),
        (lambda x: x / C.input_variable(4), r"ElementDivide.*\(3,\) and \(4,\)"),
        (lambda x: C.times(x, C.parameter((4, 2)), name="layer"), r"Times 'layer'.*\(3,\) by \(4, 2\)"),
        (lambda x: C.placeholder(4) * x, r"ElementTimes.*\(4,\) and \(3,\)"),
        (lambda x: x + C.input_variable(3, np.float64), "float32 and float64"),
        (lambda x: C.sequence.last(x), "Sequence::Slice.*no sequence axis"),
        (lambda x: C.top_k(x, 2) + 1, "pick one of `outputs`"),
        (lambda x: C.transpose(x, (0, 0)), "not a permutation"),
        (lambda x: C.input_variable((3, 0)), "a size is positive"),
        (lambda x: C.as_block(x + C.placeholder(), [], "Open"), "not one of its bound placeholders"),
    ],
)
def test_a_fault_is_reported_where_it_is_built(build, message):
    with pytest.raises(C.GraphError, match=message):
        build(C.input_variable(3))


def test_what_is_no_number_is_no_operand():
    with pytest.raises(TypeError, match="None"):
        C.input_variable(3) + None


def test_types_follow_a_replacement_even_outside_the_edited_function():
    hole = C.placeholder()
    inner = C.relu(hole)
    outer = C.splice(inner, inner)
    assert (outer.shape, outer.dtype, outer.dynamic_axes) == ((-2,), None, C.Axis.unknown_dynamic_axes())
    inner.replace_placeholder(C.input_variable(3, np.float64))
    assert (outer.shape, outer.dtype, outer.dynamic_axes) == ((6,), np.float64, (C.Axis.default_batch_axis(),))


def test_a_guessed_shape_sizes_no_parameter():
    weight = C.parameter((C.InferredDimension, 2))
    total = C.placeholder() + C.input_variable((3, 1))
    result = total @ weight
    assert (total.shape, weight.shape) == ((3, 1), (-1, 2))
    result.replace_placeholder(C.input_variable(5))
    assert (result.shape, weight.value.shape) == ((3, 2), (5, 2))


def test_a_loop_can_splice_its_state_with_its_input():
    later, weight = C.placeholder(), C.parameter((C.InferredDimension, 3))
    state = C.splice(C.sequence.input_variable(4), C.sequence.past_value(later)) @ weight
    state.replace_placeholders({later: state})
    assert (state.shape, weight.shape) == ((3,), (7, 3))


def test_the_weights_of_a_recurrent_stack_are_sized_as_in_cntk():
    weights = C.parameter((C.InferredDimension, C.InferredDimension))
    assert C.optimized_rnnstack(C.sequence.input_variable(4), weights, 3, 1).shape == (3,)
    assert weights.shape == (36, 3)


def test_depth_is_not_limited_by_recursion():
    result = C.placeholder()
    for _ in range(sys.getrecursionlimit() + 100):
        result = -result
    assert result(C.input_variable(3)).shape == (3,)


@pytest.mark.parametrize(
    ("initializer", "shape", "deviation"),
    [
        (C.glorot_uniform(), (300, 100), (2 / 400) ** 0.5),
        (C.glorot_normal(3), (300, 100), 3 * (2 / 400) ** 0.5),
        (C.he_uniform(), (300, 100), (2 / 300) ** 0.5),
        (C.initializer_with_rank(C.he_normal(), -1, 2), (200, 10, 3, 3), (2 / 90) ** 0.5),
        (C.xavier(), (300, 100), (1 / 300) ** 0.5),
        (C.uniform(3), (300, 100), 3**0.5),
        (C.normal(2), (300, 100), 2),
        (C.truncated_normal(1), (300, 100), 0.8796),
    ],
)
def test_initializers_have_the_stated_spread(initializer, shape, deviation):
    first, second = (C.parameter(shape, initializer).value for _ in range(2))
    assert first.std() == pytest.approx(deviation, rel=0.03)
    assert not np.array_equal(first, second)


def test_scripts_find_the_builders_where_cntk_has_them():
    script = """
import sys, cntk2onnx as C
assert "numpy" not in sys.modules
from cntk.ops import convolution, relu, sequence
from cntk.ops.functions import CloneMethod, load_model
from cntk.ops.sequence import last
from cntk.logging.graph import find_by_name
assert (relu, convolution, sequence, C.ops.pooling) == (C.relu, C.convolution, C.sequence, C.pooling)
assert C.losses.squared_error is C.squared_error and C.initializer.normal is C.normal is not C.random.normal
assert last is C.sequence.last and not hasattr(C, "no_such_op")
"""
    subprocess.run([sys.executable, "-c", script], check=True)
