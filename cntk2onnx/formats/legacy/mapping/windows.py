"""Legacy convolution, pooling and cropping nodes as v2 ops."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable
from typing import cast

from cntk2onnx.core import Dim
from cntk2onnx.formats.legacy.mapping.builder import Builder, Shape, Tensor, padded, rule
from cntk2onnx.formats.legacy.payloads import Settings
from cntk2onnx.lowering.ops.geometry import Sliding, per_axis


def _window(b: Builder, spans: Shape) -> Settings:
    """The node's window over all axes. Along those that it does not mention, it covers `spans`."""
    window, rank = dict(b.settings), len(spans)
    filter_rank = len(window["kernel"])
    if window.get("image"):
        filter_rank = 2
        window.update(kernel=window["kernel"][-2:], strides=window["strides"][-2:])
    defaults = {"lowerPad": 0, "upperPad": 0, "dilation": 1, "autoPadding": False, "sharing": True}
    for key in ("kernel", "strides", *defaults):
        b.require(rank and window[key], f"has no {key}, or an input with no axes")
        items = per_axis(window[key], filter_rank, [defaults[key]] * rank if key in defaults else spans)
        window[key] = type(window[key])(items)
    b.require(len(window["maps"]) in (1, rank), f"has the map count {window['maps']} for {rank} axes")
    window["maps"] += (1,) * (rank - len(window["maps"]))
    b.require(all(window["kernel"] + window["strides"] + window["maps"]), "has a kernel, stride or map count of 0")
    return window


def _placement(window: Settings) -> Settings:
    return {key: window[key] for key in ("strides", "autoPadding", "lowerPad", "upperPad")}


def _slidings(window: Settings) -> list[Sliding]:
    keys = ("kernel", "strides", "dilation", "autoPadding", "lowerPad", "upperPad")
    return list(map(Sliding, *(window[key] for key in keys), itertools.repeat(window["ceilOutDim"])))


def _fixed(sizes: Iterable[Dim]) -> Shape:
    return cast(Shape, tuple(sizes))  # Legacy files have no free dimensions.


def _positions(shape: Shape, window: Settings) -> Shape:
    """How many windows fit along each axis."""
    return _fixed(map(Sliding.count, _slidings(window), shape))


def _groups(b: Builder, x: Tensor, window: Settings) -> int:
    """The number of groups of a convolution, which the file does not store.

    It shows in the kernel: that covers only one group's channels, although its stride is all of the channels.
    """
    groups, rest = divmod(x.shape[0], window["kernel"][0])
    steps_over_channels = window["strides"][0] == x.shape[0] and not window["autoPadding"][0]
    return groups if b.node.version >= 30 and steps_over_channels and not rest and not window["transpose"] else 1


def _convolve(b: Builder, kernels: Tensor, x: Tensor, window: Settings) -> Tensor:
    if not window["transpose"]:
        shape = tuple(map(operator.mul, _positions(x.shape, window), window["maps"]))
    elif any(window["outputShape"]):
        shape = window["outputShape"]
    else:
        shape = _fixed(map(Sliding.source_length, _slidings(window), map(operator.floordiv, x.shape, window["maps"])))
    attributes = {key: window[key] for key in ("sharing", "dilation", "transpose", "outputShape")}
    return b.apply("Convolution", [kernels, x], shape, groups=_groups(b, x, window), **_placement(window), **attributes)


def _pool(b: Builder, x: Tensor, window: Settings) -> Tensor:
    attributes = {key: window[key] for key in ("poolingType", "ceilOutDim", "includePad")}
    shape = _positions(x.shape, window)
    return b.apply("Pooling", [x], shape, poolingWindowShape=window["kernel"], **_placement(window), **attributes)


def _require_image(b: Builder, x: Tensor) -> None:
    b.require(x.rank == 3, f"needs an image, but its input has the shape {x.shape}")


def _from_hwc(b: Builder, x: Tensor) -> Tensor:
    """Rearranges an image of CNTK's old channels-last (HWC) engine as [channels, width, height].

    That engine reads memory as [width, height, channels], although the shape is declared with the height first.
    """
    height, width, channels = x.shape
    return b.transpose(b.reshape(x, (width, height, channels)), (2, 0, 1))


def _to_hwc(b: Builder, x: Tensor) -> Tensor:
    channels, width, height = x.shape
    return b.reshape(b.transpose(x, (1, 2, 0)), (height, width, channels))


