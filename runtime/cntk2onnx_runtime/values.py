"""Batches of sequences, held without padding."""

from __future__ import annotations

import operator
import threading
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike

from cntk2onnx_runtime.errors import InputError
from cntk2onnx_runtime.readings import refuse_masked
from cntk2onnx_runtime.sparse import Array, SparseRows, is_sparse, largest, offsets

BATCH_AXIS = "defaultBatchAxis"
DEFAULT_SEQUENCE_AXIS = "defaultDynamicAxis"


def is_resident(value: object) -> bool:
    """Whether this is an OrtValue: a tensor in ONNX Runtime's memory, which may be a GPU's."""
    return hasattr(value, "device_name")


def shape_of(tensor: Any) -> tuple[int, ...]:
    return tuple(tensor.shape()) if is_resident(tensor) else tensor.shape


def to_array(tensor: Any) -> Array:
    """A dense array in the host's memory."""
    if is_resident(tensor):
        tensor = tensor.numpy()
    return np.asarray(tensor.toarray() if is_sparse(tensor) else tensor)


def pad(frames: Array, lengths: Array) -> Array:
    """[frames, ...] as [batch, time, ...], with zeros behind each sequence."""
    shape = (len(lengths), largest(lengths), *frames.shape[1:])
    if shape[0] * shape[1] == len(frames):
        return frames.reshape(shape)
    padded = np.zeros(shape, frames.dtype)
    padded[np.arange(shape[1]) < lengths[:, None]] = frames
    return padded


def unpad(padded: Array, lengths: Array) -> Array:
    """[batch, time, ...] as [frames, ...]."""
    real = np.arange(padded.shape[1]) < lengths[:, None]
    return padded.reshape(real.size, *padded.shape[2:]) if real.all() else padded[real]


