"""Parameters of which a minibatch reads only some rows, such as embeddings."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from cntk2onnx import core
from cntk2onnx.core import Node
from cntk2onnx.core.emit import Emitted, Emitter
from cntk2onnx.core.node import Primitive, Type, as_dim, topological
from cntk2onnx.core.primitives.index import Take
from cntk2onnx.core.primitives.lookup import Lookup
from cntk2onnx.core.primitives.move import Reshape
from cntk2onnx.graph.edit import combine
from cntk2onnx.graph.index import GraphIndex
from cntk2onnx.graph.model import GraphVariable, Kind
from cntk2onnx.lowering.steps import Steps

_KEEP_SPARSITY = ("GatherPacked", "NoOp")
"""The ops behind `sequence.slice`, `first`, `last`, `gather` and `alias`."""


def is_sparse(steps: Steps, x: GraphVariable) -> bool:
    """Whether CNTK holds the variable's value as a sparse matrix."""
    while (step := steps.producer(x)) and step.op in _KEEP_SPARSITY:
        x = step.inputs[0]
    if step is None:
        return x.kind == Kind.INPUT and x.is_sparse
    return step.op == "RandomSample" or any(step.attributes.get(key) for key in ("oneHotOutputSparse", "OutputSparse"))


def sparse_tables(
    loss: GraphVariable, parameters: Collection[GraphVariable]
) -> dict[GraphVariable, list[GraphVariable]]:
    """The parameters that only multiply sparse values, each with those values. CNTK gives these a sparse gradient."""
    steps = Steps(GraphIndex(combine([loss])), [loss])
    factors, dense = defaultdict(list), set()
    for step in steps.values():
        by_rows = step.op == "Times" and len(step.inputs[0].shape or ()) == step.attributes["outputRank"] + 1
        if by_rows and is_sparse(steps, step.inputs[1]):
            factors[step.inputs[0]].append(step.inputs[1])
        else:
            dense.update(step.inputs)
    return {x: factors[x] for x in parameters if x in factors and x not in dense}


class AllRows:
    """The part of a parameter that a step updates. A learner's rule is written once, for any such part."""

    def select(self, whole: Node) -> Node:
        return whole

    def mean(self, part: Node) -> Node:
        return core.sum_all(part) / core.cast(core.as_node(core.size(part.shape)), part.dtype)

    def merge(self, whole: Node, part: Node) -> Node | Patch:
        """The next value of a parameter, or of what a learner remembers about it."""
        return part


@dataclass(frozen=True)
class MarkedRows(AllRows):
    """All rows are computed, and the unmarked ones are thrown away. No size depends on the data, which suits a GPU."""

    marks: Node

    def _like(self, table: Node) -> Node:
        return core.reshape(self.marks, self.marks.shape + (1,) * (table.rank - 1))

    def mean(self, part: Node) -> Node:
        cells = core.sum_all(core.cast(self.marks, part.dtype)) * core.cast(
            core.as_node(core.size(part.shape[1:])), part.dtype
        )
        return core.sum_all(core.masked(part, self._like(part))) / cells

    def merge(self, whole: Node, part: Node) -> Node:
        return core.where(self._like(whole), part, whole)


@dataclass(frozen=True)
class GatheredRows(AllRows):
    """Only these rows are computed, and the table is then changed in place."""

    numbers: Node

    def select(self, whole: Node) -> Node:
        return core.take(whole, self.numbers)

    def merge(self, whole: Node, part: Node) -> Patch:
        return Patch(self.numbers, part)


@dataclass(frozen=True)
class Patch:
    numbers: Node
    rows: Node


@dataclass(frozen=True)
class _Marked(Primitive):
    """The places at which a vector is true, given how many there are."""

    def infer(self, marks: Node, count: Node) -> Type:
        return core.INT64, (as_dim(count),)

    def emit(self, op: Emitter, y: Node, marks: Node, count: Node) -> Emitted:
        return op.Reshape(op.NonZero(marks), op.vector([-1]))


@dataclass(frozen=True)
class Lookups:
    """All the nodes of a loss that read a table, if each of them picks rows."""

    table: Node
    nodes: Sequence[Node]

    def marks(self) -> Node:
        """True for each row that is read. The unused slots of sparse data have the value 0, and read nothing."""
        counts = []
        for node in self.nodes:
            indices = node.inputs[1]
            is_weighted = isinstance(node.primitive, Lookup)
            weights = core.absolute(node.inputs[0]) if is_weighted else core.full(indices.shape, 1, core.FLOAT32)
            counts.append(core.cast(core.scatter_add(weights, indices, self.table.shape[0]), core.BOOL))
        return functools.reduce(core.logical_or, counts)

    def compacted(self) -> tuple[GatheredRows, Node, dict[Node, Node]]:
        """The rows that are read, a small table that starts with them, and the lookups as they are in that table.

        The gradient of the small table is then that of the rows. It has one spare row, so that it is never empty.
        """
        marks = self.marks()
        count = core.sum_all(core.cast(marks, core.INT64))
        numbers = _Marked()(marks, count)
        small = core.identity(core.take(self.table, core.pad(numbers, {0: (0, 1)})))
        places = core.scatter_along(core.arange(count), numbers, self.table.shape[0])
        replaced = {}
        for node in self.nodes:
            inputs, position = list(node.inputs), _table_position(node)
            inputs[1] = core.take(places, inputs[1])
            inputs[position] = core.reshape(small, (small.shape[0], *inputs[position].shape[1:]))
            replaced[node] = node.primitive(*inputs)
        return GatheredRows(numbers), small, replaced


def _table_position(node: Node) -> int:
    """Which input a node picks rows from, or -1. Both kinds have their indices as input 1."""
    return 2 if isinstance(node.primitive, Lookup) else 0 if node.primitive == Take(0) else -1


def find_lookups(loss: Node, tables: Collection[Node]) -> dict[Node, Lookups]:
    """For each of the leaves `tables` that the loss only picks rows from, the nodes that do."""
    views = {table: table for table in tables}
    learnt, otherwise_read = set(tables), set[Node]()
    found: defaultdict[Node, list[Node]] = defaultdict(list)
    for node in topological([loss]):
        if not any(x in learnt for x in node.inputs):
            continue
        learnt.add(node)
        for position, x in enumerate(node.inputs):
            if (table := views.get(x)) is None:
                continue
            # Rows that are chosen by learnt values, or step by step in a recurrence, are not known ahead.
            known_ahead = not node.in_loop and learnt.isdisjoint(y for y in node.inputs if y is not x)
            if node.primitive is core.identity or isinstance(node.primitive, Reshape):
                views[node] = table
            elif position == _table_position(node) and x.shape[:1] == table.shape[:1] and known_ahead:
                found[table].append(node)
            else:
                otherwise_read.add(table)
    return {table: Lookups(table, nodes) for table, nodes in found.items() if table not in otherwise_read}
