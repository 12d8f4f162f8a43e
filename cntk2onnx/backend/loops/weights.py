"""The matrices of a cell in the arrangement that its kernel takes, with nothing stored that need not be.

A part that is diagonal, or that the file holds already for a Scan of the same loop, is written as an expression.
ONNX Runtime folds such expressions when it loads the model.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cntk2onnx.backend.loops.affine import Affine, as_dense, width
from cntk2onnx.core.emit import Emitted, Emitter
from cntk2onnx.core.node import Array, DType, Node, Primitive, Type, constant
from cntk2onnx.core.primitives.math import equal, masked
from cntk2onnx.core.primitives.move import arange, broadcast, concat, narrow, unsqueeze
from cntk2onnx.core.primitives.reduce import swap_last


@dataclass(frozen=True)
class _Unfolded(Primitive):
    def infer(self, x: Node) -> Type:
        return x.dtype, x.shape

    def emit(self, op: Emitter, y: Node, x: Node) -> Emitted:
        return x


unfolded = _Unfolded()
"""Keeps what is made of a constant from being computed during the conversion, and so from being stored."""


def is_diagonal(weight: Array) -> bool:
    return weight.ndim == 1 and weight.size > 1


def stacked(gates: Sequence[Affine], sources: Sequence[Node], dtype: DType, name: str, stored: Sequence[Node]) -> Node:
    """[1, gates * size, the widths of all sources]. `stored` are the matrices that the file holds anyway."""
    size = len(gates[0].bias)
    if not stored and not any(is_diagonal(gate.terms[x]) for gate in gates for x in sources if x in gate.terms):
        parts = [[gate.terms.get(x, np.zeros((width(x) or 0, size), np.float32)) for x in sources] for gate in gates]
        return constant(np.block([[as_dense(weight).T for weight in row] for row in parts])[None], dtype, name)

    def part(weight: Array | None, source: Node) -> Node:
        if weight is None:
            return broadcast(unfolded(constant(0, dtype)), (width(source) or 0, size))
        if is_diagonal(weight):
            places = unfolded(arange(size))
            return masked(constant(weight, dtype, name), equal(unsqueeze(places, 1), places))
        return _among(stored, as_dense(weight)) or constant(as_dense(weight), dtype, name)

    columns = [concat([part(gate.terms.get(x), x) for x in sources], 0) for gate in gates]
    return unsqueeze(swap_last(concat(columns, 1)), 0)


@np.errstate(all="ignore")
def _among(stored: Sequence[Node], weight: Array) -> Node | None:
    """`weight` as some columns of a stored matrix, times a number such as a sign or a stabiliser's factor."""
    rows, size = weight.shape
    row, column = np.unravel_index(np.abs(weight).argmax(), weight.shape)
    for matrix in stored:
        if matrix.array is None or len(matrix.array) != rows:
            continue
        for start in range(0, matrix.array.shape[1] - size + 1, size):
            part = matrix.array[:, start : start + size]
            factor = weight[row, column] / part[row, column]
            if all(np.allclose(part[some] * factor, weight[some], rtol=5e-7, atol=0) for some in (row, slice(None))):
                return narrow(unfolded(matrix), 1, start, size) * float(factor)
    return None
