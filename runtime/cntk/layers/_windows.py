"""Convolution and pooling layers. `strides`, `pad`, `sharing` and `dilation` are one value, or one for each axis."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from cntk import ops
from cntk._building.function import BlockFunction, Function
from cntk._building.naming import name_functions
from cntk.axis import Axis
from cntk.layers._options import GLOROT, IDENTITY, NO, YES, ZERO, layer
from cntk.layers.blocks import _INFERRED, _initializer_for
from cntk.variables import Parameter, ShapeLike, Variable, as_shape
from cntk2onnx.errors import GraphError
from cntk2onnx.formats.v2.schema import UNKNOWN_SHAPE

__all__ = [
    "AveragePooling", "Convolution", "Convolution1D", "Convolution2D", "Convolution3D", "ConvolutionTranspose",
    "ConvolutionTranspose1D", "ConvolutionTranspose2D", "ConvolutionTranspose3D", "GlobalAveragePooling",
    "GlobalMaxPooling", "MaxPooling", "MaxUnpooling", "SequentialConvolution",
]  # fmt: skip


def _per_axis(rank: int, what: str, given: Any) -> tuple[Any, ...]:
    values = tuple(np.ravel(given).tolist())
    if len(values) not in (1, rank):
        raise GraphError(f"{what} must be one value, or one for each of the filter's {rank} axes, not {given}")
    return values * (rank // len(values))


class _Filter:
    """The geometry of a convolution. An input without channels gets one channel, since the op needs them."""

    def __init__(self, shape: ShapeLike, reduction_rank: int, **settings: Any) -> None:
        if reduction_rank not in (0, 1):
            raise NotImplementedError(f"the reduction_rank of a convolution is 0 or 1, not {reduction_rank}")
        self.shape = as_shape(shape)
        self.rank, self.added_axes = len(self.shape), 1 - reduction_rank
        given = {what: _per_axis(self.rank, what, value) for what, value in settings.items()}
        self.pad, self.strides = given["pad"], given["strides"]
        self.arguments: dict[str, Any] = {
            "strides": (1,) * self.added_axes + self.strides,
            "sharing": (True,) * self.added_axes + given["sharing"],
            "auto_padding": (False, *self.pad),
            "dilation": given["dilation"],
        }

    def kernel(self, maps: tuple[int, ...], init: Any) -> Parameter:
        shape = (maps or (1,)) + _INFERRED + self.shape
        if isinstance(init, np.ndarray):
            if not self.added_axes or init.shape != maps + self.shape:
                raise GraphError(f"an array as init needs reduction_rank=0 and the shape {maps + self.shape}")
            init = init.reshape(shape)
        ranks = {"filter_rank": self.rank, "output_rank": -len(maps or (1,))}
        return Parameter(shape, _initializer_for(init, ranks), name="W")


def _with_axes(x: Any, count: int, last_axes: int) -> Any:
    """Adds `count` axes of size 1 before the last ones."""
    if not count:
        return x
    return ops.reshape(x, (1,) * count, -last_axes or Axis.new_leading_axis(), -last_axes or None)


def _without_axes(x: Any, count: int, last_axes: int) -> Any:
    """The inverse of `_with_axes`."""
    return ops.reshape(x, (), -last_axes - count, -last_axes or None) if count else x


def _refuse(transpose_weight: bool, groups: int) -> None:
    if transpose_weight:
        raise NotImplementedError("as in CNTK, a convolution layer cannot transpose its weight")
    if groups != 1:
        raise GraphError(f"as in CNTK, a convolution layer has 1 group, not {groups}; cntk.convolution takes more")


@layer
def Convolution(
    filter_shape: ShapeLike,
    num_filters: ShapeLike | None = None,
    sequential: bool = False,
    activation: Callable[..., Any] | None = IDENTITY,
    init: Any = GLOROT,
    pad: Any = NO,
    strides: ShapeLike = 1,
    sharing: Any = True,
    bias: bool = YES,
    init_bias: Any = ZERO,
    reduction_rank: int = 1,
    transpose_weight: bool = False,
    dilation: ShapeLike = 1,
    groups: int = 1,
    max_temp_mem_size_in_samples: int = 0,
    op_name: str = "Convolution",
    name: str = "",
) -> Function:
    """`activation(convolution(W, x) + b)`. Without `num_filters` the result has no axis of channels.

    With `reduction_rank=0` the input has none. With `sequential`, the filter's first axis runs along the sequence.
    """
    _refuse(transpose_weight, groups)
    window = _Filter(filter_shape, reduction_rank, strides=strides, sharing=sharing, pad=pad, dilation=dilation)
    maps, static_axes = as_shape(num_filters or ()), window.rank - sequential
    W = window.kernel(maps, init)
    before, after = (window.shape[0] - 1) // 2, window.shape[0] // 2
    if sequential:
        if window.strides[0] != 1:
            raise NotImplementedError("for a stride along the sequence, use SequentialConvolution")
        window.arguments["auto_padding"] = (False, False, *window.pad[1:])

    def convolve(x: Any) -> Any:
        x = _with_axes(x, sequential + window.added_axes, static_axes)
        if sequential:
            x = ops.splice(*(ops.sequence.delay(x, None, -t) for t in range(-before, after + 1)), axis=-window.rank)
        y = ops.convolution(W, x, max_temp_mem_size_in_samples=max_temp_mem_size_in_samples, **window.arguments)
        if sequential and not window.pad[0]:
            y = ops.sequence.slice(y, before, -after)
        if bias:
            y += Parameter((maps or (1,)) + (1,) * window.rank, init_bias, name="b")
        y = _without_axes(y, sequential + (not maps), static_axes)
        return y if activation is None else activation(y)

    return BlockFunction("Convolution", name)(convolve)


@layer
def SequentialConvolution(
    filter_shape: ShapeLike,
    num_filters: ShapeLike | None = None,
    activation: Callable[..., Any] | None = IDENTITY,
    init: Any = GLOROT,
    pad: Any = NO,
    strides: ShapeLike = 1,
    sharing: Any = True,
    bias: bool = YES,
    init_bias: Any = ZERO,
    reduction_rank: int = 1,
    transpose_weight: bool = False,
    dilation: ShapeLike = 1,
    groups: int = 1,
    max_temp_mem_size_in_samples: int = 0,
    op_name: str = "Convolution",
    name: str = "",
) -> Function:
    """A convolution whose filter's first axis runs along the sequence, with any stride. The result has a new axis."""
    _refuse(transpose_weight, groups)
    window = _Filter(filter_shape, reduction_rank, strides=strides, sharing=sharing, pad=pad, dilation=dilation)
    maps, static_axes = as_shape(num_filters or ()), window.rank - 1
    W = window.kernel(maps, init)

    def convolve(x: Any) -> Any:
        x, memory = _with_axes(x, window.added_axes, static_axes), max_temp_mem_size_in_samples
        y = ops.convolution(W, x, sequential=True, max_temp_mem_size_in_samples=memory, **window.arguments)
        if bias:
            y += Parameter((maps or (1,)) + (1,) * static_axes, init_bias, name="b")
        y = _without_axes(y, int(not maps), static_axes)
        return y if activation is None else activation(y)

    return BlockFunction("Convolution", name)(convolve)


