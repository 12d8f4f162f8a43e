"""Turns a Python function into a graph, by calling it once with a variable for each argument."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cntk._building import search
from cntk._building.blocks import bound_block
from cntk._building.running import variables_of
from cntk._building.signatures import declared_type, required_arguments
from cntk.variables import Variable, input_variable, placeholder
from cntk2onnx.formats.v2.schema import UNKNOWN_SHAPE
from cntk2onnx.graph import edit
from cntk2onnx.graph.model import GraphFunction, GraphVariable, Kind

open_arguments = contextvars.ContextVar[frozenset[GraphVariable]]("open_arguments", default=frozenset())
"""The arguments of the Python functions that are being traced right now.

A function that is defined inside one of them may use these freely. They do not count as its own arguments.
"""


def trace(body: Callable[..., Any], annotations: Mapping[str, Any] | None = None) -> GraphFunction:
    """A graph that takes its arguments in the order of `body`'s. `annotations` gives their names if `body` has none."""
    arguments = [_argument(*each) for each in (annotations or required_arguments(body)).items()]
    root = _run(body, arguments)
    outer = open_arguments.get()
    if [x for x in search.leaves(root) if x.kind not in edit.STORED and x not in outer] != arguments:
        _put_in_order(root, arguments)
    return root


def trace_block(body: Callable[..., Any], op_name: str, name: str) -> GraphFunction:
    """Like `trace`, with the graph wrapped as one op."""
    outer = [_argument(*each) for each in required_arguments(body).items()]
    inner = [_stand_in(x) for x in outer]
    return bound_block(_run(body, inner), list(zip(inner, outer, strict=True)), op_name, name)


def _argument(name: str, annotation: object) -> GraphVariable:
    declared = declared_type(annotation)
    if declared is None or declared.shape == UNKNOWN_SHAPE:
        return placeholder(name=name).node
    return input_variable(name=name, **declared).node


def _stand_in(x: GraphVariable) -> GraphVariable:
    """It has no name, as in CNTK, so a search by name finds the outer variable alone."""
    fields: dict[str, Any] = {
        "shape": x.shape,
        "dtype": x.dtype,
        "dynamic_axes": x.dynamic_axes,
        "is_sparse": x.is_sparse,
    }
    return edit.new_leaf(Kind.PLACEHOLDER, **fields)


def _run(body: Callable[..., Any], arguments: Sequence[GraphVariable]) -> GraphFunction:
    token = open_arguments.set(open_arguments.get().union(arguments))
    try:
        returned = body(*map(Variable.of, arguments))
    finally:
        open_arguments.reset(token)
    if returned is None:
        raise TypeError(f"{getattr(body, '__name__', body)} must return a variable, a function or a tuple of them")
    if isinstance(root := getattr(returned, "node", None), GraphFunction):
        return root
    outputs: list[GraphVariable] = []
    for x in variables_of(returned):
        # Results are looked up by variable, so one that is returned twice needs a second identity.
        outputs.append(edit.new_function("NoOp", [x]).outputs[0] if x in outputs else x)
    return edit.combine(outputs)


def _put_in_order(root: GraphFunction, arguments: Sequence[GraphVariable]) -> None:
    """A graph lists its arguments as a search finds them. So they all pass through one block, which has an order."""
    inner = [_stand_in(x) for x in arguments]
    users = [function for function in edit.same_level(root) if any(x in arguments for x in function.inputs)]
    if users:
        ordered = bound_block(edit.combine(inner), list(zip(inner, arguments, strict=True)), "Tuple", "")
        passed = dict(zip(arguments, ordered.outputs, strict=True))
        edit.set_inputs({function: [passed.get(x, x) for x in function.inputs] for function in users})
