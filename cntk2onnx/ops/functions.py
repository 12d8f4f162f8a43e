"""Where scripts import `Function`, `CloneMethod` and `load_model` from. It holds no ops."""

from typing import Any

import cntk2onnx


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(cntk2onnx, name)
