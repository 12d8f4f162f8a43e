"""What an op tells about the inferred dimensions of its parameters."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from cntk2onnx.errors import GraphError
from cntk2onnx.graph.axis import INFERRED
from cntk2onnx.lowering.ops.context import Call
from cntk2onnx.lowering.ops.rnn_stack import blob_shapes

Sizes = tuple[int, ...]
Sizer = Callable[..., Sequence[Sizes]]
"""(call, *shapes) to the same shapes, with the inferred dimensions filled in where the op decides them."""


def _filled(shape: Sizes, known: Sizes) -> Sizes:
    """The two shapes are aligned at their last axes."""
    return tuple(
        known[i] if n == INFERRED and -i <= len(known) and known[i] > 0 else n for i, n in enumerate(shape, -len(shape))
    )


def broadcast(call: Call, *shapes: Sizes) -> Sequence[Sizes]:
    rank = max(map(len, shapes))
    widest = tuple(max(shape[i] for shape in shapes if -i <= len(shape)) for i in range(-rank, 0))
    return [_filled(shape, widest) for shape in shapes]


def _times(call: Call, weight: Sizes, x: Sizes) -> Sequence[Sizes]:
    split = max(len(weight) - call["outputRank"], 0)
    summed, kept = weight[:split], call.get("inferInputRankToMap", -1)
    if kept >= 0 and summed[:1] == (INFERRED,):
        summed = (INFERRED,) * (len(x) - kept - len(summed)) + summed
    return _filled(summed, x) + weight[split:], _filled(x, summed)


def _convolution(call: Call, kernel: Sizes, x: Sizes) -> Sequence[Sizes]:
    if INFERRED in kernel[1 : len(kernel) - len(x)]:
        raise GraphError(
            f"kernels of shape {kernel} need a sample with channels and {len(kernel) - 2} more axes, not one of shape "
            f"{x}; reshape it, or give the layer reduction_rank=0"
        )
    if call.get("transpose"):
        return _filled(kernel[:1], x[:1]) + kernel[1:], x
    return _filled(kernel, tuple(n // call.get("groups", 1) for n in x[:1]) + x[1:]), x


def _count(shape: Sizes) -> int:
    return math.prod(shape) if min(shape, default=1) > 0 else INFERRED


def _batch_normalization(call: Call, x: Sizes, *statistics: Sizes) -> Sequence[Sizes]:
    channels = _count(x[:1] if call["spatial"] else x)
    return [x, *(_filled(shape, (channels,)) for shape in statistics)]


def _rnn_stack(call: Call, x: Sizes, blob: Sizes) -> Sequence[Sizes]:
    if INFERRED not in blob or _count(x) == INFERRED:
        return x, blob
    total, hidden = sum(map(math.prod, blob_shapes(call, _count(x)))), call["hiddenSize"]
    return x, (total,) if len(blob) == 1 else (total // hidden, hidden)


SIZERS: dict[str, Sizer] = {
    "Times": _times,
    "TransposeTimes": lambda call, weight, x: (_filled(weight, x[-1:]), _filled(x, weight[-1:])),
    "Convolution": _convolution,
    "BatchNormalization": _batch_normalization,
    "OptimizedRNNStack": _rnn_stack,
    "Assign": broadcast,
    "PastValue": broadcast,
    "FutureValue": broadcast,
}
"""For ops that are not elementwise."""
