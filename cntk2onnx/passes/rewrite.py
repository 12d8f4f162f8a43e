"""Applies the rules, each node once, inputs first."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from cntk2onnx.core.node import Node, rebuild, topological
from cntk2onnx.core.target import Target
from cntk2onnx.passes.rules import convolution, linear, pooling, selection, sequences, softmax, sparse

Rule = Callable[[Node, Callable[[Node], bool]], Node | None]


def rewrite_before_gradients(roots: Sequence[Node], target: Target) -> list[Node]:
    """The rules whose results have CNTK's gradient too, and make it cheaper."""
    rules = [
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
    ]
    return _one_pass(roots, rules)


def rewrite_after_gradients(roots: Sequence[Node], target: Target) -> list[Node]:
    rules = [
        sequences.spread_last,
        sequences.sum_outer_products,
        sequences.final_state,
        linear.drop_ones,
        sparse.sparse_sum,
        softmax.log_sum_gradient,
        linear.hoist_factors,
        pooling.gate_maxima,
    ]
    # These hide the forms that the rules above look for, so they wait until those are done.
    late: list[Rule] = [softmax.log_sum_by_softmax]
    if target.cpu_kernels:
        late.append(partial(convolution.convolve_rows_apart, costs=target.costs))
    return _one_pass(_one_pass(roots, rules), late)


def _one_pass(roots: Sequence[Node], rules: Sequence[Rule]) -> list[Node]:
    order = topological(roots)
    had = Counter([*roots, *(x for node in order for x in node.inputs)])
    readers: Counter[Node] = Counter()

    def sole(node: Node) -> bool:
        return readers[node] <= 1

    def improve(old: Node, node: Node) -> Node:
        if node.inputs:
            for rule in rules:
                node = rule(node, sole) or node
        readers[node] += had[old]
        return node

    copies = rebuild(order, {}, improve)
    return [copies[root] for root in roots]
