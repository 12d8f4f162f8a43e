"""What every builder uses: operands from plain numbers, and new ops and blocks with their types inferred."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from cntk._building.blocks import bound_block, checked_name
from cntk._building.function import Function
from cntk._building.operators import Operators
from cntk._building.seeds import chosen_seed
from cntk.variables import Constant, Variable, as_array
from cntk2onnx.errors import GraphError
from cntk2onnx.formats.v2.schema import SECOND_OUTPUT_SUFFIXES
from cntk2onnx.graph import edit
from cntk2onnx.graph.handle import variable_behind
from cntk2onnx.graph.model import Kind
from cntk2onnx.lowering.infer import infer_types

Tensor: TypeAlias = Operators | ArrayLike
"""A variable, a function with one output, or numbers, which become a constant."""
Attributes: TypeAlias = Mapping[str, Any] | None


def operands(*values: Tensor, keep_precision: bool = False) -> list[Variable]:
    """Numbers take the type of the variables beside them. Alone they are float32, unless an array may keep its own."""
    nodes = {i: variable_behind(x) for i, x in enumerate(values) if isinstance(x, Operators)}
    infer_types(nodes.values())
    dtypes = [x.dtype for x in nodes.values() if x.dtype is not None]
    if keep_precision and not dtypes:
        dtypes = [x.dtype for x in values if isinstance(x, np.ndarray) and x.dtype.kind == "f"]
    dtype = max(dtypes, key=lambda each: each.itemsize, default=None)
    return [
        Variable.of(nodes[i]) if isinstance(x, Operators) else Constant(as_array(x, dtype), dtype=dtype)
        for i, x in enumerate(values)
    ]


def alike(*values: Tensor) -> list[Variable]:
    return operands(*values, keep_precision=True)


def known_shape(x: Tensor, op: str) -> tuple[int, ...]:
    shape = operands(x)[0].node.shape
    if shape is None:
        raise GraphError(f"{op} needs the shape of its operand; give the placeholder a shape")
    return shape


def random_state(seed: int | None) -> dict[str, int]:
    """Without a seed, each op gets the next one of a fixed series, so a script draws the same on every run."""
    return {"rngSeed": chosen_seed(seed), "rngOffset": 0}


def primitive(op: str, *inputs: Tensor, name: str = "", attributes: Attributes = None, outputs: int = 1) -> Function:
    nodes = [x.node for x in operands(*inputs)]
    dtypes = {x.dtype.name for x in nodes if x.dtype is not None and x.kind != Kind.CONSTANT}
    if len(dtypes) > 1 and op not in ("BatchNormalization", "ReconcileDynamicAxis"):
        raise GraphError(f"{op}: its operands have the types {' and '.join(sorted(dtypes))}; cast one")
    function = edit.new_function(op, nodes, attributes, checked_name(name), outputs)
    if name and outputs > 1:
        function.outputs[1].name += SECOND_OUTPUT_SUFFIXES.get(op, "")
    infer_types(function.outputs)
    return Function.of(function)


def binary(op: str, left: Tensor, right: Tensor, name: str = "", attributes: Attributes = None) -> Function:
    return primitive(op, *on_same_axes(left, right, open_too=True), name=name, attributes=attributes)


def on_same_axes(*values: Tensor, open_too: bool = False) -> list[Tensor]:
    """Repeats a value per sequence for each frame of another operand, which CNTK needs spelled out.

    With `open_too`, so is a value whose axes are not known yet, as in CNTK's binary ops.
    """
    variables = alike(*values)
    sequence = next((x for x in variables if len(x.node.dynamic_axes or ()) == 2), None)
    repeated = [open_too if x.node.dynamic_axes is None else len(x.node.dynamic_axes) == 1 for x in variables]
    return [
        primitive("ReconcileDynamicAxis", x, sequence) if sequence and repeat else x
        for x, repeat in zip(variables, repeated, strict=True)
    ]


def scores_and_labels(op: str, scores: Tensor, labels: Tensor, along_last_axis: bool) -> list[Tensor]:
    """Labels that are class numbers would be broadcast, and give a criterion that runs but means nothing."""
    variables = alike(scores, labels)
    z, y = (x.node.shape for x in variables)
    if along_last_axis and z is not None and y is not None:
        fewer, more = sorted(shape[-1] if shape else 1 for shape in (z, y))
        if 0 < fewer < more:
            raise GraphError(
                f"{op}: scores of shape {z} need labels whose last axis has the same size, not of shape {y}; "
                "one_hot makes such labels from class numbers"
            )
    return on_same_axes(*variables)


def block(
    op_name: str, inside: Callable[..., Any], *inputs: Tensor, name: str = "", attributes: Attributes = None
) -> Function:
    """A block around `inside`, which is called with a placeholder for each input."""
    outer = [x.node for x in operands(*inputs)]
    inner = [edit.new_leaf(Kind.PLACEHOLDER, dtype=None if x.kind == Kind.CONSTANT else x.dtype) for x in outer]
    result = inside(*map(Variable.of, inner))
    root = result.node if isinstance(result, Function) else edit.combine([variable_behind(result)])
    return Function.of(bound_block(root, list(zip(inner, outer, strict=True)), op_name, name, attributes))
