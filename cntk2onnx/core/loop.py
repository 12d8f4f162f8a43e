"""Recurrences over packed sequences.

A loop's body is ordinary nodes over all frames at once. Only its carries are special: leaves that stand for the
previous frame's update. So whatever does not depend on a carry is outside the loop already, rewrites need no notion
of a subgraph, and the gradient of a weight is one product over all frames. Inside a body, the frames stay the
leading axis of every value, and no row looks at another.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from cntk2onnx.core.node import Carry, Dim, DType, Node, Primitive, Type, as_nodes, loop_body, rebuild
from cntk2onnx.core.primitives.move import broadcast
from cntk2onnx.errors import GraphError


def carry(dtype: DType, shape: Sequence[Dim]) -> Node:
    """A new carry of shape [frames, ...]."""
    return Carry("carry", dtype)(*as_nodes(shape))


@dataclass(frozen=True)
class Recur(Primitive):
    """Binds carries to their initial values and updates. It has no value itself."""

    reverse: bool
    binds_carries: ClassVar[bool] = True

    def infer(self, lengths: Node, *parts: Node) -> Type:
        return parts[0].dtype, ()


@dataclass(frozen=True)
class EveryStep(Primitive):
    """What a node of the body holds at each frame."""

    binds_carries: ClassVar[bool] = True

    def infer(self, loop: Node, inner: Node) -> Type:
        return inner.dtype, inner.shape


@dataclass(frozen=True)
class FinalState(Primitive):
    """A carry's value after each sequence's last step. It is made after differentiation, so it has no gradient."""

    index: int

    def infer(self, loop: Node) -> Type:
        initial = Loop(loop).initials[self.index]
        return initial.dtype, initial.shape


class Loop:
    """A view of a `Recur` node."""

    def __init__(self, node: Node) -> None:
        assert isinstance(node.primitive, Recur)
        self.node, self.reverse = node, node.primitive.reverse
        self.lengths, *parts = node.inputs
        count = len(parts) // 3
        self.carries, self.initials, self.updates = parts[:count], parts[count : 2 * count], parts[2 * count :]
        self.frames = self.carries[0].shape[0]

    @staticmethod
    def close(
        lengths: Node, carries: Sequence[Node], initials: Sequence[Node], updates: Sequence[Node], *, reverse: bool
    ) -> Loop:
        """Initial values broadcast to [batch, ...] and updates to [frames, ...]."""
        initials = [broadcast(x, (lengths.shape[0], *c.shape[1:])) for x, c in zip(initials, carries, strict=True)]
        updates = [x if _alike(x, c) else broadcast(x, c.shape) for x, c in zip(updates, carries, strict=True)]
        if any(node.shape[:1] != carries[0].shape[:1] for node in loop_body(updates)):
            raise GraphError("its recurrence combines the samples of a batch")
        return Loop(Recur(reverse)(lengths, *carries, *initials, *updates))

    def values(self, nodes: Sequence[Node]) -> list[Node]:
        """`nodes` with this loop's carries bound. What no update needs is computed after the loop."""
        bound = {inner: EveryStep()(self.node, inner) for inner in loop_body([*self.updates, *self.carries])}
        copies = rebuild(loop_body(nodes), bound)
        return [copies.get(node, node) for node in nodes]

    def final(self, index: int) -> Node:
        return FinalState(index)(self.node)


def _alike(a: Node, b: Node) -> bool:
    """Whether the shapes agree in their fixed sizes. Two nodes can count one free size, and need no broadcast."""
    known = [[n if isinstance(n, int) else None for n in x.shape] for x in (a, b)]
    return known[0] == known[1]
