"""The folder layout of ONNX's own backend tests, which most runtimes can be pointed at."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import onnx
from numpy.typing import NDArray

from cntk2onnx.backend.onnx_file import write_onnx


def write_test(
    folder: Path, model: onnx.ModelProto, sets: Iterable[Mapping[str, NDArray[Any]]], tolerances: Mapping[str, float]
) -> None:
    """Each of `sets` has every input and output of `model`, by name. Test runners feed no input with a default."""
    defaults = {tensor.name for tensor in model.graph.initializer}
    inputs = [each for each in model.graph.input if each.name not in defaults]
    folder.mkdir(parents=True, exist_ok=True)
    write_onnx(model, folder / "model.onnx")
    (folder / "data.json").write_text(json.dumps(tolerances))
    for number, tensors in enumerate(sets):
        data_set = folder / f"test_data_set_{number}"
        data_set.mkdir()
        for side, declared in (("input", inputs), ("output", model.graph.output)):
            for index, name in enumerate(each.name for each in declared):
                onnx.save_tensor(onnx.numpy_helper.from_array(tensors[name], name), data_set / f"{side}_{index}.pb")
