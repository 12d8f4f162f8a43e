"""Which graphs give the same results in chunks as on whole sequences."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from cntk2onnx.errors import GraphError
from cntk2onnx.graph.model import GraphVariable
from cntk2onnx.lowering.idioms import EDGE, IDIOMS
from cntk2onnx.lowering.ops.layout import SequenceLayout
from cntk2onnx.lowering.steps import Step

if TYPE_CHECKING:
    from cntk2onnx.lowering.walk import Walk


def check_streams(walk: Walk) -> None:
    """A summary, such as the last frame, is that of the frames so far. So no frame may be computed from it."""
    axes = {x: value.layout for x, value in walk.values.items() if isinstance(value.layout, SequenceLayout)}
    framed = walk.steps.upstream(axes)
    # The first frame arrives with the frames of its own axis, but an empty chunk can come before, and set the states.
    starts = (step.inputs[1] for step in walk.steps.values() if step.op == "PastValue")
    needed_early = walk.steps.upstream(starts) if len(set(axes.values())) == 1 else framed

    def on_frames(variables: Iterable[GraphVariable]) -> bool:
        return any(x in axes for x in variables)

    def needs_whole(step: Step) -> bool:
        op, outputs = walk.op(step), step.function.outputs
        if step.op == EDGE and not step.attributes["last"]:
            return not needed_early.isdisjoint(outputs)
        if step.op in IDIOMS or (step.function.uid in walk.context.suspended and not on_frames(outputs)):
            return not framed.isdisjoint(outputs)
        takes_statistics = walk.context.training and bool(op.assigns_in_training)
        return op.along_sequence or (on_frames(step.inputs) and (takes_statistics or not on_frames(outputs)))

    for step in filter(needs_whole, walk.steps.values()):
        raise GraphError(f"{walk.index.describe(step.function)}: it needs whole sequences, so the model cannot stream")
