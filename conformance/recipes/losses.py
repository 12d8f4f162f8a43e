"""Criteria and metrics."""

import numpy as np

import cntk as C
from recipes.kit import among, case, cycling, joined, one_hot, uniform

SIX_DOCUMENTS = ((1,) * 6,)


@case({"dense": {"sparse": False}, "sparse": {"sparse": True}})
def cross_entropy_and_error(kit, sparse):
    scores, labels = kit.sequence(4, uniform(-3, 3)), kit.sequence(4, one_hot, sparse=sparse, gradient=False)
    return [C.cross_entropy_with_softmax(scores, labels), C.classification_error(scores, labels)]


@case()
def cross_entropy_of_soft_labels_along_an_axis(kit):
    return C.cross_entropy_with_softmax(kit.batch((3, 2)), kit.batch((3, 2), uniform(0, 2)), axis=0)


@case(gradients=False)
def classification_error_ties(kit):
    return C.classification_error(kit.sequence(4, among(0, 1)), kit.sequence(4, uniform(0, 1)))


@case(gradients=False)
def top_two_error(kit):
    return C.classification_error(kit.batch(4), kit.batch(4, one_hot), topN=2)


@case()
def squared_error(kit):
    return C.squared_error(kit.sequence((2, 2)), kit.sequence((2, 2)))


@case()
def binary_cross_entropy(kit):
    chance, target = kit.batch(3, uniform(0.1, 0.9)), kit.batch(3, among(0, 1), gradient=False)
    return C.binary_cross_entropy(chance, target)


@case()
def weighted_binary_cross_entropy(kit):
    chance, target = kit.batch(1, uniform(0.1, 0.9)), kit.batch(1, among(0, 1), gradient=False)
    return C.weighted_binary_cross_entropy(chance, target, kit.batch(1, uniform(0.5, 2), gradient=False))


@case()
def f_measure(kit):
    return C.fmeasure(kit.batch((2, 3), uniform(0, 1)), kit.batch((2, 3), among(0, 1), gradient=False))


def ctc_labels(rng, shape):
    """A 2 marks the frame where a label begins and a 1 continues it. The last class is the blank."""
    labels = np.eye(shape[1])[np.arange(shape[0]) // 3 % (shape[1] - 1)]
    labels[::3] *= 2
    return labels


def ctc_loss(kit, delay):
    labels = kit.sequence(4, ctc_labels, gradient=False)
    return C.forward_backward(C.labels_to_graph(labels), kit.sequence(4) * kit.parameter(4), 3, delay)


@case(batches=((7, 1, 5), (4,)))
def ctc(kit):
    return ctc_loss(kit, -1)


@case(batches=((7, 4),), gradients=False)  # CNTK's gradient under a delay constraint is wrong.
def ctc_with_a_delay_constraint(kit):
    return ctc_loss(kit, 1)


@case(
    {"": {}, "squashed": {"subPen": 2, "delPen": 0.5, "squashInputs": True, "tokensToIgnore": [2]}},
    batches=((7, 1, 5), (6,)),
    gradients=False,
)
def edit_distance(kit, **options):
    return C.edit_distance_error(kit.sequence(3, one_hot), kit.sequence(3, one_hot), **options)


def ranking_inputs(kit):
    gain, query = kit.batch(1, cycling(7, 3, 0, 1, 3, 1), gradient=False), cycling(0, 0, 0, 0, 1, 1)
    return kit.batch(1), gain, kit.batch(1, query, gradient=False)


@case(batches=SIX_DOCUMENTS)
def lambda_rank(kit):
    return C.lambda_rank(*ranking_inputs(kit))


@case(batches=SIX_DOCUMENTS, gradients=False)
def ndcg_at_1(kit):
    return C.ndcg_at_1(*ranking_inputs(kit))


@case()
def loss_summed_over_everything(kit):
    x = kit.sequence(3)
    return joined(C.reduce_sum(C.squared_error(x, C.tanh(x)), C.Axis.all_axes()) * kit.parameter())
