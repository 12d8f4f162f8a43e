"""`UserFunction`: an op that a script defines in Python."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from numpy.typing import DTypeLike

from cntk._building.function import Function
from cntk._building.operators import Operators
from cntk._building.primitives import Tensor, operands
from cntk._building.running import Results
from cntk._user.inlining import inline
from cntk._user.loading import known_classes
from cntk._user.python_call import Declaration, call_python
from cntk._user.raw_values import as_arrays, as_value
from cntk._user.recurrence import translate_stepwise
from cntk.axis import Axis
from cntk.device import cpu
from cntk.variables import ShapeLike, Stored, Variable, as_dtype, placeholder
from cntk2onnx.errors import GraphError, UnsupportedError
from cntk2onnx.formats.v2.schema import output_uid
from cntk2onnx.graph import edit, model
from cntk2onnx.lowering.infer import infer_types
from cntk2onnx.lowering.ops.context import Call
from cntk2onnx.lowering.ops.layout import SequenceLayout
from cntk2onnx.lowering.ops.operand import Level, Operand
from cntk2onnx.lowering.ops.user import CODE, USER_FUNCTION
from cntk2onnx.lowering.translation import type_of


class UserFunction(Operators):
    """Subclass it with `infer_outputs`, `forward` and, for gradients, `backward`. Pass an instance to `user_function`.

    A value is an array, with the batch first unless it is static, or a list of arrays if it has a sequence axis.
    With `as_numpy=False` it is a `Value`.
    """

    _node: model.GraphFunction | None = None

    def __init__(
        self,
        inputs: Iterable[Tensor],
        as_numpy: bool = True,
        attributes: Mapping[str, Any] | None = None,
        name: str = "",
    ) -> None:
        self._inputs = [x.node for x in operands(*inputs)]
        if not self._inputs:
            raise GraphError("a user function needs at least one input")
        self.as_numpy, self.attributes, self.name = as_numpy, dict(attributes or {}), name

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.deserialize is not UserFunction.deserialize:
            known_classes[cls.__module__, cls.__name__] = cls.deserialize

    @property
    def inputs(self) -> tuple[Variable, ...]:
        return tuple(map(Variable.of, self._node.inputs if self._node else self._inputs))

    @property
    def arguments(self) -> tuple[Variable, ...]:
        return tuple(x for x in self.inputs if not isinstance(x, Stored))

    @property
    def node(self) -> model.GraphFunction:
        """Lets an instance be an operand, as in CNTK, without a call of `user_function`."""
        return user_function(self).node

    @property
    def outputs(self) -> tuple[Variable, ...]:
        return user_function(self).outputs

    @property
    def output(self) -> Variable:
        return user_function(self).output

    def __getattr__(self, name: str) -> Any:
        """The type of the output. These are no properties, so that a subclass can have a `shape` of its own."""
        if name not in ("shape", "dtype", "dynamic_axes"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.output, name)

    @property
    def op_name(self) -> str:
        return self._op_name()

    @classmethod
    def _op_name(cls) -> str:
        return f"{cls.__module__}.{cls.__name__}"

    def infer_outputs(self) -> Sequence[Variable]:
        """An `output_variable` for each output."""
        raise NotImplementedError(f"{self.op_name} must define infer_outputs")

    def forward(self, *arguments: Any) -> Any:
        """`(arguments, device, outputs_to_retain)` to a state for `backward`, and the value.

        With several outputs it is `(arguments, outputs, device, outputs_to_retain)`, fills in the dictionary `outputs`
        and returns the state. `arguments` is the value of the only input, or a tuple.
        """
        raise NotImplementedError(f"{self.op_name} must define forward")

    def backward(self, *arguments: Any) -> Any:
        """`(state, root_gradients)` to the gradient of the only input.

        With several inputs it is `(state, root_gradients, variables)`, and fills in the dictionary `variables`.
        `root_gradients` is the gradient of the only output, or a dictionary.
        """
        raise UnsupportedError(f"a gradient must pass through {self.op_name}, which does not define backward")

    def serialize(self) -> dict[str, Any]:
        """The state that `save` stores for `deserialize`."""
        return {}

    @staticmethod
    def deserialize(inputs: list[Variable], name: str, state: dict[str, Any]) -> Any:
        """The function that a file stored. `load_model` calls it if the class has been defined by then."""
        raise NotImplementedError("a user function that is loaded from a file must define deserialize")

    def clone(self, cloned_inputs: Sequence[Variable]) -> UserFunction:
        """The same function of inputs that have other types. By default it is a shallow copy."""
        twin = copy.copy(self)
        twin._node, twin._inputs = None, [x.node for x in cloned_inputs]
        return twin

    def _become(self, node: model.GraphFunction) -> None:
        """Makes this the code of `node`, and gives that all the outputs that this declares."""
        for i, declared in enumerate(_declared(self)):
            if i == len(node.outputs):
                node.outputs.append(model.GraphVariable(model.Kind.OUTPUT, output_uid(node.uid, i), owner=node))
            node.outputs[i].name = declared.name or node.name
        self._node, node.attributes[CODE] = node, _Code(self)


def output_variable(
    shape: ShapeLike, dtype: DTypeLike | None, dynamic_axes: Sequence[Axis], needs_gradient: bool = True, name: str = ""
) -> Variable:
    """Declares an output of a user function."""
    declared = placeholder(shape, dynamic_axes, name)
    declared.node.kind, declared.node.needs_gradient = model.Kind.OUTPUT, needs_gradient
    declared.node.dtype = None if dtype is None else as_dtype(dtype)
    return declared


def user_function(user_func: UserFunction | Function) -> Function:
    """The user function as a part of a graph."""
    if isinstance(user_func, Function):
        return user_func
    if not isinstance(user_func, UserFunction):
        raise TypeError(f"expected an instance of UserFunction, not {user_func!r:.80}")
    if user_func._node is None:
        kind = type(user_func)
        names = {"module": kind.__module__, "class": kind.__name__, "op_name": user_func.op_name}
        node = edit.new_function(USER_FUNCTION, user_func._inputs, names, user_func.name)
        user_func._become(node)
        infer_types(node.outputs)
        return Function.of(node)
    return Function.of(user_func._node)


def _declared(function: UserFunction) -> list[model.GraphVariable]:
    try:
        outputs = function.infer_outputs()
    except AttributeError as error:
        # This runs inside properties, where Python would take it for a missing attribute of the caller.
        raise RuntimeError(f"infer_outputs of {function.op_name} failed: {error}") from error
    if not isinstance(outputs, list | tuple) or not outputs or not all(isinstance(x, Variable) for x in outputs):
        raise GraphError(
            f"infer_outputs of {function.op_name} must return a list of output_variable, not {outputs!r:.80}"
        )
    return [x.node for x in outputs]


class _Code:
    """How a node, and each clone of it, is translated."""

    translate_recurrence = staticmethod(translate_stepwise)

    def __init__(self, function: UserFunction) -> None:
        self._function = function

    def serialize(self) -> dict[str, Any]:
        return self._function.serialize() or {}

    def __call__(self, call: Call, operands: Sequence[Operand]) -> Sequence[Operand]:
        function = self._function
        if not all(_has_type_of(x.node, operand) for x, operand in zip(function.inputs, operands, strict=True)):
            return inline(lambda inputs: user_function(function.clone(inputs)), call, operands)
        if call.context.streaming and any(isinstance(x.layout, SequenceLayout) for x in operands):
            raise GraphError("Python code is given whole sequences, so the model cannot stream")
        return call_python(call, _Convention(function), operands)


def _has_type_of(variable: model.GraphVariable, operand: Operand) -> bool:
    shape, dtype, axes = type_of(operand)
    if variable.shape is None or variable.dtype is None or variable.dynamic_axes is None:
        return False
    sizes = tuple(n if n > 0 else model.FREE for n in variable.shape)
    return (sizes, variable.dtype, len(variable.dynamic_axes)) == (shape, dtype, len(axes))


def _accepts(method: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(method).bind(*range(count))
    except TypeError:
        return False
    return True


class _Convention:
    """CNTK's way to call `forward` and `backward`, which depends on the numbers of inputs and outputs."""

    def __init__(self, function: UserFunction) -> None:
        self._function, self._inputs, self._outputs = function, function.inputs, function.outputs
        self.op_name = function.op_name
        self._takes_outputs = len(self._outputs) > 1 and _accepts(function.forward, 4)
        self.label = f"the user function {function.op_name}" + (f" ({function.name!r})" if function.name else "")
        self.outputs: Sequence[Declaration] = [self._declaration(*pair) for pair in enumerate(_declared(function))]

    def _declaration(self, index: int, x: model.GraphVariable) -> Declaration:
        name, axes = x.name or str(index), x.dynamic_axes
        if x.shape is None or x.dtype is None or axes is None:
            raise GraphError(f"infer_outputs must give the whole shape, type and dynamic axes of the output {name!r}")
        like = next((i for i, given in enumerate(self._inputs) if axes and given.node.dynamic_axes == axes), None)
        return Declaration(
            name, x.shape, x.dtype, Level(len(axes)), axes[-1].name if axes else "", like, x.needs_gradient
        )

    def forward(self, arguments: Sequence[Any], retain: bool) -> tuple[Any, Sequence[Any]]:
        state, results = self._forward(self._handed_over(arguments), retain)
        return state, [as_arrays(x, y.has_sequence_axis()) for x, y in zip(results, self._outputs, strict=True)]

    def _handed_over(self, values: Sequence[Any]) -> Sequence[Any]:
        return values if self._function.as_numpy else [as_value(x) for x in values]

    def _forward(self, arguments: Sequence[Any], retain: bool) -> tuple[Any, Sequence[Any]]:
        given = arguments[0] if len(arguments) == 1 else tuple(arguments)
        retained = set(self._outputs if retain else ())
        if len(self._outputs) > 1:
            values = Results.fromkeys(self._outputs)
            if not self._takes_outputs:
                raise RuntimeError(  # As in CNTK.
                    f"{self.label} has several outputs, so its forward must take "
                    "(arguments, outputs, device, outputs_to_retain) and fill in the dictionary `outputs`"
                )
            return self._function.forward(given, values, cpu(), retained), [values[x] for x in self._outputs]
        returned = self._function.forward(given, cpu(), retained)
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise GraphError(f"forward of {self.label} must return a pair: a state, which may be None, and the value")
        return returned[0], returned[1:]

    def backward(self, state: Any, gradients: Sequence[Any], wanted: Sequence[int]) -> Mapping[int, Any]:
        results = self._backward(state, self._handed_over(gradients), wanted)
        return {i: as_arrays(x, self._inputs[i].has_sequence_axis()) for i, x in results.items()}

    def _backward(self, state: Any, gradients: Sequence[Any], wanted: Sequence[int]) -> Mapping[int, Any]:
        given = Results(zip(self._outputs, gradients, strict=True)).unwrapped()
        if len(self._inputs) == 1:
            return {0: self._function.backward(state, given)}
        # An input that is used twice has one entry, for the whole of its gradient.
        places = {self._inputs[i]: i for i in wanted}
        variables = Results.fromkeys(places)
        self._function.backward(state, given, variables)
        return {i: variables[x] for x, i in places.items()}
