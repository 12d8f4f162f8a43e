"""Each rewrite fires, and leaves values and gradients where they are with every rewrite off."""

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, special

import cntk2onnx as C
from tests.core_runs import op_types


def weight(*shape):
    return C.parameter(init=np.random.default_rng(sum(shape)).uniform(-1, 1, shape).astype(np.float32))


def frames(size=4, **options):
    return C.sequence.input_variable(size, name="x", **options)


def recurrence(step, size=3):
    state = C.placeholder(size)
    output = step(C.sequence.past_value(state))
    return output.replace_placeholders({state: output.output})


def in_loops(model, which=0):
    """The ops in the body of one of the Scans."""
    graphs, bodies = [model.graph], []
    for graph in graphs:
        for node in graph.node:
            inner = [a.g for a in node.attribute if a.type == onnx.AttributeProto.GRAPH]
            if node.op_type == "Scan":
                bodies.append([step.op_type for step in inner[0].node])
            graphs += inner
    return bodies[which]


def outside_branches(model):
    return [node.op_type for node in model.graph.node]


def count(op, where=op_types):
    return lambda model: where(model).count(op)


def attention():
    x = frames()
    keys = C.sequence.broadcast_as(C.sequence.unpack(x, 0, no_mask_output=True), x)
    return recurrence(lambda h: C.reduce_sum(C.times(keys * h, weight(4, 1)) * keys, axis=0, keepdims=False) + x, 4)


def attention_to_values():
    x = frames()
    keys, values = (C.sequence.unpack(each, 0, no_mask_output=True) for each in (x, C.times(x, weight(4, 4))))
    keys, values = (C.sequence.broadcast_as(each, x) for each in (keys, values))
    return recurrence(lambda h: C.reduce_sum(C.reduce_sum(C.sin(keys + h), 1) * values, 0, keepdims=False), 4)


def hoistable_sum():
    x = frames(3)
    return recurrence(lambda h: C.sin(C.sin(h) + x + C.exp(x) + weight(3)))


def masked_by_a_sequence_wide_flag():
    x = frames(3)
    flag = C.sequence.broadcast_as(C.sequence.first(x), x)
    return recurrence(lambda h: C.element_select(C.greater(flag, 0.5), h + x, x * h))


def gated_recurrence():
    x = frames(3)
    return recurrence(lambda h: C.sigmoid(C.times(h, weight(3, 3))) * C.tanh(h + x))


def layer_norm():
    x = frames()
    centred = x - C.reduce_mean(x)
    return centred / (C.sqrt(C.reduce_mean(centred * centred)) + 1e-5)


def kernel_rows(model):
    (convolution,) = (node for node in model.graph.node if node.op_type == "Conv")
    return onnx.helper.get_node_attr_value(convolution, "kernel_shape")[0]


def sparse_label_loss():
    labels = C.sequence.input_variable(80, is_sparse=True, name="labels")
    return C.cross_entropy_with_softmax(C.times(frames(), weight(4, 80)), labels)


