"""Checks a model against a data file, which may also hold the expected values, or against CNTK's `write` files."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TextIO

import numpy as np

from cntk2onnx_conformance.comparison import Row, Tolerance, tell_apart
from cntk2onnx_conformance.result import Result, first_divergence
from cntk2onnx_conformance.values import RecordedValue, fed_inputs, with_role
from cntk2onnx_runtime import DataError, Entry, Session
from cntk2onnx_runtime.data import DataFile, match_streams
from cntk2onnx_runtime.errors import quoted

BATCH_SIZE = 64


class WrittenOutput:
    """One file of CNTK's `write` action in its default format: a line of numbers for each sample or frame."""

    def __init__(self, file: TextIO) -> None:
        self._path = file.name
        self._lines = self._split_lines(file)
        self._decimals = 0

    @staticmethod
    def _split_lines(file: TextIO) -> Iterator[tuple[int, list[str]]]:
        return ((number, words) for number, line in enumerate(file, 1) if (words := line.split()))

    @property
    def rounding(self) -> float:
        """The most that printing can have changed a number. Whole numbers are taken to be exact."""
        return 0.5 * 10.0**-self._decimals if self._decimals else 0.0

    def read(self, like: RecordedValue, entry: Entry) -> RecordedValue:
        """The next lines, as many as `like` has rows."""
        count = 1 if entry.layout == "static" else len(like.array)
        rows = np.empty((count, like.array.size // max(count, 1)))
        lines = list(itertools.islice(self._lines, count))
        if len(lines) < count:
            raise DataError(f"{self._path} ends before the model's results do; is it of other data?")
        for row, (number, words) in zip(rows, lines, strict=True):
            try:
                if len(words) != len(row):
                    raise ValueError(f"it has {len(words)} values where {entry.name!r} has {len(row)}")
                row[:] = words
            except ValueError as error:
                raise DataError(
                    f"{self._path}, line {number}: {error}. It must be written in CNTK's default format, type 'real'"
                ) from None
            self._decimals = max(self._decimals, _decimals(words[0]))
        return RecordedValue(rows.reshape(like.array.shape))

    def finish(self) -> None:
        if extra := next(self._lines, None):
            raise DataError(f"{self._path} goes on at line {extra[0]}, after the model's results; is it of other data?")


def _decimals(number: str) -> int:
    """CNTK prints no exponents. A file that has them came from elsewhere, and is taken to be exact."""
    fraction = number.partition(".")[2]
    return len(fraction) if fraction.isdecimal() else 0


def verify_data(
    session: Session,
    data: DataFile,
    tolerance: Tolerance,
    aliases: Mapping[str, str],
    written: Mapping[str, Path],
    nodes: Sequence[Row] = (),
) -> Result:
    """Compares each output that has a stream in `data` or a file in `written`.

    `aliases` gives streams, and `written` files, by the name or id of a variable. `nodes` are fresh rows for those
    outputs that are inner nodes of the model, operands first.
    """
    signature, inputs = session.signature, fed_inputs(session)
    outputs = with_role(signature.outputs, "value", "gradient")
    files = _files_by_output(outputs, written)
    offered = {*data.names, *aliases} - {key for entry in inputs for key in (entry.name, entry.id)}
    streamed = [entry for entry in outputs if entry.name not in files and offered & {entry.name, entry.id}]
    if not (streamed or files):
        raise DataError(
            f"{data.path} has no expected values for {quoted(entry.name for entry in outputs)}; it has "
            f"{quoted(data.names)}. Name them with --stream STREAM={outputs[0].name} or --expected FILE"
        )
    streams = match_streams(data, inputs + streamed, aliases)
    whole = signature.mixes_batch or any(entry.layout == "static" for entry in outputs)
    batch_size = signature.batch_size or (sys.maxsize if whole else BATCH_SIZE)

    inner = {node.id: node for node in nodes}
    rows = {entry.name: inner.get(entry.id) or _row(entry) for entry in outputs}
    for entry in outputs:
        if entry not in streamed and entry.name not in files:
            rows[entry.name].skipped = "the reference does not have it"
    dtypes = {entry.dtype for entry in inputs + outputs}
    with ExitStack() as stack:
        readers = {
            name: WrittenOutput(stack.enter_context(open(path, encoding="utf-8-sig", errors="replace")))
            for name, path in files.items()
        }
        for batch in data.read(inputs + streamed, streams, batch_size):
            computed = {name: RecordedValue.of(value) for name, value in batch.run_on(session).items()}
            for entry in (entry for entry in outputs if not rows[entry.name].skipped):
                ours, reader = computed[entry.name], readers.get(entry.name)
                theirs = reader.read(ours, entry) if reader else RecordedValue.of(batch.values[entry.name])
                allowed = tolerance.for_reference(dtypes, atol=reader.rounding if reader else 0)
                rows[entry.name].add(ours, _in_the_form_of(ours, theirs), allowed)
        for reader in readers.values():
            reader.finish()
    tell_apart(nodes)
    finals = [row for row in rows.values() if row.kind != "node"]
    return Result(data.path, [*finals, *nodes], divergence=first_divergence(nodes))


def _row(entry: Entry) -> Row:
    return Row("gradient" if entry.role == "gradient" else "output", entry.id, entry.name)


def _files_by_output(outputs: Sequence[Entry], written: Mapping[str, Path]) -> dict[str, Path]:
    names = {entry.id: entry.name for entry in outputs} | {entry.name: entry.name for entry in outputs}
    if unknown := [key for key in written if key not in names]:
        raise DataError(f"there is no output {quoted(unknown)}; there is {quoted(entry.name for entry in outputs)}")
    return {names[key]: path for key, path in written.items()}


def _in_the_form_of(computed: RecordedValue, expected: RecordedValue) -> RecordedValue:
    """People save values in the number type at hand, and without axes of size 1."""
    array = expected.array
    if array.squeeze().shape == computed.array.squeeze().shape:
        array = array.reshape(computed.array.shape)
    return replace(expected, array=array.astype(computed.array.dtype))
