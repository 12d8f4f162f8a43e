"""Calls of an ONNX function that a user wrote, usually in onnxscript."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
from onnx import helper

from cntk2onnx.core.emit import Emitted, Emitter, tensor_type
from cntk2onnx.core.functions import expand
from cntk2onnx.core.node import Dim, DType, Node, as_nodes
from cntk2onnx.core.primitives.foreign import Backward, Foreign, ForeignResult
from cntk2onnx.core.subgraphs import graphs_in
from cntk2onnx.core.target import FUNCTION_OPSET
from cntk2onnx.errors import Error, GraphError


class Script:
    """An onnxscript function or an onnx.FunctionProto, with the functions that it calls."""

    def __init__(self, function: Any) -> None:
        if isinstance(function, onnx.FunctionProto):
            self.functions = [_for_our_opset(function)]
        else:
            called = function.function_ir.get_called_functions().values()
            self.functions = [_for_our_opset(f.to_function_proto()) for f in (function, *called)]
        self.main = self.functions[0]
        defined = {(f.domain, f.name) for f in self.functions}
        for node in (node for f in self.functions for node in _nodes(f)):
            if node.domain and (node.domain, node.op_type) not in defined:
                raise Error(f"{self.main.name} calls {node.domain}.{node.op_type}, which is not standard ONNX")

    def attributes(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """The entries of a user function's state that the function has attributes for, in the types that it reads."""
        if missing := [name for name in self.main.attribute if name not in state]:
            raise GraphError(f"{self.main.name} needs the attribute {missing[0]!r}, and the state has {list(state)}")
        kinds = {a.ref_attr_name: a.type for node in _nodes(self.main) for a in node.attribute if a.ref_attr_name}
        return {
            name: float(state[name]) if kind == onnx.AttributeProto.FLOAT else state[name]
            for name, kind in kinds.items()
            if name in state
        }

    def shapes(self, inputs: Sequence[Node], state: Mapping[str, Any]) -> list[list[int | None] | None]:
        """What ONNX's shape inference finds for each output."""
        graph = onnx.GraphProto(
            node=[helper.make_node(self.main.name, self.main.input, self.main.output, domain=self.main.domain)],
            input=[
                helper.make_value_info(name, tensor_type(x.dtype, x.shape))
                for name, x in zip(self.main.input, inputs, strict=True)
            ],
            output=[onnx.ValueInfoProto(name=name) for name in self.main.output],
        )
        graph.node[0].attribute.extend(helper.make_attribute(*item) for item in self.attributes(state).items())
        opsets = [helper.make_opsetid("", FUNCTION_OPSET), *(helper.make_opsetid(f.domain, 1) for f in self.functions)]
        model = helper.make_model(graph, functions=self.functions, opset_imports=opsets)
        try:
            outputs = onnx.shape_inference.infer_shapes(model, True, True, True).graph.output
        except onnx.shape_inference.InferenceError as error:
            raise GraphError(f"{self.main.name} does not fit its inputs: {error}") from error
        types = [output.type.tensor_type for output in outputs]
        return [[dim.dim_value or None for dim in t.shape.dim] if t.HasField("shape") else None for t in types]

    def call(self, inputs: Sequence[Node], state: Mapping[str, Any], backward: Backward) -> Node:
        if len(inputs) != len(self.main.input):
            raise GraphError(f"{self.main.name} takes {len(self.main.input)} inputs, and is given {len(inputs)}")
        return _ScriptCall(len(self.main.output), backward, self, self.attributes(state))(*inputs)


def checked_result(call: Node, index: int, dtype: DType, shape: Sequence[Dim]) -> Node:
    """A result of a script. A run fails if it does not have as many values as `shape`."""
    assert isinstance(call.primitive, _ScriptCall)
    if index >= call.primitive.results:
        raise GraphError(f"{call.primitive.script.main.name} has only {call.primitive.results} outputs")
    return _CheckedResult(index, dtype)(call, *as_nodes(shape))


def _nodes(function: onnx.FunctionProto) -> Iterable[onnx.NodeProto]:
    return (node for graph in graphs_in(onnx.GraphProto(node=function.node)) for node in graph.node)


def _for_our_opset(given: onnx.FunctionProto) -> onnx.FunctionProto:
    """A copy that declares the versions of the model. Any opset will do in which its ops mean the same."""
    function = onnx.FunctionProto.FromString(given.SerializeToString())
    function.ClearField("value_info")  # Our IR version has no such field.
    version = next((opset.version for opset in function.opset_import if not opset.domain), FUNCTION_OPSET)
    for op_type in {node.op_type for node in _nodes(function) if not node.domain}:
        theirs, ours = (
            onnx.defs.has(op_type, v) and onnx.defs.get_schema(op_type, v).since_version
            for v in (version, FUNCTION_OPSET)
        )
        if theirs != ours or not ours:
            raise Error(f"{function.name} uses {op_type} of opset {version}; write it with opset {FUNCTION_OPSET}")
    for opset in function.opset_import:
        opset.version = 1 if opset.domain else FUNCTION_OPSET
    return function


@dataclass(frozen=True, eq=False)
class _ScriptCall(Foreign):
    script: Script
    attributes: Mapping[str, Any]

    def emit(self, op: Emitter, y: Node, *inputs: Node) -> Emitted:
        if op.target.any_runtime:
            main = self.script.main
            return expand(op, self.script.functions, (main.domain, main.name), inputs, self.attributes)
        for function in self.script.functions:
            known = [f for f in op.shared.functions if (f.domain, f.name) == (function.domain, function.name)]
            if not known:
                op.shared.functions.append(function)
            elif known != [function]:
                raise GraphError(f"two different ONNX functions are named {function.domain}.{function.name}")
        names = op.node(self.script.main.name, inputs, self.results, self.script.main.domain)
        op.graph.instructions[-1].attributes.update(self.attributes)  # They may be named like arguments of `node`.
        return names


@dataclass(frozen=True)
class _CheckedResult(ForeignResult):
    def emit(self, op: Emitter, y: Node, call: Node, *dims: Node) -> Emitted:
        message = "the ONNX equivalent of a user function returned another shape than it should"
        return op.Reshape(op.results(call)[self.index], op.vector(y.shape), allowzero=1, name=message)
