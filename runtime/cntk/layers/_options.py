"""What all layers share: arguments that `default_options` can change, initializers and names."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from cntk._building.function import Function
from cntk.default_options import default_override_or, overridden
from cntk.initializer import glorot_uniform
from cntk.ops import alias, combine

Arguments = ParamSpec("Arguments")
Layer = TypeVar("Layer", bound=Callable[..., Any])


@Function
def identity(keep: Any) -> Any:
    return keep


# The usual defaults. Each stands for its value unless a `default_options` around the call sets that argument.
GLOROT: Any = default_override_or(glorot_uniform())
IDENTITY: Any = default_override_or(identity)
ZERO: Any = default_override_or(0)
NO: Any = default_override_or(False)
YES: Any = default_override_or(True)


def layer(make: Callable[Arguments, Function]) -> Callable[Arguments, Function]:
    """A decorator that gives `make` the current default in place of each `default_override_or`."""
    signature = inspect.signature(make)

    @functools.wraps(make)
    def with_defaults(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Function:
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        call.arguments.update({name: overridden(with_defaults, name, x) for name, x in call.arguments.items()})
        return make(*call.args, **call.kwargs)

    return with_defaults


def named(function: Layer, name: str) -> Layer | Function:
    """`function`, with a name by which its output can be found. A Python function is traced if it is to have one."""
    if not name:
        return function
    graph = Function(function)
    return alias(graph, name) if len(graph.outputs) == 1 else combine(graph, name=name)
