"""Checkpoints: one .npz file of arrays, with a JSON header among them.

Ids change each time a script builds its graph, so everything is matched by its position in the graph.
"""

from __future__ import annotations

import json
import os
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from cntk.learners.learner import Learner
from cntk.learners.schedules import Schedule
from cntk2onnx.errors import Error, FormatError, GraphError
from cntk2onnx.graph.index import GraphIndex
from cntk2onnx.graph.model import GraphFunction, GraphVariable, Kind
from cntk2onnx_runtime.files import atomic_write

FORMAT, VERSION = "cntk2onnx checkpoint", 1
_RANDOM_STATE = ("rngSeed", "rngOffset")


class Checkpointer:
    """Saves and restores all that decides the next step of training the graph under `root`."""

    def __init__(self, root: GraphFunction, learners: Sequence[Learner]) -> None:
        index = GraphIndex(root)
        self._learners = learners
        self._drawing = [function for function in index.enclosing if _RANDOM_STATE[0] in function.attributes]
        stored = [x for x in index.variables if x.kind in (Kind.PARAMETER, Kind.CONSTANT) and x.value is not None]
        self._variables: dict[str, GraphVariable] = {f"value {i}": x for i, x in enumerate(stored)}
        for i, learner in enumerate(learners):
            self._variables[f"learner {i}: progress"] = learner.progress
            for position, x in enumerate(stored):
                for kind, slot in zip(learner.rule.slots, learner.slots.get(x, ()), strict=False):
                    self._variables[f"learner {i}: {kind} of value {position}"] = slot
        self._names = [x.name for x in stored]

    def save(self, path: str | os.PathLike[str], external_state: Mapping[str, Any]) -> None:
        header = {
            "format": FORMAT,
            "version": VERSION,
            "names": self._names,
            "rates": [asdict(learner.rate) for learner in self._learners],
            "random": [[int(function.attributes.get(key, 0)) for key in _RANDOM_STATE] for function in self._drawing],
            "external_state": dict(external_state),
        }
        text = json.dumps(header, default=_plain).encode()
        arrays: dict[str, Any] = {key: x.value for key, x in self._variables.items()}
        with atomic_write(path) as file:
            np.savez(file, header=np.frombuffer(text, np.uint8), **arrays)

    def restore(self, path: str | os.PathLike[str]) -> dict[str, Any]:
        """Returns the external state. Nothing changes unless all of the file fits."""
        header, arrays = _read(path)
        try:
            rates = [
                Schedule(
                    tuple(map(float, r["values"])), tuple(map(int, r["changes"])), r["by_sweep"], r["minibatch_size"]
                )
                for r in header["rates"]
            ]
            random = [dict(zip(_RANDOM_STATE, map(int, pair), strict=True)) for pair in header["random"]]
            names, external_state = list(header["names"]), dict(header["external_state"])
        except (KeyError, TypeError, ValueError) as error:
            raise FormatError(f"the checkpoint {os.fspath(path)} is damaged: {error!r}") from error
        if misfit := self._misfit(arrays, names, len(rates), len(random)):
            raise GraphError(f"the checkpoint {os.fspath(path)} is of another model or other learners: {misfit}")

        for learner, rate in zip(self._learners, rates, strict=True):
            learner.rate = rate
        for key, variable in self._variables.items():
            variable.value = arrays[key]
        for function, state in zip(self._drawing, random, strict=True):
            function.attributes.update(state)
        return external_state

    def _misfit(self, arrays: Mapping[str, Any], names: list[str], learners: int, drawing: int) -> str | None:
        for what, saved, here in (
            ("parameters and constants", len(names), len(self._names)),
            ("learners", learners, len(self._learners)),
            ("random nodes", drawing, len(self._drawing)),
        ):
            if saved != here:
                return f"it has {saved} {what}, and the trainer has {here}"
        for saved_name, name in zip(names, self._names, strict=True):
            if saved_name != name:
                return f"it has {saved_name!r} where the trainer has {name!r}"
        if unmatched := sorted(arrays.keys() ^ self._variables.keys()):
            return f"only {'the file' if unmatched[0] in arrays else 'the trainer'} has {unmatched[0]!r}"
        for key, x in self._variables.items():
            saved_type, wanted = (f"{a.dtype} {a.shape}" for a in (arrays[key], np.asarray(x.value)))
            if saved_type != wanted:
                return f"it has {saved_type} for {x.name or x.uid!r}, which is {wanted}"
        return None


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise Error(f"external state is stored as JSON, which cannot hold a {type(value).__name__}")


def _read(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    with open(path, "rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                header = json.loads(bytes(archive["header"]))
                if header["format"] != FORMAT:
                    raise ValueError("its header names another format")
                arrays = {key: np.asarray(archive[key]) for key in archive.files if key != "header"}
                newer = header["version"] > VERSION
        except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise FormatError(
                f"{os.fspath(path)} is damaged, or is not a checkpoint of cntk2onnx ({error}). "
                "To go on from one that CNTK wrote, read it with load_model."
            ) from error
    if newer:
        raise FormatError(
            f"the checkpoint {os.fspath(path)} has version {header['version']}: it needs a newer cntk2onnx"
        )
    return header, arrays
