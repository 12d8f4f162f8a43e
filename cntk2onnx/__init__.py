"""Converts trained CNTK models to ONNX, without CNTK.

Names load on first use, so that importing the package and `cntk2onnx --help` stay quick.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cntk2onnx_runtime import PackedValue as PackedValue
    from cntk2onnx_runtime import Session as Session

    from cntk2onnx.api import convert as convert
    from cntk2onnx.errors import Error as Error
    from cntk2onnx.errors import FormatError as FormatError
    from cntk2onnx.errors import GraphError as GraphError
    from cntk2onnx.errors import UnsupportedError as UnsupportedError

_HOMES = {
    "convert": "cntk2onnx.api",
    "Error": "cntk2onnx.errors",
    "FormatError": "cntk2onnx.errors",
    "GraphError": "cntk2onnx.errors",
    "UnsupportedError": "cntk2onnx.errors",
    "PackedValue": "cntk2onnx_runtime",
    "Session": "cntk2onnx_runtime",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return value
