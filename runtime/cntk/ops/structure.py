"""Functions that group, name or redirect values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from cntk._building.blocks import bound_block
from cntk._building.function import Function
from cntk._building.operators import Operators
from cntk._building.primitives import Tensor, alike, operands, primitive
from cntk._building.running import variable_of, variables_of
from cntk.variables import Variable
from cntk2onnx.graph import edit
from cntk2onnx.graph.handle import variables_behind

__all__ = [
    "alias", "as_block", "as_composite", "assign", "combine", "reconcile_dynamic_axes", "stop_gradient", "to_batch",
    "to_sequence", "to_sequence_like", "unpack_batch",
]  # fmt: skip


def unfolded(items: Sequence[Any]) -> list[Any]:
    """Operands that are given one by one or as one list. A function stands for all of its outputs."""
    listed = items[0] if len(items) == 1 and isinstance(items[0], list | tuple) else items
    return [
        x
        for item in listed
        for x in (map(Variable.of, variables_behind(item)) if isinstance(item, Operators) else [item])
    ]


def combine(*operands: Any, name: str = "") -> Function:
    """One function with all the given outputs. There may be none, as for a Keras model without updates."""
    return Function.of(edit.combine(variables_of(unfolded(operands)), name))


def as_block(
    composite: Function,
    block_arguments_map: Sequence[tuple[Any, Any]] | Mapping[Any, Any],
    block_op_name: str,
    block_instance_name: str = "",
) -> Function:
    """Wraps a graph as one op. Each pair is a placeholder of the graph and the outer value that it stands for."""
    pairs = block_arguments_map.items() if isinstance(block_arguments_map, Mapping) else block_arguments_map
    bindings = [(variable_of(inner), operands(outer)[0].node) for inner, outer in pairs]
    return Function.of(bound_block(as_composite(composite).node, bindings, block_op_name, block_instance_name))


def as_composite(root_function: Any, name: str = "") -> Function:
    """The whole graph under an op, such as one that `find_by_name` returned."""
    if isinstance(root_function, Function) and (root_function.is_composite or name in ("", root_function.name)):
        return Function.of(root_function.node)
    return combine(root_function, name=name)


def alias(x: Tensor, name: str = "") -> Function:
    """The same value under another name."""
    return primitive("NoOp", x, name=name)


def stop_gradient(input: Tensor, name: str = "") -> Function:
    """The same value, through which no gradient flows."""
    return primitive("StopGradient", *alike(input), name=name)


def assign(ref: Tensor, input: Tensor, name: str = "") -> Function:
    """Returns `input`, and stores it in the parameter or constant `ref` once the evaluation is over."""
    return primitive("Assign", ref, input, name=name)


def reconcile_dynamic_axes(x: Tensor, dynamic_axes_as: Tensor, name: str = "") -> Function:
    """Gives x the dynamic axes of another value, whose sequences have the same lengths."""
    return primitive("ReconcileDynamicAxis", x, dynamic_axes_as, name=name)


def to_sequence(
    x: Tensor, sequence_lengths: Tensor | None = None, sequence_axis_name_prefix: str = "toSequence_", name: str = ""
) -> Function:
    """Makes the first static axis a new sequence axis, optionally cut to a length for each sample."""
    inputs = [x] if sequence_lengths is None else [x, sequence_lengths]
    return primitive("ToSequence", *inputs, name=name, attributes={"sequenceAxis": sequence_axis_name_prefix})


def to_sequence_like(x: Tensor, dynamic_axes_like: Tensor, name: str = "") -> Function:
    """Makes the first static axis the sequence axis of another value."""
    return primitive("ToSequenceLike", x, dynamic_axes_like, name=name)


def to_batch(x: Tensor, name: str = "") -> Function:
    """Makes the first axis of a value without dynamic axes the batch axis."""
    return primitive("ToBatch", x, name=name)


def unpack_batch(x: Tensor, name: str = "") -> Function:
    """Makes the batch axis the first static axis."""
    return primitive("UnpackBatch", x, name=name)
