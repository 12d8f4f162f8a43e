"""The product of sparse rows with a table, as gathers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from cntk2onnx.core.emit import Emitted, Emitter
from cntk2onnx.core.node import BOOL, INT64, Gradients, Node, Primitive, Type, as_node
from cntk2onnx.core.primitives.index import non_zero, scatter_add, take
from cntk2onnx.core.primitives.math import absolute, cast, greater
from cntk2onnx.core.primitives.move import is_full_of, pad, reshape, squeeze, unsqueeze
from cntk2onnx.core.primitives.reduce import cumulative_sum, matmul, reduce_sum


@dataclass(frozen=True)
class Lookup(Primitive):
    """Values and indices are [..., slots]. The result is the sum of the values times their rows of the table."""

    few_slots: bool = False
    """Whether rows are known to be short, so that nothing has to be chosen at run time."""

    def infer(self, values: Node, indices: Node, table: Node) -> Type:
        return table.dtype, (*values.shape[:-1], table.shape[1])

    def grad(self, g: Node, y: Node, values: Node, indices: Node, table: Node) -> Gradients:
        for_values = squeeze(reduce_sum(take(table, indices) * unsqueeze(g, -2), -1), -1)
        return for_values, None, scatter_add(unsqueeze(values, -1) * unsqueeze(g, -2), indices, table.shape[0])

    def emit(self, op: Emitter, y: Node, values: Node, indices: Node, table: Node) -> Emitted:
        slots = values.shape[-1]
        if slots == 1:
            # OpenCV 4 takes a vector of indices for a column, so a portable file drops the axis afterwards.
            rows = squeeze(take(table, indices), -2) if op.target.any_runtime else take(table, squeeze(indices, -1))
            return rows if is_full_of(values, 1) else rows * values
        if self.few_slots or not op.target.cpu_kernels:
            return _all_rows(values, indices, table)
        if values.rank > 2 or not isinstance(table.shape[1], int) or table.shape[1] == 0:
            return _all_rows(values, indices, table)
        parts, cells, costs = (values, indices, table), op.wrap(op.Size(indices), INT64, ()), op.target.costs

        def large(branch: Emitter) -> Sequence[Node]:
            wide = greater(as_node(slots), costs.slot_group)
            return branch.choose(wide, lambda inner: [_by_segments(inner, *parts)], lambda _: [_all_rows(*parts)])

        return op.choose(
            greater(cells, costs.few_gathered_cells // table.shape[1]), large, lambda _: [_all_rows(*parts)]
        )[0]


def _all_rows(values: Node, indices: Node, table: Node) -> Node:
    return squeeze(matmul(unsqueeze(values, -2), take(table, indices)), -2)


def _by_segments(op: Emitter, values: Node, indices: Node, table: Node) -> Node:
    """For rows of many slots, of which most may be unused.

    Each row's slots are cut into segments. A Scan multiplies only the segments that hold a value, in groups that fit
    the cache, and each row then adds up the results of its segments.
    """
    (rows, slots), width = values.shape, table.shape[1]
    assert isinstance(width, int)
    span = op.target.costs.slot_group
    group = max(op.target.costs.cached_cells // (span * width), 1)
    per_row = (slots + (span - 1)) // span
    segments = [reshape(pad(x, {1: (0, per_row * span - slots)}), (rows * per_row, span)) for x in (values, indices)]
    used = cast(cast(squeeze(reduce_sum(absolute(segments[0]), 1), 1), BOOL), INT64)
    chosen = non_zero(op, used)
    groups = chosen.shape[0] // group + 1
    zeros = 1, groups * group - chosen.shape[0] - 1  # The first segment stands for all the unused ones.
    scanned = [reshape(pad(take(x, chosen), {0: zeros}), (groups, group, span)) for x in segments]

    step = op.subgraph()
    weights, places = (step.tensor_argument(x.dtype, x.shape[1:]) for x in scanned)
    body = step.finish([matmul(unsqueeze(weights, 1), take(table, places))])
    sums = op.wrap(op.Scan(*scanned, body=body, num_scan_inputs=2), table.dtype, (groups, group, 1, width))
    owned = reshape(cumulative_sum(used) * used, (rows, per_row))
    return squeeze(reduce_sum(take(reshape(sums, (groups * group, width)), owned), 1), 1)


lookup = Lookup()
