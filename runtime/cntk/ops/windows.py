"""Convolution, pooling and cropping. A list with an item for each axis may be short: its first item then repeats."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cntk._building.function import Function
from cntk._building.primitives import Tensor, alike, block, known_shape, operands, primitive
from cntk.ops.shapes import swapaxes
from cntk.ops.structure import stop_gradient, to_sequence
from cntk.variables import ShapeLike, Variable, as_ints
from cntk2onnx.errors import GraphError
from cntk2onnx.graph.axis import INFERRED, GraphAxis
from cntk2onnx.lowering.ops.geometry import per_axis

__all__ = [
    "AVG_POOLING", "MAX_POOLING", "MAX_UNPOOLING", "convolution", "convolution_transpose", "crop_automatic",
    "crop_automatic_with_ancestors", "crop_manual", "pooling", "roipooling", "unpooling",
]  # fmt: skip

MAX_POOLING, AVG_POOLING = range(2)
MAX_UNPOOLING = MAX_POOLING


def _window(strides: ShapeLike, auto_padding: Sequence[bool]) -> dict[str, Any]:
    padding = [bool(flag) for flag in auto_padding]
    return {"strides": as_ints(strides), "autoPadding": padding, "lowerPad": (0,), "upperPad": (0,)}


def _kernel(
    window: dict[str, Any], sharing: Sequence[bool], dilation: ShapeLike, memory: int, reduction_rank: int
) -> dict[str, Any]:
    if reduction_rank not in (0, 1):
        raise GraphError(f"Convolution: the reduction rank is 0 or 1, not {reduction_rank}")
    return window | {
        "sharing": [bool(flag) for flag in sharing],
        "dilation": as_ints(dilation),
        "maxTempMemSizeInSamples": memory,
        "sequential": False,
        "transpose": False,
        "outputShape": (0,),
        "kernelShape": (0,),
        "groups": 1,
    }


def _convolve(kernel: Tensor, x: Tensor, attributes: dict[str, Any], name: str = "") -> Function:
    """Where the kernel is bound to span the channels, short lists stop before that axis, which is then not padded."""
    kernel, x = operands(kernel, x)
    weights, sample = kernel.node.shape, x.node.shape
    if attributes["transpose"] or attributes["groups"] > 1 or INFERRED in (weights or ()):
        rank = len(known_shape(kernel, "this convolution")) - 1 if sample is None else len(sample)
        channels = max(sample[0], 1) if sample else 1
        attributes = attributes | {
            "strides": tuple(per_axis(attributes["strides"], rank - 1, [channels] * rank)),
            "dilation": tuple(per_axis(attributes["dilation"], rank - 1, [1] * rank)),
            "autoPadding": per_axis(attributes["autoPadding"], rank - 1, [False] * rank),
        }
    return primitive("Convolution", kernel, x, name=name, attributes=attributes)


def _with_channel(x: Tensor, rank: int) -> Function:
    """Adds an axis of size 1 before the last `rank` axes."""
    place = GraphAxis.static(-rank - 1)
    return primitive("Reshape", x, attributes={"newShape": (1,), "beginAxis": place, "endAxis": place})


def _channel_attributes(attributes: dict[str, Any], rank: int) -> dict[str, Any]:
    """For `rank` axes with a channel axis added, which neither pads nor strides."""
    padding, strides = attributes["autoPadding"], attributes["strides"]
    if attributes["transpose"]:
        padding, strides = (per_axis(each, rank, [each[0]] * max(rank, len(each))) for each in (padding, strides))
    return attributes | {
        "autoPadding": [False, *padding] if len(padding) == rank else padding,
        "strides": (1, *strides) if len(strides) == rank else strides,
    }


def _convolve_without_channels(kernel: Tensor, x: Tensor, attributes: dict[str, Any], name: str = "") -> Function:
    kernel_rank, rank = (len(known_shape(each, "a convolution with reduction_rank=0")) for each in (kernel, x))
    if kernel_rank - rank not in (0, 1):
        raise GraphError(f"Convolution: a kernel of rank {kernel_rank} does not fit a sample of rank {rank}")

    def inside(weights: Variable, a: Variable) -> Function:
        inputs = _with_channel(weights, kernel_rank if attributes["transpose"] else rank), _with_channel(a, rank)
        return primitive("Convolution", *inputs, attributes=_channel_attributes(attributes, rank))

    return block("ConvolutionTranspose" if attributes["transpose"] else "Convolution", inside, kernel, x, name=name)


def _convolve_sequence(
    kernel: Tensor, x: Tensor, attributes: dict[str, Any], has_channels: bool, name: str
) -> Function:
    """The sequence axis becomes the first spatial axis, and the result is cut back to each sequence's length."""
    if not has_channels:
        rank = len(known_shape(x, "a sequential convolution with reduction_rank=0"))
        kernel, x = _with_channel(kernel, rank + 1), _with_channel(x, rank)
        attributes = _channel_attributes(attributes, rank + 1)
    unpacking = {"sequenceUnpackPaddingValue": 0.0, "sequenceUnpackSuppressMaskOutput": True}
    images = swapaxes(primitive("UnpackSequence", x, attributes=unpacking), 0, 1)
    result = swapaxes(_convolve(kernel, images, attributes), 0, 1)
    lengths = primitive("ConvolutionSequenceShape", kernel, x, attributes=attributes | {"sequential": True})
    return to_sequence(result, stop_gradient(lengths), "ConvOverSequenceAxisPrefix", name)


