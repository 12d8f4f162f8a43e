"""The product of sparse rows with a table, as gathers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from cntk2onnx.core.emit import Emitted, Emitter
from cntk2onnx.core.index import scatter_add, take
from cntk2onnx.core.math import cast, greater
from cntk2onnx.core.move import arange, is_full_of, squeeze, unsqueeze
from cntk2onnx.core.node import BOOL, INT64, Gradients, Node, Primitive, Type, as_node
from cntk2onnx.core.reduce import matmul, reduce_max, reduce_sum

_CACHED = 2**18
"""Gathered cells that fit the cache at once."""
_WIDE_ROW = 8192
"""Gathered cells for one row from which a loop over rows pays for its overhead."""


@dataclass(frozen=True)
class Lookup(Primitive):
    """Values and indices are [..., slots]. The result is the sum of the values times their rows of the table."""

    def infer(self, values: Node, indices: Node, table: Node) -> Type:
        return table.dtype, (*values.shape[:-1], table.shape[1])

    def grad(self, g: Node, y: Node, values: Node, indices: Node, table: Node) -> Gradients:
        for_values = squeeze(reduce_sum(take(table, indices) * unsqueeze(g, -2), -1), -1)
        return for_values, None, scatter_add(unsqueeze(values, -1) * unsqueeze(g, -2), indices, table.shape[0])

    def emit(self, op: Emitter, y: Node, values: Node, indices: Node, table: Node) -> Emitted:
        slots = values.shape[-1]
        if slots == 1:
            rows = take(table, squeeze(indices, -1))
            return rows if is_full_of(values, 1) else rows * values
        if values.rank > 2 or not isinstance(table.shape[1], int) or table.shape[1] == 0:
            return all_rows(values, indices, table)
        parts, width = (values, indices, table), table.shape[1]

        def large(branch: Emitter) -> Sequence[Node]:
            wide = greater(as_node(slots), _WIDE_ROW // width)
            return branch.choose(wide, lambda inner: [_row_by_row(inner, *parts)], lambda _: [all_rows(*parts)])

        cells = op.wrap(op.Size(indices), INT64, ())
        return op.choose(greater(cells, _CACHED // width), large, lambda _: [all_rows(*parts)])[0]


def all_rows(values: Node, indices: Node, table: Node) -> Node:
    return squeeze(matmul(unsqueeze(values, -2), take(table, indices)), -2)


def _row_by_row(op: Emitter, values: Node, indices: Node, table: Node) -> Node:
    """Skips each row's unused slots, and keeps what it gathers in the cache."""
    counts = cast(
        reduce_max(cast(cast(values, BOOL), values.dtype) * cast(arange(values.shape[1]) + 1, values.dtype), 1), INT64
    )
    step = op.subgraph()
    row, places, count = (step.tensor_argument(x.dtype, x.shape[1:]) for x in (values, indices, counts))
    start = step.vector([0])
    product = step.MatMul(step.Slice(row, start, count), step.Gather(table, step.Slice(places, start, count)))
    body = step.finish([step.wrap(product, table.dtype, table.shape[1:])])
    name = op.Scan(values, indices, counts, body=body, num_scan_inputs=3)
    return op.wrap(name, table.dtype, (values.shape[0], table.shape[1]))


lookup = Lookup()
