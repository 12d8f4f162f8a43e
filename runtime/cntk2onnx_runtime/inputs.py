"""Checks the values that a caller gives and turns them into the tensors of an exported file."""

from __future__ import annotations

from typing import Any

import numpy as np

from cntk2onnx_runtime.errors import InputError
from cntk2onnx_runtime.lone_matrix import LoneMatrix
from cntk2onnx_runtime.readings import holds_ids, is_padded, refuse_masked
from cntk2onnx_runtime.signature import Entry
from cntk2onnx_runtime.sparse import Array, SparseRows, is_sparse, largest
from cntk2onnx_runtime.values import BATCH_AXIS, PackedValue, as_lengths, is_resident, shape_of, to_array, unpad

_HOST_ROWS, _LISTS = (np.ndarray, SparseRows), (list, tuple, np.ndarray)
_INT32, _INT64 = np.dtype(np.int32), np.dtype(np.int64)
_ORT_TYPES = {"float32": "tensor(float)", "float64": "tensor(double)"}
_PAIR_IN_DOUBT = (
    "the pair could be frames with their lengths, or a batch of two; "
    "give the first as PackedValue(frames, lengths), and the second as a list of two sequences"
)


class Input:
    """One input of a model, with everything that does not depend on the value worked out once.

    A value is first split into rows (samples: a dense array, token ids or sparse rows) and, for sequences, lengths.
    The rows are then put in the input's encoding, and last in its layout.

    A small model's whole call takes 50 microseconds, and every NumPy function adds one or two. So the usual forms are
    recognized first, and lengths are examined as Python lists.
    """

    def __init__(self, entry: Entry, *, chunks: bool = False) -> None:
        """The `chunks` of a stream can be empty, which whole sequences cannot."""
        self.entry = entry
        self._dtype = np.dtype(entry.dtype)
        self._rank = len(entry.shape)
        self._size = entry.size
        self._dense = entry.encoding == "dense"
        self._fixed_length = entry.sequence_length if entry.keeps_sequences else None
        self._shortcut = LoneMatrix(entry) if entry.encoding == "sparse" and not self._fixed_length else None
        self._takes_sequences = entry.dynamic_rank == 2
        self._needs_sequences = entry.keeps_sequences
        self._has_time_axis = entry.layout in ("sequence", "uniform")
        self._lengths_name = entry.tensors.get("lengths")
        self._chunks = chunks
        self._takes_empty = chunks and self._needs_sequences

    def encode(self, value: Any, tensors: dict[str, Any]) -> tuple[int, Array | None]:
        """Adds the input's tensors. Returns the number of rows and, if the value holds sequences, their lengths.

        In the `uniform` layout, sequences that differ in length come out padded, for the session to group.
        """
        if self._shortcut and (encoded := self._shortcut.encode(value, tensors)):
            return encoded
        try:
            return self._encode(value, tensors)
        except (ValueError, TypeError) as error:  # Numpy's own, on ragged or mixed lists.
            raise InputError(
                f"input {self.entry.name!r} got {describe(value)}: {error}. It takes {self._wanted()}"
            ) from None

    def _encode(self, value: Any, tensors: dict[str, Any]) -> tuple[int, Array | None]:
        names = self.entry.tensors
        if self.entry.layout == "static":
            self._encode_static(value, tensors)
            return 1, None
        rows, padded, lengths = self._split(value)
        if lengths is not None:
            sizes = lengths.tolist()
            if not sizes:
                raise ValueError("the batch is empty")
            if 0 in sizes and not self._takes_empty:
                raise ValueError(f"sequence {sizes.index(0)} is empty")
            time = max(sizes)
            if self._fixed_length and not min(sizes) == time == self._fixed_length:
                raise ValueError(f"the model was exported for sequences of {self._fixed_length} frames")
            if self._lengths_name:
                tensors[self._lengths_name] = lengths
            if not time:
                self._encode_no_frames(lengths, tensors)
                return 0, lengths
            if not self._takes_sequences:
                if time != 1:
                    raise ValueError("the input has no sequence axis")
                rows, padded, lengths = rows if padded is None else to_array(padded)[:, 0], None, None
        if padded is not None:
            assert lengths is not None
            # A model may take the longest length from the time axis, so spare padding has to go.
            if self._has_time_axis and self._dense and shape_of(padded)[1] == time:
                tensors[names["values"]] = self._dense_tensor(padded, 2)
                return sum(sizes), lengths
            rows = unpad(to_array(padded), lengths)
        count = (rows.shape if isinstance(rows, _HOST_ROWS) else shape_of(rows))[0]
        if not count:
            raise ValueError("the batch is empty")
        parts = self._encode_rows(rows)
        if self._has_time_axis:
            assert lengths is not None
            for key, part in parts.items():
                parts[key] = _padded(part, lengths, time)
        for key, part in parts.items():
            tensors[names[key]] = part
        return count, lengths

    def _encode_no_frames(self, lengths: Array, tensors: dict[str, Any]) -> None:
        leading = (len(lengths), 0) if self._has_time_axis else (0,)
        sample = {"dense": [n or 1 for n in self.entry.shape], "sparse": [1], "ids": []}[self.entry.encoding]
        for key, name in self.entry.tensors.items():
            dtype = self._dtype if key == "values" else np.int64
            tensors[name] = lengths if key == "lengths" else np.zeros((*leading, *sample), dtype)

    def _encode_static(self, value: Any, tensors: dict[str, Any]) -> None:
        refuse_masked(value)
        if isinstance(value, PackedValue):
            value = value.data if value.dynamic_axes else value.held()[0]
        if self._dense and not is_sparse(value):
            tensors[self.entry.tensors["values"]] = self._dense_tensor(
                value if is_resident(value) else np.asarray(value), 0
            )
            return
        rows = self._whole_samples(SparseRows.of(value), None)[0] if is_sparse(value) else to_array(value)[None]
        if len(rows) != 1:
            raise ValueError("the input has no batch axis")
        for key, part in self._encode_rows(rows).items():
            tensors[self.entry.tensors[key]] = part[0, ...]

    def _split(self, value: Any) -> tuple[Any, Any, Array | None]:
        """The value as (rows, None, lengths or None) or as (None, padded, lengths)."""
        if type(value) is list:
            return self._split_list(value)
        if type(value) is PackedValue:  # `isinstance` is slow for an abstract base's subclass.
            return self._split_packed(value)
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            if type(value) is not np.ndarray:
                refuse_masked(value)
                value = np.asarray(value)
            return self._split_tensor(value, value.shape, value.dtype)
        if is_sparse(value):
            rows, _ = self._whole_samples(SparseRows.of(value), None)
            return rows, None, np.array([len(rows)], np.int64) if self._needs_sequences else None
        if isinstance(value, tuple) and len(value) == 2:
            return self._split_pair(*value)
        if isinstance(value, PackedValue):
            return self._split_packed(value)
        if isinstance(value, _LISTS):
            return self._split_list(value)
        if is_resident(value):
            return self._split_tensor(value, shape_of(value), _INT64 if "int" in value.data_type() else self._dtype)
        array = np.asarray(value)
        return self._split_tensor(array, array.shape, array.dtype)

    def _split_pair(self, data: Any, second: Any) -> tuple[Any, Any, Array | None]:
        """Data with its lengths, data with CNTK's start flags, or just a batch of two."""
        if second is None:
            return self._split(data)
        refuse_masked((data, second))
        extra = np.empty(0) if is_sparse(second) or is_resident(second) else np.asarray(second)
        if extra.dtype.kind == "b":
            return self._split_flagged(data, extra)
        if extra.ndim != 1 or extra.dtype.kind not in "iu":
            if self._takes_sequences and _could_be_lengths(data, extra):
                raise ValueError(_PAIR_IN_DOUBT)
            return self._split_list([data, second])
        is_one_each = type(data) is list and len(data) == len(extra) and extra.max(initial=0) == 1
        if is_one_each and np.ndim(data[0]) > self._rank and len(data[0]) > 1:
            raise ValueError("ones could be start flags or lengths; give flags as bools, and padded data as an array")
        if is_sparse(data):
            return self._split_packed(PackedValue(data, extra))
        resident = is_resident(data)
        data = data if resident else np.asarray(data)
        shape, lengths = shape_of(data), as_lengths(extra)
        if len(shape) < 2:
            if not self._takes_sequences:
                return self._split_list([data, second])
            raise ValueError(_PAIR_IN_DOUBT)
        padded = resident or is_padded(self.entry, shape, data.dtype, lambda: [data], lengths)
        return self._split_packed((PackedValue.from_padded if padded else PackedValue)(data, lengths))

    def _split_flagged(self, data: Any, starts: Array) -> tuple[Any, Any, Array | None]:
        """As in CNTK, the flags make each item of `data` a sequence, even if it is a row of one array."""
        if starts.ndim != 1:
            raise ValueError("a mask is not taken; give padded data with its lengths, as (padded, mask.sum(axis=1))")
        if not self._takes_sequences:
            raise ValueError("start flags are for an input with a sequence axis")
        if self._chunks or not starts.all():
            raise ValueError(
                "start flags cannot continue a sequence here; a stream of a model converted with --streaming "
                "continues all of its sequences until it is reset"
            )
        rows, padded, lengths = self._split(list(data) if isinstance(data, np.ndarray) else data)
        if lengths is None:
            lengths = np.ones(shape_of(rows)[0], np.int64)
        if len(lengths) != len(starts):
            raise ValueError(f"there are {len(starts)} start flags for {len(lengths)} sequences")
        return rows, padded, lengths

    def _split_packed(self, value: PackedValue) -> tuple[Any, Any, Array | None]:
        rows, padded = value.held()
        if not (axes := value.dynamic_axes):
            return self._split(rows)
        lengths: Array | None = value.lengths
        if isinstance(rows, SparseRows):
            rows, lengths = self._whole_samples(rows, lengths)
        if not self._needs_sequences and axes == (BATCH_AXIS,):
            lengths = None
        return rows, padded, lengths

    def _split_tensor(self, tensor: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[Any, Any, Array | None]:
        """As in CNTK, an array that lacks dynamic axes lacks the outer ones: it is one sequence, or one sample."""
        leading = len(shape) - self._rank
        if not self._dense and holds_ids(self.entry, shape, dtype, lambda: [to_array(tensor)]):
            leading = len(shape)
        elif len(shape) == 1 and self.entry.shape == (1,):
            leading = 1
        if leading == 2 and (self._takes_sequences or shape[1] == 1):
            return None, tensor, np.full(shape[0], shape[1], np.int64)
        if leading == 0:
            tensor = to_array(tensor)[None]
        elif leading != 1:
            raise ValueError("the number of axes does not fit")
        return tensor, None, np.array(shape_of(tensor)[:1], np.int64) if self._needs_sequences else None

    def _split_list(self, items: Any) -> tuple[Any, Any, Array | None]:
        """Each item is a sequence or, if it has only the axes of a sample, one sample."""
        try:
            return self._split_similar_items(items)
        except (ValueError, TypeError):
            # CNTK lets samples stand among sequences. That is rare, so it is looked for only now.
            if not self._takes_sequences or any(map(is_sparse, items)):
                raise
            arrays = [np.asanyarray(item) for item in items]
            if {array.ndim for array in arrays} != {self._rank, self._rank + 1}:
                raise
        refuse_masked(items)
        if len(arrays) == 2 and arrays[0].dtype.kind == "f" != arrays[1].dtype.kind and _could_be_lengths(*arrays):
            raise ValueError(_PAIR_IN_DOUBT)
        return self._split_similar_items([array if array.ndim > self._rank else array[None] for array in arrays])

    def _split_similar_items(self, items: Any) -> tuple[Any, Any, Array | None]:
        if not len(items):
            raise ValueError("the batch is empty")
        if is_sparse(items[0]):
            rows, lengths = self._whole_samples(*SparseRows.stack(items))
            return rows, None, lengths
        refuse_masked(items)
        first = np.asarray(items[0])
        if not first.ndim or not self._takes_sequences:
            samples = np.asarray(items)
            if samples.ndim == self._rank + 2 and samples.shape[1] == 1:
                samples = samples[:, 0]
            if self._rank or not self._needs_sequences:
                return self._split_tensor(samples, samples.shape, samples.dtype)
        else:
            sizes = list(map(len, items))
            lengths = np.array(sizes, np.int64)
            if 0 in sizes:
                filled = [item for item in items if len(item)]
                if not (self._takes_empty and filled):
                    return None, None, lengths
                rows, _, lengths[lengths > 0] = self._split_list(filled)
                return rows, None, lengths
            ids = first.ndim == 1 and not self._dense and first.dtype.kind in "iu"
            if ids or first.ndim > self._rank or (self.entry.shape == (1,) and max(sizes) > 1):
                frames = first if len(items) == 1 else np.asarray(np.concatenate(items))
                # Lists of unequal length can be nothing but ids.
                if not ids or min(sizes) < max(sizes):
                    return frames, None, lengths
                if holds_ids(self.entry, (len(sizes), sizes[0]), frames.dtype, lambda: [frames]):
                    return frames, None, lengths
        return np.asarray(items), None, np.ones(len(items), np.int64) if self._needs_sequences else None

    def _whole_samples(self, rows: SparseRows, lengths: Array | None) -> tuple[SparseRows, Array | None]:
        """A matrix has a row per flattened sample or, as CNTK has it, rows as wide as the sample's last axis."""
        width = rows.shape[1]
        if width == self._size or self.entry.shape == (None,):
            return rows, lengths
        if self._size is None:
            raise ValueError("a sparse matrix does not tell the size of a free dimension")
        if self.entry.shape[-1:] != (width,):
            raise ValueError(f"the rows are {width} wide, not {self._size}")
        group = self._size // width
        if len(rows) % group or (lengths is not None and (lengths % group).any()):
            raise ValueError(f"the rows do not make whole samples of {group} rows each")
        _check_range(rows.indices, width)
        return rows.join_rows(group), None if lengths is None else lengths // group

    def _encode_rows(self, rows: Any) -> dict[str, Any]:
        if isinstance(rows, SparseRows):
            _check_range(rows.indices, rows.shape[1])
            if self._dense:
                shape = rows.shape[1:] if self._size is None else self.entry.shape
                return {"values": self._numbers(rows.toarray()).reshape(len(rows), *shape)}
        elif self._dense:
            return {"values": self._dense_tensor(rows, 1)}
        else:
            rows = rows if isinstance(rows, np.ndarray) else to_array(rows)
            if rows.ndim == 1 and rows.dtype.kind in "iu":
                return self._encode_ids(rows)
            rows = SparseRows.from_dense(self._dense_tensor(rows, 1).reshape(len(rows), -1))
        indices, values = rows.tables()
        if self.entry.encoding == "ids":
            return {"indices": _one_hot_ids(indices, values)}
        return {"indices": indices, "values": self._numbers(values)}

    def _encode_ids(self, ids: Array) -> dict[str, Any]:
        if self._size is None:
            raise ValueError("token ids do not tell the size of a free dimension")
        _check_range(ids, self._size)
        ids = ids.astype(np.int64, copy=False)
        if self.entry.encoding == "ids":
            return {"indices": ids}
        return {"indices": ids[:, None], "values": np.ones((len(ids), 1), self._dtype)}

    def _dense_tensor(self, tensor: Any, leading: int) -> Any:
        if isinstance(tensor, np.ndarray):
            tensor = self._numbers(tensor)
            if self.entry.shape == (1,) and tensor.ndim == leading:
                tensor = tensor[..., None]
            sample = tensor.shape[leading:]
        else:
            if tensor.data_type() != _ORT_TYPES.get(self.entry.dtype, f"tensor({self.entry.dtype})"):
                raise ValueError(f"it holds a {tensor.data_type()}, and an OrtValue is not converted")
            sample = shape_of(tensor)[leading:]
        if sample != self.entry.shape and not self.entry.fits(sample):
            raise ValueError(f"a sample has shape {sample}")
        return tensor

    def _numbers(self, array: Array) -> Array:
        if array.dtype == self._dtype:
            return array
        if array.dtype.kind not in ("biuf" if self._dtype.kind == "f" else "biu"):
            raise ValueError(f"{array.dtype} cannot be converted to {self._dtype}")
        return array.astype(self._dtype)

    def _wanted(self) -> str:
        leading = {"static": [], "batch": ["batch"], "frames": ["batch"]}.get(self.entry.layout, ["time"])
        axes = ", ".join([*leading, *("any" if size is None else str(size) for size in self.entry.shape)])
        forms = f"[{axes}] {self._dtype}"
        if not self._dense:
            forms += f", dense or CSR, or [{', '.join(leading)}] integer ids below {self._size}"
        return f"a list of sequences, each {forms}" if self._needs_sequences else forms


def describe(value: Any) -> str:
    """A value's kind and shape, for a message."""
    if isinstance(value, np.ndarray):
        return f"an array of {value.dtype} with shape {value.shape}"
    if is_sparse(value) or is_resident(value):
        return f"{'a sparse matrix' if is_sparse(value) else 'an OrtValue'} with shape {shape_of(value)}"
    if isinstance(value, list | tuple):
        first = value[0] if value else None
        detail = f", the first {describe(first)}" if hasattr(first, "shape") else ""
        return f"a {type(value).__name__} of {len(value)}{detail}"
    return repr(value) if isinstance(value, PackedValue) else f"a value of type {type(value).__name__}"


def _could_be_lengths(frames: Any, numbers: Array) -> bool:
    """Whether `numbers` are whole, and would cut the array `frames` into several sequences."""
    if not isinstance(frames, np.ndarray) or numbers.ndim != 1 or numbers.dtype.kind not in "iuf" or len(numbers) < 2:
        return False
    return bool((numbers >= 1).all() and (numbers == np.floor(numbers)).all() and frames.shape[:1] == (numbers.sum(),))


def _padded(frames: Any, lengths: Array, time: int) -> Array:
    """Frames as [batch, time, ...]. Input padding may hold anything, so one gather fills it with the next frames."""
    array = frames if type(frames) is np.ndarray else to_array(frames)
    if len(lengths) == 1:
        return array[None]
    if len(lengths) * time == len(array):
        return array.reshape(len(lengths), time, *array.shape[1:])
    positions: Array = (lengths.cumsum() - lengths)[:, None] + np.arange(time)
    return np.asarray(array.take(positions, axis=0, mode="clip"))


def _check_range(indices: Array, size: int) -> None:
    # Seen as unsigned, a negative index is a huge one, so one pass finds both faults.
    unsigned = indices.view(np.uint32) if indices.dtype == _INT32 and size <= 2**31 else indices.astype(np.uint64)
    if largest(unsigned) >= size:
        raise ValueError(f"index {indices[(indices < 0) | (indices >= size)][0]} is outside 0 to {size - 1}")


def _one_hot_ids(indices: Array, values: Array) -> Array:
    if values.shape[1] == 1 and not np.count_nonzero(values != 1):
        return indices.ravel()
    wrong = (np.count_nonzero(values, axis=1) != 1) | (values.sum(1) != 1)
    if wrong.any():
        raise ValueError(f"row {wrong.argmax()} is not one-hot, and the model was exported to take token ids")
    return np.asarray(indices[values != 0])
