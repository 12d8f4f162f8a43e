"""State that ops carry from one chunk of a stream to the next, with a row for each sequence."""

from __future__ import annotations

from collections.abc import Callable

from cntk2onnx import core
from cntk2onnx.core import Node
from cntk2onnx.core.primitives.sequences import Resume
from cntk2onnx.errors import GraphError
from cntk2onnx.lowering.ops.context import Call


def resume(call: Call, fresh: Node) -> Node:
    """What the op left after the previous chunk, or `fresh` for the first."""
    shape = fresh.shape[1:]
    if not all(isinstance(n, int) for n in shape):
        raise GraphError("its state has a free dimension, so the model cannot stream")
    # The input's default has no rows. Joined with the fresh state, the first rows are the given ones if there are any.
    rows = core.symbol("resumed")
    given = call.context.resumed[call.uid] = core.leaf("state", fresh.dtype, (rows, *shape))
    if call.context.origins is not None:
        return core.take(core.concat([given, fresh], 0), call.context.origins)
    return Resume()(given, fresh)


def so_far(call: Call, chunk: Node, start: float, merge: Callable[[Node, Node], Node]) -> Node:
    """A summary of all chunks up to this one. `merge` takes that of the earlier chunks, then this chunk's."""
    before = resume(call, core.full(chunk.shape, start, chunk.dtype))
    after = call.context.suspended[call.uid] = merge(before, chunk)
    return after
