"""More of the helpers that scripts import from `cntk.internal`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cntk._building.primitives import Tensor, alike
from cntk._building.signatures import required_arguments


def get_data_type(*args: Tensor) -> Any:
    """The type in which an op on these operands computes, or None if only placeholders could tell."""
    return next((x.dtype for x in alike(*args) if x.dtype is not None), None)


def get_python_function_arguments(f: Callable[..., Any]) -> tuple[list[str], dict[str, Any]]:
    """The names of the arguments that have no default, and the annotations."""
    arguments = required_arguments(f)
    return list(arguments), {name: annotation for name, annotation in arguments.items() if annotation is not None}
