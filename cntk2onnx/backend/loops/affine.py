"""Reads nodes as sums and products of simpler ones, so that equations can be recognised however they are spelt."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass

import numpy as np

from cntk2onnx.core.node import Array, Node, as_dim
from cntk2onnx.core.primitives.math import add, multiply, negate, subtract
from cntk2onnx.core.primitives.move import Concat, Reshape, Slice, narrow
from cntk2onnx.core.primitives.normalization import is_moderate
from cntk2onnx.core.primitives.reduce import matmul

_DEPTH = 12
"""Deeper than any cell's equations. Anything beyond is one opaque term."""
_WIDEST = 2**20
"""Wider than any cell's gates. Reading a row takes memory, and a file can declare any width."""


def width(x: Node) -> int | None:
    """The size of a row, if each row is a vector of known size."""
    wide = [n for n in x.shape[1:] if n != 1] or [1]
    return wide[0] if len(wide) == 1 and isinstance(wide[0], int) and x.rank > 1 else None


def unwrapped(x: Node) -> Node:
    """Looks through a reshape that only adds or drops axes of size 1."""
    inner = x.inputs[0] if isinstance(x.primitive, Reshape) else x
    return inner if inner.shape[:1] == x.shape[:1] and width(x) and width(inner) == width(x) else x


@dataclass(frozen=True)
class Affine:
    """bias + the sum of source * weight. A weight is a matrix, or a vector that scales elementwise."""

    terms: dict[Node, Array]
    bias: Array

    def __add__(self, other: Affine) -> Affine:
        terms = dict(self.terms)
        for source, weight in other.terms.items():
            known = terms.get(source)
            if known is not None:
                weight = known + weight if known.ndim == weight.ndim else as_dense(known) + as_dense(weight)
            terms[source] = weight
        return Affine(terms, self.bias + other.bias)

    def scaled(self, factor: Array | float) -> Affine:
        return Affine({source: weight * factor for source, weight in self.terms.items()}, self.bias * factor)


def as_dense(weight: Array) -> Array:
    return np.diag(weight) if weight.ndim == 1 else weight


class AffineReader:
    """Reads rows of frames as affine in `atoms`, in what enters a matrix product, and in whatever is not linear."""

    def __init__(self, atoms: Container[Node] = ()) -> None:
        self._atoms = atoms
        self._known: dict[Node, Affine | None] = {}

    def read(self, x: Node, depth: int = _DEPTH) -> Affine | None:
        x = unwrapped(x)
        if x not in self._known:
            size = width(x)
            parts = self._parts(x, size, depth - 1) if size and depth and x not in self._atoms else None
            if parts and not is_moderate(parts.bias):
                parts = None  # Multiplying out a normalization with a large mean would lose its digits.
            self._known[x] = parts or (Affine({x: np.ones(size, x.dtype)}, np.zeros(size, x.dtype)) if size else None)
        return self._known[x]

    def _parts(self, x: Node, size: int, depth: int) -> Affine | None:
        if x.primitive is multiply and size > 1:
            for column, row in (x.inputs, x.inputs[::-1]):
                if row.array is not None and row.array.size == size and width(column) == 1 and not column.in_loop:
                    # The product of an input of one value with a matrix of one row.
                    return Affine({unwrapped(column): row.array.reshape(1, size)}, np.zeros(size, x.dtype))
        if x.primitive in (add, subtract, multiply):
            a, b = (self._operand(operand, size, depth) for operand in x.inputs)
            if a is None or b is None:
                return None
            if x.primitive is multiply:
                return None if a.terms and b.terms else a.scaled(b.bias) if a.terms else b.scaled(a.bias)
            return a + (b if x.primitive is add else b.scaled(-1))
        if x.primitive is negate:
            a = self.read(x.inputs[0], depth)
            return a and a.scaled(-1)
        if isinstance(x.primitive, Slice):
            return self._slice(x, x.primitive.axis, size, depth)
        if x.primitive == matmul and (weight := x.inputs[1].array) is not None and weight.ndim == 2:
            return self._product(x.inputs[0], weight, depth) if width(x.inputs[0]) == len(weight) else None
        return None

    def _operand(self, x: Node, size: int, depth: int) -> Affine | None:
        if x.array is not None:
            return Affine({}, np.broadcast_to(x.array.ravel(), size)) if x.array.size in (1, size) else None
        return self.read(x, depth) if width(x) == size else None

    def _slice(self, x: Node, axis: int, size: int, depth: int) -> Affine | None:
        if (width(x.inputs[0]) or 0) > _WIDEST:
            return None
        whole, start = self.read(x.inputs[0], depth), as_dim(x.inputs[1])
        if whole is None or not isinstance(start, int) or axis == 0:
            return None
        part = Affine({}, whole.bias[start : start + size])
        for source, weight in whole.terms.items():
            if weight.ndim == 1:
                source = narrow(source, source.shape.index(len(weight), 1), start, size)
            part += Affine({source: weight[..., start : start + size]}, np.zeros(size, x.dtype))
        return part

    def _product(self, x: Node, weight: Array, depth: int) -> Affine | None:
        x, zeros = unwrapped(x), np.zeros(weight.shape[1], weight.dtype)
        if isinstance(x.primitive, Concat) and x.in_loop and depth:
            result, start = Affine({}, zeros), 0
            for part in x.inputs:
                size = width(part) or 0
                product = self._product(part, weight[start : start + size], depth - 1)
                if product is None:
                    return None
                result, start = result + product, start + size
            return result
        inner = self.read(x, depth) if x.in_loop else None
        if inner is None or any(scale.ndim == 2 for scale in inner.terms.values()):
            return Affine({x: weight}, zeros)  # Multiplying two matrices out would undo a bottleneck.
        terms = {source: scale[:, None] * weight for source, scale in inner.terms.items()}
        return Affine(terms, np.matmul(inner.bias, weight, dtype=np.float64).astype(weight.dtype))


Polynomial = dict[frozenset[Node], float]
"""The coefficient of each product of distinct nodes."""


def polynomial(x: Node, depth: int = 4) -> Polynomial:
    x = unwrapped(x)
    if x.array is not None and x.array.size and (x.array == x.array.flat[0]).all():
        return {frozenset(): float(x.array.flat[0])}
    if not depth or x.primitive not in (add, subtract, multiply):
        return {frozenset([x]): 1.0}
    a, b = (polynomial(operand, depth - 1) for operand in x.inputs)
    if x.primitive is not multiply:
        terms = [*a.items(), *((key, c if x.primitive is add else -c) for key, c in b.items())]
    elif len(a) * len(b) > 16 or any(p & q for p in a for q in b):
        return {frozenset([x]): 1.0}
    else:
        terms = [(p | q, c * d) for p, c in a.items() for q, d in b.items()]
    result: Polynomial = {}
    for key, c in terms:
        result[key] = result.get(key, 0.0) + c
    return {key: c for key, c in result.items() if c}
