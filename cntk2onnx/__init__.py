"""Converts trained CNTK models to ONNX, without CNTK.

Names load on first use, so that importing the package and `cntk2onnx --help` stay quick. Any name that is not the
converter's own is that of the `cntk` package, so `import cntk2onnx as C` works like `import cntk as C`.
"""

from __future__ import annotations

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cntk import *  # noqa: F403
    from cntk2onnx.api import convert as convert
    from cntk2onnx.errors import Error as Error
    from cntk2onnx.errors import FormatError as FormatError
    from cntk2onnx.errors import GraphError as GraphError
    from cntk2onnx.errors import UnsupportedError as UnsupportedError
    from cntk2onnx.execution.session import Session as Session
    from cntk2onnx_runtime import PackedValue as PackedValue

_HOMES = {
    "convert": "cntk2onnx.api",
    "Error": "cntk2onnx.errors",
    "FormatError": "cntk2onnx.errors",
    "GraphError": "cntk2onnx.errors",
    "UnsupportedError": "cntk2onnx.errors",
    "PackedValue": "cntk2onnx_runtime",
    "Session": "cntk2onnx.execution.session",
}


def _is_submodule(name: str) -> bool:
    return importlib.util.find_spec(f"{__name__}.{name}") is not None


def __dir__() -> list[str]:
    library = (name for name in dir(importlib.import_module("cntk")) if not name.startswith("_"))
    return [*_HOMES, *(name for name in library if name not in _HOMES and not _is_submodule(name))]


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return __dir__()
    if name.isidentifier() and not name.startswith("_"):
        # `from cntk2onnx import core` asks here first, and must not get `cntk.core`.
        if name not in _HOMES and _is_submodule(name):
            return importlib.import_module(f"{__name__}.{name}")
        home = importlib.import_module(_HOMES.get(name, "cntk"))
        if hasattr(home, name):
            return globals().setdefault(name, getattr(home, name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
