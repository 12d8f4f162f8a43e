"""Calls of a user's code, which can have several results: a Python function, or an ONNX function."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx

from cntk2onnx.core.emit import Emitted, Emitter, Pick
from cntk2onnx.core.node import FLOAT32, Dim, DType, Node, Primitive, Type, as_nodes, topological
from cntk2onnx.errors import GraphError

PYTHON_DOMAIN = "cntk2onnx.python"
Backward = Callable[[Node, Mapping[int, Node], Container[Node]], Iterable[tuple[Node, Node]]]
"""(the call, the gradients of some of its results, the nodes that need one) to pairs of an input and its gradient."""


@dataclass(frozen=True, eq=False)
class Foreign(Primitive):
    """It has no value itself; `result` picks one."""

    results: int
    backward: Backward

    def infer(self, *inputs: Node) -> Type:
        if any(x.in_loop for x in inputs):
            raise GraphError("a user function can be inside a recurrence only as an equivalent built from ops")
        return FLOAT32, ()


@dataclass(frozen=True)
class ForeignResult(Pick):
    """One result of a `Foreign`. Differentiation collects the gradients of all before it goes through the call."""


def result(call: Node, index: int, dtype: DType, shape: Sequence[Dim]) -> Node:
    return ForeignResult(index, dtype)(call, *as_nodes(shape))


def no_gradient(*_: object) -> Iterable[tuple[Node, Node]]:
    return ()


@dataclass(frozen=True, eq=False)
class PythonCall(Foreign):
    """No runtime can run its node, so the graph is cut around it. Values between two such calls can be any object."""

    function: Callable[..., Sequence[Any]]
    op_name: str
    """What an equivalent would be registered for."""
    label: str

    @property
    def op_type(self) -> str:
        return f"Call{id(self)}"

    def emit(self, op: Emitter, y: Node, *inputs: Node) -> Emitted:
        op.shared.functions.append(onnx.FunctionProto(name=self.op_type, domain=PYTHON_DOMAIN))
        return op.node(self.op_type, inputs, self.results, PYTHON_DOMAIN)


def python_calls(roots: Iterable[Node]) -> list[PythonCall]:
    return [node.primitive for node in topological(roots) if isinstance(node.primitive, PythonCall)]
