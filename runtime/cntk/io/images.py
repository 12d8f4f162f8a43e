"""Images, listed in a map file or written out in base64, each with a label."""

from __future__ import annotations

import base64
import binascii
import codecs
import os
import re
import threading
import weakref
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from cntk.io.column import Column
from cntk.io.corpus import ChunkCutter, CorpusFile, Deserializer, Index
from cntk.io.streams import StreamInformation
from cntk.io.threads import THREADS, parallel_map
from cntk.io.transforms import Crop, Dice, Scale, opencv
from cntk2onnx.errors import Error
from cntk2onnx_runtime.errors import DataError
from cntk2onnx_runtime.sparse import Array, SparseRows

_IN_ARCHIVE = re.compile(r"(.+?)@[/\\](.+)")
_WHOLE_NUMBER = re.compile(rb"\s*(\d{1,20})(\.0*)?\s*")
_BLOCK_BYTES = 1 << 22
_MAX_LINE_BYTES = 1 << 28
_FEWEST_PIXELS_FOR_THREADS = 96 * 96
"""Smaller images spend most of their time in Python, where threads only wait for each other."""


def ImageDeserializer(filename: str | os.PathLike[str], streams: Mapping[str, Any]) -> Deserializer:
    """A map file with lines of `[id<tab>]path<tab>label`. The streams have the fields "image" and "label".

    A path may begin with `...` for the map file's folder, and `archive.zip@/name` is a file in an archive.
    """
    return _deserializer(_MapFile, filename, streams)


def Base64ImageDeserializer(filename: str | os.PathLike[str], streams: Mapping[str, Any]) -> Deserializer:
    """A file with lines of `[id<tab>]label<tab>image in base64`. The streams have the fields "image" and "label"."""
    return _deserializer(_Base64File, filename, streams)


def _deserializer(
    reader: type[CorpusFile], filename: str | os.PathLike[str], streams: Mapping[str, Any]
) -> Deserializer:
    deserializer = Deserializer(reader, filename, streams)
    deserializer.options["grayscale"] = False
    fields = sorted(str(stream.stream_alias) for stream in deserializer.streams.values())
    if fields not in (["image"], ["image", "label"]):
        raise Error(f"images take a stream with the field 'image' and at most one with 'label', not {fields}")
    return deserializer


