"""Searching a graph, under the names of `cntk.logging.graph`. `depth` counts levels of blocks; -1 is all."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cntk._building import search
from cntk._building.function import Function, wrap
from cntk.variables import Variable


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
