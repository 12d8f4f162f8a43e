"""Searching and drawing a graph. `depth` counts levels of blocks; -1 is all."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cntk._building import search
from cntk._building.function import Function, wrap
from cntk._extras import extra
from cntk.variables import Variable
from cntk2onnx.errors import Error


def depth_first_search(root: Function, visitor: Callable[[Any], Any], depth: int = 0) -> list[Any]:
    """The ops and leaves that `visitor` accepts."""
    return [node for node in map(wrap, search.nodes(root.node, depth)) if visitor(node)]


def find_all_with_name(node: Function, node_name: str, depth: int = 0) -> list[Any]:
    return node.find_all_with_name(node_name, depth)


def find_by_name(node: Function, node_name: str, depth: int = 0) -> Any:
    return node.find_by_name(node_name, depth)


def find_by_uid(node: Function, node_uid: str, depth: int = 0) -> Any:
    return next(iter(depth_first_search(node, lambda each: each.uid == node_uid, depth)), None)


def get_node_outputs(node: Function, depth: int = 0) -> list[Variable]:
    """The outputs of all ops."""
    functions = depth_first_search(node, lambda each: isinstance(each, Function), depth)
    return [output for function in functions for output in function.outputs]


def kind_of(leaf: Variable) -> str:
    return next(
        kind for kind in ("Input", "Parameter", "Constant", "Placeholder") if getattr(leaf, f"is_{kind.lower()}")
    )


def plot(root: Function, filename: str | os.PathLike[str] | None = None) -> str:
    """A line of text for each op. With a `filename` in .dot, .svg, .pdf or .png, it also draws the graph there."""
    functions = [node.root_function for node in depth_first_search(root, lambda each: isinstance(each, Function))]
    if filename:
        _draw(root, functions, Path(filename))
    return "\n".join(
        f"{function.op_name}({', '.join(x.uid for x in _shown_inputs(function))}) -> {output.uid};\n"
        for function in reversed(functions)
        for output in reversed(function.outputs)
    )


def _shown_inputs(function: Function) -> list[Variable]:
    return [x for x in function.inputs if not (function.is_block and x.is_constant)]


def _draw(root: Function, functions: list[Function], path: Path) -> None:
    kind = path.suffix.lower()[1:]
    if kind not in ("dot", "svg", "pdf", "png"):
        raise Error(f"a graph is drawn in a .dot, .svg, .pdf or .png file, not in {path}")
    graphviz = extra("graphviz", "logging")
    drawing = graphviz.Digraph(node_attr={"shape": "box", "style": "filled", "fillcolor": "lightgray"})
    numbers: dict[str, str] = {}

    def number(uid: str) -> str:
        return numbers.setdefault(uid, str(len(numbers)))

    def text(*lines: str) -> Any:
        # Names and ids come from the model file. Escaped, they cannot become Graphviz's markup.
        return graphviz.nohtml("\\n".join(graphviz.escape(line) for line in lines if line))

    def shape(x: Variable) -> str:
        return ("[#" + ",*" * (len(x.dynamic_axes) - 1) + "]" if x.dynamic_axes else "") + str(x.shape)

    for function in functions:
        drawing.node(number(function.uid), text(function.op_name, function.name), penwidth="3")
        for x in _shown_inputs(function):
            if not x.is_output and x.uid not in numbers:
                drawing.node(number(x.uid), text(kind_of(x), x.name), shape="egg" if x.dynamic_axes else "box")
            drawing.edge(number(x.owner.uid if x.is_output else x.uid), number(function.uid), text(shape(x)))
    for x in root.outputs:
        drawing.node(number(f"result {x.uid}"), text(x.name or "Output"), shape="egg")
        drawing.edge(number(root.root_function.uid), number(f"result {x.uid}"), text(shape(x)))
    path.write_bytes(drawing.source.encode() if kind == "dot" else drawing.pipe(format=kind))
