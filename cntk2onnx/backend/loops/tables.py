"""What a loop computes from a token alone, made once for the whole vocabulary.

The file holds the expressions, not the tables: ONNX Runtime folds them when it loads the model.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cntk2onnx.backend.loops.steppers import ScanStepper, Segment
from cntk2onnx.backend.loops.weights import unfolded
from cntk2onnx.core.costs import Costs
from cntk2onnx.core.emit import Emitted, Emitter
from cntk2onnx.core.node import (
    KnownValue,
    Node,
    Primitive,
    Type,
    Weight,
    apply,
    as_node,
    constant,
    known_size,
    topological,
)
from cntk2onnx.core.primitives.index import take
from cntk2onnx.core.primitives.lookup import Lookup
from cntk2onnx.core.primitives.math import Elementwise, add, equal, logical_and
from cntk2onnx.core.primitives.move import Concat, Reshape, Slice, is_full_of, narrow, reshape
from cntk2onnx.core.primitives.reduce import all_true, matmul

TABLE_BRANCH = "one-hot batch"
"""What the name of the If starts with."""
_DEPTH = 12
"""More ops than lie between an embedding and the gates that it feeds."""


class TableStepper:
    """Runs a Scan on rows of tables, which have one for each word."""

    heeds_lengths = False

    def __init__(self, scan: ScanStepper, tables: dict[Node, Node], values: Node, indices: Node, saved: int) -> None:
        self._scan, self._tables = scan, tables
        self.frame_cost = scan.frame_cost
        self.saved = saved
        """The multiply-adds that it spares each frame."""
        made = [x for x in topological(tables.values()) if x.inputs and x.primitive is not unfolded]
        self.cells = sum(known_size(x.shape) for x in made)
        """The cells of the tables, and of all the values that ONNX Runtime folds on the way to them."""
        ones = constant(True) if is_full_of(values, 1) else all_true(equal(values, 1))
        self.applies = logical_and(equal(as_node(values.shape[1]), 1), ones)
        """Whether the input is one-hot."""
        words = reshape(narrow(indices, 1, 0, 1), indices.shape[:1])
        self.scanned = [words, *(x for x in scan.scanned if x not in tables)]
        self.per_sequence, self.shared = scan.per_sequence, [*scan.shared, *tables.values()]

    def run(self, segment: Segment) -> tuple[list[Node], list[Node]]:
        given = dict(zip(self.scanned, segment.scanned, strict=True))
        given |= {x: take(table, segment.scanned[0]) for x, table in self._tables.items()}
        return self._scan.run(replace(segment, scanned=[given[x] for x in self._scan.scanned]))


def tabulate(scan: ScanStepper, costs: Costs) -> TableStepper | None:
    """Makes tables of what the Scan reads that depends on nothing but one input's token and stored weights."""
    reader = _TableReader()
    tables = {x: table for x in scan.scanned if (table := reader.read(x, _DEPTH)) and table is not x}
    saved = sum(known_size(node.inputs[1].shape) for node in topological(tables.values()) if node.primitive == matmul)
    if reader.tokens is None or saved < costs.table_saving:
        return None
    return TableStepper(scan, {x: _in_one_op(table) for x, table in tables.items()}, *reader.tokens, saved)


class _TableReader:
    def __init__(self) -> None:
        self.tokens: tuple[Node, Node] | None = None
        self._known: dict[Node, Node | None] = {}

    def read(self, x: Node, depth: int) -> Node | None:
        """`x` for every word, or `x` itself if it is the same for all."""
        if isinstance(x.primitive, KnownValue | Weight):
            return x
        if x not in self._known:
            sized = depth and all(isinstance(n, int) for n in x.shape[1:])
            self._known[x] = self._derive(x, depth - 1) if sized else None
        return self._known[x]

    def _derive(self, x: Node, depth: int) -> Node | None:
        if isinstance(x.primitive, Lookup):
            values, indices, table = x.inputs
            if x.rank != 2 or self.tokens not in (None, (values, indices)) or self.read(table, depth) is not table:
                return None
            self.tokens = values, indices
            return unfolded(table)
        if x.primitive != matmul and not isinstance(x.primitive, Elementwise | Reshape | Slice | Concat):
            return None
        operands = x.inputs[:1] if isinstance(x.primitive, Reshape) else x.inputs
        parts = [part for operand in operands if (part := self.read(operand, depth))]
        if len(parts) < len(operands):
            return None
        by_word = [operand for operand, part in zip(operands, parts, strict=True) if part is not operand]
        if not by_word:
            return x if all(isinstance(n, int) for n in x.shape) else None
        if not _works_row_by_row(x, by_word):
            return None
        if isinstance(x.primitive, Reshape):
            return reshape(parts[0], (parts[0].shape[0], *x.shape[1:]))
        if x.primitive == Slice(1) and x.rank == 2:
            return _columns(*parts)
        return apply(x.primitive, parts)


def _columns(table: Node, start: Node, length: Node) -> Node:
    """Slices a layer's weights instead of its result. ONNX Runtime keeps every table that it folds, also one that
    only leads to another, so the unsliced result would double the memory."""
    if table.primitive is add and all(x.shape[-1:] == table.shape[-1:] for x in table.inputs):
        return add(*(_columns(x, start, length) for x in table.inputs))
    if table.primitive == matmul:
        return matmul(table.inputs[0], narrow(unfolded(table.inputs[1]), -1, start, length))
    return narrow(table, -1, start, length)


@dataclass(frozen=True)
class _Layer(Primitive):
    def infer(self, x: Node, weight: Node, bias: Node) -> Type:
        return matmul.infer(x, weight)

    def emit(self, op: Emitter, y: Node, *inputs: Node) -> Emitted:
        return op.Gemm(*inputs)


def _in_one_op(table: Node) -> Node:
    """ONNX Runtime folds constants before it fuses a product with its bias, and would keep both results."""
    if table.primitive is not add or table.rank != 2:
        return table
    for product, bias in (table.inputs, table.inputs[::-1]):
        if product.primitive == matmul and product.shape == table.shape:
            return _Layer()(*product.inputs, bias)
    return table


def _works_row_by_row(x: Node, by_word: Sequence[Node]) -> bool:
    if any(operand.shape[:1] != x.shape[:1] for operand in by_word):
        return False
    if isinstance(x.primitive, Elementwise):
        return all(operand.rank == x.rank for operand in by_word)
    if isinstance(x.primitive, Concat | Slice):
        return x.primitive.axis > 0 and len(by_word) == sum(operand.rank > 0 for operand in x.inputs)
    return by_word == [x.inputs[0]]
