"""Convolution: forward, transposed, and along a sequence."""

from __future__ import annotations

from collections.abc import Sequence

from cntk2onnx import core
from cntk2onnx.core import Dim, Node, Shape
from cntk2onnx.core.primitives.convolution import convolve, convolve_transposed
from cntk2onnx.core.primitives.windows import counts, patches
from cntk2onnx.errors import GraphError
from cntk2onnx.lowering.ops.context import Call
from cntk2onnx.lowering.ops.geometry import Sliding, per_axis, slidings, windows_over
from cntk2onnx.lowering.ops.operand import Operand
from cntk2onnx.lowering.ops.registry import cntk_op


def kernel_axes(call: Call, weights: Shape, rank: int) -> list[Sliding]:
    if not 0 < rank <= len(weights) <= 2 * rank or 0 in weights:
        raise GraphError(f"kernels of shape {core.describe(weights)} do not fit a sample of rank {rank}")
    return slidings(call, weights[-rank:], rank)


def _guess(call: Call, weights: Operand | None, x: Operand | None) -> Operand | None:
    """A recurrence may splice its state into the channels, which the result's shape does not depend on."""
    if weights is None or x is None or call["transpose"] or not 0 < x.rank <= weights.rank:
        return None
    shape = core.resized(x.value.shape, 1, weights.shape[-x.rank] * call.get("groups", 1))
    return convolution(call, weights, x.with_value(core.full(shape, 0, x.dtype)))


@cntk_op("Convolution", guess=_guess)
def convolution(call: Call, weights: Operand, x: Operand) -> Operand:
    """Slides kernels along every axis. Usually they span the first, whose place the maps then take."""
    axes = kernel_axes(call, weights.shape, x.rank)
    maps, sizes = weights.shape[: -x.rank], weights.shape[-x.rank :]
    kernels = core.reshape(weights.only_row(), (core.size(maps), *sizes))
    maps += (1,) * (x.rank - len(maps))
    groups, shared = call.get("groups", 1), per_axis(call["sharing"], x.rank, [True] * x.rank)
    if call["transpose"]:
        if groups != 1 or not all(shared):
            raise GraphError("a transposed convolution can have neither groups nor kernels that are not shared")
        return x.with_value(_transposed(_split_maps(x.value, maps), kernels, axes, call.get("outputShape", ())))
    if not all(shared) and groups == 1:
        return x.with_value(_locally_connected(x.value, kernels, axes, shared))
    return x.with_value(_merge_maps(_forward(x.value, kernels, axes, groups), maps))


def _spans(axis: Sliding, length: Dim) -> bool:
    """Whether the axis is one of channels: its only window covers it exactly."""
    return axis.size == axis.span == length and axis.count(length) == 1 and axis.before(length) == 0


def _forward(x: Node, kernels: Node, axes: list[Sliding], groups: int) -> Node:
    """[rows, maps, *places]"""
    channels = x.shape[1]
    if groups != 1 and (
        groups < 1
        or not core.may_equal(axes[0].size * groups, channels)
        or kernels.shape[0] // groups * groups != kernels.shape[0]
    ):
        raise GraphError(f"{groups} groups of kernels {core.describe(kernels.shape)} do not fit {channels} channels")
    if len(axes) > 1 and (groups > 1 or _spans(axes[0], channels)):
        return core.unsqueeze(convolve(x, kernels, windows_over(axes[1:], x.shape[2:]), groups), 2)
    return convolve(core.unsqueeze(x, 1), core.unsqueeze(kernels, 1), windows_over(axes, x.shape[1:]), groups)


def _transposed(x: Node, kernels: Node, axes: list[Sliding], wanted: Sequence[int]) -> Node:
    """From [rows, maps, *places]."""
    places = x.shape[2:]
    shape: Shape = tuple(axis.source_length(n) for axis, n in zip(axes, places, strict=True))
    if any(n > 0 for n in wanted):
        if len(wanted) != len(shape):
            raise GraphError(f"the output shape {tuple(wanted)} must have {len(shape)} axes, like the operand")
        shape = tuple(n if n > 0 else default for n, default in zip(wanted, shape, strict=True))
    windows = windows_over(axes, shape)
    if not all(map(core.may_equal, counts(windows, shape), places)):
        raise GraphError(f"convolving the output shape {core.describe(shape)} does not give the operand's shape")
    if len(axes) > 1 and _spans(axes[0], shape[0]):
        return convolve_transposed(core.squeeze(x, 2), kernels, windows[1:], shape[1:])
    return core.squeeze(convolve_transposed(x, core.unsqueeze(kernels, 1), windows, shape), 1)


def _alternating(first: Sequence[Dim], second: Sequence[Dim]) -> list[Dim]:
    return [n for pair in zip(first, second, strict=True) for n in pair]


def _merge_maps(y: Node, maps: Shape) -> Node:
    """From [rows, maps, *places]. Each axis of CNTK's result holds all its places for one map, then for the next."""
    rows, _, *places = y.shape
    order = [0, *(axis for i in range(1, len(maps) + 1) for axis in (i, len(maps) + i))]
    merged = core.transpose(core.reshape(y, (rows, *maps, *places)), order)
    return core.reshape(merged, (rows, *(m * n for m, n in zip(maps, places, strict=True))))


def _split_maps(x: Node, maps: Shape) -> Node:
    """The inverse of `_merge_maps`."""
    rows, *merged = x.shape
    places = [n // m for m, n in zip(maps, merged, strict=True)]
    split = core.reshape(x, (rows, *_alternating(maps, places)))
    order = [0, *range(1, split.rank, 2), *range(2, split.rank, 2)]
    return core.reshape(core.transpose(split, order), (rows, core.size(maps), *places))


def _locally_connected(x: Node, kernels: Node, axes: list[Sliding], shared: list[bool]) -> Node:
    """Each map has a kernel for every place along the axes that do not share."""
    windows = windows_over(axes, x.shape[1:])
    rows, places, cells = x.shape[0], counts(windows, x.shape[1:]), core.size(kernels.shape[1:])
    own = [1 if is_shared else n for n, is_shared in zip(places, shared, strict=True)]
    maps = kernels.shape[0] // core.size(own)
    matrices = core.move_axis(core.reshape(kernels, (1, maps, *own, cells)), 1, -1)
    covered = core.swap_last(patches(core.unsqueeze(x, 1), windows))
    products = core.matmul(core.reshape(covered, (rows, *places, 1, cells)), matrices)
    return core.reshape(core.move_axis(products, -1, 1), (rows, maps * places[0], *places[1:]))


@cntk_op("ConvolutionSequenceShape", along_sequence=True)
def convolution_sequence_shape(call: Call, weights: Operand, x: Operand) -> Operand:
    """The length of each sequence after a convolution along it. The kernels' second axis is the sequence's."""
    layout = x.sequences
    lengths = core.as_node(kernel_axes(call, weights.shape, max(x.rank, 1) + 1)[1].count(layout.lengths))
    lengths = core.require(lengths, core.all_true(core.greater(lengths, 0)), "a sequence is shorter than the kernel")
    return Operand.of(core.cast(lengths, x.dtype), layout.per_sequence).reshape((1,))
