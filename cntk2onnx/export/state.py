"""The state of a stream as plain inputs, for runtimes that have neither optional inputs nor empty tensors."""

from __future__ import annotations

from cntk2onnx import core
from cntk2onnx.core import Node
from cntk2onnx.core.node import redirect, topological
from cntk2onnx.core.primitives.sequences import Resume
from cntk2onnx.lowering.boundary import Boundary, Sink

STARTED = "started"
"""The id of the state that is 0 for a new sequence and 1 afterwards."""


def make_state_explicit(boundary: Boundary) -> None:
    """Every call must then feed each recurrent state with a row for each sequence, and zeros start a new one."""
    sources = {source.leaves.get("values"): source for source in boundary.sources if source.recurrent}
    replaced: dict[Node, Node] = {}
    started = None
    for node in topological(boundary.roots()):
        if not isinstance(node.primitive, Resume):
            continue
        given, fresh = node.inputs
        source = sources[given]
        state = core.leaf("state", given.dtype, (fresh.shape[0], *given.shape[1:]))
        source.leaves, source.default = {"values": state}, None
        if core.is_full_of(fresh, 0):
            replaced[node] = state
        else:
            started = started or _add_flag(boundary)
            replaced[node] = core.where(core.reshape(started, state.shape[:1] + (1,) * (state.rank - 1)), state, fresh)
    if replaced:
        boundary.transform(lambda roots: redirect(roots, replaced))


def _add_flag(boundary: Boundary) -> Node:
    """Whether each sequence has had a chunk before."""
    layout = boundary.layout(None)
    source = boundary.feed("state", STARTED, STARTED, layout, (), core.FLOAT32)
    source.recurrent = True
    flags = source.leaves["values"]
    boundary.sinks.append(Sink("state", STARTED, STARTED, layout, core.maximum(flags, 1), recurrent=True))
    return core.greater(flags, 0)
