"""What a portable file needs of the graph as a whole, before its nodes are written one by one."""

from __future__ import annotations

from collections.abc import Sequence

from cntk2onnx.backend.loops.kernels import Kernel
from cntk2onnx.core.node import FLOAT64, Node, rebuild, topological
from cntk2onnx.core.opsets import InexpressibleError
from cntk2onnx.core.primitives.math import Cast, Elementwise, exp, negate, subtract
from cntk2onnx.core.primitives.move import Reshape, reshape, unsqueeze
from cntk2onnx.core.primitives.normalization import Fence
from cntk2onnx.core.primitives.reduce import Softmax
from cntk2onnx.errors import UnsupportedError


def make_portable(roots: Sequence[Node]) -> list[Node]:
    order = topological(roots)
    for node in order:
        _refuse_wide_exponential(node)
    copies = rebuild(order, {}, _on_columns)
    return _with_own_frames([copies[root] for root in roots])


def _with_own_frames(roots: Sequence[Node]) -> list[Node]:
    """Gives no two cells the same tensor of frames.

    Once a size is fixed, OpenVINO changes the layout of that tensor to suit one cell, and the other then misreads it.
    """
    taken: set[Node] = set()

    def visit(_: Node, node: Node) -> Node:
        if not isinstance(node.primitive, Kernel):
            return node
        frames, *others = node.inputs
        while frames in taken:
            frames = Fence()(frames)
        taken.add(frames)
        return node.primitive(frames, *others)

    copies = rebuild(topological(roots), {}, visit)
    return [copies[root] for root in roots]


def _refuse_wide_exponential(node: Node) -> None:
    """Some runtimes compute float64 in float32. Other ops then lose digits, but exp(89) becomes infinite.

    An exponential of a difference is let through, since that is how a softmax or a density stays in range.
    """
    if node.primitive is exp and node.dtype == FLOAT64:
        exponent = node.inputs[0].primitive
        if exponent not in (subtract, negate) and not isinstance(exponent, Softmax):
            need = InexpressibleError("an Exp with the range of float64", node.origin or "")
            raise UnsupportedError(f"{need}, which OpenVINO and OpenCV 4 lack; convert it for the default target")


def _on_columns(old: Node, node: Node) -> Node:
    """OpenCV 4 has no vectors, and takes some for rows and others for columns. So arithmetic on them uses columns."""
    is_arithmetic = isinstance(node.primitive, Elementwise | Cast) and node.rank == 1 and not node.in_loop
    if is_arithmetic and any(isinstance(x.primitive, Reshape) and x.inputs[0].rank > 1 for x in node.inputs):
        return reshape(node.primitive(*(unsqueeze(x, 1) if x.rank else x for x in node.inputs)), node.shape)
    return node
