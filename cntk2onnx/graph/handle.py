"""How objects from outside the converter, such as those of the `cntk` package, stand for parts of a graph."""

from __future__ import annotations

from typing import Protocol

from cntk2onnx.errors import GraphError
from cntk2onnx.graph.model import GraphFunction, GraphVariable


class Handle(Protocol):
    """Any object that hands over its function or variable."""

    @property
    def node(self) -> GraphFunction | GraphVariable: ...


def node_of(handle: Handle | GraphFunction | GraphVariable) -> GraphFunction | GraphVariable:
    node = handle if isinstance(handle, GraphFunction | GraphVariable) else getattr(handle, "node", None)
    if not isinstance(node, GraphFunction | GraphVariable):
        raise TypeError(f"expected a variable or a function, not {handle!r:.80}")
    return node


def variables_behind(handle: Handle | GraphFunction | GraphVariable) -> list[GraphVariable]:
    """A function stands for its outputs."""
    node = node_of(handle)
    return list(node.outputs) if isinstance(node, GraphFunction) else [node]


def variable_behind(handle: Handle | GraphFunction | GraphVariable) -> GraphVariable:
    found = variables_behind(handle)
    if len(found) != 1:
        raise GraphError(f"one variable is needed here, but there are {len(found)}; pick one of `outputs`")
    return found[0]
