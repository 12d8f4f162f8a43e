"""How streams are described, and what all sources of minibatches have in common."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from cntk.core import MinibatchData
from cntk.variables import Record
from cntk2onnx.errors import Error

INFINITELY_REPEAT = 2**64 - 1
FULL_DATA_SWEEP = 2**64 - 2

StreamDefs = Record


def StreamDef(
    field: str | None = None,
    shape: Any = None,
    is_sparse: bool = False,
    transforms: Sequence[Any] | None = None,
    context: Any = None,
    scp: Any = None,
    mlf: Any = None,
    broadcast: Any = None,
    defines_mb_size: bool = False,
    max_sequence_length: int = 65535,
) -> Record:
    """One stream of a deserializer. `field` is its name in the file, and `shape` the size of a sample.

    If a stream `defines_mb_size`, only its samples count towards a minibatch's size; otherwise those of each
    sequence's longest stream do. `context`, `scp`, `mlf`, `broadcast` and `max_sequence_length` are for speech.
    """
    optional = dict(dim=shape, transforms=transforms, context=context, scp=scp, mlf=mlf, broadcast=broadcast)
    return Record(
        stream_alias=field,
        is_sparse=is_sparse or mlf is not None,
        defines_mb_size=bool(defines_mb_size),
        max_sequence_length=max_sequence_length,
        **{key: value for key, value in optional.items() if value is not None},
    )


def StreamConfiguration(
    name: str, dim: int, is_sparse: bool = False, stream_alias: str = "", defines_mb_size: bool = False
) -> Record:
    return StreamDef(stream_alias or name, dim, is_sparse, defines_mb_size=defines_mb_size).updated_with(name=name)


class _SampleLayout(tuple[int, ...]):
    def dimensions(self) -> tuple[int, ...]:
        return tuple(self)


class StreamInformation:
    """A stream of a source, and the key of its data in a minibatch. `storage_format` is "dense" or "sparse"."""

    def __init__(
        self,
        name: str,
        stream_id: int,
        storage_format: str,
        dtype: DTypeLike,
        shape: Sequence[int],
        defines_mb_size: bool = False,
    ) -> None:
        if storage_format not in ("dense", "sparse"):
            raise Error(f"the storage format of stream {name!r} is 'dense' or 'sparse', not {storage_format!r}")
        self.name = self.m_name = name
        self.m_id = stream_id
        self.storage_format = storage_format
        self.dtype = np.dtype(dtype)
        self.sample_shape = self.m_sample_layout = _SampleLayout(shape)
        self.m_defines_mb_size = defines_mb_size

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StreamInformation) and (self.name, self.m_id) == (other.name, other.m_id)

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"{self.name}({list(self.sample_shape)})"


def sizing_stream(streams: Sequence[StreamInformation]) -> int | None:
    """Which stream defines the size of a minibatch, if one does."""
    found = [number for number, stream in enumerate(streams) if stream.m_defines_mb_size]
    if len(found) > 1:
        raise Error(f"only one stream can have defines_mb_size, but {[streams[n].name for n in found]} have it")
    return found[0] if found else None


StreamData = Mapping[StreamInformation, MinibatchData]


class BaseMinibatchSource:
    """What a training session needs of a source of minibatches."""

    def stream_infos(self) -> Sequence[StreamInformation]:
        raise NotImplementedError("a source lists its streams in stream_infos()")

    def get_next_minibatch(self, size: int, workers: int = 1, rank: int = 0) -> StreamData:
        """This worker's share of the next `size` samples, or nothing at the end of the data."""
        raise NotImplementedError

    @functools.cached_property
    def streams(self) -> Record:
        return Record(**{stream.name: stream for stream in self.stream_infos()})

    def stream_info(self, name: Any) -> StreamInformation:
        """The stream with this name or, for a variable, the only one with its shape, type and sparseness."""
        streams = self.stream_infos()
        if isinstance(name, str):
            found = [each for each in streams if each.name == name]
        else:
            wanted = (name.shape, name.dtype, "sparse" if name.is_sparse else "dense")
            found = [each for each in streams if (each.sample_shape, each.dtype, each.storage_format) == wanted]
        if len(found) != 1:
            raise Error(f"{len(found)} streams match {name!r}; the streams are {list(streams)}")
        return found[0]

    def __getitem__(self, name: Any) -> StreamInformation:
        return self.stream_info(name)
