"""`Function`: a graph, or one op of it, as scripts see it."""

from __future__ import annotations

import enum
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar

from cntk._building import cloning, search, tracing
from cntk._building.attributes import CUSTOM, shown_attributes
from cntk._building.operators import Operators
from cntk._building.restoring import restore
from cntk._building.running import Runnable, variable_of, variables_of
from cntk._building.signatures import Signature, declared_type, type_of
from cntk._user import loading
from cntk.variables import Constant, Parameter, Variable, input_variable
from cntk2onnx.api import convert
from cntk2onnx.errors import Error, GraphError, UnsupportedError
from cntk2onnx.execution.request import prepare
from cntk2onnx.formats.load import read_model
from cntk2onnx.formats.v2.schema import RANDOM_OPS
from cntk2onnx.formats.v2.writer import write_model
from cntk2onnx.graph import edit, model
from cntk2onnx.graph.edit import CloneMethod
from cntk2onnx.graph.handle import variable_behind
from cntk2onnx.lowering.infer import forget_types, infer_types, is_bound, note_edit

Source = str | os.PathLike[str] | bytes | bytearray | memoryview


class ModelFormat(enum.Enum):
    CNTKv2 = 0
    ONNX = 1


class Function(Operators, Runnable):
    """Ops and `load_model` give a composite: the whole graph under an op. `root_function` is that op alone.

    As a decorator it turns a Python function into a graph. Each argument becomes a placeholder or, if it is annotated
    with a type of `cntk.layers.typing`, an input.

    Attributes that it lacks are looked up among the names of its nodes, and then on its output.
    """

    node: model.GraphFunction
    _composite = True
    allows_renaming: ClassVar[bool] = False
    # `cntk._methods` fills these in.
    train: ClassVar[Callable[..., Any]]
    test: ClassVar[Callable[..., Any]]

    def __init__(
        self, f: Callable[..., Any], make_block: bool = False, op_name: str | None = None, name: str | None = None
    ) -> None:
        if isinstance(f, Function):
            self.node = f.node
        else:
            self.node = tracing.trace_block(f, op_name or "", name or "") if make_block else tracing.trace(f)

    @staticmethod
    def with_signature(*args: Any, **kwargs: Any) -> Callable[[Callable[..., Any]], Function]:
        """`@Function` and `@Signature(...)` in one decorator."""
        return lambda body: Function(Signature(*args, **kwargs)(body))

    @staticmethod
    def of(node: model.GraphFunction, composite: bool = True) -> Function:
        """The object for a function of the plain graph."""
        function = object.__new__(Function)
        function.node, function._composite = node, composite
        return function

    @staticmethod
    def load(model: Source, device: object = None, format: ModelFormat = ModelFormat.CNTKv2) -> Function:
        """Reads a model, from a path or from the bytes of a file, in either of CNTK's formats."""
        if ModelFormat(format) != ModelFormat.CNTKv2:
            raise UnsupportedError("an ONNX file cannot be loaded as a graph; run it with cntk2onnx.Session")
        root = read_model(model)
        edit.reserve_uids(root)
        loading.deserialize_user_functions(root)
        return Function.of(root)

    @staticmethod
    def register_udf_deserialize_callback(op_name: str, callback: Callable[..., Any]) -> None:
        loading.register_udf_deserialize_callback(op_name, callback)

    def save(
        self,
        filename: str | os.PathLike[str],
        format: ModelFormat = ModelFormat.CNTKv2,
        use_external_files_to_store_parameters: bool = False,
    ) -> None:
        """Writes a v2 file that CNTK loads, with the current values and random state. A failure changes nothing.

        An ONNX file gets a second file for its weights when it needs one, whatever the last argument says.
        """
        Path(filename).parent.mkdir(parents=True, exist_ok=True)  # As CNTK does; its examples rely on it.
        if ModelFormat(format) == ModelFormat.ONNX:
            convert(self, filename, outputs=self.outputs)
            return
        prepare(self.node)
        infer_types(self.node.outputs)
        write_model(self.node, filename)

    def restore(self, filename: Source) -> None:
        """Takes the parameters, constants and random state from a saved graph of the same structure."""
        restore(self.node, read_model(filename))

    @property
    def name(self) -> str:
        return self.node.name

    @name.setter
    def name(self, name: str) -> None:
        if self.name not in ("", name) and not Function.allows_renaming:
            raise GraphError(f"the function is named {self.name!r}; to change that, cntk_py.allow_renaming_functions()")
        self.node.name = name
        for output in self.node.outputs:
            if output.owner is self.node:
                output.name = name

    def set_name(self, name: str) -> None:
        self.name = name

    @property
    def uid(self) -> str:
        return self.node.uid

    @property
    def op_name(self) -> str:
        return self.node.op if self.node.block is None else self.node.block.op_name

    @property
    def attributes(self) -> dict[str, Any]:
        return shown_attributes(self.node)

    @property
    def custom_attributes(self) -> dict[str, Any]:
        """A dictionary for the script's own use, which is saved with the last op."""
        custom: dict[str, Any] = self.node.attributes.setdefault(CUSTOM, {})
        return custom

    @custom_attributes.setter
    def custom_attributes(self, values: Mapping[str, Any] | None) -> None:
        self.node.attributes[CUSTOM] = {**(values or {})}

    def set_attribute(self, name: str, value: float) -> None:
        """Changes the `dropoutRate` or the `rngSeed` of a random op."""
        if name == "dropoutRate" and self.node.op == "Dropout":
            self.node.attributes[name] = float(value)
        elif name == "rngSeed" and self.node.op in RANDOM_OPS:
            self.node.attributes |= {name: int(value) % 2**64, "rngOffset": 0}
        else:
            raise GraphError(f"cannot set {name} to {value} on {self.op_name}")

    @property
    def is_composite(self) -> bool:
        return self._composite

    @property
    def is_primitive(self) -> bool:
        return not self._composite

    @property
    def root_function(self) -> Function:
        return Function.of(self.node, composite=False)

    @property
    def is_block(self) -> bool:
        return self.node.block is not None

    def _block(self) -> model.Block:
        if self.node.block is None:
            raise GraphError(f"{self.op_name} is not a block")
        search.inside_of(self.node)
        return self.node.block

    @property
    def block_root(self) -> Function:
        return Function.of(self._block().root, composite=False)

    @property
    def block_arguments_mapping(self) -> list[tuple[Variable, Variable]]:
        """Each placeholder of the block, with the outer variable that it stands for."""
        pairs = zip(self._block().placeholders, self.node.inputs, strict=True)
        return [(Variable.of(inner), Variable.of(outer)) for inner, outer in pairs]

    @property
    def outputs(self) -> tuple[Variable, ...]:
        return tuple(map(Variable.of, self.node.outputs))

    @property
    def output(self) -> Variable:
        return Variable.of(variable_of(self))

    @property
    def inputs(self) -> tuple[Variable, ...]:
        """All leaves of a composite, or the operands of a single op."""
        return tuple(map(Variable.of, (search.leaves if self._composite else search.direct_inputs)(self.node)))

    @property
    def arguments(self) -> tuple[Variable, ...]:
        return tuple(x for x in self.inputs if x.node.kind not in edit.STORED)

    @property
    def signature(self) -> tuple[Variable, ...]:
        """What a call takes: the arguments, except those of a `@Function` inside which this one is being used."""
        outer = tracing.open_arguments.get()
        return tuple(Variable.of(x) for x in self._arguments() if x not in outer)

    @property
    def placeholders(self) -> tuple[Variable, ...]:
        return tuple(x for x in self.inputs if x.is_placeholder)

    def _inputs_as_stored(self) -> Iterable[Variable]:
        """CNTK lists stored values with the weight of a product before its operand, unlike `inputs`."""
        return map(Variable.of, search.leaves(self.node, python_order=False)) if self._composite else self.inputs

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return tuple(x for x in self._inputs_as_stored() if isinstance(x, Parameter))

    @property
    def constants(self) -> tuple[Constant, ...]:
        return tuple(x for x in self._inputs_as_stored() if isinstance(x, Constant))

    def find_all_with_name(self, name: str, depth: int = 0) -> list[Any]:
        """The ops and leaves of this name, down to `depth` levels of blocks, or all levels for -1."""
        return [wrap(node) for node in search.nodes(self.node, depth) if node.name == name]

    def find_by_name(self, name: str, depth: int = 0) -> Any:
        """The only op or leaf of this name, or None."""
        found = self.find_all_with_name(name, depth)
        if len(found) > 1:
            raise GraphError(f"{len(found)} nodes are named {name!r}; find_all_with_name returns them all")
        return found[0] if found else None

    def replace_placeholders(self, substitutions: Mapping[Any, Any]) -> Function:
        """Binds placeholders in place, and returns this function. It closes a loop if they lie behind a delay."""
        replacements = _plain_map(substitutions)
        if bound := [x for x in replacements if x.kind == model.Kind.PLACEHOLDER and is_bound(x)]:
            raise GraphError(f"{edit.label(bound[0])} already belongs to a block")
        former = edit.replace_placeholders(self.node, replacements)
        note_edit()
        try:
            infer_types(self.node.outputs)
        except Error:
            edit.set_inputs(former)
            forget_types(self.node, settled=True)
            raise
        self._programs.clear()
        return self

    def replace_placeholder(self, substitution: Any) -> Function:
        """Binds the only placeholder."""
        placeholders = self.placeholders
        if len(placeholders) != 1:
            raise GraphError(f"the function has {len(placeholders)} placeholders, not one")
        return self.replace_placeholders({placeholders[0]: substitution})

    def update_signature(self, *arg_types: Any, **kwarg_types: Any) -> None:
        """Replaces the placeholders with inputs of these shapes or types. None leaves an argument as it is."""
        inputs = {}
        for x, given in self.argument_map(*arg_types, **kwarg_types).items():
            if isinstance(given, Variable):
                inputs[x] = given
            elif given is not None:
                inputs[x] = input_variable(name=x.name, **declared_type(given) or {"shape": given})
        self.replace_placeholders(inputs)

    declare_args = update_signature

    def clone(self, method: CloneMethod | str, substitutions: Mapping[Any, Any] | None = None) -> Function:
        """A copy of the graph in which each key of `substitutions`, a leaf or an inner node, is replaced."""
        return Function.of(cloning.cloned(self.node, CloneMethod(method), _plain_map(substitutions or {})))

    def argument_map(self, *args: Any, **kwargs: Any) -> dict[Variable, Any]:
        """Pairs the signature with what is given for it by position or by name."""
        wanted = self.signature
        by_name = {x.uid: x for x in wanted} | {x.name: x for x in wanted if x.name}
        given = dict(zip(wanted, args, strict=False)) | {by_name[key]: x for key, x in kwargs.items() if key in by_name}
        if not len(given) == len(args) + len(kwargs) == len(wanted):
            names, got = ", ".join(x.name or x.uid for x in wanted), ", ".join([f"{len(args)} by position", *kwargs])
            raise TypeError(f"the function takes one value for each of ({names}), and got {got}")
        return given

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """On variables, a clone that shares the parameters. On data, the value of each output."""
        given = self.argument_map(*args, **kwargs)
        kept = {x: x for x in map(Variable.of, self._arguments()) if x not in given}
        if kept or any(isinstance(x, Operators) for x in given.values()):
            operands = {key: x if isinstance(x, Operators) else Constant(x) for key, x in given.items()}
            return Function.of(cloning.applied(self.node, _plain_map(operands | kept)))
        results = self.forward(given)[1]
        return results.unwrapped() if len(self.outputs) == 1 else tuple(results[x] for x in self.outputs)

    def __rshift__(self, other: Any) -> Any:
        """`f >> g` is g applied to the outputs of f."""
        if isinstance(other, tuple):
            outputs = self.outputs * len(other) if len(self.outputs) == 1 else self.outputs
            return Function.of(edit.combine(variables_of(each(x) for each, x in zip(other, outputs, strict=True))))
        return other(self) if len(self.outputs) == 1 else other(*self.outputs)

    def __lshift__(self, other: Any) -> Any:
        return self(other)

    def __getitem__(self, index: Any) -> Any:
        """One of several outputs, or a slice of the only one."""
        return self.outputs[index] if len(self.node.outputs) > 1 else super().__getitem__(index)

    def __iter__(self) -> Any:
        return iter(self.outputs) if len(self.node.outputs) > 1 else super().__iter__()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "node":
            raise AttributeError(name)
        if hasattr(Variable, name):
            if len(self.node.outputs) == 1:
                return getattr(self.output, name)
            raise AttributeError(f"the function has {len(self.node.outputs)} outputs; ask one of them for its {name}")
        found = search.as_attribute(self.node, self._composite, name)
        if len(found) > 1:
            raise AttributeError(f"{len(found)} nodes are named {name!r}; find_all_with_name returns them all")
        if found:
            return wrap(found[0])
        if len(self.node.outputs) == 1 and hasattr(self.output, name):
            return getattr(self.output, name)
        raise AttributeError(f"the function has no attribute or node named {name!r}")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Function) and self.node is other.node

    def __hash__(self) -> int:
        return hash(self.node)

    def print_node_timing(self) -> None:
        """Prints nothing. The profiler of `cntk.debugging` times each node."""

    def __str__(self) -> str:
        """The signature, in the notation of `cntk.layers.typing`."""
        is_one_op = self.inputs == self.root_function.inputs
        arguments = ", ".join(f"{x.name}: {type_of(x)}" if x.name else str(type_of(x)) for x in self.signature)
        results = ", ".join(str(type_of(x)) for x in self.outputs)
        head = f"{self.name}: " * bool(self.name) + (self.op_name if is_one_op else "Composite")
        return f"{head}({arguments}) -> {results if len(self.outputs) == 1 else f'Tuple[{results}]'}"

    def __repr__(self) -> str:
        arguments, outputs = (", ".join(map(repr, variables)) for variables in (self.arguments, self.outputs))
        return f"{f'Composite({self.op_name})' if self._composite else self.op_name}: {arguments} -> {outputs}"

    as_string = __repr__


load_model = Function.load


def wrap(node: model.GraphFunction | model.GraphVariable) -> Function | Variable:
    return Function.of(node, composite=False) if isinstance(node, model.GraphFunction) else Variable.of(node)


def _plain_map(substitutions: Mapping[Any, Any]) -> dict[model.GraphVariable, model.GraphVariable]:
    if not isinstance(substitutions, Mapping):
        raise TypeError(f"substitutions are a dictionary, not {type(substitutions).__name__}")
    if any(x is None for pair in substitutions.items() for x in pair):
        raise AttributeError("a substitution holds None, which is what find_by_name gives for an unknown name")
    return {variable_behind(old): variable_behind(new) for old, new in substitutions.items()}


def BlockFunction(op_name: str, name: str) -> Callable[[Callable[..., Any]], Function]:
    """Like `Function` as a decorator, with the graph wrapped in a block."""
    return lambda body: Function(body, True, op_name, name)
