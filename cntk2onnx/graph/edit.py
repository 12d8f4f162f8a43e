"""Making functions, and the edits that restructure a graph: blocks, replacement and cloning."""

from __future__ import annotations

import enum
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from cntk2onnx.errors import GraphError
from cntk2onnx.graph.index import GraphIndex
from cntk2onnx.graph.model import Block, GraphFunction, GraphVariable, Kind

STORED = (Kind.PARAMETER, Kind.CONSTANT)

_numbers = itertools.count()
_NUMBERED = re.compile(r"[A-Za-z]+(\d{1,9})")


class CloneMethod(enum.Enum):
    """What a clone does with parameters: use the same ones, copy them, or copy them as constants."""

    share = "share"
    clone = "clone"
    freeze = "freeze"


def new_uid(stem: str) -> str:
    return f"{stem}{next(_numbers)}"


def reserve_uids(root: GraphFunction) -> None:
    """Keeps new ids clear of those in a loaded graph."""
    global _numbers
    taken = (int(match[1]) for x in GraphIndex(root).variables if (match := _NUMBERED.match(x.uid)))
    _numbers = itertools.count(max(next(_numbers), max(taken, default=0) + 1))


def make_uids_unique(root: GraphFunction) -> None:
    """Renames the repeats that come from joining graphs of different files. Exports tell state apart by id."""
    index = GraphIndex(root)
    groups: list[Iterable[GraphFunction | GraphVariable]] = [index.enclosing, index.variables]
    for nodes in groups:
        taken = set()
        for node in nodes:
            while node.uid in taken:
                node.uid = new_uid(f"{node.uid}_")
            taken.add(node.uid)


def new_leaf(kind: Kind, name: str = "", **fields: Any) -> GraphVariable:
    return GraphVariable(kind, new_uid(kind.value.capitalize()), name, **fields)


def new_function(
    op: str,
    inputs: Sequence[GraphVariable],
    attributes: Mapping[str, Any] | None = None,
    name: str = "",
    outputs: int = 1,
) -> GraphFunction:
    function = GraphFunction(op, new_uid(op), name, list(inputs), dict(attributes or {}))
    function.outputs = [
        GraphVariable(Kind.OUTPUT, f"{function.uid}_Output_{i}", name, owner=function) for i in range(outputs)
    ]
    return function


def combine(variables: Sequence[GraphVariable], name: str = "") -> GraphFunction:
    return GraphFunction("Combine", new_uid("Combine"), name, list(variables), outputs=list(variables))


def same_level(root: GraphFunction) -> list[GraphFunction]:
    """What `root` depends on, itself included, without looking into blocks."""
    found, seen = [root], {root}
    for function in found:
        for variable in function.inputs:
            if variable.owner is not None and variable.owner not in seen:
                seen.add(variable.owner)
                found.append(variable.owner)
    return found


def as_block(
    inside: GraphFunction,
    bindings: Mapping[GraphVariable, GraphVariable],
    op_name: str,
    name: str = "",
    attributes: Mapping[str, Any] | None = None,
) -> GraphFunction:
    """`bindings` gives the outer variable for each placeholder of `inside`."""
    for variable in bindings:
        if variable.kind != Kind.PLACEHOLDER:
            raise GraphError(f"block {op_name!r} can only bind placeholders, and {label(variable)} is none")
    for variable in (x for function in same_level(inside) for x in function.inputs):
        if variable.kind in (Kind.INPUT, Kind.PLACEHOLDER) and variable not in bindings:
            raise GraphError(f"block {op_name!r} uses {label(variable)}, which is not one of its bound placeholders")
    function = new_function("Block", list(bindings.values()), attributes, name, len(inside.outputs))
    function.block = Block(op_name, inside, list(bindings))
    return function


def replace_placeholders(
    root: GraphFunction, replacements: Mapping[GraphVariable, GraphVariable]
) -> dict[GraphFunction, list[GraphVariable]]:
    """Edits the graph in place. Returns the former inputs of each changed function, for `set_inputs` to undo it."""
    former = {f: f.inputs for f in same_level(root) if any(x in replacements for x in f.inputs)}
    used = {x for inputs in former.values() for x in inputs}
    for variable in replacements:
        if variable.kind != Kind.PLACEHOLDER:
            raise GraphError(f"{label(variable)} is not a placeholder; to replace it, clone with a substitution")
        if variable not in used:
            raise GraphError(f"{label(variable)} is not part of this function")
    set_inputs({function: [replacements.get(x, x) for x in inputs] for function, inputs in former.items()})
    return former


