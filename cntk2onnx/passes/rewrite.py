"""Applies the rules, each node once, inputs first."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

from cntk2onnx.core.node import Node, rebuild, topological
from cntk2onnx.passes.rules import convolution, linear, selection, sequences, softmax, sparse

Rule = Callable[[Node, Callable[[Node], bool]], Node | None]
Passes = Sequence[Sequence[Rule]]

BEFORE_GRADIENTS: Passes = (
    (
        softmax.restore_softmax,
        sequences.spread_last,
        sparse.sparse_product,
        sparse.sparse_dot,
        convolution.whole_image_product,
        linear.hoist_product,
        linear.scale_weights,
        linear.merge_biases,
        linear.hoist_sum,
        linear.weighted_sum,
        selection.leaky_relu,
    ),
)
AFTER_GRADIENTS: Passes = (
    (
        sequences.spread_last,
        sequences.sum_outer_products,
        sequences.final_state,
        sparse.sparse_sum,
        softmax.log_sum_gradient,
        linear.hoist_factors,
    ),
    (softmax.log_sum_by_softmax, convolution.convolve_rows_apart),
)


def rewrite(roots: Sequence[Node], passes: Passes) -> list[Node]:
    for rules in passes:
        roots = _one_pass(roots, rules)
    return list(roots)


def _one_pass(roots: Sequence[Node], rules: Sequence[Rule]) -> list[Node]:
    order = topological(roots)
    had = Counter([*roots, *(x for node in order for x in node.inputs)])
    readers: Counter[Node] = Counter()

    def sole(node: Node) -> bool:
        return readers[node] <= 1

    def improve(old: Node, node: Node) -> Node:
        for rule in rules if node.inputs else ():
            node = rule(node, sole) or node
        readers[node] += had[old]
        return node

    copies = rebuild(order, {}, improve)
    return [copies[root] for root in roots]
