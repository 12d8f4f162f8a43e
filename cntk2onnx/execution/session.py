"""`Session`: the runtime's session, which also takes what has yet to be converted."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import cntk2onnx_runtime
from cntk2onnx.formats.load import is_onnx

if TYPE_CHECKING:
    from cntk2onnx.api import Model
    from cntk2onnx_runtime.backend import Model as Exported


class Session(cntk2onnx_runtime.Session):
    """Runs an ONNX file, its bytes or a ModelProto. A CNTK file or a graph is converted first, with the defaults."""

    def __init__(self, model: Model | Exported, device: str = "cpu", threads: int | None = None) -> None:
        if isinstance(model, str | os.PathLike):
            is_exported = is_onnx(model)
        else:
            is_exported = isinstance(model, bytes) or hasattr(type(model), "SerializeToString")
        if is_exported:
            super().__init__(model, device, threads)  # type: ignore[arg-type]
        else:
            self._attach(_converted(model, device, threads), device)  # type: ignore[arg-type]


def _converted(model: Model, device: str, threads: int | None) -> cntk2onnx_runtime.Backend:
    """Unlike an exported file, it can call user functions in Python."""
    from cntk2onnx.api import root_of
    from cntk2onnx.execution.stages import backend_of
    from cntk2onnx.export.options import Options
    from cntk2onnx.export.pipeline import export

    return backend_of(export(root_of(model), Options(), allow_python=True), device, threads)
