"""Rewrites a graph op by op."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cntk._building.function import Function
from cntk2onnx.graph import edit
from cntk2onnx.graph.handle import variables_behind
from cntk2onnx.graph.index import GraphIndex
from cntk2onnx.graph.model import GraphFunction, GraphVariable
from cntk2onnx.lowering.infer import forget_types, infer_types


def convert(root_func: Function, filter: Callable[[Any], Any], converter: Callable[[Function], Any]) -> Function:
    """A copy of the model, with the same inputs, in which `converter(op)` replaces each op that `filter` accepts.

    Ops inside blocks count too. What `converter` builds is not looked at again.
    """
    copy = root_func.clone(edit.CloneMethod.share, {x: x for x in root_func.arguments}).node
    root = edit.combine(copy.outputs)
    infer_types(root.outputs)
    functions = list(GraphIndex(root).enclosing)
    blocks = [function.block for function in functions if function.block is not None]
    replaced: dict[GraphVariable, GraphVariable] = {}
    made: dict[GraphFunction, GraphFunction] = {}
    for function in functions[1:]:
        if function.op != "Combine" and filter(op := Function.of(function, composite=False)):
            # The converter gets a twin, which it may use in what it builds: only the original is replaced.
            kept = {x: x for x in function.inputs}
            twin = edit.Cloner(edit.CloneMethod.share, kept).clone(op.node)
            made[function] = edit.combine(variables_behind(converter(Function.of(twin, composite=False))))
            replaced.update(zip(function.outputs, made[function].outputs, strict=True))
    for block in blocks:
        block.root = made.get(block.root, block.root)
    built = GraphIndex(edit.combine(list(replaced.values()))).enclosing
    for function in {*functions, *built, *made.values()}:
        edit.set_inputs({function: [_final(x, replaced) for x in function.inputs]})
    forget_types(root, settled=True)
    infer_types(root.outputs)
    owner = root.outputs[0].owner
    return Function.of(owner if owner is not None and owner.outputs == root.outputs else root)


def _final(x: GraphVariable, replaced: dict[GraphVariable, GraphVariable]) -> GraphVariable:
    """An op may be replaced by its own input, which is replaced in turn."""
    while x in replaced:
        x = replaced[x]
    return x
