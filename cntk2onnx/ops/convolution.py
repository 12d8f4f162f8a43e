"""Convolution, forward or transposed."""

from __future__ import annotations

from cntk2onnx import core
from cntk2onnx.core import Node, Shape
from cntk2onnx.core.convolution import convolve, convolve_transposed
from cntk2onnx.core.windows import Windows
from cntk2onnx.errors import GraphError
from cntk2onnx.ops.context import Call
from cntk2onnx.ops.geometry import Sliding, slidings
from cntk2onnx.ops.operand import Operand
from cntk2onnx.ops.registry import cntk_op


@cntk_op("Convolution")
def convolution(call: Call, weights: Operand, x: Operand) -> Operand:
    """Slides kernels along every axis. Usually they span the first, whose place the maps then take."""
    if not 0 < x.rank <= weights.rank:
        raise GraphError(f"kernels of shape {core.describe(weights.shape)} do not fit {core.describe(x.shape)}")
    sizes = weights.shape[-x.rank :]
    kernels = core.reshape(weights.only_row(), (core.size(weights.shape[: -x.rank]), *sizes))
    axes = slidings(call, sizes, x.rank)
    groups = call.get("groups", 1)
    if not call["transpose"]:
        return x.with_value(_forward(x.value, kernels, axes, groups))
    return x.with_value(_transposed(x.value, kernels, axes, call.get("outputShape", ())))


def _windows(axes: list[Sliding], shape: Shape) -> Windows:
    return tuple(axis.window(n) for axis, n in zip(axes, shape, strict=True))


def _spans(axis: Sliding, length: core.Dim) -> bool:
    return axis.size == length and axis.dilation == axis.count(length) == 1 and axis.before(length) == 0


def _forward(x: Node, kernels: Node, axes: list[Sliding], groups: int) -> Node:
    rows, channels, *image = x.shape
    if image and (groups > 1 or _spans(axes[0], channels)):
        return convolve(x, kernels, _windows(axes[1:], x.shape[2:]), groups)
    y = convolve(core.unsqueeze(x, 1), core.unsqueeze(kernels, 1), _windows(axes, x.shape[1:]))
    return core.reshape(y, (rows, y.shape[1] * y.shape[2], *y.shape[3:]))


def _transposed(x: Node, kernels: Node, axes: list[Sliding], wanted: tuple[int, ...]) -> Node:
    rows, maps = x.shape[0], kernels.shape[0]
    places = (x.shape[1] // maps, *x.shape[2:])
    shape = wanted if any(wanted) else tuple(a.source_length(n) for a, n in zip(axes, places, strict=True))
    if len(axes) > 1 and _spans(axes[0], shape[0]):
        return convolve_transposed(x, kernels, _windows(axes[1:], shape[1:]), shape[1:])
    x = core.reshape(x, (rows, maps, *places))
    return core.squeeze(convolve_transposed(x, core.unsqueeze(kernels, 1), _windows(axes, shape), shape), 1)
