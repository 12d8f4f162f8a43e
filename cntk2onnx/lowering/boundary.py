"""What goes into and comes out of a translated graph, before tensors are named and sequences are padded."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from cntk2onnx import core
from cntk2onnx.core import Dim, DType, Node, Shape
from cntk2onnx.core.node import Array, Weight, known_size, topological
from cntk2onnx.errors import GraphError
from cntk2onnx.lowering.ops.layout import Layout, SequenceLayout
from cntk2onnx.lowering.ops.operand import Operand
from cntk2onnx_runtime.signature import Encoding, Role


@dataclass(eq=False)
class Source:
    role: Role
    id: str
    name: str
    layout: Layout | None
    shape: Shape
    dtype: DType
    leaves: dict[str, Node]
    """By the keys of the signature. With a layout, each has its rows."""
    encoding: Encoding = "dense"
    default: Array | None = None
    recurrent: bool = False
    initial: tuple[int, ...] | None = None
    whole: bool = False
    """In a stream, whether it is a sequence that each call gives in full."""

    def operand(self) -> Operand:
        rows = {key: x if self.layout else core.unsqueeze(x, 0) for key, x in self.leaves.items()}
        if self.encoding == "dense":
            return Operand.of(rows["values"], self.layout)
        count = core.size(self.shape)
        indices = core.checked_indices(rows["indices"], count, f"the input {self.name or self.id!r}")
        if self.encoding == "ids":
            flat = core.one_hot(indices, count, self.dtype)
        else:
            flat = core.scatter_along(rows["values"], indices, count)
        return Operand.of(flat, self.layout).reshape(self.shape)


@dataclass(eq=False)
class Sink:
    role: Role
    id: str
    name: str
    layout: Layout | None
    value: Node
    """With a layout, it has all its rows. Otherwise it has no axis of rows."""
    lengths: Node | None = None
    recurrent: bool = False

    @staticmethod
    def of(role: Role, id: str, name: str, x: Operand) -> Sink:
        lengths = x.layout.lengths if isinstance(x.layout, SequenceLayout) else None
        return Sink(role, id, name, x.layout, x.all_rows() if x.layout else x.only_row(), lengths)


@dataclass
class Boundary:
    batch: Node = field(default_factory=lambda: core.symbol("batch"))
    axes: dict[str, SequenceLayout] = field(default_factory=dict)
    """The sequence axes that callers feed."""
    sources: list[Source] = field(default_factory=list)
    sinks: list[Sink] = field(default_factory=list)

    def layout(self, axis: str | None) -> Layout:
        if axis is None:
            return Layout(self.batch)
        if axis not in self.axes:
            lengths = core.leaf("lengths", core.INT64, [self.batch])
            self.axes[axis] = SequenceLayout(self.batch, axis, lengths, core.symbol("frames"))
        return self.axes[axis]

    def feed(
        self,
        role: Role,
        id: str,
        name: str,
        layout: Layout | None,
        shape: Sequence[Dim],
        dtype: DType,
        encoding: Encoding = "dense",
    ) -> Source:
        """Adds an input. A negative size is free."""
        rows = () if layout is None else (layout.rows,)
        shape = tuple(core.symbol("free") if isinstance(n, int) and n < 0 else n for n in shape)
        if encoding == "dense":
            leaves = {"values": core.leaf(name, dtype, (*rows, *shape))}
        elif not all(isinstance(n, int) for n in shape):
            raise GraphError(f"the input {name or id!r} has a free dimension, so it can only be dense")
        elif encoding == "ids":
            leaves = {"indices": core.leaf(name, core.INT64, rows)}
        else:
            slots = (*rows, core.symbol("slots"))
            leaves = {"values": core.leaf(name, dtype, slots), "indices": core.leaf(name, core.INT64, slots)}
        self.sources.append(Source(role, id, name, layout, shape, dtype, leaves, encoding))
        return self.sources[-1]

    def carry_over(self, id: str, name: str, saved: Array) -> Source:
        """Adds an input for a value that is carried between calls and starts as `saved`."""
        source = self.feed("state", id, name, None, saved.shape, saved.dtype)
        source.default = np.asarray(saved)
        return source

    def roots(self) -> list[Node]:
        return [node for sink in self.sinks for node in (sink.value, sink.lengths) if node is not None]

    def largest_values(self) -> tuple[int, int]:
        """The elements of the largest weight and of the largest other value, over their axes of fixed size."""
        stored, computed = [0], [0]
        for node in topological(self.roots()):
            is_stored = node.array is not None or isinstance(node.primitive, Weight)
            (stored if is_stored else computed).append(known_size(node.shape))
        defaults = [source.default.size for source in self.sources if source.default is not None]
        return max(stored + defaults), max(computed)

    def transform(self, stage: Callable[[list[Node]], Sequence[Node]], also: Sequence[Node] = ()) -> list[Node]:
        """Passes all results through a stage that rebuilds the graph. Returns what became of the nodes `also`."""
        rebuilt = iter(stage([*self.roots(), *also]))
        for sink in self.sinks:
            sink.value = next(rebuilt)
            sink.lengths = sink.lengths and next(rebuilt)
        return list(rebuilt)
