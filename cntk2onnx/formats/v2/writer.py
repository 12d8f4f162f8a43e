"""Saves a graph as a v2 file that CNTK 2.7 loads."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from cntk2onnx.errors import GraphError, UnsupportedError
from cntk2onnx.formats.v2 import schema as schema
from cntk2onnx.formats.v2.dictionary_schema import Size
from cntk2onnx.formats.v2.dictionary_writer import data_type_number, write_dictionary
from cntk2onnx.graph.attributes import is_list
from cntk2onnx.graph.axis import AxisKind, GraphAxis
from cntk2onnx.graph.edit import same_level
from cntk2onnx.graph.model import Block, GraphFunction, GraphVariable, Kind
from cntk2onnx.lowering.ops.user import state_of
from cntk2onnx_runtime.files import atomic_write

# The versions that CNTK 2.7 gives its records.
_COMPOSITE_VERSION = Size(3)
_FUNCTION_VERSION = Size(24)
_VARIABLE_VERSION = Size(1)
_USER_FUNCTION_VERSION = Size(0)
_VERSION_WITHOUT_RUN_COUNT = Size(3)
"""Makes CNTK add the run count to a batch normalization that has only five inputs."""

_REQUIRED_ATTRIBUTES: dict[str, dict[str, Any]] = {
    **{op: {"rngSeed": 0, "rngOffset": 0} for op in schema.RANDOM_OPS},
    "Convolution": {"maxTempMemSizeInSamples": 0},
}
"""What CNTK cannot run an op without, although a graph from a legacy file may lack it."""

_KIND_NUMBERS = {kind: Size(number) for number, kind in schema.LEAF_KINDS.items()}


def write_model(root: GraphFunction, path: str | os.PathLike[str]) -> None:
    """Writes the graph under `root`. On failure `path` is left as it was.

    Infer the types of outputs first if there are loops. A file stores the type of the variable that closes a loop,
    and without it CNTK fails on some loops, such as one that splices its state with its input.
    """
    functions = _in_loading_order(root)
    if foreign := [
        f"{function.op} {function.name or function.uid!r}" for function in functions if _is_foreign(function)
    ]:
        raise UnsupportedError(f"CNTK's v2 format has no op for: {', '.join(foreign)}")
    dictionary = _Describer(functions).model(root)
    with atomic_write(path) as file:
        write_dictionary(dictionary, file)


def _is_foreign(function: GraphFunction) -> bool:
    return function.op not in schema.OP_NUMBERS and function.op != "UserFunction"


def _in_loading_order(root: GraphFunction) -> list[GraphFunction]:
    """Each function comes after those that it uses and those inside it, except where it closes a loop."""

    def needs(function: GraphFunction) -> Iterator[GraphFunction]:
        yield from (variable.owner for variable in function.inputs if variable.owner is not None)
        if function.block is not None:
            yield function.block.root

    ordered, seen, path = [], {root}, [(root, needs(root))]
    while path:
        needed = next((function for function in path[-1][1] if function not in seen), None)
        if needed is None:
            ordered.append(path.pop()[0])
        else:
            seen.add(needed)
            path.append((needed, needs(needed)))
    return ordered


class _Describer:
    """Turns functions and variables into the dictionaries of a file."""

    def __init__(self, functions: list[GraphFunction]) -> None:
        self._functions = functions
        self._uids: dict[GraphFunction | GraphVariable, str] = {}
        self._taken_uids: set[str] = set()
        self._repeat_count = 0
        for function in functions:
            self._name(function, [] if function.op == "Combine" else function.outputs)
        self._variables: list[dict[str, Any]] = []
        self._available: set[GraphVariable] = set()
        """The variables that CNTK will know by the time it loads the next function."""
        self._bound: set[GraphVariable] = set()

    def model(self, root: GraphFunction) -> dict[str, Any]:
        functions = [self._function(function) for function in self._functions]
        return {**self._composite(root), "inputs": self._variables, "primitive_functions": functions}

    def _name(self, node: GraphFunction | GraphVariable, outputs: list[GraphVariable]) -> None:
        """Keeps the node's uid unless it is taken, as it can be when two loaded models were joined."""
        uid = node.uid
        while True:
            uids = [uid, *(schema.output_uid(uid, index) for index in range(len(outputs)))]
            if self._taken_uids.isdisjoint(uids):
                break
            self._repeat_count += 1
            uid = f"{node.uid}_{self._repeat_count}"
        self._taken_uids.update(uids)
        self._uids.update(zip([node, *outputs], uids, strict=True))

    def _use(self, variables: list[GraphVariable]) -> list[str]:
        """Returns their uids, and stores those that no earlier function produces."""
        for variable in variables:
            if variable not in self._available:
                self._available.add(variable)
                if variable.owner is None:
                    self._name(variable, [])
                self._variables.append(_variable(variable, self._uids[variable]))
        return [self._uids[variable] for variable in variables]

    def _composite(self, root: GraphFunction) -> dict[str, Any]:
        uid = self._uids[root]
        return {**_header("CompositeFunction", _COMPOSITE_VERSION, f"Composite{uid}", root.name), "root": uid}

    def _function(self, function: GraphFunction) -> dict[str, Any]:
        uid = self._uids[function]
        if function.op == "UserFunction":
            record = _header("UserDefinedFunction", _USER_FUNCTION_VERSION, uid, function.name) | _user_code(function)
        else:
            lacks_run_count = function.op == "BatchNormalization" and len(function.inputs) == 5
            version = _VERSION_WITHOUT_RUN_COUNT if lacks_run_count else _FUNCTION_VERSION
            record = _header("PrimitiveFunction", version, uid, function.name)
            record |= {"op": Size(schema.OP_NUMBERS[function.op]), "attributes": _attributes(function)}
        record["inputs"] = self._use(function.inputs)
        if function.block is not None:
            record |= self._block(function, function.block)
        self._available.update(function.outputs)
        return record

    def _block(self, function: GraphFunction, block: Block) -> dict[str, Any]:
        if not self._bound.isdisjoint(block.placeholders):
            raise GraphError(f"block {function.name or function.uid!r} shares its inside with another; clone one")
        self._bound.update(block.placeholders)
        # CNTK crashes on a binding for a placeholder that the inside does not use.
        used = {variable for inner in same_level(block.root) for variable in inner.inputs}
        bindings = [pair for pair in zip(block.placeholders, function.inputs, strict=True) if pair[0] in used]
        return {
            "block_function_composite": self._composite(block.root),
            "block_function_op_name": block.op_name,
            schema.BLOCK_PLACEHOLDERS_KEY: [self._uids[placeholder] for placeholder, _ in bindings],
            schema.BLOCK_INPUTS_KEY: [self._uids[outer] for _, outer in bindings],
        }


