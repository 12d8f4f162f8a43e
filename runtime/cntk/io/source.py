"""`MinibatchSource`: minibatches from deserializers."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from cntk.core import MinibatchData
from cntk.io.column import Column
from cntk.io.corpus import CorpusFile, Deserializer
from cntk.io.shuffle import Randomization
from cntk.io.streams import INFINITELY_REPEAT, BaseMinibatchSource, StreamData, StreamInformation, sizing_stream
from cntk.io.timeline import Cursor, FileTimeline, ReadingPlan, State
from cntk.io.truncation import Slots
from cntk.io.user_deserializer import UserDeserializer, UserTimeline
from cntk2onnx.errors import Error
from cntk2onnx_runtime.errors import DataError

DEFAULT_RANDOMIZATION_WINDOW_IN_CHUNKS = 128

_Reading = tuple[list[Column], bool, Cursor]


def check_settings(
    max_samples: int,
    max_sweeps: int,
    randomization_window_in_chunks: int,
    randomization_window_in_samples: int,
    frame_mode: bool,
    truncation_length: int,
) -> None:
    """Refuses settings that exclude each other."""
    if INFINITELY_REPEAT not in (max_samples, max_sweeps):
        raise Error("give max_samples or max_sweeps, not both")
    if frame_mode and truncation_length:
        raise Error("frame_mode and truncation_length exclude each other")
    if randomization_window_in_chunks and randomization_window_in_samples:
        raise Error("with randomization_window_in_samples, also give randomization_window_in_chunks=0")


class MinibatchSource(BaseMinibatchSource):
    """Reads one deserializer, or several whose sequences are matched by id, sweep after sweep.

    It ends after `max_samples` or `max_sweeps`. Unless `randomize` is false, each sweep is shuffled within a window,
    given in chunks of 32 MB or in samples. `frame_mode` asserts that every sequence is one sample. With a
    `truncation_length`, a minibatch holds pieces of that length, which the next one continues. Up to `max_errors`
    base64 images that cannot be decoded are left out. Threads are used whatever `multithreaded_deserializer` says,
    since they change no result.
    """

    def __init__(
        self,
        deserializers: Any,
        max_samples: int = INFINITELY_REPEAT,
        max_sweeps: int = INFINITELY_REPEAT,
        randomization_window_in_chunks: int = DEFAULT_RANDOMIZATION_WINDOW_IN_CHUNKS,
        randomization_window_in_samples: int = 0,
        randomization_seed: int = 0,
        trace_level: int = 1,
        multithreaded_deserializer: bool | None = None,
        frame_mode: bool = False,
        truncation_length: int = 0,
        randomize: bool = True,
        max_errors: int = 0,
    ) -> None:
        chunks = randomization_window_in_chunks if randomize else 0
        check_settings(max_samples, max_sweeps, chunks, randomization_window_in_samples, frame_mode, truncation_length)
        window = randomization_window_in_samples or randomization_window_in_chunks
        if min(max_samples, max_sweeps, window, truncation_length, max_errors) < 0:
            raise Error("a limit, window or length of a MinibatchSource cannot be negative")
        shuffle = Randomization(int(randomization_seed), int(window), bool(randomization_window_in_samples))
        self._plan = ReadingPlan(int(max_samples), int(max_sweeps), shuffle if randomize and window else None)
        self._frame_mode, self._truncation, self._errors_left = frame_mode, truncation_length, max_errors

        deserializers = list(deserializers) if isinstance(deserializers, list | tuple) else [deserializers]
        self._files: list[CorpusFile] = []
        self._timeline: FileTimeline | UserTimeline
        if len(deserializers) == 1 and isinstance(deserializers[0], UserDeserializer):
            self._timeline = UserTimeline(deserializers[0], self._plan)
            self._streams = self._timeline.streams
        elif deserializers and all(isinstance(each, Deserializer) for each in deserializers):
            self._files = [each.open() for each in deserializers]
            self._timeline = FileTimeline(self._files, self._plan, ThreadPoolExecutor(1, "cntk-pages"))
            self._streams = [stream for file in self._files for stream in file.streams]
            for number, stream in enumerate(self._streams):
                stream.m_id = number
        else:
            raise Error("a MinibatchSource takes deserializers of cntk.io, or else a single UserDeserializer")
        sizing_stream(self._streams)
        if len(self.streams) < len(self._streams):
            raise Error(f"the streams must have different names, but they are {self._streams}")

        decodes = any(file.decode for file in self._files)
        if decodes and truncation_length:
            raise Error("images are not sequences, so they cannot have a truncation_length")
        self._decoder = ThreadPoolExecutor(1, "cntk-images") if decodes else None
        self._ahead: tuple[Cursor, int, Future[tuple[_Reading, list[str]]]] | None = None
        self._slots: Slots | None = None
        self._cursor: Cursor | None = None
        self._request = (0, 0, 0)
        self._state = self._timeline.start

    def stream_infos(self) -> Sequence[StreamInformation]:
        return list(self._streams)

    def is_infinite(self) -> bool:
        return self._plan.max_samples == self._plan.max_sweeps == INFINITELY_REPEAT

    def next_minibatch(
        self,
        minibatch_size_in_samples: int,
        input_map: Mapping[Any, StreamInformation] | None = None,
        device: object = None,
        num_data_partitions: int | None = None,
        partition_index: int | None = None,
    ) -> Mapping[Any, MinibatchData]:
        """Whole sequences with at most this many samples, but at least one. At the end the result is empty.

        The keys are the streams or, with an `input_map` from variables to streams, its variables.
        """
        data = self.get_next_minibatch(minibatch_size_in_samples, num_data_partitions or 1, partition_index or 0)
        return {key: data[stream] for key, stream in input_map.items()} if data and input_map else data

    def get_next_minibatch(self, size: int, workers: int = 1, rank: int = 0) -> StreamData:
        size = operator.index(size)
        if size < 1 or not 0 <= rank < workers:
            raise Error(f"cannot read a minibatch of {size} samples as worker {rank} of {workers}")
        # Until the end of this call there is no cursor, so after an error the next call starts from `_state` again.
        cursor, self._cursor = self._cursor, None
        if cursor is None or (workers, rank) != self._request[1:]:
            cursor = Cursor.before(self._timeline.pages(self._state, workers, rank), self._state)
            self._slots = None
        if self._truncation:
            if self._slots is None or size != self._request[0]:
                self._slots = Slots(self._truncation, size, workers, rank)
            cursor = self._slots.fill(cursor)
            values, samples, sweep_ended = self._slots.take(self._streams)
            data = [MinibatchData(value, len(value), samples, sweep_ended) for value in values]
        else:
            columns, sweep_ended, cursor = self._read(cursor, max(size // workers + (rank < size % workers), 1))
            data = [self._data(*pair, sweep_ended) for pair in zip(self._streams, columns, strict=False)]
        self._cursor, self._state, self._request = cursor, cursor.state(), (size, workers, rank)
        return dict(zip(self._streams, data, strict=False))

    def _data(self, stream: StreamInformation, column: Column, sweep_ended: bool) -> MinibatchData:
        sequences, samples = len(column.lengths), len(column.frames)
        if self._frame_mode and samples != sequences:
            raise DataError(f"frame_mode is on, but stream {stream.name!r} has a sequence of {column.lengths.max()}")
        return MinibatchData(column.as_value(stream.sample_shape), sequences, samples, sweep_ended)

    def _read(self, cursor: Cursor, samples: int) -> _Reading:
        """Images are decoded a minibatch ahead, on the guess that the next request is the same."""
        if self._decoder is None:
            return cursor.read(samples)
        ahead, self._ahead = self._ahead, None
        if ahead is None or ahead[0] is not cursor or ahead[1] != samples:
            ahead = cursor, samples, self._decoder.submit(_decoded, self._files, cursor, samples)
        (columns, sweep_ended, cursor), failures = ahead[2].result()
        if failures:
            if len(failures) > self._errors_left:
                raise DataError(f"{failures[self._errors_left]}; max_errors lets a MinibatchSource skip such images")
            self._errors_left -= len(failures)
            warnings.warn(f"{failures[0]}, so it is left out", stacklevel=4)
            if not columns:
                columns, later, cursor = self._read(cursor, samples)
                return columns, sweep_ended or later, cursor
        self._ahead = cursor, samples, self._decoder.submit(_decoded, self._files, cursor, samples)
        return columns, sweep_ended, cursor

    def get_checkpoint_state(self) -> dict[str, int]:
        return dict(self._state)

    def restore_from_checkpoint(self, checkpoint: State) -> None:
        """Goes to a position that `get_checkpoint_state` gave, here or in CNTK."""
        if wrong := [key for key in self._timeline.start if checkpoint.get(key, -1) < 0]:
            raise Error(f"the checkpoint has no {wrong[0]}, so it is not from this kind of source")
        self._state, self._cursor = {key: int(checkpoint[key]) for key in self._timeline.start}, None

    @property
    def current_position(self) -> State:
        return self.get_checkpoint_state()

    @current_position.setter
    def current_position(self, position: State) -> None:
        self.restore_from_checkpoint(position)


def _decoded(files: Sequence[CorpusFile], cursor: Cursor, samples: int) -> tuple[_Reading, list[str]]:
    """The next minibatch without the sequences whose images cannot be decoded, and a message for each of those."""
    columns, sweep_ended, cursor = cursor.read(samples)
    failures: dict[int, str] = {}
    if columns:
        first = 0
        for file in files:
            if file.decode:
                columns[first] = Column(file.decode(columns[first].frames, failures))
            first += len(file.streams)
        if failures:
            good = np.setdiff1d(np.arange(len(columns[0].lengths)), list(failures))
            columns = [column.take(good) for column in columns] if len(good) else []
    return (columns, sweep_ended, cursor), list(failures.values())
