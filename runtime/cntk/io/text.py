"""CNTK Text Format."""

from __future__ import annotations

import codecs
import functools
import math
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cntk.io.column import Column
from cntk.io.corpus import ChunkCutter, CorpusFile, Deserializer, Index, compact
from cntk.io.streams import StreamInformation, sizing_stream
from cntk.io.threads import parallel_map
from cntk2onnx.errors import Error
from cntk2onnx_runtime.data.text import BLOCK_SIZE, MAX_SEQUENCE_SIZE
from cntk2onnx_runtime.data.text_block import TextBlock
from cntk2onnx_runtime.errors import DataError
from cntk2onnx_runtime.sparse import Array, offsets

_ID = re.compile(rb"[ \t]*0*(\d+)")
_SCRATCH_BYTES = 30 << 20


def CTFDeserializer(filename: str | os.PathLike[str], streams: Mapping[str, Any]) -> Deserializer:
    """A file in CNTK Text Format. `streams` has a `StreamDef` with a `field` and a `shape` for each name."""
    deserializer = Deserializer(_TextFile, filename, streams)
    if not streams:
        raise Error("a CTFDeserializer needs at least one stream")
    for name, stream in deserializer.streams.items():
        if stream.stream_alias is None or np.min(stream.get("dim", 0)) < 1:
            raise Error(f"the StreamDef of {name!r} needs a field, its name in the file, and a positive shape")
    return deserializer


class _Place(NamedTuple):
    """Where a block of whole sequences is in the file. Lines count from 1."""

    start: int
    stop: int
    line: int


