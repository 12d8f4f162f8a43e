"""Chains of ops that have a shorter translation. The chains themselves translate correctly too."""

from __future__ import annotations

import math
from collections.abc import Container

from cntk2onnx.graph.axis import AxisKind, GraphAxis
from cntk2onnx.graph.index import GraphIndex
from cntk2onnx.graph.model import GraphVariable, Kind
from cntk2onnx.lowering.ops.batch_axis import reshape_with_batch
from cntk2onnx.lowering.ops.context import Call, Context
from cntk2onnx.lowering.ops.known_functions import reshape_batch
from cntk2onnx.lowering.ops.reduction import reduce_elements
from cntk2onnx.lowering.ops.regions import PROPOSAL_LAYER
from cntk2onnx.lowering.ops.registry import Op
from cntk2onnx.lowering.ops.sequence import edge, new_axis
from cntk2onnx.lowering.steps import Step

EDGE = "first or last frame"
OVER_TIME = "reduction over the sequence"
RESHAPE_WITH_BATCH = "reshape that includes the batch axis"
RESHAPE_BATCH = "ReshapeBatch of Keras"
IDIOMS = {
    EDGE: Op(edge, along_sequence=True),
    OVER_TIME: Op(reduce_elements, along_sequence=True),
    RESHAPE_WITH_BATCH: Op(reshape_with_batch),
    RESHAPE_BATCH: Op(reshape_batch),
}
_NEUTRAL_PADDINGS = (("Sum", 0), ("Max", -math.inf))


def shortcut(index: GraphIndex, step: Step, given: Container[GraphVariable]) -> Step:
    """The step that does the work of the chain which ends in `step`, or else `step`. It skips nothing `given`."""

    def made_by(variable: GraphVariable, ops: tuple[str, ...], arity: int) -> Step | None:
        function = variable.owner
        if function is None or variable in given or function.op not in ops or len(function.inputs) != arity:
            return None
        return Step(function, function.op, function.attributes, [index.resolve(x) for x in function.inputs])

    # `sequence.last` gathers the frames where a delay of zeros shows its initial state of 1. So does `first`.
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
    # `sequence.reduce_sum` and `reduce_max` unpack, but their results do not show how long the padding was.
    if (
        step.op == "ReduceElements"
        and len(step.inputs) == 1
        and (block := getattr(index.enclosing.get(step.function), "block", None))
        and block.op_name == "Sequence::ReduceElements"
        and (unpack := made_by(step.inputs[0], ("UnpackSequence",), 1))
        and not step.attributes.get("reductionKeepDimensions", True)
        and (name := step.attributes.get("reductionOpName"), unpack.attributes.get("sequenceUnpackPaddingValue"))
        in _NEUTRAL_PADDINGS
    ):
        attributes = {"reductionOpName": name, "axis": GraphAxis(AxisKind.OPERAND_SEQUENCE)}
        return Step(step.function, OVER_TIME, attributes, unpack.inputs)
    # Keras reshapes through the batch axis in every Reshape and TimeDistributed layer.
    if (
        step.op == "ToBatch"
        and len(step.inputs) == 1
        and (reshape := made_by(step.inputs[0], ("Reshape",), 1))
        and (unpack := made_by(reshape.inputs[0], ("UnpackBatch",), 1))
    ):
        return Step(step.function, RESHAPE_WITH_BATCH, reshape.attributes, unpack.inputs)
    if step.op == "UserFunction" and step.attributes.get("native") and step.attributes.get("op_name") == PROPOSAL_LAYER:
        return Step(step.function, PROPOSAL_LAYER, step.attributes.get("state", {}), step.inputs)
    return step


def _is_number(variable: GraphVariable, number: float) -> bool:
    value = variable.value
    return variable.kind == Kind.CONSTANT and value is not None and value.size == 1 and value.item() == number
