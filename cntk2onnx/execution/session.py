"""`Session`: the runtime's session, which also takes what has yet to be converted."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import TYPE_CHECKING

import cntk2onnx_runtime
from cntk2onnx.export.options import Options
from cntk2onnx.formats.load import is_onnx
from cntk2onnx_runtime.backend import check_device, parse_device

if TYPE_CHECKING:
    from cntk2onnx.api import Model
    from cntk2onnx_runtime.backend import Model as Exported


class Session(cntk2onnx_runtime.Session):
    """Runs an ONNX file, its bytes or a ModelProto. A CNTK model or a graph is first converted for the device."""

    def __init__(self, model: Model | Exported, device: str = "cpu", threads: int | None = None) -> None:
        if isinstance(model, str | os.PathLike | bytes | bytearray | memoryview):
            is_exported = is_onnx(model)
        else:
            is_exported = hasattr(type(model), "SerializeToString")
        if is_exported:
            super().__init__(model, device, threads)  # type: ignore[arg-type]
        else:
            self._attach(_converted(model, device, threads), device)  # type: ignore[arg-type]


def options_for(device: str, options: Options) -> Options:
    """The options with the device's target, unless they choose one. An unusable device fails before converting."""
    check_device(device)
    if parse_device(device)[0] == "cuda" and options.target is None and options.opset is None:
        return replace(options, target="cuda")
    return options


def _converted(model: Model, device: str, threads: int | None) -> cntk2onnx_runtime.Backend:
    """Unlike an exported file, it can call user functions in Python."""
    from cntk2onnx.api import root_of
    from cntk2onnx.execution.stages import backend_of
    from cntk2onnx.export.pipeline import export

    options = options_for(device, Options())
    return backend_of(export(root_of(model), options, allow_python=True), device, threads)
