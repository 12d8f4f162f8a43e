"""Finding things in a graph, and looking through its blocks."""

from __future__ import annotations

import difflib
import functools

from cntk2onnx.errors import GraphError
from cntk2onnx.graph.model import GraphFunction, GraphVariable


class GraphIndex:
    """A snapshot of everything that `root` reaches, inside blocks too, outermost first."""

    def __init__(self, root: GraphFunction) -> None:
        self.root = root
        self.enclosing: dict[GraphFunction, GraphFunction | None] = {root: None}
        """Every function, and the block that it lies in."""
        self.variables: dict[GraphVariable, None] = {}
        self._stands_for: dict[GraphVariable, GraphVariable] = {}
        self._paths: dict[GraphFunction | None, str] = {}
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

    def resolve(self, variable: GraphVariable) -> GraphVariable:
        """The leaf or primitive output that a block's output or placeholder stands for."""
        passed = []
        while variable in self._stands_for:
            passed.append(variable)
            variable = self._stands_for[variable]
            if len(passed) > len(self._stands_for):
                raise GraphError(f"{variable.uid} is defined as itself")
        self._stands_for.update(dict.fromkeys(passed, variable))
        return variable

    def outermost(self, variable: GraphVariable) -> GraphVariable:
        """The variable as users see it: the output of the outermost block that returns it."""
        inner = self.resolve(variable)
        return self._outermost.get(inner, inner)

    @functools.cached_property
    def _outermost(self) -> dict[GraphVariable, GraphVariable]:
        return {self.resolve(x): x for x in reversed(self.variables) if x.owner or x not in self._stands_for}

    def blocks_around(self, function: GraphFunction) -> list[GraphFunction]:
        blocks = []
        block = self.enclosing.get(function)
        while block is not None:
            blocks.append(block)
            block = self.enclosing[block]
        return blocks[::-1]

    def block_path(self, function: GraphFunction) -> str:
        innermost = self.enclosing.get(function)
        if innermost not in self._paths:
            blocks = self.blocks_around(function)
            self._paths[innermost] = "/".join(x.name or (x.block.op_name if x.block else "") for x in blocks)
        return self._paths[innermost]

    def describe(self, function: GraphFunction) -> str:
        """The op, name, id and block path, for messages."""
        name, path = f" {function.name!r}" if function.name else "", self.block_path(function)
        return f"{function.op}{name} ({function.uid}){f' in {path}' if path else ''}"

    @functools.cached_property
    def _by_id(self) -> dict[str, GraphVariable]:
        functions = {f.uid: f.outputs[0] for f in reversed(self.enclosing) if len(f.outputs) == 1}
        return functions | {x.uid: x for x in reversed(self.variables)}

    @functools.cached_property
    def _by_name(self) -> dict[str, list[GraphVariable]]:
        named: dict[str, list[GraphVariable]] = {}
        for x in self.variables:
            if x.name:
                named.setdefault(x.name, []).append(x)
        return named

    @functools.cached_property
    def _results(self) -> set[GraphVariable]:
        return set(self.root.outputs)

    def select(self, selector: str) -> GraphVariable:
        """The variable with this id, or else with this name. A name outside blocks hides the same name inside them."""
        if selector in self._by_id:
            return self._by_id[selector]
        named = self._by_name.get(selector, [])
        for group in (
            [x for x in named if x in self._results],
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
