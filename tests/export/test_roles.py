"""The graphs have the forms that CNTK 2.7 saves for the same Python code."""

import numpy as np
import pytest

from cntk2onnx.export.roles import find_roles
from cntk2onnx.graph.axis import AxisKind, GraphAxis
from cntk2onnx.graph.model import Kind, Tag
from tests.plain_graphs import block, combine, fed, node, stored, times


def dense(x, name=""):
    return times(x, np.ones((3, 3)), name)


def reduce(x, how="Sum", over=AxisKind.ALL_STATIC, name=""):
    return node("ReduceElements", x, name=name, reductionOpName=how, axisVec=[GraphAxis(over)])


def product(a, b):
    return node("ElementTimes", a, b)


def squares(a, b, name=""):
    difference = node("Minus", a, b)
    return reduce(product(difference, difference), name=name)


def early_cross_entropy(scores, labels):
    return node("Minus", reduce(scores, "LogSum"), node("TransposeTimes", labels, scores))


def cross_entropy(scores, labels):
    return block("CrossEntropyWithSoftmax", early_cross_entropy, scores, labels)


def squared_error(a, b):
    return block("SquaredError", squares, a, b)


def checkpoint(model, loss, *metrics):
    totals = [(loss, "aggregateLoss"), *((metric, "aggregateEvalMetric") for metric in metrics)]
    return combine(*model, *(y for x, name in totals for y in (x, reduce(x, over=AxisKind.ALL, name=name))))


x, y, mask = (fed(name, (3,)) for name in ("x", "y", "mask"))
one = stored(1)
hidden = dense(x)
z = dense(hidden)
RECOGNISED = {
    "block": cross_entropy(z, y),
    "early cross entropy": early_cross_entropy(z, y),
    "early error": node("Minus", one, node("TransposeTimes", y, node("Hardmax", z))),
    "squares": squares(z, y),
    "absolute": reduce(node("Abs", node("Minus", y, z))),
    "log likelihood": node("Negate", reduce(product(y, node("Log", node("Minus", one, z))))),
    "accuracy": node("Equal", reduce(z, "Argmax"), reduce(y, "Argmax")),
    "class weights": product(cross_entropy(z, y), reduce(product(stored([1, 2, 3]), y))),
    "scaled labels": squared_error(z, product(y, stored([1, 2, 3]))),
    "regularised": node("Plus", cross_entropy(z, y), reduce(stored([1, 2], Kind.PARAMETER))),
}
hinge = reduce(node("ReLU", node("Minus", one, product(z, y))))


@pytest.mark.parametrize("loss", RECOGNISED.values(), ids=RECOGNISED)
def test_a_loss_beside_the_prediction_is_dropped(loss):
    roles = find_roles(combine(loss, z))
    assert (roles.predictions, roles.criteria, roles.labels) == ([z], [loss], [y])


@pytest.mark.parametrize("model", [[z], []], ids=["with the model", "without"])
@pytest.mark.parametrize("loss", [*RECOGNISED.values(), hinge], ids=[*RECOGNISED, "hinge"])
def test_any_loss_of_a_checkpoint_is_dropped(model, loss):
    roles = find_roles(checkpoint(model, loss))
    assert (roles.predictions, roles.labels) == ([z], [y])


def test_a_checkpoint_whose_loss_sums_the_batch_has_no_totals():
    assert find_roles(combine(z, reduce(hinge, "Mean", AxisKind.ALL), hinge)).predictions == [z]


def test_a_loss_alone_is_known_by_its_name():
    assert find_roles(combine(squares(z, y, "training_loss"))).predictions == [z]


def test_labels_that_feed_a_decoder_stay_an_input():
    decoded = dense(node("Plus", hidden, dense(node("PastValue", y, one))))
    roles = find_roles(checkpoint([], cross_entropy(decoded, y)))
    assert (roles.predictions, roles.labels) == ([decoded], [])


def test_autoencoder():
    penalty = reduce(node("Exp", hidden))
    roles = find_roles(checkpoint([], node("Plus", squared_error(z, x), penalty)))
    assert (roles.predictions, roles.labels) == ([z], [])


def test_every_head_is_found_but_not_the_softmax_of_one():
    second = dense(z)
    loss = node("Plus", cross_entropy(z, y), squared_error(second, mask))
    roles = find_roles(checkpoint([], loss, block("ClassificationError", squares, node("Softmax", z), y)))
    assert set(roles.predictions) == {z, second}


def test_a_loss_that_nothing_can_be_told_from_is_kept():
    loss = node("Log", z)
    assert find_roles(checkpoint([], loss)).predictions == [loss]


PREDICTIONS = {
    "siamese distance": [squared_error(z, dense(y))],
    "distance as a feature": [dense(squared_error(z, y))],
    "value of an action": [z, reduce(product(z, y))],
    "masked": [z, product(z, mask)],
    "anomaly score": [z, squares(z, x)],
    "named distance": [z, squares(z, y, "distance")],
    "sentence score": [reduce(product(y, node("LogSoftmax", z)))],
    "named like a loss": [hidden, dense(hidden, "loss")],
    "mean of the batch": [reduce(z, "Mean", AxisKind.ALL), z],
    "no model at all": [cross_entropy(x, y)],
}


@pytest.mark.parametrize("outputs", PREDICTIONS.values(), ids=PREDICTIONS)
def test_what_may_be_a_prediction_is_kept(outputs):
    roles = find_roles(combine(*outputs))
    assert (roles.predictions, roles.criteria, roles.labels) == (outputs, [], [])


def test_an_input_that_the_loss_shares_with_a_prediction_is_no_label():
    forecast = node("Plus", z, mask)
    roles = find_roles(checkpoint([forecast], product(squared_error(z, node("Minus", y, mask)), mask)))
    assert (roles.predictions, roles.labels) == ([forecast], [y])


def test_legacy_tags_decide():
    custom, also_output = node("Exp", product(z, y)), node("Sigmoid", z)
    custom.tags, also_output.tags = frozenset({Tag.CRITERION}), frozenset({Tag.EVALUATION, Tag.OUTPUT})
    assert find_roles(combine(custom, also_output)).predictions == [also_output]
    assert find_roles(combine(custom)).predictions == [z]


def test_thousands_of_stacked_heads():
    heads = [z]
    for _ in range(3000):
        heads.append(dense(heads[-1]))
    assert find_roles(combine(*(cross_entropy(head, y) for head in heads))).predictions == heads
