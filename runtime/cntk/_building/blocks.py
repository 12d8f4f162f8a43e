"""Wraps a plain graph as a block, with its types inferred."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from cntk2onnx.errors import Error, GraphError
from cntk2onnx.graph import edit
from cntk2onnx.graph.model import GraphFunction, GraphVariable
from cntk2onnx.lowering.infer import forget_types, infer_types, is_bound


def bound_block(
    root: GraphFunction,
    bindings: Sequence[tuple[GraphVariable, GraphVariable]],
    op_name: str,
    name: str,
    attributes: Mapping[str, Any] | None = None,
) -> GraphFunction:
    """Each binding is a placeholder under `root` and the outer variable that it stands for."""
    if len(dict(bindings)) < len(bindings):
        raise GraphError(f"block {op_name!r} binds a placeholder twice")
    if any(is_bound(inner) for inner, _ in bindings):
        # An inside belongs to one block only, because its types are that block's.
        cloner = edit.Cloner(edit.CloneMethod.share, {})
        root, bindings = cloner.clone(root), [(cloner.copy_of(inner), outer) for inner, outer in bindings]
    function = edit.as_block(root, dict(bindings), op_name, checked_name(name), attributes)
    forget_types(root)
    try:
        infer_types(function.outputs)
    except Error as error:
        raise type(error)(f"{op_name}{f' {name!r}' if name else ''}: {error}") from None
    return function


def checked_name(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a name is a string, not {name!r:.80}; are the arguments in the right order?")
    return name
