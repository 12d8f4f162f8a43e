"""Defaults for the arguments of layers, set for the length of a `with` statement."""

from __future__ import annotations

import contextvars
import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from cntk2onnx.errors import UnsupportedError

__all__ = [
    "default_options", "default_options_for", "default_override_or", "get_default_override", "get_global_option",
    "is_default_override", "set_global_option",
]  # fmt: skip


@dataclass(eq=False)
class _OptionScope:
    functions: Collection[object] | None
    options: dict[str, Any]

    def __enter__(self) -> _OptionScope:
        _scopes.set((self, *_scopes.get()))
        return self

    def __exit__(self, *exception: object) -> None:
        _scopes.set(_scopes.get()[1:])


_scopes = contextvars.ContextVar[tuple[_OptionScope, ...]]("default_options", default=())
"""The innermost comes first."""
_global_options: dict[str, Any] = {}


def default_options(**kwargs: Any) -> _OptionScope:
    """`with default_options(activation=relu):` changes the default of that argument for every layer made inside."""
    return _OptionScope(None, kwargs)


def default_options_for(functions: Any, **kwargs: Any) -> _OptionScope:
    """Like `default_options`, for one kind of layer or a list of them."""
    return _OptionScope(functions if isinstance(functions, list) else [functions], kwargs)


@dataclass(frozen=True)
class default_override_or:
    """The default of an argument that `default_options` can change."""

    value: Any


def is_default_override(value: object) -> bool:
    return isinstance(value, default_override_or)


def overridden(function: object, name: str, given: Any) -> Any:
    """What was given for the argument `name` of `function` or, if nothing was, its current default."""
    if not isinstance(given, default_override_or):
        return given
    for scope in _scopes.get():
        if name in scope.options and (scope.functions is None or function is None or function in scope.functions):
            return scope.options[name]
    return given.value


def get_default_override(function_or_class: Callable[..., Any] | None, **kwargs: Any) -> Any:
    """For a script's own layers: `init = get_default_override(MyLayer, init=init)`."""
    if len(kwargs) != 1:
        raise TypeError(f"get_default_override takes one keyword argument, not {len(kwargs)}")
    ((name, given),) = kwargs.items()
    if function_or_class is not None:
        if not (inspect.isfunction(function_or_class) or inspect.isclass(function_or_class)):
            raise ValueError(f"expected a Python function or a class, not {function_or_class!r:.80}")
        if name not in inspect.signature(function_or_class).parameters:
            raise TypeError(f"{function_or_class.__name__} has no argument named {name!r}")
    return overridden(function_or_class, name, given)


def set_global_option(key: str, value: Any) -> None:
    if key == "python_operand_order" and not value:
        raise UnsupportedError("`arguments` is always in Python's order; feed the inputs by name or by variable")
    _global_options[key] = value


def get_global_option(key: str, default_value: Any) -> Any:
    return _global_options.get(key, default_value)
