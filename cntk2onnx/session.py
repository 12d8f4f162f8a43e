"""`Session`: the runtime's session, which also takes what has yet to be converted."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import cntk2onnx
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
        super().__init__(model if is_exported else cntk2onnx.convert(model), device, threads)  # type: ignore[arg-type]
