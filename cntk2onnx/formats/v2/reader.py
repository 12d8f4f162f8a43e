"""Builds the graph that the Dictionary of a v2 file describes."""

from __future__ import annotations

import re
from typing import Any, TypeVar

import numpy as np

from cntk2onnx.errors import FormatError
from cntk2onnx.formats.v2 import schema as schema
from cntk2onnx.formats.v2.blocks import check_nesting
from cntk2onnx.formats.v2.dictionary_schema import DTYPES, Single, Size
from cntk2onnx.graph.attributes import is_list
from cntk2onnx.graph.axis import AxisKind, GraphAxis
from cntk2onnx.graph.model import Block, GraphFunction, GraphVariable, Kind

_T = TypeVar("_T")

_OUTPUT_UID = re.compile(r"(.*)_Output_(\d{1,2})", re.DOTALL | re.ASCII)
_DYNAMIC_AXES = ((), (AxisKind.BATCH,), (AxisKind.BATCH, AxisKind.SEQUENCE))
_TYPE_NAMES: dict[type, str] = {
    type(None): "nothing",
    bool: "a bool",
    int: "an int",
    Size: "a size",
    Single: "a float",
    float: "a double",
    str: "a string",
    tuple: "a shape",
    GraphAxis: "an axis",
    list: "a vector",
    dict: "a dictionary",
    np.ndarray: "a tensor",
}


class _Record:
    """A dictionary from the file, whose entries are checked as they are taken."""

    def __init__(self, entries: dict[str, Any], place: str) -> None:
        self.entries = entries
        self.place = place

    def fault(self, problem: str) -> FormatError:
        return FormatError(f"{self.place}: {problem}")

    def get(self, key: str, expected: type[_T], default: _T | None = None) -> _T:
        value = self.entries.get(key, default)
        if type(value) is expected:
            return value
        if key not in self.entries:
            raise self.fault(f"{key!r} is missing")
        raise self.fault(f"{key!r} is {_TYPE_NAMES[type(value)]} instead of {_TYPE_NAMES[expected]}")

    def get_list(self, key: str, expected: type[_T]) -> list[_T]:
        items = self.get(key, list)
        for item in items:
            if type(item) is not expected:
                raise self.fault(f"an item of {key!r} is {_TYPE_NAMES[type(item)]} instead of {_TYPE_NAMES[expected]}")
        return items

    def child(self, key: str) -> _Record:
        return _Record(self.get(key, dict, {}), self.place)

    def children(self, key: str, noun: str) -> dict[str, _Record]:
        """The records in a vector, by uid."""
        records: dict[str, _Record] = {}
        for index, entries in enumerate(self.get_list(key, dict)):
            record = _Record(entries, f"{key}[{index}]")
            uid = record.get("uid", str)
            record.place = f"{noun} {uid!r}"
            if not record.repeats(records.setdefault(uid, record)):
                raise record.fault(f"another {noun} has the same uid")
        return records

    def repeats(self, first: _Record) -> bool:
        """CNTK lists a function again for each block that uses it without taking it as an argument."""
        return self is first or (
            "op" in self.entries
            and self.get("op", Size) == first.get("op", Size)
            and self.get_list("inputs", str) == first.get_list("inputs", str)
        )


def build_graph(dictionary: dict[str, Any]) -> GraphFunction:
    """Returns the root function."""
    if "Learners" in dictionary:
        raise FormatError(
            "this is a trainer's checkpoint (.ckp), which holds no network; the model is the file of the same name"
            " without .ckp"
        )
    if not dictionary.keys() & {"root", "primitive_functions"}:
        raise FormatError(f"this is a CNTK dictionary, but not a model: its keys include {sorted(dictionary)[:8]}")
    model = _Record(dictionary, "the model")
    records = model.children("primitive_functions", "function")
    functions = {uid: _function(record, model.child("state")) for uid, record in records.items()}
    leaves = {uid: _leaf(record) for uid, record in model.children("inputs", "variable").items()}
    _Linker(records, functions, leaves).link()
    root = _root(model, functions)
    check_nesting(root, len(functions))
    return root


def _root(composite: _Record, functions: dict[str, GraphFunction]) -> GraphFunction:
    uid = composite.get("root", str)
    if uid not in functions:
        raise composite.fault(f"its root {uid!r} is not in the file")
    return functions[uid]


