"""What ONNX Runtime offers on this processor. A graph that runs here and is never saved may rely on it."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

import numpy as np

from cntk2onnx import core
from cntk2onnx.backend.serialize import to_onnx
from cntk2onnx.core import Node
from cntk2onnx.core.emit import Emitted, Emitter
from cntk2onnx.core.node import Array, Port, Primitive, Type
from cntk2onnx.core.primitives.convolution import convolve
from cntk2onnx.core.primitives.windows import Window
from cntk2onnx.core.target import ONNXRUNTIME
from cntk2onnx.passes.rules.blocked import BlockedConvolve, in_blocks
from cntk2onnx_runtime.backend import OrtBackend
from cntk2onnx_runtime.errors import RunError, SetupError


@dataclass(frozen=True)
class _BlockWidth(Primitive):
    """Given an image of the fewest channels, which ONNX Runtime fills up to one block."""

    def infer(self, x: Node) -> Type:
        return core.INT64, ()

    def emit(self, op: Emitter, y: Node, x: Node) -> Emitted:
        return op.Size(in_blocks(op, x))


@functools.cache
def channel_block() -> int:
    """For `Target.channel_block`. The ops are internal, so it is 0 unless they are seen to convolve correctly."""
    try:
        x = core.leaf("x", core.FLOAT32, (1, 4, 1, 1))
        block, windows = int(_run([x], _BlockWidth()(x), 0)), (Window(2), Window(2))
        maps = block + 4
        for channels, groups in ((3, 1), (maps, 1), (maps, maps)):
            x = core.leaf("x", core.FLOAT32, (1, channels, 2, 2))
            kernels = core.leaf("kernels", core.FLOAT32, (maps, channels // groups, 2, 2))
            difference = BlockedConvolve(windows, groups)(x, kernels) - convolve(x, kernels, windows, groups)
            if _run([x, kernels], difference, block).any():
                return 0
    except (SetupError, RunError):
        return 0
    return block


def _run(leaves: list[Node], result: Node, block: int) -> Array:
    """Small whole numbers are fed, so that the order of a sum cannot show."""
    inputs = [Port(f"x{i}", x) for i, x in enumerate(leaves)]
    model = to_onnx(inputs, [Port("y", result)], {}, replace(ONNXRUNTIME, channel_block=block))
    feed = {x.name: np.resize(np.arange(11, dtype=np.float32), np.array(x.node.shape)) for x in inputs}
    return np.asarray(OrtBackend(model, threads=1).run(feed)["y"])