def _header(record_type: str, version: Size, uid: str, name: str) -> dict[str, Any]:
    return {"version": version, "type": record_type, "uid": uid, **({"name": name} if name else {})}


def _variable(variable: GraphVariable, uid: str) -> dict[str, Any]:
    """An output is stored only where it closes a loop, and then as a placeholder."""
    kind = Kind.PLACEHOLDER if variable.kind is Kind.OUTPUT else variable.kind
    axes = (GraphAxis(AxisKind.UNKNOWN),) if variable.dynamic_axes is None else variable.dynamic_axes
    record = {
        **_header("Variable", _VARIABLE_VERSION, uid, variable.name),
        "kind": _KIND_NUMBERS[kind],
        "data_type": Size(data_type_number(variable.dtype)),
        "shape": schema.UNKNOWN_SHAPE if variable.shape is None else variable.shape,
        "dynamic_axis": list(reversed(axes)),
        "is_sparse": variable.is_sparse,
        "needs_gradient": variable.needs_gradient,
    }
    if kind in (Kind.PARAMETER, Kind.CONSTANT):
        if variable.value is None or variable.value.shape != variable.shape:
            raise GraphError(
                f"{kind.value} {variable.name or uid!r} has no value of its shape {variable.shape} to save"
            )
        record["value"] = np.asarray(variable.value, variable.dtype)
    return record


def _attributes(function: GraphFunction) -> dict[str, Any]:
    if function.op == "Block":
        return function.attributes
    attributes = _REQUIRED_ATTRIBUTES.get(function.op, {}) | function.attributes
    return {key: _attribute(function.op, key, value) for key, value in attributes.items()}


def _attribute(op: str, key: str, value: Any) -> Any:
    stored_type = schema.ATTRIBUTE_TYPES.get(key)
    if key == "newDataType":
        return data_type_number(value)
    if stored_type is None:
        return value
    if not is_list(op, key):
        return value if stored_type is GraphAxis else stored_type(value)
    items = [item if stored_type is GraphAxis else stored_type(item) for item in value]
    return items[::-1] if schema.is_reversed(op, key) else items


def _user_code(function: GraphFunction) -> dict[str, Any]:
    attributes = function.attributes
    if attributes.get("native"):
        state = {
            "version": _USER_FUNCTION_VERSION,
            "type": "NativeUserDefinedFunction",
            "op": attributes["op_name"],
            "module": attributes["module"],
            "deserialize_method": attributes["deserialize_method"],
            "user_defined_state": attributes["state"],
        }
        return {"native": True, "user_defined_state": state}
    state = {"version": 1, **{key: attributes[key] for key in ("module", "class", "op_name")}}
    state["state"] = state_of(attributes)
    return {"native": False, "user_defined_state": state}
