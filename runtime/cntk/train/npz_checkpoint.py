"""Reads the checkpoints of cntk2onnx 0.1: one .npz file of arrays, with a JSON header among them."""

from __future__ import annotations

import json
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cntk.learners.learner import SAVED_RATE, Learner
from cntk.learners.schedules import Schedule
from cntk2onnx.core.node import Array
from cntk2onnx.errors import FormatError, GraphError
from cntk2onnx.graph.edit import STORED
from cntk2onnx.graph.index import GraphIndex
from cntk2onnx.graph.model import GraphFunction, GraphVariable

MAGIC = b"PK\x03\x04"
_FORMAT, _VERSION = "cntk2onnx checkpoint", 1
_SLOTS = ("velocity", "variance", "mean")
"""In the order that CNTK joins them."""


@dataclass(frozen=True)
class Contents:
    """A checkpoint of either format, matched with the trainer's graph."""

    values: dict[GraphVariable, Array]
    random: dict[GraphFunction, Sequence[int]]
    """The seed and the offset of each random op."""
    learners: Sequence[dict[str, Any]]
    external_state: dict[str, Any]


def read_npz(path: Path, root: GraphFunction, learners: Sequence[Learner]) -> Contents:
    """`root` combines the criteria and then the model. The file has everything by its position under that."""
    header, arrays = _read(path)
    index = GraphIndex(root)
    stored = [x for x in index.variables if x.kind in STORED]
    drawing = [function for function in index.enclosing if "rngSeed" in function.attributes]
    for what, saved, here in (
        ("parameters and constants", header["names"], stored),
        ("learners", header["rates"], learners),
        ("random nodes", header["random"], drawing),
    ):
        if len(saved) != len(here):
            raise GraphError(f"it has {len(saved)} {what}, and the trainer has {len(here)}")
    for name, x in zip(header["names"], stored, strict=True):
        if name != x.name:
            raise GraphError(f"it has {name!r} where the trainer has {x.name!r}")

    states = []
    for number, (learner, rate) in enumerate(zip(learners, header["rates"], strict=True)):
        samples, sweeps, minibatches = arrays[f"learner {number}: progress"].tolist()
        schedule = Schedule(
            tuple(rate["values"]), tuple(rate["changes"]), not rate["by_sweep"], rate["minibatch_size"] or 0
        )
        state = {"sample_count": samples, "sweepCount": sweeps, "minibatchCount": minibatches, "smoothed_gradients": []}
        for x in learner.graph_parameters:
            keys = (f"learner {number}: {slot} of value {stored.index(x)}" for slot in _SLOTS)
            slots = [arrays[key] for key in keys if key in arrays]
            state["smoothed_gradients"].append(np.array(slots or 0, x.dtype))
            if len(slots) == 2:
                state["smoothed_count"] = minibatches
        states.append(state | {SAVED_RATE: schedule.as_saved()})
    values = {x: arrays[f"value {position}"] for position, x in enumerate(stored)}
    return Contents(values, dict(zip(drawing, header["random"], strict=True)), states, dict(header["external_state"]))


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    with open(path, "rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                header = json.loads(bytes(archive["header"]))
                if header["format"] != _FORMAT:
                    raise ValueError("its header names another format")
                arrays = {key: np.asarray(archive[key]) for key in archive.files if key != "header"}
                newer = header["version"] > _VERSION
        except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise FormatError(f"{path} is damaged, or is not a checkpoint ({error})") from error
    if newer:
        raise FormatError(f"the checkpoint {path} has version {header['version']}: it needs a newer cntk2onnx")
    return header, arrays
