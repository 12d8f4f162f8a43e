"""Folders that the recorder wrote: a model, its inputs, and what CNTK computed from them."""

from __future__ import annotations

import json
import math
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cntk2onnx_conformance.values import RecordedValue
from cntk2onnx_runtime import DataError, Entry
from cntk2onnx_runtime.sparse import Array
from cntk2onnx_runtime.values import as_lengths

DESCRIPTION, ARRAYS = "case.json", "data.npz"
_DAMAGE = (ValueError, TypeError, OverflowError, EOFError, RuntimeError, MemoryError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True)
class CaseVariable:
    id: str
    name: str
    dtype: str
    key: str
    """Its array within a feed, such as `output/0`."""
    op: str
    operands: tuple[str, ...]
    random: bool


@dataclass(frozen=True)
class Case:
    folder: Path
    model: Path
    inputs: tuple[CaseVariable, ...]
    outputs: tuple[CaseVariable, ...]
    gradients: tuple[CaseVariable, ...]
    nodes: tuple[CaseVariable, ...]
    feed_count: int
    rtol: float
    atol: float

    @staticmethod
    def read(folder: Path) -> Case:
        try:
            stored = json.loads((folder / DESCRIPTION).read_bytes())
            case = Case(
                folder,
                folder / _file_name(stored["model"]),
                _variables(stored["inputs"], "input"),
                _variables(stored["outputs"], "output"),
                _variables(stored.get("gradients", ()), "gradient"),
                _variables(stored.get("nodes", ()), "node"),
                _count(stored["feeds"]),
                _tolerance(stored.get("rtol", 0)),
                _tolerance(stored.get("atol", 0)),
            )
        except KeyError as error:
            raise DataError(f"{folder / DESCRIPTION} lacks the field {error}") from None
        except _DAMAGE as error:
            raise DataError(f"{folder / DESCRIPTION} is damaged: {error}") from None
        if case.feed_count < 1 or not case.outputs:
            raise DataError(f"{folder / DESCRIPTION} describes no recorded output")
        return case

    def feeds(self) -> Iterator[Feed]:
        path = self.folder / ARRAYS
        with open(path, "rb") as file:
            try:
                arrays = np.lib.npyio.NpzFile(file, allow_pickle=False)
            except _DAMAGE as error:
                raise DataError(f"{path} is damaged: {error}") from None
            with arrays:
                yield from (Feed(self, arrays, index) for index in range(self.feed_count))


@dataclass(frozen=True)
class Feed:
    """One recorded batch."""

    case: Case
    arrays: Mapping[str, Array]
    index: int

    def value(self, key: str) -> RecordedValue:
        name = f"{self.index}/{key}"
        try:
            lengths = self.arrays.get(f"{name}.lengths")
            value = RecordedValue(np.asarray(self.arrays[name]), None if lengths is None else as_lengths(lengths))
            if value.array.dtype.kind not in "biuf":
                raise ValueError(f"it holds {value.array.dtype}, not numbers")
            if value.lengths is not None and value.lengths.sum() != len(value.array):
                raise ValueError(f"its {len(value.array)} frames do not fit its lengths")
        except KeyError:
            raise DataError(f"{self.case.folder / ARRAYS} has no array {name!r}") from None
        except _DAMAGE as error:
            raise DataError(f"{self.case.folder / ARRAYS}, array {name!r}, cannot be read: {error}") from None
        return value

    def inputs(self, entries: Iterable[Entry]) -> dict[str, RecordedValue]:
        """By the entries' names. A graph that was cut at an inner node is fed that node's recorded value."""
        keys = {variable.id: variable.key for variable in self.case.nodes + self.case.inputs}
        values = {}
        for entry in entries:
            key = "seed" if entry.role == "output_gradient" else keys.get(entry.id)
            if key is None:
                raise DataError(f"{self.case.folder} has no data for the input {entry.name!r}; is it of another model?")
            values[entry.name] = self.value(key)
        return values


def _file_name(stored: str) -> str:
    name = Path(stored).name
    if not name.isprintable():
        raise ValueError(f"the model cannot be called {name!r}")
    return name


def _count(stored: Any) -> int:
    if isinstance(stored, bool) or not float(stored).is_integer():
        raise ValueError(f"the number of feeds must be a whole number, not {stored!r}")
    return int(stored)


def _tolerance(stored: Any) -> float:
    """JSON readers take NaN and Infinity, and with either no value could fail."""
    if not 0 <= float(stored) < math.inf:
        raise ValueError(f"a tolerance must be finite and not negative, not {stored!r}")
    return float(stored)


def _variables(stored: Iterable[dict[str, Any]], kind: str) -> tuple[CaseVariable, ...]:
    return tuple(
        CaseVariable(
            str(each["id"]),
            str(each["name"]),
            str(each["dtype"]),
            f"{kind}/{index}",
            str(each.get("op", "")),
            tuple(map(str, each.get("operands", ()))),
            bool(each.get("random")),
        )
        for index, each in enumerate(stored)
    )


def find_cases(folder: Path) -> list[Path]:
    """`folder` if it is a case, and every case below it."""
    found = [description.parent for description in sorted(folder.rglob(DESCRIPTION))]
    if not found:
        raise DataError(f"there is no recorded case (a folder with a {DESCRIPTION}) in {folder}")
    return found
