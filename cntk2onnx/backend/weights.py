"""Keeps a file from storing a weight twice.

Conversion folds what is computed from constants. A weight that two layers read in different forms, as a tied embedding
is read plain and transposed, would so be stored once for each. Such forms are written as ops on the one stored weight
instead, which runtimes fold as they load the file.
"""

from __future__ import annotations

from collections.abc import Container, Iterator

from cntk2onnx.core.emit import Emitter, Instruction
from cntk2onnx.core.node import Given, KnownValue, Node, known_size, topological
from cntk2onnx.core.opsets import InexpressibleError
from cntk2onnx.core.origin import originating

_WORTH_SAVING = 1024
"""Cells. The ops that spare fewer would take as much room as they save."""


def unfold_repeated_weights(op: Emitter, used: Container[str]) -> None:
    """Puts the ops that make the repeated forms at the start of the graph, under the names of their initializers."""
    if op.target.precision == "int8":  # Each form is quantized for the op that reads it.
        return
    recipes = {
        name: node.primitive.recipe
        for node, name in op.shared.constants.items()
        if name in used and isinstance(node.primitive, KnownValue) and node.primitive.recipe is not None
    }
    prelude = Emitter(op.target, op.shared)
    for name in _repeated(recipes):
        try:
            with originating(name):
                made = prelude.name(recipes[name])
        except InexpressibleError:
            continue  # Folding is what lets this opset hold the value.
        if made != name:
            prelude.graph.instructions.append(Instruction("Identity", [made], [name], {}, name=name))
            op.shared.forget(name)
    op.graph.instructions[:0] = prelude.graph.instructions


def _repeated(recipes: dict[str, Node]) -> Iterator[str]:
    """The computed members of each family of forms that takes more room than the given weights that it comes from."""
    family_of: dict[Node, Node] = {}

    def family(node: Node) -> Node:
        while family_of[node] is not node:
            family_of[node] = family_of[family_of[node]]
            node = family_of[node]
        return node

    order = [node for node in topological(recipes.values()) if node.origin is not None]
    for node in order:
        family_of[node] = node
        for x in node.inputs:
            if x in family_of:
                family_of[family(x)] = node
    excess = dict.fromkeys(map(family, order), 0)
    for node in recipes.values():
        excess[family(node)] += known_size(node.shape)
    for node in order:
        if isinstance(node.primitive, Given):
            excess[family(node)] -= known_size(node.shape)
    for name, node in recipes.items():
        if excess[family(node)] > _WORTH_SAVING and not isinstance(node.primitive, Given):
            yield name
