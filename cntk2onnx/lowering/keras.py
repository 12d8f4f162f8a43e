"""What the graphs of Keras' CNTK backend leave open: the learning phase, and the shapes of ReshapeBatch."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from cntk2onnx import core
from cntk2onnx.graph.edit import STORED
from cntk2onnx.graph.model import GraphFunction, GraphVariable
from cntk2onnx.lowering.idioms import RESHAPE_BATCH
from cntk2onnx.lowering.ops import user
from cntk2onnx.lowering.ops.operand import Operand
from cntk2onnx.lowering.steps import Step, Steps, components

LEARNING_PHASE = "_keras_learning_phase"
"""A stored number that selects between the training and the inference branch of dropout and batch normalization."""

_NEEDS_ITS_RANK = {"Times", "Convolution", "Pooling"}
_REORDERS = {"Softmax", "TransposeAxes", "Slice", "Splice"}


def is_learning_phase(x: GraphVariable) -> bool:
    return x.name == LEARNING_PHASE and x.kind in STORED and x.value is not None and x.value.size == 1


def taken_branches(steps: Steps, values: Mapping[GraphVariable, Operand]) -> dict[GraphFunction, Step]:
    """For each Select on the learning phase, a step that passes on the branch that it takes.

    A Select stays if the other branch gives its result a larger shape or more dynamic axes.
    """
    by_phase = steps.downstream(filter(is_learning_phase, steps.leaves))
    taken = {}
    for step in steps.values():
        if step.op != "Select" or step.inputs[0] not in by_phase:
            continue
        condition, result = values[step.inputs[0]].value.array, values[step.function.outputs[0]]
        if condition is not None and condition.all() == condition.any():
            branch = step.inputs[1 if condition.all() else 2]
            if _type(values[branch]) == _type(result):
                taken[step.function] = Step(step.function, "Pass", {}, [branch])
    return taken


def _type(x: Operand) -> tuple[object, ...]:
    return core.describe(x.shape), x.layout, x.dtype


def batch_reshapes(
    steps: Steps, outputs: Collection[GraphVariable], given: Mapping[GraphVariable, tuple[int, ...]]
) -> dict[GraphFunction, Step]:
    """A step for each ReshapeBatch whose shape is `given`, or follows from its neighbours. Files do not hold it.

    TimeDistributed makes a pair around its layer: one moves the first axis into the batch, and one takes it out.
    A Reshape layer makes a single one, whose shape shows only if a Dense layer then takes the whole sample.
    """
    readers: dict[GraphVariable, list[Step]] = {}
    for step in steps.values():
        for x in step.inputs:
            readers.setdefault(x, []).append(step)
    ordered = (step for part in components(steps.values(), lambda step: steps.producers(step.inputs)) for step in part)
    reshapes = [step for step in ordered if user.is_reshape_batch(step.function) and step.op == user.USER_FUNCTION]
    found: dict[Step, dict[str, Any]] = {
        step: {"newShape": given[x]} for step in reshapes if (x := step.function.outputs[0]) in given
    }
    unknown = set(reshapes) - found.keys()
    for step in reshapes:
        if step in found:
            continue
        inside, ends = _region(step, readers, unknown)
        ops = {each.op for each in inside}
        is_closed = bool(ends) and not any(x in outputs for each in (step, *inside) for x in each.function.outputs)
        # A layer without weights would fit any shape. It counts only as one more in a row of TimeDistributed layers.
        follows_a_pair = any("unfold" in found.get(source, ()) for source in steps.producers(step.inputs))
        users = readers.get(step.function.outputs[0], [])
        if is_closed and (ops & _NEEDS_ITS_RANK or (ops and follows_a_pair and not ops & _REORDERS)):
            found |= {step: {"fold": True}} | {end: {"unfold": True} for end in ends}
        elif users and step.function.outputs[0] not in outputs and (width := _width_taken(users)):
            found[step] = {"flatten": width}
    return {step.function: Step(step.function, RESHAPE_BATCH, how, step.inputs) for step, how in found.items()}


def _region(start: Step, readers: Mapping[GraphVariable, list[Step]], stops: set[Step]) -> tuple[set[Step], set[Step]]:
    """The steps that follow `start` up to the next `stops`, and those stops."""
    reached, pending = set[Step](), [start]
    for step in pending:
        fresh = {reader for x in step.function.outputs for reader in readers.get(x, ())} - reached
        reached |= fresh
        pending += fresh - stops
    return reached - stops, reached & stops


def _width_taken(users: list[Step]) -> int | None:
    """The length of the vectors that the steps take, if all of them are products with a stored matrix."""
    kernels = [step.inputs[0].value if step.op == "Times" else None for step in users]
    widths = {kernel.shape[0] if kernel is not None and kernel.ndim == 2 else None for kernel in kernels}
    return widths.pop() if len(widths) == 1 else None
