"""Runs sequences of any lengths on a file whose calls take only equally long ones: the `uniform` layout."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from cntk2onnx_runtime.backend import Backend, OrtBackend
from cntk2onnx_runtime.errors import InputError
from cntk2onnx_runtime.signature import Entry, Signature
from cntk2onnx_runtime.sparse import Array
from cntk2onnx_runtime.values import shape_of, to_array

Tensors = Mapping[str, Any]
Sizes = tuple[int, ...]
"""The length of a sequence on each of the file's input axes."""
_PRIVATE = "\0"
"""Starts the names of the lengths tensors, which exist only between the session and this module."""


def has_uniform_layout(signature: Signature) -> bool:
    return any(entry.layout == "uniform" for entry in (*signature.inputs, *signature.outputs))


def chunk_length(signature: Signature) -> int | None:
    """For a portable stream of one axis and a fixed length, that length. Any multiple of it runs in several calls."""
    lengths = {entry.axis: entry.sequence_length for entry in signature.inputs if entry.layout == "uniform"}
    return lengths.popitem()[1] if signature.streaming and len(lengths) == 1 else None


def batch_of(signature: Signature, tensors: Tensors) -> int:
    """How many samples the tensors for a portable file hold."""
    given = (entry for entry in signature.inputs if entry.layout in ("batch", "uniform") and not entry.is_carried)
    return next((shape_of(tensors[name])[0] for entry in given for name in entry.tensors.values()), 1)


def first_state(entry: Entry, count: int) -> Array:
    """In a portable file, zeros start a sequence."""
    return np.zeros((count, *_sample_shape(entry, [])), entry.dtype)


def needs_grouping(backend: Backend, signature: Signature) -> bool:
    """A portable stream with no sequence input has nothing to group, but its state has to be started all the same."""
    required = backend.required_inputs if isinstance(backend, OrtBackend) else ()
    return has_uniform_layout(signature) or any(name in required for name in signature.links(recurrent=True))