def _dtype(record: _Record, number: int) -> np.dtype[Any] | None:
    if number and number not in DTYPES:
        raise record.fault(f"{number} is not a data type")
    return DTYPES.get(number)


def _leaf(record: _Record) -> GraphVariable:
    kind_number = record.get("kind", Size)
    if kind_number not in schema.LEAF_KINDS:
        raise record.fault(f"{kind_number} is not a kind of stored variable")
    shape = record.get("shape", tuple)
    if shape != schema.UNKNOWN_SHAPE and schema.UNKNOWN_SHAPE[0] in shape:
        raise record.fault(f"the shape {shape} is impossible")
    variable = GraphVariable(
        schema.LEAF_KINDS[kind_number],
        record.get("uid", str),
        record.get("name", str, ""),
        shape=None if shape == schema.UNKNOWN_SHAPE else shape,
        dtype=_dtype(record, record.get("data_type", Size)),
        dynamic_axes=_dynamic_axes(record),
        is_sparse=record.get("is_sparse", bool),
        needs_gradient=record.get("needs_gradient", bool),
    )
    if variable.kind in (Kind.PARAMETER, Kind.CONSTANT):
        variable.value = value = record.get("value", np.ndarray)
        if variable.dtype is None or (value.shape, value.dtype) != (shape, variable.dtype):
            raise record.fault(f"it is declared as {variable.dtype} {shape}, but holds {value.dtype} {value.shape}")
        if variable.dynamic_axes != ():
            raise record.fault(f"a {variable.kind.value} cannot have dynamic axes")
    return variable


def _dynamic_axes(record: _Record) -> tuple[GraphAxis, ...] | None:
    axes = tuple(reversed(record.get_list("dynamic_axis", GraphAxis)))
    kinds = tuple(axis.kind for axis in axes)
    if kinds == (AxisKind.UNKNOWN,):
        return None
    if kinds not in _DYNAMIC_AXES:
        found = ", ".join(kind.value for kind in kinds)
        raise record.fault(f"its dynamic axes are ({found}) instead of (), (batch) or (batch, sequence)")
    return axes


def _function(record: _Record, old_states: _Record) -> GraphFunction:
    """A function with neither inputs nor outputs yet."""
    uid, name = record.get("uid", str), record.get("name", str, "")
    if record.get("type", str) == "UserDefinedFunction":
        return GraphFunction("UserFunction", uid, name, attributes=_user_attributes(record))
    number = record.get("op", Size)
    op = schema.OP_NAMES[number] if number < len(schema.OP_NAMES) else f"Op{number}"
    stored = _Record(record.get("attributes", dict), record.place)
    attributes = {key: _attribute(stored, op, key) for key in stored.entries}
    if op in schema.RANDOM_OPS:
        # Early files keep the random state in one dictionary beside the graph, or have none.
        state = old_states.child(uid)
        for key, old_key in (("rngSeed", "rng_seed"), ("rngOffset", "rng_offset")):
            attributes[key] = int(state.get(old_key, Size, Size(attributes.get(key, 0))))
    return GraphFunction(op, uid, name, attributes=attributes)


def _attribute(stored: _Record, op: str, key: str) -> Any:
    if op == "Block":  # Its attributes are free-form notes that nothing computes with, so they stay as stored.
        return stored.entries[key]
    expected = schema.ATTRIBUTE_TYPES.get(key)
    if expected is None:
        return _plain(stored.entries[key])
    if is_list(op, key):
        items = _plain(stored.get_list(key, expected))
        return items[::-1] if schema.is_reversed(op, key) else items
    value = _plain(stored.get(key, expected))
    return _dtype(stored, value) if key == "newDataType" else value


def _plain(value: Any) -> Any:
    """NumPy treats subclasses of int and float as 64-bit numbers, so those must not reach the ops."""
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, Size):
        return int(value)
    return float(value) if isinstance(value, Single) else value


def _user_attributes(record: _Record) -> dict[str, Any]:
    """The strings that name a user function's code. They stay strings: nothing here imports or runs them."""
    stored = record.child("user_defined_state")
    if record.get("native", bool, False):
        return {
            "native": True,
            "module": stored.get("module", str),
            "deserialize_method": stored.get("deserialize_method", str),
            "op_name": stored.get("op", str),
            "state": stored.get("user_defined_state", dict),
        }
    return {
        "module": stored.get("module", str),
        "class": stored.get("class", str),
        "op_name": stored.get("op_name", str),
        "state": stored.get("state", dict),
    }


