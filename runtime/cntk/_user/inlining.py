"""Translates a graph that user code builds, in the place of a user function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from cntk._building.running import variables_of
from cntk.variables import Variable
from cntk2onnx import core
from cntk2onnx.errors import GraphError
from cntk2onnx.formats.v2.schema import RANDOM_OPS
from cntk2onnx.graph import edit, model
from cntk2onnx.graph.index import GraphIndex
from cntk2onnx.lowering.idioms import shortcut
from cntk2onnx.lowering.ops.context import Call
from cntk2onnx.lowering.ops.operand import Operand
from cntk2onnx.lowering.steps import Step, Steps
from cntk2onnx.lowering.translation import type_of
from cntk2onnx.lowering.walk import Walk


def inline(build: Callable[[list[Variable]], Any], call: Call, operands: Sequence[Operand]) -> list[Operand]:
    """`build` gets a variable of each operand's type, and returns the outputs."""
    given = dict(zip(call.input_ids, operands, strict=True))
    stand_ins = {uid: input_like(operand) for uid, operand in given.items()}
    outputs = variables_of(build([Variable.of(stand_ins[uid]) for uid in call.input_ids]))
    bound = {stand_ins[uid]: operand for uid, operand in given.items()}

    def leaf(variable: model.GraphVariable) -> Operand:
        if variable in bound:
            return bound[variable]
        if variable.kind != model.Kind.CONSTANT or variable.value is None:
            raise GraphError(f"its equivalent uses {edit.label(variable)}, which is not an input of it or a constant")
        return Operand.static(core.constant(variable.value, name=variable.name))

    index = GraphIndex(edit.combine(outputs))
    walk = Walk(index, Steps(index, outputs, shortcut=shortcut), call.context)
    in_loop = any(x.value.in_loop for x in operands)
    for step in walk.steps.values():
        if has_state(walk, step):
            raise GraphError(f"its equivalent uses {step.op}, but an equivalent cannot have state")
        if in_loop and (walk.op(step).along_sequence or step.op in ("PastValue", "FutureValue")):
            raise GraphError(f"it is part of a recurrence, so its equivalent cannot use {step.op}")
    values = walk.run(leaf)
    return [values[index.resolve(x)] for x in outputs]


def has_state(walk: Walk, step: Step) -> bool:
    op = walk.op(step)
    return bool(step.op in RANDOM_OPS or op.assigns or op.assigns_in_training)


def input_like(operand: Operand) -> model.GraphVariable:
    shape, dtype, axes = type_of(operand)
    variable = edit.new_leaf(model.Kind.INPUT, shape=shape, dtype=dtype, dynamic_axes=axes)
    variable.needs_gradient = True
    return variable
