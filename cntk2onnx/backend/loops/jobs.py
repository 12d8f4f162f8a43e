"""Gathers all that is read from each loop, so that it runs once and keeps nothing else."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from cntk2onnx.core.loop import EveryStep, FinalState, Loop, Recur
from cntk2onnx.core.node import Node, depths_of, topological


@dataclass(frozen=True)
class Job:
    loop: Loop
    finals: tuple[int, ...]
    """The carries whose final states are read."""
    wanted: list[Node]
    """The nodes of the body that are read at every step."""
    readers: list[Node]
    """The nodes that stand for those final states, and then for those values."""


def find_jobs(roots: Sequence[Node]) -> list[list[Job]]:
    """The loops of a group are independent and over the same sequences. A group needs only the groups before it."""
    readers: defaultdict[Node, list[Node]] = defaultdict(list)
    depths = depths_of(topological(roots), lambda node: isinstance(node.primitive, Recur))
    for node in depths:
        if isinstance(node.primitive, EveryStep | FinalState):
            readers[node.inputs[0]].append(node)
    groups: defaultdict[tuple[int, Node], list[Job]] = defaultdict(list)
    for recur, nodes in readers.items():
        finals = {node: node.primitive.index for node in nodes if isinstance(node.primitive, FinalState)}
        every = [node for node in nodes if node not in finals]
        job = Job(Loop(recur), tuple(finals.values()), [node.inputs[1] for node in every], [*finals, *every])
        groups[max(depths[node] for node in nodes), job.loop.lengths].append(job)  # Equally deep loops are independent.
    return [groups[key] for key in sorted(groups, key=lambda key: key[0])]
