"""Which steps of a stream carry state between calls, and whether chunks then give the results of whole sequences."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from cntk2onnx.errors import GraphError
from cntk2onnx.graph.model import GraphFunction, GraphVariable
from cntk2onnx.lowering.idioms import EDGE, OVER_TIME
from cntk2onnx.lowering.ops.layout import Layout, SequenceLayout
from cntk2onnx.lowering.steps import Step

if TYPE_CHECKING:
    from cntk2onnx.lowering.walk import Walk


def carrying_steps(walk: Walk) -> set[GraphFunction]:
    """From a walk over whole sequences: the steps that depend on chunks, and the delays of stateful Keras layers."""
    chunked = walk.steps.downstream(_chunked_inputs(walk))
    steps = {step for step in walk.steps.values() if not chunked.isdisjoint(step.inputs)}
    steps.update(step for step in walk.steps.values() if _is_stateful(walk, step))
    for step in walk.steps.values():
        if not steps and step.op == "ToSequence":
            raise _needs_whole(walk, step)
    return {step.function for step in steps}


def whole_axes(walk: Walk) -> set[Layout | None]:
    """The sequence axes of the inputs that do not come in chunks."""
    layouts = (walk.values[x].layout for x in walk.steps.leaves)
    chunked = {walk.values[x].layout for x in _chunked_inputs(walk)}
    return {layout for layout in layouts if isinstance(layout, SequenceLayout) and layout not in chunked}


def _chunked_inputs(walk: Walk) -> list[GraphVariable]:
    """All sequence inputs but the sources. A source is a sequence that the frames of another input are computed from.

    A decoder reads its source from the first step on, so each call must give all of it.
    """
    by_axis: dict[Layout, list[GraphVariable]] = {}
    for x in walk.steps.leaves:
        if isinstance(layout := walk.values[x].layout, SequenceLayout):
            by_axis.setdefault(layout, []).append(x)

    def is_source(axis: Layout) -> bool:
        reached = {walk.values[x].layout for x in walk.steps.downstream(by_axis[axis])}
        return any(other != axis and other in reached for other in by_axis)

    chunked = [axis for axis in by_axis if not is_source(axis)] or list(by_axis)
    return [x for axis in chunked for x in by_axis[axis]]


def _is_stateful(walk: Walk, step: Step) -> bool:
    """Keras starts the recurrence of a stateful layer from a stored state that has a row for each sample."""
    layout = walk.values[step.inputs[1]].layout if step.op == "PastValue" else None
    return layout is not None and isinstance(layout.batch, int)


def check_streams(walk: Walk) -> None:
    """A summary, such as the last frame, is that of the frames so far. So no frame may be computed from it."""
    chunked = walk.steps.downstream(_chunked_inputs(walk))
    axes = {x: layout for x in chunked if isinstance(layout := walk.values[x].layout, SequenceLayout)}
    framed = walk.steps.upstream(axes)
    # `sequence.first` is known as soon as its own axis has a frame, so the frames of that axis may use it. An initial
    # state may not: an empty chunk can come first, and would set the state before there is a first frame.
    starts = (step.inputs[1] for step in walk.steps.values() if step.op == "PastValue")
    needed_early = walk.steps.upstream(starts) if len(set(axes.values())) == 1 else framed

    def on_frames(variables: Iterable[GraphVariable]) -> bool:
        return any(x in axes for x in variables)

    def needs_whole(step: Step) -> bool:
        op, outputs = walk.op(step), step.function.outputs
        if step.op == "PastValue" and on_frames(step.inputs[1:]):
            return True
        if step.op == EDGE and not step.attributes["last"]:
            return not needed_early.isdisjoint(outputs)
        if step.op in (EDGE, OVER_TIME) or (step.function.uid in walk.context.suspended and not on_frames(outputs)):
            return not framed.isdisjoint(outputs)
        takes_statistics = walk.context.training and bool(op.assigns_in_training)
        return op.along_sequence or (on_frames(step.inputs) and (takes_statistics or not on_frames(outputs)))

    for step in walk.steps.values():
        if not chunked.isdisjoint(step.inputs) and needs_whole(step):
            raise _needs_whole(walk, step)


def _needs_whole(walk: Walk, step: Step) -> GraphError:
    return GraphError(f"{walk.index.describe(step.function)}: it needs whole sequences, so the model cannot stream")
