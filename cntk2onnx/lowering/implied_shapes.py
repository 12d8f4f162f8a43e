"""The shape that a model's weights imply for a placeholder that was saved without one."""

from __future__ import annotations

from cntk2onnx.graph.edit import STORED
from cntk2onnx.graph.model import GraphVariable
from cntk2onnx.lowering.steps import Step, Steps

_KEEP_FIRST_SHAPE = ("NoOp", "StopGradient", "Dropout", "PastValue", "FutureValue")


def implied_shape(steps: Steps, placeholder: GraphVariable) -> tuple[int, ...] | None:
    """What the embeddings, dense layers and cells that read it sum over, if there are any and they agree.

    A model whose layers were sized by training but that was saved unapplied, as CNTK's translation example is, so
    needs no shapes from its user.
    """
    readers: dict[GraphVariable, list[Step]] = {}
    for step in steps.values():
        for x in step.inputs:
            readers.setdefault(x, []).append(step)
    shapes, seen, pending = set[tuple[int, ...]](), {placeholder}, [placeholder]
    while pending:
        x = pending.pop()
        for step in readers.get(x, ()):
            if (summed := _summed_shape(step)) is not None:
                shapes.add(summed)
            elif _keeps_shape(steps, step, x):
                pending += [output for output in step.function.outputs if output not in seen]
                seen.update(step.function.outputs)
    return shapes.pop() if len(shapes) == 1 else None


def _summed_shape(step: Step) -> tuple[int, ...] | None:
    weight, rank = step.inputs[0], step.attributes.get("outputRank")
    if step.op != "Times" or weight.kind not in STORED or weight.value is None:
        return None
    return weight.value.shape[:-rank] if isinstance(rank, int) and 0 < rank < weight.value.ndim else None


def _keeps_shape(steps: Steps, step: Step, x: GraphVariable) -> bool:
    if step.op == "ElementTimes":  # A stabilizer's factor, or a scale of the input.
        factors = steps.upstream(y for y in step.inputs if y is not x)
        return all(y.shape in ((), (1,)) for y in factors if steps.producer(y) is None)
    return step.op in _KEEP_FIRST_SHAPE and step.inputs[0] is x
