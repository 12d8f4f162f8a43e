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
    from cntk2onnx.execution.session import Session as Session
    from cntk2onnx.learners import *  # noqa: F403
    from cntk2onnx.train import *  # noqa: F403
    from cntk2onnx.user import *  # noqa: F403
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
_CNTK_NAMES = ("cntk2onnx.building.names", "cntk2onnx.learners", "cntk2onnx.train", "cntk2onnx.user")


def _public_names(home: str) -> list[str]:
    module = importlib.import_module(home)
    return getattr(module, "__all__", None) or [name for name in dir(module) if not name.startswith("_")]


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return [*_HOMES, *(each for home in _CNTK_NAMES for each in _public_names(home))]
    if name.isidentifier() and not name.startswith("_"):
        if name not in _HOMES and importlib.util.find_spec(f"{__name__}.{name}"):
            return importlib.import_module(f"{__name__}.{name}")
        if home := _HOMES.get(name) or next((each for each in _CNTK_NAMES if name in _public_names(each)), None):
            value = globals()[name] = getattr(importlib.import_module(home), name)
            return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
