"""Printing a graph, fixing the seeds, and profiling."""

from __future__ import annotations

from cntk._building import search
from cntk._building.function import Function, wrap
from cntk._building.seeds import set_fixed_random_seed
from cntk._building.signatures import type_of
from cntk.debugging.debug import *  # noqa: F403
from cntk.debugging.profiler import *  # noqa: F403
from cntk2onnx.execution import settings


def force_deterministic(seed: int) -> None:
    """Makes `seed` the seed of every initializer and random op that is given none, and asks for exact repeats."""
    set_fixed_random_seed(seed)
    settings.set_deterministic(True)


def dump_signature(root: Function, tag: object = None) -> None:
    print(root)


def dump_function(root: Function, tag: object = None) -> None:
    """Prints the signature, and then a line for each op and leaf, also those inside blocks."""
    dump_signature(root)
    for node in map(wrap, search.nodes(root.node, -1)):
        if isinstance(node, Function):
            operands = ", ".join(x.name or x.uid for x in node.inputs)
            results = ", ".join(f"{x.name or x.uid}: {type_of(x)}" for x in node.outputs)
            print(f"  {node.op_name:20} ({operands}) -> {results}")
        else:
            print(f"  {node.node.kind.value.capitalize():20} {node.name or node.uid}: {type_of(node)}")
