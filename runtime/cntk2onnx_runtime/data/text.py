"""Reads CNTK Text Format, a block of whole sequences at a time."""

from __future__ import annotations

import io
import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from cntk2onnx_runtime.data.batches import Batch, rebatch
from cntk2onnx_runtime.data.lost_frames import refuse_lost_frames
from cntk2onnx_runtime.data.text_block import TextBlock
from cntk2onnx_runtime.errors import DataError
from cntk2onnx_runtime.signature import Entry
from cntk2onnx_runtime.sparse import Array
from cntk2onnx_runtime.values import PackedValue

BLOCK_SIZE = 1 << 19
"""Small enough for a block's working arrays to stay in the processor's cache."""
MAX_SEQUENCE_SIZE = 1 << 28


@dataclass(frozen=True)
class _Sequences:
    """The whole sequences of a block."""

    block: TextBlock
    first_lines: Array
    line_count: int
    ids: Array
    progress: float


class TextFile:
    def __init__(self, file: BinaryIO, path: str) -> None:
        self.path = path
        self._size = os.fstat(file.fileno()).st_size
        # Comments and unused streams may be in any encoding.
        self._text = io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape")
        blocks = self._blocks()
        first = next(blocks, None)
        if first is None:
            raise DataError(f"{path} holds no data")
        self.names = tuple(first.block.stream_names())
        self._remaining = itertools.chain([first], blocks)

    def read(self, entries: Sequence[Entry], streams: Mapping[str, str], batch_size: int) -> Iterator[Batch]:
        readers = {entry.name: _StreamReader(streams[entry.name], entry, self.path) for entry in entries}
        return rebatch((_batch_of(part, readers) for part in self._remaining), batch_size)

    def _blocks(self) -> Iterator[_Sequences]:
        text, line, done, count = b"", 1, 0, 0
        has_ids: bool | None = None
        at_end = False
        while not at_end:
            # Doubling keeps the work linear where one sequence spans many blocks.
            more = self._text.read(max(BLOCK_SIZE, len(text)))
            rest_of_line = self._text.readline(MAX_SEQUENCE_SIZE)
            if max(len(text), len(rest_of_line)) >= MAX_SEQUENCE_SIZE:
                message = f"a sequence here or below is over the limit of {MAX_SEQUENCE_SIZE} bytes"
                raise DataError(f"{self.path}, line {line}: {message}")
            at_end = not rest_of_line.endswith("\n")
            text += (more + rest_of_line + "\n" * at_end).encode(errors="surrogateescape")
            block = TextBlock(text, self.path, line)
            if has_ids is None and len(data_lines := block.data_lines()):
                # As in CNTK, the first line decides. Without an id there, every line is a sequence.
                has_ids = data_lines[0] in block.id_lines[:1]
            line_count = block.line_count
            if has_ids:
                starts = np.append(True, block.ids[1:] != block.ids[:-1])
                first_lines, ids = block.id_lines[starts], block.ids[starts]
                if not at_end:  # The last sequence may go on.
                    first_lines, ids, line_count = first_lines[:-1], ids[:-1], int(first_lines[-1])
            else:
                first_lines = block.data_lines()
                ids = np.arange(count, count + len(first_lines))
            used = block.offset_of(line_count)
            text, line, done, count = text[used:], line + line_count, done + used, count + len(ids)
            if len(ids):
                yield _Sequences(block, first_lines, line_count, ids, 1 if at_end else done / max(self._size, done))


def _batch_of(sequences: _Sequences, readers: Mapping[str, _StreamReader]) -> Batch:
    block, line_count = sequences.block, sequences.line_count
    fields = {reader.stream: block.fields_of(reader.stream, line_count) for reader in readers.values()}
    values = {name: reader.read(sequences, fields[reader.stream]) for name, reader in readers.items()}
    refuse_lost_frames(block, fields, sequences.first_lines, line_count)
    return Batch(values, sequences.ids, sequences.progress)


class _StreamReader:
    """Reads one stream as the values of one entry. Its first samples tell whether it is dense or sparse."""

    def __init__(self, stream: str, entry: Entry, path: str) -> None:
        if entry.layout == "static" or entry.shape.count(None) > 1:
            fault = "has no batch axis" if entry.layout == "static" else "has more than one free dimension"
            raise DataError(f"{path}: CNTK Text Format cannot hold {entry.name!r}, which {fault}; use an .npz file")
        self.stream, self._entry = stream, entry
        self._width = math.prod(size for size in entry.shape if size is not None)
        self._shape = [-1 if size is None else size for size in entry.shape]
        self._sparse: bool | None = None

    def read(self, sequences: _Sequences, fields: Array) -> Any:
        block, entry = sequences.block, self._entry
        firsts = np.searchsorted(block.field_lines[fields], sequences.first_lines)
        lengths = np.diff(firsts, append=len(fields))
        if not lengths.all():
            line = sequences.first_lines[lengths.argmin()]
            raise block.error(line, f"the sequence that starts here has no stream {self.stream!r}")
        if entry.layout == "batch" and (lengths > 1).any():
            line = block.field_lines[fields[firsts[lengths > 1][0] + 1]]
            raise block.error(line, f"{entry.name!r} has no sequence axis, but this is a second sample of its sequence")
        if self._sparse is None:
            self._look_at_first(block, fields)
        rows: Any
        if self._sparse:
            rows = block.sparse(fields, self.stream, self._width, entry.dtype)
        else:
            rows = block.dense(fields, self.stream, self._width, entry.dtype).reshape(len(fields), *self._shape)
        return rows if entry.layout == "batch" else PackedValue(rows, lengths)

    def _look_at_first(self, block: TextBlock, fields: Array) -> None:
        self._sparse = block.is_sparse(fields)
        if None in self._entry.shape:
            if self._sparse:
                message = f"a sparse stream does not tell the size of the free dimension of {self._entry.name!r}"
                raise block.error(block.field_lines[fields[0]], message)
            self._width *= max(int(block.counts(fields[:1])[0]) // self._width, 1)