@layer
def ConvolutionTranspose(
    filter_shape: ShapeLike,
    num_filters: ShapeLike,
    activation: Callable[..., Any] | None = IDENTITY,
    init: Any = GLOROT,
    pad: Any = NO,
    strides: ShapeLike = 1,
    sharing: Any = True,
    bias: bool = YES,
    init_bias: Any = ZERO,
    output_shape: ShapeLike | None = None,
    reduction_rank: int = 1,
    dilation: ShapeLike = 1,
    max_temp_mem_size_in_samples: int = 0,
    name: str = "",
) -> Function:
    """`activation(convolution_transpose(W, x) + b)`. `output_shape` is the size of the image, without channels."""
    window = _Filter(filter_shape, reduction_rank, strides=strides, sharing=sharing, pad=pad, dilation=dilation)
    maps = as_shape(num_filters)
    ranks = {"filter_rank": window.rank, "output_rank": -1}
    W = Parameter(_INFERRED + maps + window.shape, _initializer_for(init, ranks), name="W")
    window.arguments["output_shape"] = None if output_shape is None else maps + as_shape(output_shape)

    def convolve(x: Any) -> Any:
        x, memory = _with_axes(x, window.added_axes, window.rank), max_temp_mem_size_in_samples
        y = ops.convolution_transpose(W, x, max_temp_mem_size_in_samples=memory, **window.arguments)
        if bias:
            y += Parameter(maps + (1,) * window.rank, init_bias, name="b")
        return y if activation is None else activation(y)

    return BlockFunction("ConvolutionTranspose", name)(convolve)


