"""Names for functions that are made by other functions."""

from __future__ import annotations

import inspect
from typing import Any


def name_functions(module: dict[str, Any]) -> None:
    """Names each such public function after its variable, so that `help`, `pickle` and logs see `relu`, not `build`."""
    for name in module["__all__"]:
        if inspect.isfunction(function := module[name]) and "<locals>" in function.__qualname__:
            function.__name__ = function.__qualname__ = name
            function.__module__ = module["__name__"]
