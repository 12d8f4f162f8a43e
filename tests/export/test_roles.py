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


def squared_error(a, b, name=""):
    return block("SquaredError", squares, a, b, name=name)


def checkpoint(model, loss, *metrics):
    totals = [(loss, "aggregateLoss"), *((metric, "aggregateEvalMetric") for metric in metrics)]
    return combine(*model, *(y for x, name in totals for y in (x, reduce(x, over=AxisKind.ALL, name=name))))


x, y, mask, template = (fed(name, (3,)) for name in ("x", "y", "mask", "template"))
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


def test_a_loss_beside_the_prediction_needs_no_names():
    assert find_roles(combine(z, squared_error(z, fed("", (3,))))).predictions == [z]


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


def test_a_loss_with_no_layer_behind_it_is_kept():
    loss = node("Log", product(x, stored([1, 2, 3], Kind.PARAMETER)))
    assert find_roles(checkpoint([], loss)).predictions == [loss]


amount, probability = dense(hidden), node("Softmax", dense(hidden))
miss = node("Minus", amount, mask)
SECOND_LOSSES = {
    "log cosh": (node("Log", node("Cosh", miss)), amount),
    "hinge": (node("ReLU", node("Minus", one, product(amount, mask))), amount),
    "exponential": (node("Exp", product(node("Negate", amount), mask)), amount),
    "poisson": (node("Minus", node("Exp", amount), product(mask, amount)), amount),
    "cosine": (node("CosDistance", amount, mask), amount),
    "logarithms": (squares(*(node("Log", node("Plus", one, side)) for side in (amount, mask))), amount),
    "focal": (product(product(mask, node("Minus", one, probability)), node("Log", probability)), probability),
    "reconstruction": (node("Cosh", node("Minus", probability, x)), probability),
}


@pytest.mark.parametrize("model", [[z], []], ids=["with the first head", "without"])
@pytest.mark.parametrize(("second_loss", "head"), SECOND_LOSSES.values(), ids=SECOND_LOSSES)
def test_a_head_with_a_hand_written_loss_is_found(model, second_loss, head):
    roles = find_roles(combine(*model, node("Plus", cross_entropy(z, y), second_loss)))
    assert roles.predictions == [z, head]


def test_a_head_that_meets_no_label_is_found():
    variance = dense(hidden)
    loss = node("Plus", product(squares(z, y), node("Exp", node("Negate", variance))), variance)
    assert find_roles(checkpoint([], loss)).predictions == [z, variance]


NO_HEADS = {
    "activity penalty": reduce(node("Abs", hidden)),
    "centre loss": squares(hidden, dense(y)),
    "discriminator": node("Log", dense(z)),
    "frozen teacher": cross_entropy(z, node("Times", stored(np.ones((3, 3))), x)),
    "part of the prediction": squares(node("Slice", z), mask),
}


@pytest.mark.parametrize("term", NO_HEADS.values(), ids=NO_HEADS)
def test_other_terms_of_a_loss_add_no_output(term):
    assert find_roles(checkpoint([z], node("Plus", cross_entropy(z, y), term))).predictions == [z]


def test_a_score_that_is_trained_as_its_own_loss_is_kept():
    score = squares(z, x, "anomaly_score")
    assert find_roles(checkpoint([], score)).predictions == [score]


def test_a_distance_that_a_loss_scores_is_the_prediction():
    distance = squares(z, template, "d")
    loss = product(distance, y)
    loss.name = "loss"
    assert find_roles(combine(distance, loss)).predictions == [distance]
    assert find_roles(checkpoint([distance], loss)).predictions == [distance]


def test_a_distance_to_the_labels_of_a_loss_is_a_metric():
    assert find_roles(combine(squares(z, y, "distance"), z, squared_error(z, y))).predictions == [z]


PREDICTIONS = {
    "siamese distance": [squared_error(z, dense(y))],
    "distance as a feature": [dense(squared_error(z, y))],
    "value of an action": [z, reduce(product(z, y))],
    "masked": [z, product(z, mask)],
    "anomaly score": [z, squares(z, x)],
    "anomaly score alone": [node("Sqrt", squared_error(z, x))],
    "anomaly score of an input called y": [squared_error(dense(y), y)],
    "reconstruction error": [z, squared_error(z, x, "reconstruction_error")],
    "reconstruction loss": [squares(z, x, "reconstruction_loss")],
    "reconstruction by cross entropy": [block("BinaryCrossEntropy", product, z, x)],
    "anomaly flag": [node("Greater", squared_error(z, x), one, name="loss_is_high")],
    "match": [node("Less", squared_error(z, y), one)],
    "distance to a template": [squared_error(z, template)],
    "distance to an input without a name": [squared_error(z, fed("", (3,)))],
    "distance beside the embedding": [z, squares(z, template)],
    "metric in another word": [squares(z, template, "biometric")],
    "cost of a match": [squares(z, template, "matching_cost")],
    "entropy": [z, cross_entropy(z, node("Softmax", z))],
    "named score": [block("CrossEntropyWithSoftmax", early_cross_entropy, z, y, name="sentenceScore")],
    "expected loss": [z, node("ElementTimes", z, mask, name="expected_loss")],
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