# A graph, and something that the rewrite leaves less of.
RULES = {
    "restore_softmax": (lambda: C.softmax(frames((3, 4)), axis=0), count("Exp")),
    "sparse_product": (lambda: C.times(frames(9, is_sparse=True), weight(9, 3)), count("ScatterElements")),
    "hardmax_product": (lambda: C.times(C.hardmax(frames()), weight(4, 3)) * frames(3), count("Hardmax")),
    "sparse_dot": (sparse_label_loss, count("ScatterElements")),
    "log_sum_by_softmax": (sparse_label_loss, count("ReduceLogSumExp")),
    "scale_before": (lambda: C.times(frames() * weight(4) * 2, weight(4, 3)), count("Mul")),
    "scale_after": (lambda: (C.times(frames(), weight(4, 3)) + weight(3)) * weight(3), count("Mul")),
    "merge_biases": (lambda: C.times(frames(), weight(4, 3)) + weight(3) + 2, count("Add")),
    "hoist_product": (
        lambda: recurrence(lambda h: C.sin(C.times(C.splice(frames(), h), weight(7, 3)))),
        count("Concat", in_loops),
    ),
    "hoist_sum": (hoistable_sum, count("Add", in_loops)),
    "weighted_sum": (attention, count("ReduceSum", in_loops)),
    "spread_last": (masked_by_a_sequence_wide_flag, count("Owners", outside_branches)),
    "final_state": (lambda: C.sequence.last(recurrence(lambda h: C.sin(h + frames(3)))), count("SequenceInsert")),
    "leaky_relu": (lambda: C.leaky_relu(frames() - 0.5, 0.1), count("Where")),
    "param_relu": (lambda: C.param_relu(weight(4), frames() - 0.5), count("Where")),
    "layer_norm_guards": (layer_norm, count("Where")),
    "response_norm_guards": (
        lambda: C.local_response_normalization(frames((6, 2, 2)), 2, 1, 0.1, 0.75),
        count("Where"),
    ),
    "convolve_rows_apart": (
        lambda: C.convolution(weight(2, 5, 3, 2), frames((5, 6, 4)), auto_padding=[False, True, True]),
        kernel_rows,
    ),
    "transposed_rows_apart": (
        lambda: C.convolution_transpose(weight(5, 1, 4, 3), frames((5, 3, 4)), auto_padding=[False]),
        kernel_rows,
    ),
    "whole_image_product": (
        lambda: C.convolution(weight(5, 2, 3), frames((2, 3)), auto_padding=[False]),
        count("Conv"),
    ),
}
GRADIENT_RULES = {
    "sparse_sum": (sparse_label_loss, count("ConstantOfShape")),
    "log_sum_gradient": (sparse_label_loss, count("Exp")),
    "multiply_gates": (lambda: C.relu(C.times(frames(), weight(4, 3))), count("Where")),
    "sum_outer_products": (attention_to_values, count("Loop", outside_branches)),
    "leaky_relu": (lambda: C.param_relu(weight(4), frames() - 0.5), count("Where")),
    "hoist_factors": (gated_recurrence, lambda model: in_loops(model, -1).count("Mul")),
}


def results(model):
    session, rng = C.Session(model, threads=1), np.random.default_rng(0)
    feed = {}
    for entry in session.signature.inputs:
        values = [rng.uniform(0, 1, (n, *entry.shape)) for n in (3, 1, 4)]
        is_label = entry.name == "labels"
        feed[entry.name] = [np.eye(80)[v.argmax(1)] for v in values] if is_label else values
        if entry.layout == "batch":
            feed[entry.name] = np.stack([v[0] for v in values])
    return [np.concatenate([np.ravel(part) for part in value]) for value in session.run(feed).values()]


def both_ways(graph, **options):
    plain, optimized = (C.convert(graph, optimize=on, sequences="packed", **options) for on in (False, True))
    for expected, found in zip(results(plain), results(optimized), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)
    return plain, optimized


@pytest.mark.parametrize("rule", RULES)
def test_a_rule_fires_and_changes_neither_values_nor_gradients(rule):
    build, measure = RULES[rule]
    graph = build()
    plain, optimized = both_ways(graph, outputs=graph.outputs)
    assert measure(optimized) < measure(plain)
    both_ways(graph, outputs=graph.outputs, gradients=[*graph.parameters, *graph.arguments])


@pytest.mark.parametrize("rule", GRADIENT_RULES)
def test_a_rule_for_gradients_fires_and_changes_nothing(rule):
    build, measure = GRADIENT_RULES[rule]
    graph = build()
    plain, optimized = both_ways(graph, outputs=graph.outputs, gradients="all")
    assert measure(optimized) < measure(plain)


def expressions():
    unary = st.sampled_from([C.relu, C.exp, C.log, C.sqrt, C.reciprocal, C.square, C.negate, C.reduce_sum])
    binary = st.sampled_from([C.plus, C.minus, C.element_times])
    numbers = st.sampled_from([-1, 0, 1e-38, 1e-20, 0.5, 1]).map(lambda n: lambda x: C.constant(n))
    return st.recursive(
        st.just(lambda x: x) | numbers,
        lambda inner: (
            st.builds(lambda f, a: lambda x: f(a(x)), unary, inner)
            | st.builds(lambda f, a, b: lambda x: f(a(x), b(x)), binary, inner, inner)
        ),
        max_leaves=4,
    )


