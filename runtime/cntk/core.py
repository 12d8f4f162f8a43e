"""Data that is more than a plain array: `NDArrayView`, `Value` and a reader's `MinibatchData`."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from cntk.device import use_default_device
from cntk2onnx.errors import Error
from cntk2onnx_runtime import PackedValue
from cntk2onnx_runtime.sparse import Array, SparseRows, is_sparse
from cntk2onnx_runtime.values import BATCH_AXIS, to_array

if TYPE_CHECKING:
    from cntk.variables import Variable

__all__ = ["NDArrayView", "Value", "asarray", "asvalue"]

Shape = tuple[int, ...]


class _Tensor:
    """What views and values have in common."""

    def _view(self) -> NDArrayView:
        raise NotImplementedError

    @property
    def device(self) -> Any:
        return use_default_device()

    def asarray(self) -> Any:
        """A copy: a CSR matrix if the data is sparse and has at most two axes, and otherwise a dense array."""
        view = self._view()
        if isinstance(view._content, SparseRows) and len(view.shape) <= 2:
            return _csr(view._content)
        return view.to_ndarray()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        view = self._view()
        return np.array(to_array(view._content), dtype, copy=copy).reshape(view.shape)


class NDArrayView(_Tensor):
    """A dense or sparse tensor. A sparse one is held as rows that are as wide as its last axis."""

    _content: Array | SparseRows
    shape: Shape
    is_read_only: bool

    def __init__(self, shape: int | Sequence[int], data_type: DTypeLike, device: object = None) -> None:
        self._content = np.zeros(shape, data_type)
        self.shape, self.is_read_only = self._content.shape, False

    @staticmethod
    def holding(content: Array | SparseRows, shape: Shape | None = None, read_only: bool = False) -> NDArrayView:
        """Wraps `content` without copying it."""
        view = object.__new__(NDArrayView)
        view.shape, view.is_read_only = content.shape if shape is None else shape, read_only
        if math.prod(view.shape) != math.prod(content.shape):
            raise Error(f"data of shape {content.shape} cannot have shape {view.shape}")
        view._content = _reshaped(content, view.shape)
        return view

    @staticmethod
    def from_dense(
        np_array: Array, device: object = None, read_only: bool = False, borrow: bool = False
    ) -> NDArrayView:
        if not isinstance(np_array, np.ndarray):
            raise TypeError(f"expected a NumPy array, not {type(np_array).__name__}")
        return NDArrayView.holding(_floats(np_array, copy=not borrow), None, read_only)

    @staticmethod
    def from_csr(
        csr_array: Any,
        device: object = None,
        read_only: bool = False,
        borrow: bool = False,
        shape: Sequence[int] | None = None,
    ) -> NDArrayView:
        if not is_sparse(csr_array):
            raise TypeError(f"expected a SciPy sparse matrix, not {type(csr_array).__name__}")
        if shape is not None and shape[-1] != csr_array.shape[-1]:
            raise Error(f"the rows are {csr_array.shape[-1]} wide, but shape {tuple(shape)} ends in another size")
        return NDArrayView.holding(_floats(csr_array, copy=not borrow), tuple(shape or csr_array.shape), read_only)

    @staticmethod
    def from_data(data: Any, device: object = None, read_only: bool = False, borrow: bool = False) -> NDArrayView:
        if isinstance(data, NDArrayView):
            return data
        if is_sparse(data):
            return NDArrayView.from_csr(data, device, read_only, borrow)
        return NDArrayView.from_dense(
            np.asarray(data) if isinstance(data, np.number) else data, device, read_only, borrow
        )

    @property
    def batch(self) -> Any:
        """The data in a form that a session takes. A sparse tensor's first axis is the batch."""
        if isinstance(self._content, SparseRows) and len(self.shape) > 2:
            return PackedValue(self._content, np.full(self.shape[0], math.prod(self.shape[1:-1])))
        return self._content

    def batch_for(self, sample_shape: Sequence[int]) -> Any:
        """`batch`, for an input with this shape."""
        return self.to_ndarray() if self.is_sparse and _needs_dense(sample_shape) else self.batch

    @property
    def dtype(self) -> Any:
        return self._content.dtype.type

    @property
    def is_sparse(self) -> bool:
        return isinstance(self._content, SparseRows)

    def as_shape(self, shape: Sequence[int]) -> NDArrayView:
        return NDArrayView.holding(self._content, tuple(shape), self.is_read_only)

    def slice_view(self, start_offset: Sequence[int], extent: Sequence[int], read_only: bool = True) -> NDArrayView:
        """The part that begins at `start_offset`. Leading axes for which `extent` has no size are dropped."""
        sizes = (*[1] * (len(self.shape) - len(extent)), *extent)
        ranges = [slice(start, start + size) for start, size in zip(start_offset, sizes, strict=True)]
        if not all(0 <= part.start <= part.stop <= size for part, size in zip(ranges, self.shape, strict=True)):
            raise Error(f"{tuple(extent)} values from {tuple(start_offset)} on lie outside shape {self.shape}")
        if isinstance(self._content, np.ndarray):
            return NDArrayView.holding(self._content[tuple(ranges)], tuple(extent), read_only)
        if sizes[1:] == self.shape[1:] and len(sizes) > 1:
            rows = math.prod(sizes[1:-1])
            part = self._content[ranges[0].start * rows : ranges[0].stop * rows]
        else:
            part = SparseRows.from_dense(self.to_ndarray()[tuple(ranges)].reshape(-1, sizes[-1]))
        return NDArrayView.holding(part, tuple(extent), read_only)

    def deep_clone(self, device: object = None, read_only: bool = False) -> NDArrayView:
        return NDArrayView.holding(self._content.copy(), self.shape, read_only)

    def to_ndarray(self) -> Array:
        """A dense copy."""
        return np.array(to_array(self._content)).reshape(self.shape)

    def _view(self) -> NDArrayView:
        return self


