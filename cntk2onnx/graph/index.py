"""Finding things in a graph, and looking through its blocks."""

from __future__ import annotations

import difflib
import functools

from cntk2onnx.errors import GraphError
from cntk2onnx.graph.model import Function, Variable


class GraphIndex:
    """A snapshot of everything that `root` reaches, inside blocks too, outermost first."""

    def __init__(self, root: Function) -> None:
        self.root = root
        self.enclosing: dict[Function, Function | None] = {root: None}
        """Every function, and the block that it lies in."""
        self.variables: dict[Variable, None] = {}
        self._stands_for: dict[Variable, Variable] = {}
        levels = [root]
        for start in levels:
            pending = [start]
            for function in pending:
                self.variables.update(dict.fromkeys([*function.outputs, *function.inputs]))
                for owner in (x.owner for x in function.inputs):
                    if owner is not None and owner not in self.enclosing:
                        self.enclosing[owner] = self.enclosing[function]
                        pending.append(owner)
                if (block := function.block) is not None:
                    self._stands_for.update(zip(function.outputs, block.root.outputs, strict=True))
                    self._stands_for.update(zip(block.placeholders, function.inputs, strict=True))
                    if block.root not in self.enclosing:
                        self.enclosing[block.root] = function
                        levels.append(block.root)
        self._by_id = {variable.uid: variable for variable in reversed(self.variables)}

    def resolve(self, variable: Variable) -> Variable:
        """The leaf or primitive output that a block's output or placeholder stands for."""
        passed = []
        while variable in self._stands_for:
            passed.append(variable)
            variable = self._stands_for[variable]
            if len(passed) > len(self._stands_for):
                raise GraphError(f"{variable.uid} is defined as itself")
        self._stands_for.update(dict.fromkeys(passed, variable))
        return variable

    def outermost(self, variable: Variable) -> Variable:
        """The variable as users see it: the output of the outermost block that returns it."""
        inner = self.resolve(variable)
        return self._outermost.get(inner, inner)

    @functools.cached_property
    def _outermost(self) -> dict[Variable, Variable]:
        return {self.resolve(x): x for x in reversed(self.variables) if x.owner or x not in self._stands_for}

    def blocks_around(self, function: Function) -> list[Function]:
        blocks = []
        block = self.enclosing.get(function)
        while block is not None:
            blocks.append(block)
            block = self.enclosing[block]
        return blocks[::-1]

    def block_path(self, function: Function) -> str:
        return "/".join(
            block.name or (block.block.op_name if block.block else "") for block in self.blocks_around(function)
        )

    def describe(self, function: Function) -> str:
        """The op, name, id and block path, for messages."""
        name, path = f" {function.name!r}" if function.name else "", self.block_path(function)
        return f"{function.op}{name} ({function.uid}){f' in {path}' if path else ''}"

    def select(self, selector: str) -> Variable:
        """The variable with this id, or else with this name. A name outside blocks hides the same name inside them."""
        if selector in self._by_id:
            return self._by_id[selector]
        by_uid = next((function for function in self.enclosing if function.uid == selector), None)
        if by_uid is not None and len(by_uid.outputs) == 1:
            return by_uid.outputs[0]
        named = [x for x in self.variables if x.name == selector and selector]
        for group in (
            [x for x in self.root.outputs if x in named],
            [x for x in named if (self.enclosing[x.owner] is None if x.owner else x not in self._stands_for)],
            named,
        ):
            distinct = list({self.resolve(x): x for x in reversed(group)}.values())
            if len(distinct) == 1:
                return distinct[0]
            if distinct:
                ids = ", ".join(x.uid for x in distinct[:8]) + (", ..." if len(distinct) > 8 else "")
                raise GraphError(f"{len(distinct)} nodes are named {selector!r}; select one by its id: {ids}")
        known = dict.fromkeys(text for x in self.variables for text in (x.name, x.uid) if text)
        near = difflib.get_close_matches(selector, known, cutoff=0.5)
        hint = f"did you mean {' or '.join(map(repr, near))}?" if near else "`cntk2onnx inspect` lists them"
        raise GraphError(f"no node has the name or id {selector!r}; {hint}")