def set_inputs(inputs: Mapping[GraphFunction, list[GraphVariable]]) -> None:
    for function, variables in inputs.items():
        function.inputs = variables
        if function.op == "Combine":
            function.outputs = list(variables)


def label(variable: GraphVariable) -> str:
    return f"the {variable.kind.value} {variable.name or variable.uid!r}"


class Cloner:
    """Copies a graph down to its substituted variables. What they are replaced with is used as it is."""

    def __init__(self, method: CloneMethod, substitutions: Mapping[GraphVariable, GraphVariable]) -> None:
        self._method, self._substitutions = method, substitutions
        self.substituted: set[GraphVariable] = set()
        self._copies: dict[GraphVariable, GraphVariable] = {}
        self._enclosing: dict[GraphFunction, GraphFunction | None] = {}
        """For each new function, the new block that it lies in."""
        self._pending: list[tuple[GraphFunction, GraphFunction]] = []

    def clone(self, root: GraphFunction) -> GraphFunction:
        result = self._root(root, None)
        for original, copy in self._pending:
            # The inside of a block may add inputs to it, so it is copied after the block's own.
            copy.inputs = [self.copy_of(x, self._enclosing[copy]) for x in original.inputs]
            if original.block is not None:
                placeholders = [self._leaf(x) for x in original.block.placeholders]
                self._copies.update(zip(original.block.placeholders, placeholders, strict=True))
                copy.block = Block(original.block.op_name, original.block.root, placeholders)
                copy.block.root = self._root(original.block.root, copy)
        return result

    def _root(self, root: GraphFunction, block: GraphFunction | None) -> GraphFunction:
        outputs = [self.copy_of(x, block) for x in root.outputs]
        owner = outputs[0].owner if outputs else None
        if root.op == "Combine" or owner is None or any(x in self._substitutions for x in root.outputs):
            return combine(outputs, root.name)
        return owner

    def copy_of(self, variable: GraphVariable, block: GraphFunction | None = None) -> GraphVariable:
        if variable in self._substitutions:
            self.substituted.add(variable)
            return self._passed_into(block, self._substitutions[variable])
        if variable not in self._copies:
            if variable.owner is None:
                self._copies[variable] = self._leaf(variable)
            else:
                self._start(variable.owner, block)
        return self._copies[variable]

    def _start(self, original: GraphFunction, block: GraphFunction | None) -> None:
        copy = GraphFunction(original.op, new_uid(original.op), original.name, attributes=dict(original.attributes))
        copy.outputs = [replace(x, uid=f"{copy.uid}_Output_{i}", owner=copy) for i, x in enumerate(original.outputs)]
        self._copies.update(zip(original.outputs, copy.outputs, strict=True))
        self._enclosing[copy] = block
        self._pending.append((original, copy))

    def _leaf(self, variable: GraphVariable) -> GraphVariable:
        if variable.kind in STORED and self._method == CloneMethod.share:
            return variable
        frozen = variable.kind == Kind.PARAMETER and self._method == CloneMethod.freeze
        kind = Kind.CONSTANT if frozen else variable.kind
        # Values are replaced and never written into, so a copy can share the array.
        uid, needs_gradient = new_uid(kind.value.capitalize()), variable.needs_gradient and not frozen
        return replace(variable, kind=kind, uid=uid, needs_gradient=needs_gradient)

    def _passed_into(self, block: GraphFunction | None, variable: GraphVariable) -> GraphVariable:
        """Only stored values may be used inside a block directly. Anything else becomes one more of its inputs."""
        blocks = []
        while block is not None and variable.kind not in STORED:
            blocks.append(block)
            block = self._enclosing[block]
        for outer in reversed(blocks):
            assert outer.block is not None
            if variable not in outer.inputs:
                outer.inputs.append(variable)
                outer.block.placeholders.append(new_leaf(Kind.PLACEHOLDER, variable.name))
            variable = outer.block.placeholders[outer.inputs.index(variable)]
        return variable