class Value(_Tensor):
    """The data of one variable for a minibatch. Sequences stay end to end and sparse data stays sparse.

    `starts` is None if no start flags were given. Otherwise it has one for each sequence, false where that continues
    the sequence in the same place of the previous minibatch.
    """

    ONE_HOT_SKIP = 2**64 - 1
    """An index that gives a row of zeros."""

    is_valid = True
    """CNTK reuses a result's memory in the next pass, which makes it invalid. Ours stay valid."""

    continues: Array | None = None
    """For truncated sequences, which do not keep their places: the place of each in the previous minibatch."""

    _content: NDArrayView | PackedValue
    _sample_shape: Shape  # Of a PackedValue's samples, since sparse ones are flat there.
    starts: Array | None

    def __init__(self, batch: Any, seq_starts: Any = None, device: object = None) -> None:
        if isinstance(batch, list | tuple):
            batch = _packed(batch, None, None)
        elif not isinstance(batch, PackedValue):
            batch = NDArrayView.from_data(batch)
        self._hold(batch, seq_starts, None)

    @staticmethod
    def holding(batch: Any, starts: Any = None, sample_shape: Shape | None = None) -> Value:
        """Wraps an array, sparse rows or a PackedValue without copying it."""
        value = object.__new__(Value)
        value._hold(batch if type(batch) is PackedValue else NDArrayView.holding(batch), starts, sample_shape)
        return value

    def _hold(self, content: NDArrayView | PackedValue, starts: Any, sample_shape: Shape | None) -> None:
        self._content, self.starts = content, None
        if sample_shape is None:
            sample_shape = content.sample_shape if isinstance(content, PackedValue) else ()
        self._sample_shape = sample_shape
        if starts is not None and len(starts):
            if len(starts) != len(self):
                raise Error(f"there are {len(starts)} start flags for {len(self)} sequences")
            self.starts = np.array(starts, bool)

    @staticmethod
    def create(
        var: Variable, data: Any, seq_starts: Any = None, device: object = None, read_only: bool = False
    ) -> Value:
        """A copy of `data` for `var`: an array, a sparse matrix, or a list with one of these for each sequence."""
        if not hasattr(var, "dynamic_axes"):
            raise TypeError(f"expected a variable, not {type(var).__name__}")
        if isinstance(data, NDArrayView | PackedValue):
            return Value(data, seq_starts)
        if isinstance(data, list | tuple) and var.dynamic_axes:
            value = Value.holding(_packed(data, var.shape, var.dtype), seq_starts)
            if min(var.shape, default=1) > 0:
                value._sample_shape = var.shape
            return value
        return Value(NDArrayView.holding(_floats(data, var.dtype, copy=True), None, read_only), seq_starts)

    @staticmethod
    def one_hot(batch: Any, num_classes: Any, dtype: DTypeLike | None = None, device: object = None) -> Value:
        """Sparse one-hot rows, from a list of indices for each sequence or one index for each sample.

        If `num_classes` is a shape, its last axis is one-hot, and a sample takes as many indices as it has rows.
        """
        shape = tuple(np.atleast_1d(num_classes).tolist())
        if not isinstance(batch, list | tuple | np.ndarray) or not len(batch):
            raise Error("one_hot takes a list of indices, or a list of such lists")
        has_sequences = np.ndim(batch[0]) > 0
        if isinstance(batch, np.ndarray) and batch.dtype != object:
            lengths, indices = np.full(len(batch), batch[0].size), batch.ravel()
        else:
            sequences = batch if has_sequences else [batch]
            lengths = np.array([len(sequence) for sequence in sequences])
            indices = np.array([index for sequence in sequences for index in sequence], object).ravel()
        rows = _one_hot_rows(indices, shape[-1], np.dtype(dtype or np.float32))
        group = math.prod(shape[:-1])
        if not has_sequences:
            return Value(NDArrayView.holding(rows, (len(rows) // group, *shape)))
        if (lengths % group).any():
            raise Error(f"a sample of shape {shape} takes {group} indices, and a sequence has some left over")
        return Value.holding(PackedValue(_reshaped(rows, (-1, math.prod(shape))), lengths // group), None, shape)

    @property
    def batch(self) -> Any:
        """The data in a form that a session takes: an array, sparse rows or a PackedValue."""
        return self._content.batch if isinstance(self._content, NDArrayView) else self._content

    def batch_for(self, sample_shape: Sequence[int]) -> Any:
        """`batch`, for an input with this shape. As in CNTK, a reader's flat samples fit any shape of their size."""
        content, shape = self._content, tuple(sample_shape)
        if isinstance(content, NDArrayView):
            return content.batch_for(shape)
        if self.is_sparse and _needs_dense(shape):
            shape = self._sample_shape
        elif self.is_sparse or shape == self._sample_shape or not _are_equally_large(shape, self._sample_shape):
            return content
        frames = to_array(content.frames_of(0, len(content)))
        return PackedValue(frames.reshape(-1, *shape), content.lengths, content.dynamic_axes)

    @property
    def shape(self) -> Shape:
        """With sequences, (batch, the longest length, *a sample's shape)."""
        if isinstance(self._content, NDArrayView):
            return self._content.shape
        return (*self._content.shape[: len(self._content.dynamic_axes)], *self._sample_shape)

    @property
    def data(self) -> NDArrayView:
        """One tensor. Sequences are padded with zeros."""
        if isinstance(self._content, NDArrayView):
            return self._content
        frames = self._content.frames_of(0, len(self))
        if self.masked_count():
            real = self.mask.ravel() > 0
            if isinstance(frames, SparseRows):
                frames = SparseRows(_scattered(frames.counts, real), frames.indices, frames.data, frames.shape[1])
            else:
                frames = _scattered(frames, real)
        return NDArrayView.holding(frames, self.shape)

    @property
    def mask(self) -> Array:
        """[batch, time]: 2 for the frame that begins a sequence, 1 for any other frame and 0 for padding."""
        if isinstance(self._content, NDArrayView):
            lengths = np.full(len(self), self.shape[1] if len(self.shape) > 2 else 1)
        else:
            lengths = self._content.lengths
        mask = (np.arange(lengths.max(initial=0)) < lengths[:, None]).astype(np.int8)
        mask[:, :1] *= 2 if self.starts is None else 1 + self.starts[:, None]
        return mask

    @property
    def _numbers(self) -> Any:
        if isinstance(self._content, NDArrayView):
            return self._content._content
        frames, padded = self._content.held()
        return padded if frames is None else frames

    @property
    def dtype(self) -> Any:
        return self._numbers.dtype.type

    @property
    def is_sparse(self) -> bool:
        return isinstance(self._numbers, SparseRows)

    @property
    def is_read_only(self) -> bool:
        return self._content.is_read_only

    def __len__(self) -> int:
        return self.shape[0]

    def _view(self) -> NDArrayView:
        return self.data

    def masked_count(self) -> int:
        """How many frames of `data` are padding."""
        return self._content.masked_count if isinstance(self._content, PackedValue) else 0

    def erase(self) -> None:
        """In CNTK this lets a reader reuse the memory. Here that happens when the value is no longer referred to."""

    def deep_clone(self, read_only: bool = False) -> Value:
        clone = object.__new__(Value)
        clone._hold(self._content.deep_clone(read_only=read_only), self.starts, self._sample_shape)
        clone.continues = self.continues
        return clone

    def asarray(self) -> Any:
        if self.masked_count():
            warnings.warn("the sequences differ in length and asarray() pads them; see as_sequences()", stacklevel=2)
        return super().asarray()

    def as_sequences(self, variable: Variable | None = None) -> Any:
        """A list with an array or a CSR matrix for each sequence; one array for a dense variable without sequences."""
        if self.is_sparse:
            batch = self.batch
            if isinstance(batch, SparseRows):
                whole = variable is not None and len(variable.dynamic_axes) > 1
                batch = PackedValue(batch, [len(batch)] if whole else np.ones(len(batch), np.int64))
            return [_csr(_reshaped(batch.frames_of(i, i + 1), (-1, self.shape[-1]))) for i in range(len(batch))]
        if self.masked_count():
            return [np.array(sequence).reshape(-1, *self._sample_shape) for sequence in self.batch]
        array = self.data.to_ndarray()
        if variable is not None and len(variable.dynamic_axes) < 2:
            return array
        return list(array) if array.ndim else [array]


class MinibatchData:
    """One stream's part of a minibatch."""

    def __init__(self, value: Value, num_sequences: int, num_samples: int, sweep_end: bool) -> None:
        self.data = value
        self.num_sequences = self.number_of_sequences = num_sequences
        self.num_samples = self.number_of_samples = num_samples
        self.end_of_sweep = self.sweep_end = sweep_end

    @property
    def shape(self) -> Shape:
        return self.data.shape

    @property
    def mask(self) -> Array:
        return self.data.mask

    @property
    def is_sparse(self) -> bool:
        return self.data.is_sparse

    def asarray(self) -> Any:
        return self.data.asarray()

    def as_sequences(self, variable: Variable | None = None) -> Any:
        return self.data.as_sequences(variable)

    def __len__(self) -> int:
        return self.num_sequences


def asarray(value: Any, dtype: DTypeLike | None = None) -> Any:
    """The array or CSR matrix of a value, a parameter, a constant or a list."""
    array = value.asarray() if hasattr(value, "asarray") else np.asarray(value)
    if array.dtype == object:
        raise Error(f"a {type(value).__name__} cannot be made an array")
    return array if dtype is None else array.astype(dtype)


def asvalue(variable: Variable, data_array: Any) -> Value:
    return data_array if isinstance(data_array, Value) else Value.create(variable, data_array)


def _are_equally_large(wanted: Shape, given: Shape) -> bool:
    return min(wanted, default=1) > 0 and math.prod(wanted) == math.prod(given)


def _needs_dense(sample_shape: Sequence[int]) -> bool:
    """Sparse rows do not tell a session how a sample with a free dimension divides into axes."""
    return len(sample_shape) > 1 and min(sample_shape) < 0


def _floats(data: Any, dtype: DTypeLike | None = None, *, copy: bool = False) -> Any:
    """An array or sparse rows of floating-point numbers: CNTK has no others."""
    data = SparseRows.of(data) if is_sparse(data) else np.asarray(data)
    if data.dtype.kind not in "biuf":
        raise Error(f"expected an array or one sparse matrix of numbers, not data of type {data.dtype}")
    dtype = dtype or (data.dtype if data.dtype.kind == "f" else np.float32)
    if isinstance(data, SparseRows):
        indices = data.indices.copy() if copy else data.indices
        return SparseRows(data.counts, indices, data.data.astype(dtype, copy=copy), data.shape[1])
    return data.astype(dtype, order="C", copy=copy)


def _reshaped(content: Any, shape: Shape) -> Any:
    """Sparse rows take only the size of the last axis, as their width."""
    if not isinstance(content, SparseRows):
        return content.reshape(shape)
    width = shape[-1] if shape else 1
    if width == content.shape[1]:
        return content
    places = np.repeat(np.arange(len(content)) * content.shape[1], content.counts) + content.indices
    order = np.argsort(places, kind="stable")
    rows, indices = np.divmod(places[order], width)
    return SparseRows(
        np.bincount(rows, minlength=math.prod(content.shape) // width), indices, content.data[order], width
    )


def _scattered(rows: Array, places: Array) -> Array:
    result = np.zeros((len(places), *rows.shape[1:]), rows.dtype)
    result[places] = rows
    return result


def _csr(rows: SparseRows) -> Any:
    from scipy.sparse import csr_matrix

    return csr_matrix((rows.data, rows.indices, rows.indptr), rows.shape, copy=True)


def _packed(sequences: Sequence[Any], shape: Shape | None, dtype: DTypeLike | None) -> PackedValue:
    """Sequences of samples with this shape. An item that has no axis to spare is a sequence of one sample."""
    if not len(sequences):
        raise Error("the batch is empty")
    items = [item._content if isinstance(item, NDArrayView) else item for item in sequences]
    known = shape is not None and min(shape, default=1) > 0
    if is_sparse(items[0]):
        rows, lengths = SparseRows.stack(items)
        if shape is not None and known:
            lengths, left_over = np.divmod(lengths * rows.shape[1], math.prod(shape))
            if left_over.any() or rows.shape[1] not in (math.prod(shape), *shape[-1:]):
                raise Error(f"sparse rows that are {rows.shape[1]} wide do not make whole samples of shape {shape}")
            rows = _reshaped(rows, (-1, math.prod(shape)))
        return PackedValue(_floats(rows, dtype, copy=len(items) == 1), lengths)
    arrays = [_floats(item, dtype) for item in items]
    if shape is None:
        if arrays[0].ndim < 2 and len({array.shape for array in arrays}) == 1:
            return PackedValue(np.stack(arrays), np.ones(len(arrays), np.int64), [BATCH_AXIS])
        return PackedValue.from_sequences(arrays)
    arrays = [array[:, None] if shape == (1,) and array.ndim == 1 else array for array in arrays]
    arrays = [array if array.ndim > len(shape) else array[None] for array in arrays]
    if known and (wrong := [array.shape for array in arrays if array.shape[1:] != shape]):
        raise Error(f"a sequence of shape {wrong[0]} does not hold samples of shape {shape}")
    return PackedValue.from_sequences(arrays)


def _one_hot_rows(indices: ArrayLike, width: int, dtype: np.dtype[Any]) -> SparseRows:
    indices = np.asarray(indices)
    present = indices != Value.ONE_HOT_SKIP
    kept = indices[present].astype(np.float64)
    if len(wrong := indices[present][~((kept >= 0) & (kept < width) & (kept == np.floor(kept)))]):
        raise Error(f"a one-hot index is a whole number from 0 to {width - 1}, not {wrong[0]}")
    return SparseRows(present.astype(np.int64), kept.astype(np.int64), np.ones(len(kept), dtype), width)
