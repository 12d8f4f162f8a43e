"""Chains of ops that have a shorter translation. The chains themselves translate correctly too."""

from __future__ import annotations

from cntk2onnx.graph.index import GraphIndex
from cntk2onnx.graph.model import Kind, Variable
from cntk2onnx.semantics.context import Call, Context
from cntk2onnx.semantics.regions import PROPOSAL_LAYER
from cntk2onnx.semantics.registry import Op
from cntk2onnx.semantics.sequence import edge, new_axis
from cntk2onnx.translate.steps import Step

EDGE = "first or last frame"
IDIOMS = {EDGE: Op(edge, along_sequence=True)}


def shortcut(index: GraphIndex, step: Step) -> Step:
    """`sequence.last` gathers the frames where a delay of zeros shows its initial state of 1. So does `first`."""

    def made_by(variable: Variable, ops: tuple[str, ...], arity: int) -> Step | None:
        function = variable.owner
        if function is None or function.op not in ops or len(function.inputs) != arity:
            return None
        return Step(function, function.op, function.attributes, [index.resolve(x) for x in function.inputs])

    if (
        step.op == "GatherPacked"
        and len(step.inputs) == 2
        and (rows := made_by(step.inputs[1], ("PackedIndex",), 2))
        and (where := made_by(rows.inputs[1], ("Where",), 1))
        and (delay := made_by(where.inputs[0], ("PastValue", "FutureValue"), 2))
        and (zeros := made_by(delay.inputs[0], ("ReconcileDynamicAxis",), 2))
        and step.inputs[0] is rows.inputs[0] is zeros.inputs[1]
        and delay.attributes.get("offset") == 1
        and _is_number(zeros.inputs[0], 0)
        and _is_number(delay.inputs[1], 1)
        and new_axis(Call("", where.attributes, Context(), [""]), "") is None
    ):
        return Step(step.function, EDGE, {"last": delay.op == "FutureValue"}, step.inputs[:1])
    if step.op == "UserFunction" and step.attributes.get("native") and step.attributes.get("op_name") == PROPOSAL_LAYER:
        return Step(step.function, PROPOSAL_LAYER, step.attributes.get("state", {}), step.inputs)
    return step


def _is_number(variable: Variable, number: float) -> bool:
    value = variable.value
    return variable.kind == Kind.CONSTANT and value is not None and value.size == 1 and value.item() == number
