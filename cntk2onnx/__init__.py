"""Converts trained CNTK models to ONNX, without CNTK.

Names load on first use, so that importing the package and `cntk2onnx --help` stay quick.
"""

from __future__ import annotations

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cntk2onnx.api import convert as convert
    from cntk2onnx.building.names import *  # noqa: F403
    from cntk2onnx.errors import Error as Error
    from cntk2onnx.errors import FormatError as FormatError
    from cntk2onnx.errors import GraphError as GraphError
    from cntk2onnx.errors import UnsupportedError as UnsupportedError
    from cntk2onnx.session import Session as Session
    from cntk2onnx_runtime import PackedValue as PackedValue

_HOMES = {
    "convert": "cntk2onnx.api",
    "Error": "cntk2onnx.errors",
    "FormatError": "cntk2onnx.errors",
    "GraphError": "cntk2onnx.errors",
    "UnsupportedError": "cntk2onnx.errors",
    "PackedValue": "cntk2onnx_runtime",
    "Session": "cntk2onnx.session",
}
_CNTK_NAMES = "cntk2onnx.building.names"


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return [*_HOMES, *(each for each in dir(importlib.import_module(_CNTK_NAMES)) if not each.startswith("_"))]
    if name.isidentifier() and not name.startswith("_"):
        if name not in _HOMES and importlib.util.find_spec(f"{__name__}.{name}"):
            return importlib.import_module(f"{__name__}.{name}")
        if hasattr(home := importlib.import_module(_HOMES.get(name, _CNTK_NAMES)), name):
            value = globals()[name] = getattr(home, name)
            return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