@given(expressions())
def test_no_guard_that_could_act_is_dropped(expression):
    x = C.input_variable(1, name="x")
    inner = expression(x) + C.relu(x) * 0
    graph, values = C.splice(C.log(inner), C.sqrt(inner), C.reciprocal(inner)), [[-200], [-1], [0], [1e-25], [1]]
    plain, fast = (C.Session(C.convert(graph, optimize=on), threads=1).run({"x": values}) for on in (False, True))
    np.testing.assert_allclose(*fast.values(), *plain.values(), rtol=1e-5, atol=1e-6)


def test_extreme_factors_are_not_merged():
    x = C.input_variable(2)
    np.testing.assert_allclose((x * 1e30 * 1e30).eval([[1e-35, 0]]), [[1e25, 0]], rtol=1e-6)


def test_a_relu_stops_the_infinite_gradient_of_a_root():
    x = C.input_variable(2, needs_gradient=True)
    np.testing.assert_array_equal(C.sqrt(C.relu(x)).grad({x: [[-1, 4]]}), [[0, 0.25]])


def test_a_tiny_probability_keeps_its_digits_where_it_matters():
    x, values = C.input_variable(3), np.float32([[-60, -20, 3]])
    np.testing.assert_allclose(C.sigmoid(x).eval(values), special.expit(values), rtol=1e-5)
    np.testing.assert_allclose(
        C.times(C.log(C.sigmoid(x)), np.eye(3)).eval(values), special.log_expit(values), rtol=1e-5
    )
    assert "Sigmoid" in op_types(C.convert(C.times(C.sigmoid(x), weight(3, 2))))


@pytest.fixture(scope="module")
def bag_of_words():
    table = weight(500, 512)
    return table.value, C.Session(C.times(C.input_variable(500, is_sparse=True, name="x"), table, name="y"), threads=1)


@given(st.lists(st.integers(0, 200), min_size=1, max_size=30) | st.lists(st.integers(0, 32), min_size=40))
def test_sparse_rows_of_any_width_equal_the_dense_product(bag_of_words, counts):
    (table, session), rng = bag_of_words, np.random.default_rng(0)
    rows = np.float32([rng.normal(size=500) * (rng.permutation(500) < n) for n in counts])
    np.testing.assert_allclose(session.run({"x": sparse.csr_matrix(rows)})["y"], rows @ table, atol=1e-4)


def test_a_nan_in_one_of_many_sparse_rows_spoils_that_row_alone(bag_of_words):
    rows = np.float32(np.arange(500) < np.arange(0, 200, 5)[:, None])
    rows[7, 33] = np.nan
    result = bag_of_words[1].run({"x": sparse.csr_matrix(rows)})["y"]
    np.testing.assert_array_equal(np.isnan(result), np.isnan(rows @ bag_of_words[0]))


def test_what_a_sequence_keeps_for_all_its_steps_is_not_fetched_in_each():
    model = C.convert(attention())
    assert not {"Gather", "Slice", "Concat"} & {*in_loops(model), *in_loops(model, -1)}


def test_the_gradient_of_attention_copies_its_values_for_no_frame():
    model = C.convert(attention_to_values(), gradients="all", sequences="packed")
    inputs = {value.name for value in model.graph.input}
    made_by = {name: node.op_type for node in model.graph.node for name in node.output} | dict.fromkeys(inputs)
    assert "Gather" not in [made_by.get(node.input[0]) for node in model.graph.node if node.op_type == "Transpose"]


def test_a_relu_passes_the_whole_gradient_of_a_tiny_value():
    x = C.input_variable(4, needs_gradient=True)
    np.testing.assert_array_equal(C.relu(x).grad({x: [[-1, 0, 2e-38, np.inf]]}), [[0, 0, 1, 1]])


def test_tokens_that_feed_a_recurrence_are_looked_up_without_a_branch():
    embedded = C.times(frames(9, is_sparse=True), weight(9, 3))
    graph = recurrence(lambda h: C.sin(h + embedded))
    assert outside_branches(both_ways(graph)[1]).count("If") == 1


def test_independent_loops_share_one_choice_of_batching():
    x = frames(3)
    both = C.splice(*(recurrence(lambda h, f=f: f(h + x)) for f in (C.sin, C.cos)))
    assert outside_branches(C.convert(both)).count("If") == 1
