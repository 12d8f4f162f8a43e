"""Finds the definitions of the ops that a model calls."""

from __future__ import annotations

import importlib
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import onnx

HARDMAX = "cntk2onnx.hardmax"
SAMPLING = "cntk2onnx.sampling"
SEQUENCES = "cntk2onnx.sequences"

DOMAINS = {HARDMAX: 1, SAMPLING: 1, SEQUENCES: 1}
"""The version of each domain."""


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
    import onnxscript

    if domain not in DOMAINS:
        raise ValueError(f"There is no custom domain {domain!r}; the domains are {', '.join(DOMAINS)}.")
    # Importing a module compiles its scripts, so only the domains in use are imported.
    module = importlib.import_module(f"{__package__}.{domain.rpartition('.')[2]}")
    script = getattr(module, name, None)
    if not isinstance(script, onnxscript.OnnxFunction):
        raise ValueError(f"The domain {domain} has no op {name!r}.")
    function: onnx.FunctionProto = script.to_function_proto()
    # onnxscript reads a bare annotation such as INT64 as a scalar, and IR version 8 has no such field.
    function.ClearField("value_info")
    for node in function.node:
        # ONNX has no assertion. A runtime reports the name of the node that failed, so the name is the message.
        node.name = node.output[0]
    return function
