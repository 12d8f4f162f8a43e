"""Finds the definitions of the ops that a model calls."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import onnx

HARDMAX = "cntk2onnx.hardmax"
SAMPLING = "cntk2onnx.sampling"
SEQUENCES = "cntk2onnx.sequences"

DOMAINS = {HARDMAX: 1, SAMPLING: 1, SEQUENCES: 1}
"""The version of each domain."""
COMPILED = Path(__file__).with_name("compiled.onnxtxt")


def function_protos(calls: Iterable[tuple[str, str]]) -> list[onnx.FunctionProto]:
    """Define the given (domain, op name) pairs and the ops that they call, each after those that it calls."""
    functions: dict[tuple[str, str], onnx.FunctionProto] = {}

    def add(domain: str, name: str) -> None:
        if (domain, name) not in functions:
            function = _function_proto(domain, name)
            for node in function.node:
                if node.domain:
                    add(node.domain, node.op_type)
            functions[domain, name] = function

    for call in sorted(calls):
        add(*call)
    return list(functions.values())


def _function_proto(domain: str, name: str) -> onnx.FunctionProto:
    if domain not in DOMAINS:
        raise ValueError(f"There is no custom domain {domain!r}; the domains are {', '.join(DOMAINS)}.")
    if (domain, name) not in _library():
        raise ValueError(f"The domain {domain} has no op {name!r}.")
    return copy.deepcopy(_library()[domain, name])


@functools.cache
def _library() -> dict[tuple[str, str], onnx.FunctionProto]:
    import onnx.parser

    functions = onnx.parser.parse_model(COMPILED.read_text(encoding="utf-8")).functions
    for node in (node for function in functions for node in function.node):
        # ONNX has no assertion. A runtime reports the name of the node that failed, so the name is the message.
        node.name = node.output[0]
    return {(function.domain, function.name): function for function in functions}
