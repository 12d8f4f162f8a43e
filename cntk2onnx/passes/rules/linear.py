"""Less work around matrix products, above all inside loops."""

from __future__ import annotations

from collections.abc import Callable
from itertools import groupby

from cntk2onnx.core.node import Node
from cntk2onnx.core.primitives.math import add, multiply, total
from cntk2onnx.core.primitives.move import Concat, concat, is_full_of, narrow, reshape
from cntk2onnx.core.primitives.normalization import is_moderate
from cntk2onnx.core.primitives.reduce import Reduce, matmul, reduce_sum, swap_last


def _by_constant(node: Node, operation: object) -> tuple[Node, Node] | None:
    """The operands, if one is a constant that varies at most along the last axis and widens nothing."""
    if node.primitive is not operation or not node.rank:
        return None
    for x, other in (node.inputs, node.inputs[::-1]):
        if other.array is not None and x.shape == node.shape and all(n == 1 for n in other.shape[:-1]):
            return x, reshape(other, [other.array.size])
    return None


def _scaled(node: Node) -> tuple[Node, Node] | None:
    """The operands of a product with a constant, unless that is so extreme that another order could overflow."""
    operands = _by_constant(node, multiply)
    if operands is None or (factor := operands[1].array) is None:
        return None
    return operands if ((factor == 0) | (abs(factor) > 1e-12) & (abs(factor) < 1e12)).all() else None


def _has_constant_weight(node: Node) -> bool:
    return node.primitive == matmul and node.inputs[1].array is not None and node.inputs[1].rank == 2


def scale_weights(node: Node, sole: Callable[[Node], bool]) -> Node | None:
    """Moves a constant factor, such as a stabiliser or a normalisation, into the weights before or after it."""
    if _has_constant_weight(node) and (scaled := _scaled(node.inputs[0])):
        x, factor = scaled
        return matmul(x, node.inputs[1] * reshape(factor, (*factor.shape, 1)))
    if (scaled := _scaled(node)) is None:
        return None
    x, factor = scaled
    if earlier := _scaled(x):
        return earlier[0] * (earlier[1] * factor)
    product, bias = (sole(x) and _by_constant(x, add)) or (x, None)
    if not _has_constant_weight(product) or not sole(product):
        return None
    if bias is not None and not is_moderate((bias * factor).array):
        return None
    product = matmul(product.inputs[0], product.inputs[1] * factor)
    return product if bias is None else product + bias * factor


def merge_biases(node: Node, sole: Callable[[Node], bool]) -> Node | None:
    """(x @ W + a) + b becomes x @ W + (a + b), unless `a` is so large that the sum would lose the digits of `b`."""
    outer = _by_constant(node, add)
    inner = outer and sole(outer[0]) and _by_constant(outer[0], add)
    if not outer or not inner or inner[0].primitive != matmul or not is_moderate(inner[1].array):
        return None
    return inner[0] + (inner[1] + outer[1])


def drop_ones(node: Node, sole: Callable[[Node], bool]) -> Node | None:
    """A backward pass starts from a 1 for each sample, which need not be multiplied into every score."""
    if node.primitive is not multiply:
        return None
    pairs = node.inputs, node.inputs[::-1]
    return next((x for x, ones in pairs if x.shape == node.shape and is_full_of(ones, 1)), None)


def hoist_product(node: Node, sole: Callable[[Node], bool]) -> Node | None:
    """Of [input, state] times one matrix, the input's share can be computed for all frames before the loop."""
    if node.primitive != matmul or not node.in_loop:
        return None
    x, weight = node.inputs
    if x.primitive != Concat(x.rank - 1) or weight.in_loop or weight.rank != 2 or all(p.in_loop for p in x.inputs):
        return None
    terms: list[Node] = []
    start = 0
    for _, group in groupby(x.inputs, key=lambda part: part.in_loop):
        part = concat(list(group), -1)
        if not isinstance(part.shape[-1], int):
            return None
        terms.append(matmul(part, narrow(weight, 0, start, part.shape[-1])))
        start += part.shape[-1]
    return total(sorted(terms, key=lambda term: term.in_loop))


def hoist_sum(node: Node, sole: Callable[[Node], bool]) -> Node | None:
    """Adds up the terms that do not depend on the state first, so that their sum is outside the loop."""
    if node.primitive is not add or not node.in_loop:
        return None
    terms: list[Node] = []
    pending = list(node.inputs[::-1])
    while pending and len(terms) + len(pending) < 16:
        x = pending.pop()
        if x.primitive is add and x.in_loop and sole(x):
            pending += x.inputs[::-1]
        else:
            terms.append(x)
    terms += pending
    outside = [x for x in terms if not x.in_loop]
    if not all(x.array is None or is_moderate(x.array) for x in outside):
        return None  # It may be a mean, which must cancel against its own term first.
    # Terms of different shapes would make a sum that is larger than any of them, stored for every frame.
    if len(outside) < 2 or total(outside).shape not in [x.shape for x in outside]:
        return None
    return total([total(outside), *(x for x in terms if x.in_loop)])


def hoist_factors(node: Node, sole: Callable[[Node], bool]) -> Node | None:
    """A backward step multiplies by several values of the forward pass, whose product can be made ahead."""
    if node.primitive is not multiply or not node.in_loop:
        return None
    product, outer = sorted(node.inputs, key=lambda x: not x.in_loop)
    if product.primitive is not multiply or not sole(product):
        return None
    state, inner = sorted(product.inputs, key=lambda x: not x.in_loop)
    ahead = all(not x.in_loop and x.shape == node.shape for x in (inner, outer))
    return state * (inner * outer) if ahead else None


def weighted_sum(node: Node, sole: Callable[[Node], bool]) -> Node | None:
    """Attention's sum of weights times values is a product, which stores nothing in between."""
    if node.rank != 3 or node.primitive != Reduce(reduce_sum, (1,)):
        return None
    product = node.inputs[0]
    if product.primitive is not multiply or not sole(product):
        return None
    for weights, values in (product.inputs, product.inputs[::-1]):
        if values.shape == product.shape and weights.shape == (*product.shape[:2], 1):
            return matmul(swap_last(weights), values)
    return None
