"""Training criteria, under the names of `cntk.losses`. Each gives a value per sample unless it says otherwise."""

from __future__ import annotations

import math

import numpy as np

from cntk import ops
from cntk._building.function import Function
from cntk._building.primitives import (
    Tensor,
    alike,
    binary,
    block,
    known_shape,
    on_same_axes,
    primitive,
    scores_and_labels,
)
from cntk._missing import lattice_sequence_with_softmax
from cntk.axis import AxisLike, plain_axis
from cntk.initializer import glorot_normal
from cntk.ops.reductions import reduce_axis
from cntk.variables import Parameter, Stored, Variable
from cntk2onnx.errors import GraphError

__all__ = [
    "binary_cross_entropy", "cosine_distance", "cosine_distance_with_negative_samples", "cross_entropy_with_softmax",
    "fmeasure", "hierarchical_softmax_layer", "lambda_rank", "lattice_sequence_with_softmax", "nce_loss",
    "squared_error", "weighted_binary_cross_entropy",
]  # fmt: skip

_EPSILON = 1e-6


def cosine_distance(x: Tensor, y: Tensor, name: str = "") -> Function:
    """The cosine of the angle between x and y."""
    return binary("CosDistance", x, y, name)


def cosine_distance_with_negative_samples(
    x: Tensor, y: Tensor, shift: int, num_negative_samples: int, name: str = ""
) -> Function:
    """The cosine of x with its own y, and then with the ys of other samples, from `shift` places further on."""
    return primitive("CosDistanceWithNegativeSamples", *alike(x, y), shift, num_negative_samples, name=name)


def binary_cross_entropy(output: Tensor, target: Tensor, name: str = "") -> Function:
    """The cross entropy of each probability with its label."""

    def inside(p: Variable, y: Variable) -> Function:
        return -(y * ops.log(_EPSILON + p) + (1 - y) * ops.log(np.float32(1 + _EPSILON) - p))

    return block("BinaryCrossEntropy", inside, *on_same_axes(output, target), name=name)


def weighted_binary_cross_entropy(output: Tensor, target: Tensor, weight: Tensor, name: str = "") -> Function:
    """The binary cross entropy of the whole batch, with a weight for each sample."""
    return primitive("Logistic", *alike(output, target, weight), name=name)


def cross_entropy_with_softmax(
    output_vector: Tensor, target_vector: Tensor, axis: AxisLike = -1, name: str = ""
) -> Function:
    """The cross entropy of softmax(output_vector) with a target distribution."""
    op, is_last = "CrossEntropyWithSoftmax", plain_axis(axis) == plain_axis(-1)

    def inside(z: Variable, y: Variable) -> Function:
        return reduce_axis("LogSum", z, axis) - (
            ops.times_transpose(z, y) if is_last else reduce_axis("Sum", y * z, axis)
        )

    return block(op, inside, *scores_and_labels(op, output_vector, target_vector, is_last), name=name)


def squared_error(output: Tensor, target: Tensor, name: str = "") -> Function:
    """The sum of squared differences."""
    inputs = on_same_axes(output, target)
    return block("SquaredError", lambda a, b: reduce_axis("Sum", ops.square(a - b), None), *inputs, name=name)


def lambda_rank(output: Tensor, gain: Tensor, group: Tensor, name: str = "") -> Function:
    """The LambdaRank criterion of the batch. Neighbouring samples with the same group are one query."""
    return primitive("LambdaRank", *alike(output, gain, group), name=name)


def nce_loss(
    weights: Tensor,
    biases: Tensor,
    inputs: Tensor,
    labels: Tensor,
    noise_distribution: Tensor,
    num_samples: int = 32,
    allow_duplicates: bool = True,
    seed: int | None = None,
    name: str = "",
) -> Function:
    """Noise-contrastive estimation for a layer with weights [classes, inputs] and biases [classes, 1]."""
    x, y, noise_weights = alike(inputs, labels, noise_distribution)
    if not isinstance(noise_weights, Stored) or len(noise_weights.shape) != 1:
        raise GraphError("NCE: the noise distribution must be a constant vector")
    noise = noise_weights.value / noise_weights.value.sum()
    frequencies = ops.random_sample_inclusion_frequency(noise, num_samples, allow_duplicates, seed)
    importance, log_prior = (noise / frequencies).eval(), ops.log(num_samples * noise).eval()
    entropy = float(num_samples * noise @ log_prior)
    if x.node.shape is not None:
        ops.times_transpose(x, weights)  # Sizes the weights, which the products below cannot.

    def inside(a: Variable, label: Variable, w: Variable, b: Variable) -> Function:
        def rows(classes: Tensor, table: Tensor) -> Function:
            return ops.reshape(ops.times(classes, table), -1)

        negatives = ops.random_sample(noise, num_samples, allow_duplicates, seed, "negativeSamples")
        negative = ops.times_transpose(a, ops.times(negatives, w)) + rows(negatives, b)
        positive = reduce_axis("Sum", a * ops.times(label, w), None) + ops.reshape(rows(label, b), ())
        on_negatives = rows(negatives, importance[:, None]) * ops.log_add_exp(
            negative, rows(negatives, log_prior[:, None])
        )
        on_positive = ops.log_add_exp(positive, ops.reshape(rows(label, log_prior[:, None]), ())) - positive
        return on_positive + (num_samples * reduce_axis("Sum", on_negatives, None) - entropy)

    return block("NCE", inside, x, y, weights, biases, name=name)


def hierarchical_softmax_layer(
    input_var: Tensor, label_index: Tensor, label_dim: int, label_classes: int | None = None
) -> tuple[Function, Function, list[Function]]:
    """A softmax over groups of labels and then within a group, with new parameters.

    Returns the probability of the given label, that of each group, and for each group those of its labels.
    """
    x, label = alike(input_var, label_index)
    width = known_shape(x, "hierarchical_softmax_layer")[0]
    groups = label_classes or math.ceil(math.sqrt(label_dim))
    size = math.ceil(label_dim / groups)
    shapes = {"w1": (width, groups), "b1": (groups,), "w2s": (groups, width, size), "b2s": (groups, size)}
    w1, b1, w2, b2 = (
        Parameter(shape, glorot_normal(), x.dtype, name=f"hsoftmax_{key}") for key, shape in shapes.items()
    )
    group_probabilities = ops.softmax(b1 + x @ w1)

    def within(index: Tensor) -> tuple[Function, Function]:
        group = ops.reshape(ops.one_hot(index, groups), groups)
        scores = group @ b2 + x @ ops.times(group, w2, output_rank=2)
        return ops.softmax(scores), ops.times_transpose(group, group_probabilities)

    label_group = ops.floor((label + 0.5) / size)
    probabilities, share = within(label_group)
    chosen = ops.times_transpose(ops.one_hot(ops.round(label - label_group * size), size), probabilities)
    return chosen * share, group_probabilities, [ops.element_times(*within(i)) for i in range(groups)]


def fmeasure(output: Tensor, target: Tensor, beta: float = 1) -> Function:
    """1 minus the F-measure, for each channel of an image or else for the whole sample."""
    predicted, wanted = alike(output, target)
    axes = (1, 2) if len(predicted.node.shape or ()) == 3 else None  # As in CNTK, a placeholder is no image.
    correct = ops.reduce_sum(predicted * wanted, axes)
    precision, recall = (correct / ops.reduce_sum(x, axes) for x in (predicted, wanted))
    return 1 - (1 + beta**2) * precision * recall / (beta**2 * precision + recall)
