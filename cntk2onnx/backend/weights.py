"""Keeps a file from storing a weight twice.

Conversion folds what is computed from constants. A weight that two layers read in different forms, as a tied embedding
is read plain and transposed, would so be stored once for each. Such forms are written as ops on the one stored weight
instead, which runtimes fold as they load the file.
"""

from __future__ import annotations

from collections.abc import Container, Iterator

from cntk2onnx.core.emit import Emitter, Graph, Instruction
from cntk2onnx.core.node import Given, KnownValue, Node, known_size, topological
from cntk2onnx.core.opsets import InexpressibleError
from cntk2onnx.core.origin import originating

_WORTH_SAVING = 1024
"""Cells. The ops that spare fewer would take as much room as they save."""


def unfold_repeated_weights(op: Emitter, used: Container[str]) -> bool:
    """Puts the ops that make the repeated forms at the start of the graph, under the names of their initializers.

    Returns whether there were any.
    """
    if op.target.precision == "int8":  # Each form is quantized for the op that reads it.
        return False
    recipes = {
        name: node.primitive.recipe
        for node, name in op.shared.constants.items()
        if name in used and isinstance(node.primitive, KnownValue) and node.primitive.recipe is not None
    }
    if op.target.any_runtime:
        pinned = _needed_as_initializers(op.graph)
        recipes = {name: x for name, x in recipes.items() if name not in pinned or isinstance(x.primitive, Given)}
    # All are removed first, so that no recipe takes one of them for an equal constant that it needs.
    folded = {name: op.shared.initializers.pop(name) for name in _repeated(recipes)}
    op.shared.constants = {node: name for node, name in op.shared.constants.items() if name not in folded}
    prelude = Emitter(op.target, op.shared)
    for name, array in folded.items():
        try:
            with originating(name):
                made = prelude.name(recipes[name])
        except InexpressibleError:  # Folding is what lets this opset hold the value.
            op.shared.initializers[name] = array
        else:
            # Not an Identity: ONNX Runtime loses its result if it also fuses `name * (1 / x)`, and refuses the file.
            same_shape = prelude.vector(array.shape)
            prelude.graph.instructions.append(Instruction("Reshape", [made, same_shape], [name], {}, name=name))
    op.graph.instructions[:0] = prelude.graph.instructions
    return bool(folded)


def _needed_as_initializers(graph: Graph) -> set[str]:
    """OpenVINO lets a Scan's body read no other outer values, and several runtimes take no others for a cell."""
    names: set[str] = set()
    graphs = [graph]
    for each in graphs:
        for instruction in each.instructions:
            graphs += [value for value in instruction.attributes.values() if isinstance(value, Graph)]
            if each is not graph or instruction.op_type in ("LSTM", "GRU", "RNN"):
                names.update(instruction.inputs)
    return names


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