class GroupingBackend:
    """Makes a file in the `uniform` layout look like one in the `sequence` layout, with one call for each length.

    A file for batches of 1 gets a call for each sequence. A streaming file of fixed length gets a call for each piece.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._file = file = backend.signature
        self._axes = {entry.axis: entry for entry in file.inputs if entry.layout == "uniform"}
        self._batched = [entry for entry in file.inputs if entry.layout in ("batch", "uniform")]
        self._recurrent = file.links(recurrent=True)
        self._carried = self._recurrent | file.links(recurrent=False)
        self._step = chunk_length(file)
        self._assigns = any(entry.role == "state" and not entry.recurrent for entry in file.inputs)
        has_frames = any(entry.layout == "frames" for entry in file.inputs)
        can_split = has_uniform_layout(file) and not (file.mixes_batch or self._assigns or has_frames)
        self._one_by_one = can_split and file.batch_size == 1
        self.signature = replace(
            file,
            inputs=tuple(_with_lengths(entry, _lengths_on(entry.axis)) for entry in file.inputs),
            outputs=tuple(_with_lengths(entry, _lengths_of(entry)) for entry in file.outputs),
            batch_size=None if self._one_by_one else file.batch_size,
        )

    def groups(self, tensors: Tensors) -> list[tuple[Sizes, list[int]]]:
        """The rows that share each call, with their lengths. Raises InputError for a batch that cannot be split."""
        lengths = [tensors[_lengths_on(axis)].tolist() for axis in self._axes]
        sizes_of_rows = list(zip(*lengths, strict=True)) or [()] * batch_of(self._file, tensors)
        found: dict[Sizes | int, list[int]] = {}
        for row, sizes in enumerate(sizes_of_rows):
            found.setdefault(row if self._one_by_one else sizes, []).append(row)
        groups = [(sizes_of_rows[rows[0]], rows) for rows in found.values()]
        for sizes, rows in groups:
            self._check_sizes(sizes, rows[0])
        if len(groups) > 1 and (self._file.mixes_batch or self._assigns):
            cause = "each call assigns to variables" if self._assigns else "its samples affect each other's results"
            raise InputError(
                f"sequences {groups[0][1][0]} and {groups[1][1][0]} differ in length. A portable file takes equally "
                f"long ones in a call, and the batch cannot be split, because {cause}. Convert it for another target"
            )
        return groups

    def run(self, tensors: Tensors, resident: Collection[str] = ()) -> Tensors:
        groups, count = self.groups(tensors), batch_of(self._file, tensors)
        fed = {name: tensor for name, tensor in tensors.items() if not name.startswith(_PRIVATE)}
        for entry in self._batched:
            if entry.recurrent and entry.tensors["values"] not in fed:
                fed[entry.tensors["values"]] = first_state(entry, count)
        if len(groups) == 1 and all(groups[0][0]):
            results = dict(self._run_in_steps(fed, groups[0][0], resident))
            for entry in self._file.outputs:
                if entry.layout == "uniform":
                    batch, time = shape_of(results[entry.tensors["values"]])[:2]
                    results[_lengths_of(entry)] = np.full(batch, time, np.int64)
            return results

        fed = {name: to_array(tensor) for name, tensor in fed.items()}
        parts = []
        for sizes, rows in groups:
            if all(sizes):  # ONNX Runtime's Scan and LSTM take no empty sequence.
                parts.append((rows, part := self._run_rows(fed, sizes, rows)))
                fed |= {name: part[output] for name, output in self._carried.items() if name not in self._recurrent}
        return self._joined(parts, fed, count)

    def _check_sizes(self, sizes: Sizes, row: int) -> None:
        for entry, size in zip(self._axes.values(), sizes, strict=True):
            wanted = entry.sequence_length
            if wanted and (size % wanted if self._step else size not in (0, wanted)):
                raise InputError(
                    f"sequence {row} of input {entry.name!r} has {size} frames, but the model was exported for "
                    f"{'chunks' if self._step else 'sequences'} of {wanted}"
                )
        if not all(sizes):
            summaries = [x for x in self._file.outputs if x.layout != "uniform" and not x.recurrent]
            if any(sizes) or summaries:
                raise InputError(f"sequence {row} has no frames, and this portable file cannot answer an empty chunk")

    def _run_rows(self, fed: Tensors, sizes: Sizes, rows: list[int]) -> Tensors:
        """One group's results. In a batch of fixed size each row keeps its place, and copies fill the others."""
        taken = np.array(rows)
        if filled := self.signature.batch_size:
            taken = np.full(filled, rows[0])
            taken[rows] = rows
        lengths, own = dict(zip(self._axes, sizes, strict=True)), dict(fed)
        for entry in self._batched:
            for name in entry.tensors.values():
                own[name] = fed[name][taken, : lengths[entry.axis]] if entry.axis else fed[name][taken]
        results = dict(self._run_in_steps(own, sizes, ()))
        if filled:
            names = [x.tensors["values"] for x in self._file.outputs if x.layout in ("batch", "uniform")]
            results |= {name: results[name][rows] for name in names}
        return results

    def _run_in_steps(self, fed: Tensors, sizes: Sizes, resident: Collection[str]) -> Tensors:
        if not self._step or sizes[0] == self._step:
            return self._backend.run(fed, resident)
        names = [name for entry in self._batched if entry.axis for name in entry.tensors.values()]
        whole, own = {name: to_array(fed[name]) for name in names}, dict(fed)
        pieces: dict[str, list[Array]] = {x.tensors["values"]: [] for x in self._file.outputs if x.layout == "uniform"}
        for start in range(0, sizes[0], self._step):
            own |= {name: np.ascontiguousarray(each[:, start : start + self._step]) for name, each in whole.items()}
            results = self._backend.run(own)
            own |= {name: results[output] for name, output in self._carried.items()}
            for name, so_far in pieces.items():
                so_far.append(results[name])
        return {**results, **{name: np.concatenate(so_far, axis=1) for name, so_far in pieces.items()}}

    def _joined(self, parts: list[tuple[list[int], Tensors]], fed: Tensors, count: int) -> dict[str, Any]:
        """The groups' results in the order of the batch. State that no call has touched stays as it was fed."""
        before = {output: fed[name] for name, output in self._carried.items() if name in fed}
        results = {}
        for entry in self._file.outputs:
            name = entry.tensors["values"]
            values = [(rows, part[name]) for rows, part in parts]
            if entry.layout == "uniform":
                results[name], results[_lengths_of(entry)] = _padded(entry, values, count)
            elif entry.layout == "batch":
                shape = (count, *_sample_shape(entry, [value.shape[1:] for _, value in values]))
                results[name] = before[name].copy() if name in before else np.zeros(shape, entry.dtype)
                for rows, value in values:
                    results[name][rows] = value
            else:
                results[name] = values[-1][1]
        return results


def _lengths_on(axis: str | None) -> str:
    return f"{_PRIVATE}axis {axis}"


def _lengths_of(output: Entry) -> str:
    return f"{_PRIVATE}output {output.name}"


def _with_lengths(entry: Entry, name: str) -> Entry:
    if entry.layout != "uniform":
        return entry
    return replace(entry, layout="sequence", tensors=entry.tensors | {"lengths": name}, sequence_length=None)


def _padded(entry: Entry, values: list[tuple[list[int], Array]], count: int) -> tuple[Array, Array]:
    time = max((value.shape[1] for _, value in values), default=0)
    sample = _sample_shape(entry, [value.shape[2:] for _, value in values])
    padded, lengths = np.zeros((count, time, *sample), entry.dtype), np.zeros(count, np.int64)
    for rows, value in values:
        padded[rows, : value.shape[1]], lengths[rows] = value, value.shape[1]
    return padded, lengths


def _sample_shape(entry: Entry, shapes: list[tuple[int, ...]]) -> tuple[int, ...]:
    if len(set(shapes)) > 1:
        raise InputError(
            f"the samples of output {entry.name!r} have a shape that depends on the length of their sequence, so "
            "one array cannot hold them; give a portable file equally long sequences"
        )
    return shapes[0] if shapes else tuple(size or 0 for size in entry.shape)
