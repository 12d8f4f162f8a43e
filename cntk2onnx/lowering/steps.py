"""The primitive ops that some variables need, with blocks looked through, in an order that they can run in."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from cntk2onnx.graph.index import GraphIndex
from cntk2onnx.graph.model import GraphFunction, GraphVariable

T = TypeVar("T")


@dataclass(eq=False)
class Step:
    function: GraphFunction
    op: str
    attributes: Mapping[str, Any]
    inputs: list[GraphVariable]
    """Leaves or outputs of other steps, never a block's outputs or placeholders."""


class Steps(dict[GraphFunction, Step]):
    def __init__(
        self,
        index: GraphIndex,
        outputs: Iterable[GraphVariable],
        given: Container[GraphVariable] = (),
        shortcut: Callable[[GraphIndex, Step, Container[GraphVariable]], Step] = lambda index, step, given: step,
    ) -> None:
        """The search ends at the `given` variables."""
        super().__init__()
        self._given = given
        self.leaves: list[GraphVariable] = []
        """In the order that a depth-first search meets them."""
        seen: set[GraphVariable] = set()
        pending = [index.resolve(x) for x in outputs][::-1]
        while pending:
            variable = pending.pop()
            function = variable.owner
            if variable in seen:
                continue
            seen.add(variable)
            if function is None or variable in given:
                self.leaves.append(variable)
            elif function not in self:
                inputs = [index.resolve(x) for x in function.inputs]
                step = self[function] = shortcut(index, Step(function, function.op, function.attributes, inputs), given)
                pending += reversed(step.inputs)

    def producer(self, variable: GraphVariable) -> Step | None:
        return None if variable.owner is None or variable in self._given else self[variable.owner]

    def producers(self, variables: Iterable[GraphVariable]) -> list[Step]:
        return [step for step in map(self.producer, variables) if step is not None]

    def upstream(self, variables: Iterable[GraphVariable]) -> set[GraphVariable]:
        """The variables and all that they depend on."""
        return _closure(variables, lambda x: step.inputs if (step := self.producer(x)) else ())

    def downstream(self, variables: Iterable[GraphVariable]) -> set[GraphVariable]:
        """The variables and all that depends on them."""
        readers: dict[GraphVariable, list[GraphVariable]] = {}
        for step in self.values():
            for x in step.inputs:
                readers.setdefault(x, []).extend(step.function.outputs)
        return _closure(variables, lambda x: readers.get(x, ()))


def _closure(
    start: Iterable[GraphVariable], neighbours: Callable[[GraphVariable], Iterable[GraphVariable]]
) -> set[GraphVariable]:
    found = set(start)
    pending = list(found)
    while pending:
        new = set(neighbours(pending.pop())) - found
        found |= new
        pending += new
    return found


def components(steps: Iterable[T], needs: Callable[[T], Sequence[T]]) -> Iterator[list[T]]:
    """The strongly connected components, each after those it needs (Tarjan's algorithm, without recursion)."""
    low: dict[T, float] = {}
    open_steps: list[T] = []
    for root in steps:
        stack: list[tuple[T, int, Iterator[T]]] = []
        entering = None if root in low else root
        while entering is not None or stack:
            if entering is not None:
                low[entering] = len(open_steps)
                stack.append((entering, len(open_steps), iter(needs(entering))))
                open_steps.append(entering)
            step, depth, remaining = stack[-1]
            entering = next((other for other in remaining if other not in low), None)
            if entering is None:
                stack.pop()
                low[step] = min(low[other] for other in (step, *needs(step)))
                if low[step] == depth:
                    component = open_steps[depth:]
                    del open_steps[depth:]
                    low.update(dict.fromkeys(component, float("inf")))
                    yield component