def convolution(
    convolution_map: Tensor,
    operand: Tensor,
    strides: ShapeLike = (1,),
    sharing: Sequence[bool] = (True,),
    auto_padding: Sequence[bool] = (True,),
    sequential: bool = False,
    dilation: ShapeLike = (1,),
    reduction_rank: int = 1,
    groups: int = 1,
    max_temp_mem_size_in_samples: int = 0,
    name: str = "",
) -> Function:
    """Slides kernels of shape [maps, channels, ...] over a [channels, ...] sample, and with `sequential` over time.

    With a reduction rank of 0, neither has an axis of channels.
    """
    kernel, x = operands(convolution_map, operand)
    attributes = _kernel(
        _window(strides, auto_padding), sharing, dilation, max_temp_mem_size_in_samples, reduction_rank
    )
    if groups < 1 or (groups > 1 and not reduction_rank):
        raise GraphError(f"Convolution: {groups} groups are not possible with a reduction rank of {reduction_rank}")
    attributes["groups"] = groups
    if sequential:
        return _convolve_sequence(kernel, x, attributes, bool(reduction_rank), name)
    if not reduction_rank:
        return _convolve_without_channels(kernel, x, attributes, name)
    return _convolve(kernel, x, attributes, name)


def convolution_transpose(
    convolution_map: Tensor,
    operand: Tensor,
    strides: ShapeLike = (1,),
    sharing: Sequence[bool] = (True,),
    auto_padding: Sequence[bool] = (True,),
    output_shape: ShapeLike | None = None,
    dilation: ShapeLike = (1,),
    reduction_rank: int = 1,
    max_temp_mem_size_in_samples: int = 0,
    name: str = "",
) -> Function:
    """The adjoint of `convolution`, with kernels of shape [channels, maps, ...]."""
    attributes = _kernel(
        _window(strides, auto_padding), sharing, dilation, max_temp_mem_size_in_samples, reduction_rank
    )
    attributes |= {"transpose": True, "outputShape": (0,) if output_shape is None else as_ints(output_shape)}
    if not reduction_rank:
        return _convolve_without_channels(convolution_map, operand, attributes, name)
    return _convolve(convolution_map, operand, attributes, name)


def pooling(
    operand: Tensor,
    pooling_type: int,
    pooling_window_shape: ShapeLike,
    strides: ShapeLike = (1,),
    auto_padding: Sequence[bool] = (False,),
    ceil_out_dim: bool = False,
    include_pad: bool = False,
    name: str = "",
) -> Function:
    """The maximum or the average of each window over the last axes."""
    attributes = _window(strides, auto_padding) | {
        "poolingType": pooling_type,
        "poolingWindowShape": as_ints(pooling_window_shape),
        "ceilOutDim": ceil_out_dim,
        "includePad": include_pad,
    }
    return primitive("Pooling", operand, name=name, attributes=attributes)


def unpooling(
    operand: Tensor,
    pooling_input: Tensor,
    unpooling_type: int,
    unpooling_window_shape: ShapeLike,
    strides: ShapeLike = (1,),
    auto_padding: Sequence[bool] = (False,),
    name: str = "",
) -> Function:
    """Puts each value where its window of `pooling_input` had its maximum."""
    window = {"poolingType": unpooling_type, "unpoolingWindowShape": as_ints(unpooling_window_shape)}
    return primitive("Unpooling", operand, pooling_input, name=name, attributes=_window(strides, auto_padding) | window)


def roipooling(
    operand: Tensor, rois: Tensor, pooling_type: int, roi_output_shape: ShapeLike, spatial_scale: float, name: str = ""
) -> Function:
    """Max-pools each region (x1, y1, x2, y2), scaled by `spatial_scale`, to one size."""
    if pooling_type != MAX_POOLING:
        raise GraphError("ROIPooling: only MAX_POOLING is defined for regions")
    shape, scale = as_ints(roi_output_shape), float(spatial_scale)
    attributes = {"poolingType": pooling_type, "roiOutputShape": shape, "spatialScale": scale}
    return primitive("ROIPooling", operand, rois, name=name, attributes=attributes)


def crop_manual(node_input: Tensor, node_referent: Tensor, offset_x: int, offset_y: int, name: str = "") -> Function:
    """Cuts an image to the size of another, from the given corner."""
    offset = list(as_ints((offset_x, offset_y)))
    return primitive("Crop", *alike(node_input, node_referent), name=name, attributes={"offset": offset})


def crop_automatic(node_input: Tensor, node_referent: Tensor, name: str = "") -> Function:
    """Cuts an image to the size of another, so that both cover the same part of their common ancestor."""
    return primitive("Crop", *alike(node_input, node_referent), name=name)


def crop_automatic_with_ancestors(
    node_input: Tensor, node_referent: Tensor, ancestor_input: Tensor, ancestor_referent: Tensor, name: str = ""
) -> Function:
    """Like `crop_automatic`, with two ancestors that count as the same image."""
    return primitive("Crop", *alike(node_input, node_referent, ancestor_input, ancestor_referent), name=name)