def _convolution_of_rank(rank: int) -> Callable[..., Function]:
    def make(
        filter_shape: ShapeLike,
        num_filters: ShapeLike | None = None,
        activation: Callable[..., Any] | None = IDENTITY,
        init: Any = GLOROT,
        pad: Any = NO,
        strides: ShapeLike = 1,
        bias: bool = YES,
        init_bias: Any = ZERO,
        reduction_rank: int = 1,
        dilation: ShapeLike = 1,
        groups: int = 1,
        name: str = "",
    ) -> Function:
        shape = _per_axis(rank, "filter_shape", filter_shape)
        settings = activation, init, pad, strides, True, bias, init_bias, reduction_rank, False, dilation, groups
        return Convolution(shape, num_filters, False, *settings, name=name)

    make.__doc__ = f"`Convolution` with a filter of rank {rank}."
    return layer(make)


def _transposed_of_rank(rank: int) -> Callable[..., Function]:
    def make(
        filter_shape: ShapeLike,
        num_filters: ShapeLike,
        activation: Callable[..., Any] | None = IDENTITY,
        init: Any = GLOROT,
        pad: Any = NO,
        strides: ShapeLike = 1,
        bias: bool = YES,
        init_bias: Any = ZERO,
        output_shape: ShapeLike | None = None,
        reduction_rank: int = 1,
        dilation: ShapeLike = 1,
        name: str = "",
    ) -> Function:
        settings = activation, init, pad, strides, True, bias, init_bias, output_shape, reduction_rank, dilation
        return ConvolutionTranspose(_per_axis(rank, "filter_shape", filter_shape), num_filters, *settings, name=name)

    make.__doc__ = f"`ConvolutionTranspose` with a filter of rank {rank}."
    return layer(make)


Convolution1D, Convolution2D, Convolution3D = map(_convolution_of_rank, (1, 2, 3))
ConvolutionTranspose1D, ConvolutionTranspose2D, ConvolutionTranspose3D = map(_transposed_of_rank, (1, 2, 3))


def _pooling_window(filter_shape: ShapeLike, strides: ShapeLike, pad: Any) -> tuple[Any, Any, Any]:
    shape = UNKNOWN_SHAPE if filter_shape is UNKNOWN_SHAPE else as_shape(filter_shape)
    return shape, _per_axis(len(shape), "strides", strides), _per_axis(len(shape), "pad", pad)


def _pooling(op_name: str, kind: int, filter_shape: ShapeLike, strides: ShapeLike, pad: Any, name: str) -> Function:
    window = _pooling_window(filter_shape, strides, pad)
    return BlockFunction(op_name, name)(lambda x: ops.pooling(x, kind, *window))


@layer
def MaxPooling(filter_shape: ShapeLike, strides: ShapeLike = 1, pad: Any = NO, name: str = "") -> Function:
    """The maximum of each window over the last axes."""
    return _pooling("MaxPooling", ops.MAX_POOLING, filter_shape, strides, pad, name)


@layer
def AveragePooling(filter_shape: ShapeLike, strides: ShapeLike = 1, pad: Any = NO, name: str = "") -> Function:
    """The mean of each window over the last axes. Padding does not count."""
    return _pooling("AveragePooling", ops.AVG_POOLING, filter_shape, strides, pad, name)


def GlobalMaxPooling(name: str = "") -> Function:
    """The maximum of each channel."""
    return _pooling("GlobalMaxPooling", ops.MAX_POOLING, UNKNOWN_SHAPE, 1, False, name)


def GlobalAveragePooling(name: str = "") -> Function:
    """The mean of each channel."""
    return _pooling("GlobalAveragePooling", ops.AVG_POOLING, UNKNOWN_SHAPE, 1, False, name)


def MaxUnpooling(filter_shape: ShapeLike, strides: ShapeLike = 1, pad: Any = False, name: str = "") -> Function:
    """`(pooled, original)` to the pooled values, each at the place where the original had that maximum."""
    window = _pooling_window(filter_shape, strides, pad)

    def unpool(x: Variable, y: Variable) -> Function:
        return ops.unpooling(x, y, ops.MAX_UNPOOLING, *window)

    return BlockFunction("MaxUnpooling", name)(unpool)


name_functions(globals())