def _width_first(window: Settings) -> Settings:
    return window | {key: (window[key][0], window[key][2], window[key][1]) for key in ("kernel", "strides")}


def _hwc_convolution(b: Builder, weights: Tensor, x: Tensor) -> Tensor:
    x = _from_hwc(b, x)
    window = _width_first(_window(b, x.shape))
    # The HWC engine always pads by half a kernel at the start, whereas CNTK's later engines may pad less.
    if window["autoPadding"][-1]:
        lower, upper = [0], [0]
        for size, kernel, stride in list(zip(x.shape, window["kernel"], window["strides"], strict=True))[1:]:
            last_centre = size - (kernel % 2 if b.node.version < 5 else 1)
            lower.append(kernel // 2)
            upper.append(max(last_centre // stride * stride + kernel - kernel // 2 - size, 0))
        window.update(autoPadding=[False] * 3, lowerPad=tuple(lower), upperPad=tuple(upper))
    # Here the matrix really has a row per kernel, whereas the other engines read kernels from it end to end.
    b.require(weights.size == math.prod(window["kernel"] + window["maps"]), "has weights of the wrong size")
    kernels = b.transpose(b.reshape(weights, (*window["kernel"], math.prod(window["maps"]))), (3, 0, 1, 2))
    return _to_hwc(b, _convolve(b, kernels, x, window))


@rule("Convolution")
def _convolution(b: Builder, weights: Tensor, x: Tensor) -> Tensor:
    if b.settings["image"]:
        _require_image(b, x)
    if b.settings["hwc"]:
        plain = b.settings["image"] and not b.settings["transpose"]
        return _hwc_convolution(b, weights, x) if plain else b.unsupported(weights, x)
    window = _window(b, x.shape)
    maps = window["maps"]
    # Count the kernels from the weights: if positions do not share them, there are more kernels than output maps.
    if math.prod(maps[1:]) == 1:
        maps = (weights.size // math.prod(window["kernel"]),)
    elif not all(window["sharing"]):
        return b.unsupported(weights, x)
    return _convolve(b, b.view(weights, maps + window["kernel"]), x, window)


@rule("Pooling")
def _pooling(b: Builder, x: Tensor) -> Tensor:
    return _pool(b, x, _window(b, (1,) * x.rank))


@rule("MaxPooling", "AveragePooling")
def _image_pooling(b: Builder, x: Tensor) -> Tensor:
    _require_image(b, x)
    window = _window(b, (1, 1, 1))
    if not window["hwc"]:
        return _pool(b, x, window)
    if b.node.version < 5:
        return _to_hwc(b, _pool(b, _from_hwc(b, x), _width_first(window)))
    return _scrambled_pooling(b, x, window)


def _scrambled_pooling(b: Builder, x: Tensor, window: Settings) -> Tensor:
    """From version 5 on, HWC pooling mistook its input's axes, and models were trained with that.

    It pools along the width of a [channels, width, height] array and stops when the output is full.
    """
    height, width, channels = x.shape
    shape = (*_positions((channels, height, width), window)[1:], channels)
    along_width = {key: (1, window[key][2], 1) for key in ("kernel", "strides")}
    pooled = _pool(b, b.reshape(x, (channels, width, height)), window | along_width)
    return b.reshape(b.slice(b.flatten(pooled), [(1, 0, math.prod(shape), 1)]), shape)


@rule("MaxUnpooling")
def _unpooling(b: Builder, pooled: Tensor, x: Tensor) -> Tensor:
    window = _window(b, (1,) * x.rank)
    attributes = {"poolingType": 0, "unpoolingWindowShape": window["kernel"], **_placement(window)}
    return b.apply("Unpooling", [pooled, x], x.shape, **attributes)


@rule("ROIPooling")
def _roi_pooling(b: Builder, x: Tensor, regions: Tensor) -> Tensor:
    _require_image(b, x)
    shape = (padded(regions.shape, 2)[-2], x.shape[0], *b.settings["roiOutputShape"])
    return b.apply("ROIPooling", [x, regions], shape, **b.settings)


@rule("Crop")
def _crop(b: Builder, x: Tensor, like: Tensor, *_ancestors: Tensor) -> Tensor:
    """The file holds the offsets, so the two further inputs that CNTK worked them out from are not needed."""
    offset = b.settings["offset"]
    b.require(all(0 <= item < 2**32 for item in offset), f"has the offsets {offset}")
    return b.apply("Crop", [x, like], x.shape[:-2] + like.shape[-2:], offset=[int(item) for item in offset])