class _ImageFile(CorpusFile):
    """A line for each image. What is loaded of an image is its line number and its column of the line."""

    image_column: int
    """Of the two columns after the id."""
    has_chunks: bool
    """Whether CNTK shuffles the file in chunks of lines. Otherwise each image is a chunk."""

    def __init__(self, deserializer: Deserializer) -> None:
        super().__init__(deserializer)
        self._cv2, self._grey = opencv(), bool(deserializer.options["grayscale"])
        streams = {stream.stream_alias: (name, stream) for name, stream in deserializer.streams.items()}
        self._transforms = list(streams["image"][1].get("transforms", ()))
        if any(isinstance(each, Crop) and each.side[1] and each.area[1] for each in self._transforms):
            raise Error("a crop takes side_ratio or area_ratio, not both")
        scales = [(each.channels, each.height, each.width) for each in self._transforms if isinstance(each, Scale)]
        self.streams = [StreamInformation(streams["image"][0], 0, "dense", np.float32, scales[-1] if scales else ())]
        if "label" in streams:
            name, stream = streams["label"]
            self.streams.append(StreamInformation(name, 1, "sparse", np.float32, np.ravel(stream.dim).tolist()))
        self._places: list[tuple[int, int, int]] = []
        self._dice: list[list[Dice]] = []
        """As in CNTK, each place in the minibatch has its own for each transform. So threads change no result."""

    def pixels(self, line: int, image: bytes) -> Array | None:
        raise NotImplementedError

    def _error(self, line: int, message: str) -> DataError:
        return DataError(f"{self.path}, line {line}: {message}")

    def _columns(self, line: int, text: bytes) -> list[bytes]:
        """The id, and the two columns after it."""
        columns = text.strip().split(b"\t")
        if len(columns) < 2:
            raise self._error(line, "expected 2 or 3 columns with tabs between them")
        return columns[:3] if len(columns) > 2 else [b"%d" % (line - 1), *columns]

    def _number(self, line: int, text: bytes, what: str, limit: int) -> int:
        found = _WHOLE_NUMBER.fullmatch(text)
        if not found or int(found[1]) >= limit:
            raise self._error(
                line, f"{what} is a whole number below {limit}, not {text[:40].decode(errors='replace')!r}"
            )
        return int(found[1])

    def index(self, *, keep: bool, keys: bool) -> Index:
        start = len(codecs.BOM_UTF8) if self.read(0, min(self.size, 3)) == codecs.BOM_UTF8 else 0
        cutter, blocks, ids, line = ChunkCutter(self.chunk_size), [0], [], 1
        self._places = []
        while start < self.size:
            self.file.seek(start)
            data, rest = self.file.read(_BLOCK_BYTES), self.file.readline(_MAX_LINE_BYTES)
            if len(rest) == _MAX_LINE_BYTES:
                raise self._error(line, f"a line here or below is over the limit of {_MAX_LINE_BYTES} bytes")
            lines = (data + rest).split(b"\n")
            sizes = np.array([len(text) + 1 for text in lines])
            used = [number for number, text in enumerate(lines) if text and not text.isspace()]
            ends = start + np.cumsum(sizes)
            if self.has_chunks:
                cutter.add((ends - sizes)[used], ends[used])
            if keys:
                ids += [self._number(line + n, self._columns(line + n, lines[n])[0], "an id", 2**64) for n in used]
            if used:
                self._places.append((start, start + len(data) + len(rest), line))
                blocks.append(blocks[-1] + len(used))
            start, line = int(ends[-1]) - 1 + (not data), line + len(lines) - 1
        chunks = cutter.bounds() if self.has_chunks else np.arange(blocks[-1] + 1)
        return Index(np.ones(blocks[-1], np.uint8), chunks, np.array(blocks), np.array(ids, np.uint64))

    def load(self, blocks: Sequence[int]) -> Iterator[list[Column]]:
        for start, stop, first in (self._places[block] for block in blocks):
            lines = enumerate(self.read(start, stop).split(b"\n"), first)
            rows = [(line, self._columns(line, text)[1:]) for line, text in lines if text and not text.isspace()]
            columns = [Column(np.array([(line, row[self.image_column]) for line, row in rows], object))]
            for stream in self.streams[1:]:
                classes, ones = stream.sample_shape[0], np.ones(len(rows), np.int64)
                labels = [self._number(line, row[1 - self.image_column], "a label", classes) for line, row in rows]
                columns.append(Column(SparseRows(ones, np.array(labels), ones.astype(np.float32), classes)))
            yield columns

    def _decoded(self, data: bytes, *, upright: bool) -> Array | None:
        """With `upright`, a photograph is turned as its Exif data says."""
        cv2 = self._cv2
        flags = (cv2.IMREAD_GRAYSCALE if self._grey else cv2.IMREAD_COLOR) | (
            not upright
        ) * cv2.IMREAD_IGNORE_ORIENTATION
        try:
            return cv2.imdecode(np.frombuffer(data, np.uint8), flags)  # type: ignore[no-any-return]
        except cv2.error:
            return None

    def decode(self, frames: Array, failures: dict[int, str]) -> Array:
        rows = frames.tolist()
        self._dice += [[Dice(place) for _ in self._transforms] for place in range(len(self._dice), len(rows))]
        largest = 0

        def prepared(place: int) -> Array | None:
            nonlocal largest
            if (image := self.pixels(*rows[place])) is None:
                failures[place] = str(self._error(rows[place][0], "the image cannot be decoded"))
                return None
            largest = max(largest, image.shape[0] * image.shape[1])
            for transform, dice in zip(self._transforms, self._dice[place], strict=True):
                image = transform(image, dice)
            return image[None] if image.ndim == 2 else image.transpose(2, 0, 1)

        # The first image tells the shape of all.
        first, image = next(((n, image) for n in range(len(rows)) if (image := prepared(n)) is not None), (0, None))
        if image is None:
            return np.zeros(len(rows), np.float32)
        batch = np.empty((len(rows), *image.shape), np.float32)
        batch[first] = image

        def fill(places: range) -> None:
            for place in places:
                if (image := prepared(place)) is not None:
                    if image.shape != batch.shape[1:]:
                        message = (
                            f"the image has shape {image.shape}, but another has {batch.shape[1:]}; scale them last"
                        )
                        raise self._error(rows[place][0], message)
                    batch[place] = image

        rest = range(first + 1, len(rows))
        if max(largest, batch[0, 0].size) < _FEWEST_PIXELS_FOR_THREADS:
            fill(rest)
        else:
            list(parallel_map(fill, [rest[n::THREADS] for n in range(THREADS)]))
        return batch


class _MapFile(_ImageFile):
    kind = "ImageDeserializer"
    image_column, has_chunks = 0, False

    def __init__(self, deserializer: Deserializer) -> None:
        super().__init__(deserializer)
        self._folder = os.path.dirname(os.path.abspath(self.path))
        self._archives: dict[str, zipfile.ZipFile] = {}
        self._lock = threading.Lock()

    def pixels(self, line: int, image: bytes) -> Array:
        path = os.fsdecode(image)
        path = self._folder + path[3:] if path.startswith("...") else path
        try:
            if member := _IN_ARCHIVE.fullmatch(path):
                data = self._from_archive(member[1], member[2].replace("\\", "/"))
            else:
                with open(path, "rb", buffering=0) as file:
                    data = file.read()
        except (OSError, KeyError, zipfile.BadZipFile, zlib.error) as error:
            raise self._error(line, f"cannot read {path}: {error}") from None
        if (pixels := self._decoded(data, upright=not member)) is None:
            raise self._error(line, f"{path} is not an image that OpenCV can decode")
        return pixels

    def _from_archive(self, path: str, name: str) -> bytes:
        with self._lock:
            if path not in self._archives:
                self._archives[path] = zipfile.ZipFile(path)
                weakref.finalize(self, self._archives[path].close)
            return self._archives[path].read(name)


class _Base64File(_ImageFile):
    kind = "Base64ImageDeserializer"
    image_column, has_chunks = 1, True

    def pixels(self, line: int, image: bytes) -> Array | None:
        try:
            return self._decoded(base64.b64decode(image), upright=False)
        except binascii.Error:
            return None
