"""Serves a Session over HTTP with the Open Inference Protocol v2. It needs the `serve` extra."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from cntk2onnx_runtime.errors import SetupError
from cntk2onnx_runtime.server.limits import Limits

if TYPE_CHECKING:
    from cntk2onnx_runtime.server.app import create_app, listen, serve

__all__ = ["Limits", "create_app", "listen", "serve"]


def __getattr__(name: str) -> Any:
    """The command line reads the default limits for its help, without the web framework."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        import cntk2onnx_runtime.server.app as app
    except ImportError as error:
        raise SetupError(f'serving needs more packages ({error}): pip install "cntk2onnx[serve]"') from error
    return getattr(app, name)
