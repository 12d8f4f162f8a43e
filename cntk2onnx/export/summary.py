"""What a CNTK graph holds, as plain data. Whatever cannot be worked out is None, so that any graph can be described."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from cntk2onnx.collector import paused_collection
from cntk2onnx.errors import Error
from cntk2onnx.export.choice import choose
from cntk2onnx.export.options import Options
from cntk2onnx.export.roles import find_roles
from cntk2onnx.graph.axis import DEFAULT_SEQUENCE_AXIS, AxisKind, GraphAxis
from cntk2onnx.graph.index import GraphIndex
from cntk2onnx.graph.model import GraphFunction, GraphVariable, Kind
from cntk2onnx.lowering.selection import Selection
from cntk2onnx.lowering.settle import with_batch_reshapes
from cntk2onnx.lowering.steps import Steps, components
from cntk2onnx.lowering.translation import Translation, type_of
from cntk2onnx.lowering.walk import find_op, unsupported


@paused_collection()
def summarize(root: GraphFunction, shapes: Mapping[str, Sequence[int]]) -> dict[str, Any]:
    index = GraphIndex(root)
    given = {index.resolve(index.select(key)): tuple(shape) for key, shape in shapes.items()}
    roles, steps = find_roles(root, index), with_batch_reshapes(Selection(index, root.outputs, shapes=given)).steps()
    types = _types(index, steps, roles.predictions, shapes)
    labels, criteria = set(roles.labels), set(roles.criteria)

    def described(variable: GraphVariable) -> dict[str, Any]:
        return _describe(index, variable, types.get(index.resolve(variable), variable))

    inputs = [x for x in steps.leaves if x.kind in (Kind.INPUT, Kind.PLACEHOLDER)]
    outputs = dict.fromkeys([*roles.predictions, *roles.criteria])
    return {
        "inputs": [described(x) | {"role": "label" if x in labels else "data"} for x in inputs],
        "outputs": [described(x) | {"role": "criterion" if x in criteria else "prediction"} for x in outputs],
        "nodes": [described(x) for x in _in_order(index, steps) if x.name],
        "parameters": _stored([x for x in steps.leaves if x.kind == Kind.PARAMETER]),
        "constants": _stored([x for x in steps.leaves if x.kind == Kind.CONSTANT]),
        "unsupported": unsupported(index, steps),
    }


def _types(
    index: GraphIndex, steps: Steps, predictions: list[GraphVariable], shapes: Mapping[str, Sequence[int]]
) -> dict[GraphVariable, GraphVariable]:
    """Files store no types for outputs, so all that can be is translated. Failing that, the predictions are."""
    blocked = steps.downstream(x for step in steps.values() if find_op(step) is None for x in step.function.outputs)
    possible = [x for step in steps.values() for x in step.function.outputs if x not in blocked]
    for outputs in (possible, predictions):
        with contextlib.suppress(Error):
            values = Translation(choose(index.root, Options(outputs=outputs, shapes=shapes))[0]).values
            types = {x: type_of(value) for x, value in values.items()}
            return {
                x: replace(x, shape=shape, dtype=dtype, dynamic_axes=axes) for x, (shape, dtype, axes) in types.items()
            }
    return {}


def _in_order(index: GraphIndex, steps: Steps) -> list[GraphVariable]:
    """The outputs of all functions and blocks, each after those that it needs, except around loops."""
    ordered = (
        step
        for group in components(steps.values(), lambda step: steps.producers(step.inputs))
        for step in reversed(group)
    )
    places = {x: place for place, step in enumerate(ordered) for x in step.function.outputs}
    outputs = [x for function in reversed(index.enclosing) for x in function.outputs if x.owner is function]
    return sorted(outputs, key=lambda x: places.get(index.resolve(x), -1))


def _describe(index: GraphIndex, variable: GraphVariable, typed: GraphVariable) -> dict[str, Any]:
    owner = variable.owner
    return {
        "name": variable.name,
        "id": variable.uid,
        "op": (owner.block.op_name if owner.block else owner.op) if owner else variable.kind.value,
        "block": index.block_path(owner) if owner else "",
        "dtype": None if typed.dtype is None else typed.dtype.name,
        "sparse": typed.is_sparse,
        "dynamic_axes": None if typed.dynamic_axes is None else list(map(_axis_name, typed.dynamic_axes)),
        "shape": None if typed.shape is None else [size if size >= 0 else None for size in typed.shape],
    }


def _axis_name(axis: GraphAxis) -> str:
    return "batch" if axis.kind == AxisKind.BATCH else "sequence" if axis == DEFAULT_SEQUENCE_AXIS else axis.name


def _stored(variables: Sequence[GraphVariable]) -> dict[str, Any]:
    arrays = {x: x.value for x in variables if x.value is not None}
    return {
        "tensors": len(arrays),
        "values": sum(array.size for array in arrays.values()),
        "bytes": sum(array.nbytes for array in arrays.values()),
        "each": [{"name": x.name, "id": x.uid, "shape": array.shape} for x, array in arrays.items()],
    }
