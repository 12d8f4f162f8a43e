"""Sparse data stays indices and values, instead of becoming the dense rows that it stands for."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cntk2onnx.core.loop import Loop, Recur
from cntk2onnx.core.node import Node, is_identity, redirect, topological
from cntk2onnx.core.primitives.index import Hardmax, ScatterAlong, ScatterInto, argmax, take_along
from cntk2onnx.core.primitives.lookup import Lookup, lookup
from cntk2onnx.core.primitives.math import add, multiply
from cntk2onnx.core.primitives.move import Reshape, full, reshape
from cntk2onnx.core.primitives.reduce import Reduce, matmul, reduce_sum
from cntk2onnx.core.target import Target


def _sparse(x: Node) -> tuple[Node, Node] | None:
    """The values and indices of one-hot or sparse rows."""
    inner = x.inputs[0] if isinstance(x.primitive, Reshape) else x
    if inner.shape[-1:] != x.shape[-1:]:
        return None
    if isinstance(inner.primitive, Hardmax):
        best = reshape(argmax(inner.inputs[0], -1), (*x.shape[:-1], 1))
        return full(best.shape, 1, x.dtype), best
    if inner.primitive != ScatterAlong(inner.rank - 1):
        return None
    values, indices = (reshape(part, (*x.shape[:-1], part.shape[-1])) for part in inner.inputs[:2])
    slots = values.shape[-1]
    return (values, indices) if slots == 1 or isinstance(slots, Node) else None


def sparse_product(node: Node, sole: Callable[[Node], bool]) -> Node | None:
    if node.primitive == matmul and node.inputs[1].rank == 2 and (parts := _sparse(node.inputs[0])):
        rows, table = node.inputs
        # A product with the identity is CNTK's way to make sparse data dense.
        return rows if table.array is not None and is_identity(table.array) else lookup(*parts, table)
    return None


def sparse_dot(node: Node, sole: Callable[[Node], bool]) -> Node | None:
    if node.primitive != Reduce(reduce_sum, (node.rank - 1,)) or node.inputs[0].primitive is not multiply:
        return None
    a, b = node.inputs[0].inputs
    for labels, scores in ((a, b), (b, a)):
        if labels.shape == scores.shape and (parts := _sparse(labels)):
            return reduce_sum(parts[0] * take_along(scores, parts[1], -1), -1)
    return None


def sparse_sum(node: Node, sole: Callable[[Node], bool]) -> Node | None:
    """Adding a few cells, as the gradient of a label's score does, needs no pass over the others."""
    if node.primitive is not add or node.in_loop:
        return None
    for base, term in (node.inputs, node.inputs[::-1]):
        if isinstance(term.primitive, ScatterAlong) and base.shape == term.shape and sole(term):
            return ScatterInto(term.primitive.axis)(base, *term.inputs[:2])
    return None


def embed_tokens(roots: Sequence[Node], target: Target) -> list[Node]:
    """The frames of a recurrence are tokens, not large bags, so their lookups need no choice at run time."""
    order = topological(roots)
    frames = {Loop(node).frames for node in order if isinstance(node.primitive, Recur)}
    choosing = [node for node in order if node.primitive == lookup and node.shape[0] in frames]
    return redirect(roots, {node: Lookup(few_slots=True)(*node.inputs) for node in choosing})
