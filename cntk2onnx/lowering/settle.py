"""Completes a selection with what only the types of the graph can tell.

Files store no types, so each question takes a trial translation. An ordinary model raises none of these questions.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate

from cntk2onnx.errors import Error, GraphError
from cntk2onnx.graph.axis import DEFAULT_SEQUENCE_AXIS
from cntk2onnx.graph.model import GraphVariable, Kind
from cntk2onnx.lowering import keras
from cntk2onnx.lowering.idioms import RESHAPE_BATCH, RESHAPE_WITH_BATCH
from cntk2onnx.lowering.ops import user
from cntk2onnx.lowering.ops.operand import AxesDiffer, Operand
from cntk2onnx.lowering.selection import Selection
from cntk2onnx.lowering.steps import Step
from cntk2onnx.lowering.streaming import carrying_steps
from cntk2onnx.lowering.translation import Translation


def settle(selection: Selection) -> Selection:
    selection = _with_open_axes(with_batch_reshapes(selection))
    _check_batch_reshapes(selection)
    _check_other_sizes(selection)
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
    worked_out = [f.uid for f, step in selection.replaced.items() if "newShape" not in step.attributes]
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


def _check_other_sizes(selection: Selection) -> None:
    """An input may get another size than it was saved with, as long as no op then reads its cells in another way."""
    saved = {
        x: tuple(n if n > 0 else m for n, m in zip(x.shape, shape, strict=True))
        for x, shape in selection.shapes.items()
        if x.shape is not None and len(x.shape) == len(shape) and x not in selection.cuts
    }
    resized = [x for x in saved if saved[x] != selection.shapes[x]]
    if not resized:
        return
    before = _trial(replace(selection, shapes={**selection.shapes, **saved}))
    x = resized[0]
    misfit = f"the shape {selection.shapes[x]} does not fit {x.name or x.uid!r}, which has {x.shape}"
    try:
        after = _trial(selection)
    except GraphError as error:
        raise GraphError(f"{misfit}: {error}") from error
    for step in after.steps.values():
        if _misreads(step, before.values, after.values):
            raise GraphError(f"{misfit}: {selection.index.describe(step.function)} was made for the saved size")


def _misreads(step: Step, before: Mapping[GraphVariable, Operand], after: Mapping[GraphVariable, Operand]) -> bool:
    """Whether the step accepts an operand of another size, but gives its cells another meaning."""
    if step.op == "Convolution":  # Kernels that spanned the channels would now slide across them.
        kernels, x = step.inputs
        channels = before[x].shape[0]
        return before[kernels].shape[-before[x].rank] == channels != after[x].shape[0]
    if step.op in ("Reshape", RESHAPE_BATCH, RESHAPE_WITH_BATCH):
        old, new = ([_sizes(values[x]) for x in (*step.inputs, *step.function.outputs)] for values in (before, after))
        # New sizes may pass through, or be merged with their neighbours. They may not be poured into the old ones.
        return old[0] != new[0] and _only_merges(*old) and not _only_merges(*new)
    return False


def _sizes(x: Operand) -> list[int]:
    return [n for n in x.shape if isinstance(n, int)]


def _only_merges(source: list[int], result: list[int]) -> bool:
    return {1, *accumulate(result, operator.mul)} <= {1, *accumulate(source, operator.mul)}


def _without_dead_branches(selection: Selection) -> Selection:
    if selection.learning_phase is None or not any(map(keras.is_learning_phase, selection.index.variables)):
        return selection
    trial = _trial(selection)
    return replace(selection, replaced={**selection.replaced, **keras.taken_branches(trial.steps, trial.values)})