class _Linker:
    """Gives the functions their outputs, and then turns the uids that they refer to into variables."""

    def __init__(
        self, records: dict[str, _Record], functions: dict[str, GraphFunction], leaves: dict[str, GraphVariable]
    ) -> None:
        self._records = records
        self._functions = functions
        self._variables = leaves
        self._input_uids = {
            uid: records[uid].get_list(schema.BLOCK_INPUTS_KEY if function.op == "Block" else "inputs", str)
            for uid, function in functions.items()
        }
        self._output_counts: dict[str, int] = {}

    def link(self) -> None:
        used_counts = self._used_output_counts()
        for uid, function in self._functions.items():
            self._output_counts[uid] = self._output_count(function, used_counts.get(uid, 1))
            if function.op != "Combine":
                function.outputs = [self._new_output(function, index) for index in range(self._output_counts[uid])]
        for uid, function in self._functions.items():
            function.inputs = self._look_up(self._records[uid], self._input_uids[uid])
            if function.op == "Combine":
                function.outputs = list(function.inputs)
            elif function.op == "Block":
                function.block = self._block(function)

    def _used_output_counts(self) -> dict[str, int]:
        counts: dict[str, int] = {}
        for uids in self._input_uids.values():
            for uid in uids:
                if not uid.endswith("_0") and (match := _OUTPUT_UID.fullmatch(uid)):
                    counts[match[1]] = max(counts.get(match[1], 1), int(match[2]) + 1)
        return counts

    def _output_count(self, function: GraphFunction, used_count: int) -> int:
        record = self._records[function.uid]
        match function.op:
            case "Block":
                root = _root(record.child("block_function_composite"), self._functions)
                if root.uid not in self._output_counts:
                    raise record.fault(f"the block contains itself, or is stored before its root {root.uid!r}")
                if self._output_counts[root.uid] > schema.MAX_BLOCK_OUTPUTS:
                    raise record.fault(f"the block has more than {schema.MAX_BLOCK_OUTPUTS} outputs")
                return self._output_counts[root.uid]
            case "Combine":
                if not self._input_uids[function.uid]:
                    raise record.fault("it combines nothing")
                return len(self._input_uids[function.uid])
            case "TopK":
                return 2
            case "UnpackSequence":
                return 1 if function.attributes.get("sequenceUnpackSuppressMaskOutput") else 2
            case op:
                # Only its code knows how many outputs a foreign function has, so it gets those that the graph uses.
                return 1 if op in schema.OP_NUMBERS else used_count

    def _new_output(self, function: GraphFunction, index: int) -> GraphVariable:
        uid = schema.output_uid(function.uid, index)
        # An output that is used before it is defined is also stored as a placeholder, which it now replaces.
        if uid in self._variables and self._variables[uid].kind is not Kind.PLACEHOLDER:
            raise self._records[function.uid].fault(f"a stored variable has the uid of its output, {uid!r}")
        suffix = schema.SECOND_OUTPUT_SUFFIXES.get(function.op, "") if index and function.name else ""
        self._variables[uid] = GraphVariable(Kind.OUTPUT, uid, function.name + suffix, owner=function)
        return self._variables[uid]

    def _look_up(self, record: _Record, uids: list[str]) -> list[GraphVariable]:
        try:
            return [self._variables[uid] for uid in uids]
        except KeyError as missing:
            raise record.fault(f"it refers to {missing}, which is not in the file") from None

    def _block(self, function: GraphFunction) -> Block:
        record = self._records[function.uid]
        placeholders = self._look_up(record, record.get_list(schema.BLOCK_PLACEHOLDERS_KEY, str))
        if len(placeholders) != len(function.inputs):
            raise record.fault(f"it binds {len(placeholders)} placeholders to {len(function.inputs)} inputs")
        if len({variable for variable in placeholders if variable.kind is Kind.PLACEHOLDER}) != len(placeholders):
            raise record.fault("the arguments of the block are not distinct placeholders")
        root = _root(record.child("block_function_composite"), self._functions)
        return Block(record.get("block_function_op_name", str), root, placeholders)
