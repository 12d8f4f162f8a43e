"""Layers that are made of other layers."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from cntk.layers._options import identity, named

__all__ = ["For", "ResNetBlock", "Sequential", "SequentialClique"]


def Sequential(layers: Any, name: str = "") -> Any:
    """Applies a list of layers or Python functions one after another. Those in a tuple are applied side by side."""
    if not isinstance(layers, list):
        return layers
    chain = identity
    for each in layers:
        chain = chain >> Sequential(each)
    return named(chain, name)


def For(what_range: Iterable[Any], constructor: Callable[..., Any], name: str = "") -> Any:
    """A `Sequential` of the layers that `constructor(i)`, or `constructor()`, makes for each item of the range."""
    if not inspect.isfunction(constructor):
        raise ValueError(f"the constructor is a Python function that returns a layer, not {constructor!r:.80}")
    takes_item = bool(inspect.getfullargspec(constructor).args)
    return Sequential([constructor(item) if takes_item else constructor() for item in what_range], name)


def SequentialClique(functions: Sequence[Callable[..., Any]], name: str = "") -> Any:
    """Like `Sequential`, but each function gets the sum of the input and of all earlier outputs."""

    def clique(x: Any) -> Any:
        for function in functions[:-1]:
            x = x + function(x)
        return functions[-1](x)

    return named(clique, name)


def ResNetBlock(f: Callable[..., Any], name: str = "") -> Any:
    """`f(x) + x`."""
    return named(lambda x: f(x) + x, name)