class _TextFile(CorpusFile):
    kind = "CNTKTextFormatDeserializer"

    def __init__(self, deserializer: Deserializer) -> None:
        super().__init__(deserializer)
        self._aliases = [each.stream_alias or name for name, each in deserializer.streams.items()]
        self.streams = [
            StreamInformation(
                name,
                0,
                "sparse" if each.is_sparse else "dense",
                np.float32,
                np.ravel(each.dim).tolist(),
                each.defines_mb_size,
            )
            for name, each in deserializer.streams.items()
        ]
        self._sizing = sizing_stream(self.streams)
        self._places: list[_Place] = []
        self._has_ids = self._warned = False

    def index(self, *, keep: bool, keys: bool) -> Index:
        cutter, sizes, ids, loaded = ChunkCutter(self.chunk_size), [np.zeros(0, np.uint8)], [], {}
        self._places = []
        if self.size > _SCRATCH_BYTES // 8:
            # glibc keeps freed memory for reuse only up to the size of the largest array that it has seen freed.
            # Without this one, the system would map every block's working arrays anew, which doubles the time.
            np.empty(_SCRATCH_BYTES, np.uint8)
        for part in parallel_map(functools.partial(self._parse, with_data=keep), self._blocks()):
            if len(part.sizes):
                if keep:
                    loaded[len(self._places)] = part.columns
                self._places.append(part.place)
                cutter.add(part.starts, part.ends)
                sizes.append(compact(part.sizes))
                ids += [part.keys] if keys else []
        blocks = offsets(np.array([len(each) for each in sizes[1:]], np.int64))
        return Index(np.concatenate(sizes), cutter.bounds(), blocks, np.concatenate(ids) if ids else None, loaded)

    def load(self, blocks: Sequence[int]) -> Iterable[list[Column]]:
        texts = ((place, self.read(place.start, place.stop)) for place in (self._places[n] for n in blocks))
        return (part.columns for part in parallel_map(self._parse, texts))

    def _blocks(self) -> Iterator[tuple[_Place, bytes]]:
        start = len(codecs.BOM_UTF8) if self.read(0, min(self.size, 3)) == codecs.BOM_UTF8 else 0
        self.file.seek(start)
        for line, text in enumerate(iter(lambda: self.file.readline(MAX_SEQUENCE_SIZE), b""), 1):
            block = TextBlock(text.removesuffix(b"\n") + b"\n", self.path, line)
            if len(block.data_lines()):
                # As in CNTK, the first line decides. Without an id there, every line is a sequence.
                self._has_ids = len(block.id_lines) > 0
                break
        line = 1
        while start < self.size:
            text = self.read(start, self._end_of_sequence(start + BLOCK_SIZE, line))
            yield _Place(start, start + len(text), line), text
            start, line = start + len(text), line + int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n")))

    def _end_of_sequence(self, position: int, line: int) -> int:
        """The end of a sequence that is at or just after `position`."""
        self.file.seek(position)
        end, current = position + len(self.file.readline(MAX_SEQUENCE_SIZE)), None
        while self._has_ids and end - position < MAX_SEQUENCE_SIZE and (text := self.file.readline(MAX_SEQUENCE_SIZE)):
            if found := _ID.match(text):
                if current not in (None, found[1]):
                    break
                current = found[1]
            end += len(text)
        if end - position >= MAX_SEQUENCE_SIZE:
            raise DataError(f"{self.path}: a sequence after line {line} is over the limit of {MAX_SEQUENCE_SIZE} bytes")
        return min(end, self.size)

    def _parse(self, piece: tuple[_Place, bytes], with_data: bool = True) -> _Parsed:
        place, text = piece
        text = text if text.endswith(b"\n") else text + b"\n"
        block = TextBlock(text, self.path, place.line)
        data_lines = block.data_lines()
        if self._has_ids:
            is_first = np.append(True, block.ids[1:] != block.ids[:-1])[: len(block.ids)]
            firsts, keys = block.id_lines[is_first], block.ids[is_first]
        else:
            firsts, keys = data_lines, (data_lines + place.line - 1).astype(np.uint64)
        line_starts = place.start + np.append(0, np.flatnonzero(np.frombuffer(text, np.uint8) == ord("\n")) + 1)
        ends = line_starts[np.append(firsts[1:], block.line_count) if self._has_ids else firsts + 1][: len(firsts)]

        fields = [block.fields_of(alias, block.line_count) for alias in self._aliases]
        lines = [block.field_lines[own] for own in fields]
        if self._sizing is not None:  # CNTK passes over a sequence that lacks the sizing stream.
            kept = _counts(lines[self._sizing], firsts) > 0
            if not kept.all():
                is_kept = np.repeat(np.append(False, kept), np.diff(firsts, prepend=0, append=block.line_count))
                fields = [own[is_kept[block.field_lines[own]]] for own in fields]
                lines, data_lines = [block.field_lines[own] for own in fields], data_lines[is_kept[data_lines]]
                firsts, keys, ends = firsts[kept], keys[kept], ends[kept]
        lengths = [_counts(own, firsts) for own in lines]
        self._check(block, firsts, data_lines, lines, lengths)

        columns = []
        if with_data and len(firsts):
            parts = zip(self.streams, self._aliases, fields, lengths, strict=True)
            columns = [Column(self._frames(block, stream, alias, own), counts) for stream, alias, own, counts in parts]
        sizes = _counts(data_lines, firsts) if self._sizing is None else lengths[self._sizing]
        return _Parsed(place, line_starts[firsts], ends, keys, sizes, columns)

    def _check(
        self, block: TextBlock, firsts: Array, data_lines: Array, lines: list[Array], lengths: list[Array]
    ) -> None:
        for alias, own in zip(self._aliases, lengths, strict=True):
            if not own.all():
                raise block.error(firsts[own.argmin()], f"the sequence that starts here has no stream {alias!r}")
        is_read = np.zeros(block.line_count, bool)
        is_read[np.concatenate(lines)] = True
        if len(unread := data_lines[~is_read[data_lines]]):
            raise block.error(unread[0], f"the line has none of the streams {', '.join(map(repr, self._aliases))}")

    def _frames(self, block: TextBlock, stream: StreamInformation, alias: str, fields: Array) -> Any:
        width = math.prod(stream.sample_shape)
        if stream.storage_format == "sparse":
            return block.sparse(fields, alias, width, "float32")
        if not self._warned and len(short := fields[block.counts(fields) < width]):
            self._warned = True
            message = f"stream {alias!r} has fewer than {width} values; as in CNTK, zeros follow them"
            warnings.warn(str(block.error(block.field_lines[short[0]], message)), stacklevel=1)
        return block.dense(fields, alias, width, "float32", pad=True).reshape(-1, *stream.sample_shape)


class _Parsed(NamedTuple):
    """A block's sequences: where each starts and ends in the file, its id and size and, if asked for, the data."""

    place: _Place
    starts: Array
    ends: Array
    keys: Array
    sizes: Array
    columns: list[Column]


def _counts(lines: Array, firsts: Array) -> Array:
    """How many of these lines each sequence has."""
    return np.diff(np.searchsorted(lines, firsts), append=len(lines))


def sequence_to_cntk_text_format(seq_idx: int, alias_tensor_map: Mapping[str, Any]) -> str:
    """The lines of one sequence. Each stream is an array of samples, or a list of dictionaries from index to value."""
    streams = {
        alias: [_sample_text(sample) for sample in samples] for alias, samples in sorted(alias_tensor_map.items())
    }
    return "\n".join(
        f"{seq_idx:d}\t"
        + " ".join(f"|{alias} {samples[line]}" for alias, samples in streams.items() if line < len(samples))
        for line in range(max(map(len, streams.values())))
    )


def _sample_text(sample: Any) -> str:
    if isinstance(sample, Mapping):
        return " ".join(f"{index}:{value}" for index, value in sorted(sample.items()))
    numbers = np.asarray(sample)
    if numbers.dtype.kind not in "biuf":
        raise Error(f"a sample is an array of numbers or a dictionary from index to value, not {sample!r:.80}")
    return " ".join((numbers.astype(int) if numbers.dtype == bool else numbers).ravel().astype(str))
