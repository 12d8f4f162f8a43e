"""Completes a selection with what only the types of the graph can tell.

Files store no types, so each question takes a trial translation. An ordinary model raises none of these questions.
"""

from __future__ import annotations

from dataclasses import replace

from cntk2onnx.errors import Error, GraphError
from cntk2onnx.graph.axis import DEFAULT_SEQUENCE_AXIS
from cntk2onnx.graph.model import GraphVariable, Kind
from cntk2onnx.lowering import keras
from cntk2onnx.lowering.idioms import RESHAPE_BATCH
from cntk2onnx.lowering.ops import user
from cntk2onnx.lowering.ops.operand import AxesDiffer
from cntk2onnx.lowering.resizing import check_other_sizes, with_global_windows
from cntk2onnx.lowering.selection import Selection
from cntk2onnx.lowering.streaming import carrying_steps
from cntk2onnx.lowering.translation import Translation


def settle(selection: Selection) -> Selection:
    selection = _with_open_axes(with_global_windows(with_batch_reshapes(selection)))
    check_other_sizes(selection, _trial)
    _check_batch_reshapes(selection)
    selection = _without_dead_branches(selection)
    if selection.streaming:
        selection = replace(selection, carrying=carrying_steps(_trial(selection).walk))
    return selection


def _trial(selection: Selection) -> Translation:
    return Translation(replace(selection, differentiated=(), streaming=False))


def with_batch_reshapes(selection: Selection) -> Selection:
    index = selection.index
    if not any(map(user.is_reshape_batch, index.enclosing)):
        return selection
    found = keras.batch_reshapes(selection.steps(), set(map(index.resolve, selection.outputs)), selection.shapes)
    shapes = {x: shape for x, shape in selection.shapes.items() if x.owner not in found}
    return replace(selection, shapes=shapes, replaced={**selection.replaced, **found})


def _check_batch_reshapes(selection: Selection) -> None:
    """Shapes that were worked out from their neighbours hold only if the ops accept them."""
    reshapes = (step for step in selection.replaced.values() if step.op == RESHAPE_BATCH)
    worked_out = [step.function.uid for step in reshapes if "newShape" not in step.attributes]
    if not worked_out:
        return
    try:
        _trial(selection)
    except GraphError as error:
        advice = " ".join(f"--shape {uid}=N,..." for uid in worked_out)
        raise GraphError(
            f"{error}\nKeras did not save the shapes of its ReshapeBatch nodes, and they may be the cause. "
            f"Give the shape of one result of each: {advice}"
        ) from error


def _with_open_axes(selection: Selection) -> Selection:
    """Gives each input without dynamic axes a sequence axis of its own, and joins those that some op combines."""
    index = selection.index
    if not selection.cuts and not any(_is_open(x) and index.resolve(x) is x for x in index.variables):
        return selection
    leaves = selection.steps().leaves
    unbound = [x for x in leaves if _is_open(x) or x in selection.cuts]
    bound = {axis.name for x in leaves if x not in unbound for axis in (x.dynamic_axes or ())[1:]}
    if not unbound or len(unbound) + len(bound) == 1:
        return selection
    axes = {x: f"<{place}>" for place, x in enumerate(unbound)}
    while True:
        try:
            _trial(replace(selection, open_axes=axes))
            break
        except AxesDiffer as error:
            # An axis that is derived from another, as by a slice, has a name that starts with the other's.
            names = [*bound, *dict.fromkeys(axes.values())]
            meeting = [a for a in names if any(b == a or b.startswith(f"{a}_") for b in error.axes)]
            if len(meeting) < 2 or meeting[1] in bound:
                break
            axes = {x: meeting[0] if axis in meeting else axis for x, axis in axes.items()}
        except Error:
            break  # The real translation will report it.
    final = {name: name for name in bound}
    for x, axis in axes.items():
        is_taken = DEFAULT_SEQUENCE_AXIS.name in final.values()
        final.setdefault(axis, f"{x.uid}_axis" if is_taken else DEFAULT_SEQUENCE_AXIS.name)
    return replace(selection, open_axes={x: final[axis] for x, axis in axes.items()})


def _is_open(x: GraphVariable) -> bool:
    return x.kind in (Kind.INPUT, Kind.PLACEHOLDER) and x.dynamic_axes is None


def _without_dead_branches(selection: Selection) -> Selection:
    if selection.learning_phase is None or not any(map(keras.is_learning_phase, selection.index.variables)):
        return selection
    trial = _trial(selection)
    return replace(selection, replaced={**selection.replaced, **keras.taken_branches(trial.steps, trial.values)})