class PackedValue(Sequence[Any]):
    """Sequences held end to end. It indexes and iterates like a list of [time, ...] arrays, without copying.

    `frames` is [frames, *sample_shape]: an array, a sparse matrix or an OrtValue. `lengths` is the layout, the number
    of frames in each sequence. `dynamic_axes` names the batch axis, `BATCH_AXIS`, and the sequence axis. With only the
    batch axis every length is 1; with no axis there are no lengths and `frames` is one sample.
    """

    def __init__(
        self,
        frames: Any,
        lengths: ArrayLike | None = None,
        dynamic_axes: Sequence[str] | None = None,
        *,
        read_only: bool = False,
    ) -> None:
        if dynamic_axes is None:
            dynamic_axes = () if lengths is None else (BATCH_AXIS, DEFAULT_SEQUENCE_AXIS)
        if lengths is None and dynamic_axes:
            raise InputError("a packed value without a layout (lengths) cannot have dynamic axes")
        if lengths is not None and not dynamic_axes:
            raise InputError("a packed value with a layout (lengths) needs at least one dynamic axis")
        frames = _as_tensor(frames)
        shape = shape_of(frames)
        if lengths is not None:
            lengths = as_lengths(lengths)
            if shape[:1] != (sum(lengths.tolist()),):
                raise InputError(f"the lengths add up to {sum(lengths.tolist())}, but the frames have shape {shape}")
            if set(dynamic_axes) == {BATCH_AXIS} and (lengths != 1).any():
                raise InputError("a packed value without a sequence axis needs exactly one frame in each sequence")
        self._hold(frames, None, lengths, tuple(dynamic_axes), read_only)

    @staticmethod
    def from_sequences(sequences: Sequence[Any], *, read_only: bool = False) -> PackedValue:
        """Packs a list of [time, ...] arrays or of sparse matrices."""
        if len(sequences) and is_sparse(sequences[0]):
            return PackedValue(*SparseRows.stack(sequences), read_only=read_only)
        refuse_masked(sequences)
        return PackedValue(np.concatenate(sequences), [len(each) for each in sequences], read_only=read_only)

    @staticmethod
    def from_padded(padded: Any, lengths: ArrayLike, *, read_only: bool = False) -> PackedValue:
        """Wraps a [batch, time, ...] tensor without copying it. The padding may hold anything."""
        padded, lengths = _as_tensor(padded), as_lengths(lengths)
        shape = shape_of(padded)
        if len(shape) < 2 or shape[0] != len(lengths) or shape[1] < largest(lengths):
            raise InputError(
                f"{len(lengths)} lengths of up to {largest(lengths)} do not fit padded data of shape {shape}"
            )
        return PackedValue._unchecked(None, padded, lengths, (BATCH_AXIS, DEFAULT_SEQUENCE_AXIS), read_only)

    @staticmethod
    def _unchecked(
        frames: Any, padded: Any, lengths: Array | None, dynamic_axes: tuple[str, ...], read_only: bool = False
    ) -> PackedValue:
        value = object.__new__(PackedValue)
        value._hold(frames, padded, lengths, dynamic_axes, read_only)
        return value

    def _hold(self, frames: Any, padded: Any, lengths: Array | None, axes: tuple[str, ...], read_only: bool) -> None:
        if lengths is not None:
            lengths.setflags(write=False)
        self._lengths = lengths
        self._dynamic_axes = axes
        self._read_only = read_only
        # (frames, None) or (None, padded). It is one attribute, so that no thread sees only one of the two changed.
        self._held: tuple[Any, Any] | None = (
            (self._guard(frames), self._guard(padded)) if read_only else (frames, padded)
        )
        self._unpacked: tuple[Array, Array | None] | None = None
        self._offsets: Array | None = None
        self._lock = threading.Lock()

    @property
    def sample_shape(self) -> tuple[int, ...]:
        frames, padded = self.held()
        return shape_of(padded)[2:] if frames is None else shape_of(frames)[self._lengths is not None :]

    @property
    def dynamic_axes(self) -> tuple[str, ...]:
        return self._dynamic_axes

    @property
    def lengths(self) -> Array:
        if self._lengths is None:
            raise TypeError("a packed value without dynamic axes has no sequences")
        return self._lengths

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `data`, known without unpacking."""
        if self._lengths is None:
            return self.sample_shape
        time = (largest(self._lengths),) if self._has_sequence_axis else ()
        return (len(self._lengths), *time, *self.sample_shape)

    @property
    def masked_count(self) -> int:
        """How many frames of `data` are padding, known without unpacking."""
        if self._lengths is None:
            return 0
        return int(len(self._lengths) * largest(self._lengths) - self._lengths.sum())

    @property
    def is_packed(self) -> bool:
        return self._held is not None and self._unpacked is None

    @property
    def is_valid(self) -> bool:
        return self._held is not None

    @property
    def is_read_only(self) -> bool:
        return self._read_only

    @property
    def data(self) -> Array:
        """The padded [batch, time, ...] array. Unpacks."""
        return self.unpack()[0]

    @property
    def mask(self) -> Array | None:
        """[batch, time], true for real frames; None without a sequence axis. Unpacks."""
        return self.unpack()[1]

    def unpack(self) -> tuple[Array, Array | None]:
        """Replaces the packed data with `data` and `mask`, once, and returns them."""
        with self._lock:
            frames, padded = self.held()
            if self._unpacked is None:
                if self._has_sequence_axis:
                    time = self.shape[1]
                    data = pad(to_array(frames), self.lengths) if padded is None else to_array(padded)[:, :time]
                    self._held = (None, self._guard(data))
                    self._unpacked = (self._held[1], _frozen(np.arange(time) < self.lengths[:, None]))
                else:
                    self._held = (self._guard(to_array(frames)), None)
                    self._unpacked = (self._held[0], None)
            return self._unpacked

    def packed_data(self) -> tuple[Any, Array | None]:
        """The frames end to end and the lengths. An error once the value has been unpacked."""
        with self._lock:
            frames, padded = self.held()
            if self._unpacked is not None:
                raise ValueError("packed data was asked of a value that has already been unpacked")
            if frames is None:
                frames = self._guard(unpad(to_array(padded), self.lengths))
                self._held = (frames, None)
            return frames, None if self._lengths is None else self.lengths

    def held(self) -> tuple[Any, Any]:
        """(frames, None) or (None, padded): the data in whichever form it has now, with no conversion."""
        held = self._held
        if held is None:
            raise InputError("the packed value has been erased")
        return held

    def frames_of(self, start: int, stop: int) -> Any:
        """The frames of sequences `start` to `stop`, end to end in the host's memory, packed or not."""
        frames, padded = self._on_host()
        if frames is None:
            return unpad(padded[start:stop], self.lengths[start:stop])
        if self._offsets is None:
            self._offsets = offsets(self.lengths)
        return frames[self._offsets[start] : self._offsets[min(stop, len(self))]]

    def deep_clone(self, read_only: bool | None = None) -> PackedValue:
        """An independent copy in the host's memory, packed if this one is."""
        frames, padded = (
            None if part is None else (part.numpy() if is_resident(part) else part).copy() for part in self.held()
        )
        lengths = None if self._lengths is None else self._lengths.copy()
        read_only = self._read_only if read_only is None else read_only
        clone = PackedValue._unchecked(frames, padded, lengths, self._dynamic_axes, read_only)
        if self._unpacked is not None:
            clone.unpack()
        return clone

    def erase(self) -> None:
        """Lets go of the data. The value is no longer valid."""
        with self._lock:
            self._held = self._unpacked = None

    def __len__(self) -> int:
        return len(self.lengths)

    @overload
    def __getitem__(self, index: int) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> list[Any]: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"sequence {index} of {len(self)}")
        index %= len(self)
        frames, padded = self._on_host()
        if frames is None:
            return padded[index, : self.lengths[index]]
        if not self._has_sequence_axis:
            return to_array(frames[index : index + 1])[0] if is_sparse(frames) else frames[index]
        return self.frames_of(index, index + 1)

    def __iter__(self) -> Iterator[Any]:
        frames, padded = self._on_host()
        if frames is None:
            return (padded[index, :length] for index, length in enumerate(self.lengths.tolist()))
        if not self._has_sequence_axis:
            return (self[index] for index in range(len(self)))
        return (frames[start:stop] for start, stop in pairwise(accumulate(self.lengths.tolist(), initial=0)))

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedValue._unchecked, (*self._on_host(), self._lengths, self._dynamic_axes, self._read_only)

    def __repr__(self) -> str:
        if not self.is_valid:
            return "PackedValue(erased)"
        lengths = "" if self._lengths is None else f", lengths={np.array2string(self._lengths, separator=', ')}"
        return f"PackedValue(sample_shape={self.sample_shape}{lengths})"

    @property
    def _has_sequence_axis(self) -> bool:
        return any(axis != BATCH_AXIS for axis in self._dynamic_axes)

    def _on_host(self) -> tuple[Any, Any]:
        """Reading an OrtValue's sequences brings it to the host, once."""
        with self._lock:
            frames, padded = (self._guard(part.numpy()) if is_resident(part) else part for part in self.held())
            self._held = (frames, padded)
            return self._held

    def _guard(self, tensor: Any) -> Any:
        if not self._read_only:
            return tensor
        if isinstance(tensor, SparseRows):
            return SparseRows(_frozen(tensor.counts), _frozen(tensor.indices), _frozen(tensor.data), tensor.shape[1])
        return _frozen(tensor) if isinstance(tensor, np.ndarray) else tensor


def _frozen(array: Array) -> Array:
    view = array.view()
    view.setflags(write=False)
    return view


def _as_tensor(value: Any) -> Any:
    if is_sparse(value):
        return SparseRows.of(value)
    refuse_masked(value)
    return value if is_resident(value) else np.asarray(value)


def as_lengths(lengths: ArrayLike) -> Array:
    """Always a copy: the caller's array may change after it has been checked."""
    refuse_masked(lengths)
    given = np.asarray(lengths)
    if given.ndim != 1 or (given.size and (given.dtype.kind not in "iu" or given.astype(np.int64).min() < 0)):
        raise InputError(f"lengths must be a list of whole numbers, none negative, not {np.array2string(given)}")
    return given.astype(np.int64)
