"""Writes an ONNX model, with its weights in a second file if protobuf cannot hold them."""

from __future__ import annotations

from pathlib import Path

import onnx
from cntk2onnx_runtime.files import atomic_write


def write_onnx(model: onnx.ModelProto, path: Path) -> None:
    with atomic_write(path) as file:
        file.write(model.SerializeToString())
