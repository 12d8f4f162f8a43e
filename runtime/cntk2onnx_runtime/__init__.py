"""Runs files that cntk2onnx exported. It needs only numpy and ONNX Runtime, which the first Session loads."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cntk2onnx_runtime.backend import Backend, OrtBackend
    from cntk2onnx_runtime.errors import DataError, InputError, RunError, SetupError
    from cntk2onnx_runtime.session import Session, Stream
    from cntk2onnx_runtime.signature import Entry, Signature
    from cntk2onnx_runtime.sparse import SparseRows
    from cntk2onnx_runtime.values import PackedValue

__all__ = [
    "Backend",
    "DataError",
    "Entry",
    "InputError",
    "OrtBackend",
    "PackedValue",
    "RunError",
    "Session",
    "SetupError",
    "Signature",
    "SparseRows",
    "Stream",
]

_MODULES = ("errors", "signature", "sparse", "values", "backend", "session")


def __getattr__(name: str) -> Any:
    if name in __all__:
        for module in _MODULES:
            found = vars(importlib.import_module(f"{__name__}.{module}"))
            if name in found:
                return globals().setdefault(name, found[name])
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
