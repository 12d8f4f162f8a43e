"""Exponentials that ONNX Runtime's Softmax kernel computes in one pass."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from cntk2onnx.core.node import Node
from cntk2onnx.core.primitives.math import absolute, equal, exp, guarded_reciprocal, log, multiply, subtract, where
from cntk2onnx.core.primitives.reduce import Reduce, reduce_log_sum_exp, reduce_max, reduce_sum, softmax


def restore_softmax(node: Node, sole: Callable[[Node], bool]) -> Node | None:
    """CNTK saves a softmax over one axis as exp(x - max) times the reciprocal of its sum."""
    if node.primitive is not multiply or node.inputs[0].primitive is not exp:
        return None
    powers, scale = node.inputs
    shifted = powers.inputs[0]
    if scale.primitive is not guarded_reciprocal or shifted.primitive is not subtract:
        return None
    x, largest = shifted.inputs
    for axis in range(x.rank):
        if largest is reduce_max(x, axis) and scale.inputs[0] is reduce_sum(powers, axis):
            return softmax(x, axis)
    return None


def _is_log_sum(node: Node) -> bool:
    return node.primitive == Reduce(reduce_log_sum_exp, (node.rank - 1,))


def log_sum_gradient(node: Node, sole: Callable[[Node], bool]) -> Node | None:
    """exp(x - log(sum(exp(x))))."""
    if node.primitive is not exp or node.inputs[0].primitive is not subtract:
        return None
    x, log_sum = node.inputs[0].inputs
    return softmax(x) if _is_log_sum(log_sum) and log_sum.inputs[0] is x else None


def log_sum_by_softmax(node: Node, sole: Callable[[Node], bool]) -> Node | None:
    """ReduceLogSumExp is not vectorised. The largest share of a softmax tells the same sum."""
    if not _is_log_sum(node):
        return None
    x = node.inputs[0]
    if not isinstance(x.shape[-1], int) or x.shape[-1] < 64:
        return None
    largest = reduce_max(x, -1)
    return where(equal(absolute(largest), np.inf), largest, largest - log(reduce_max(softmax(x), -1)))
