"""The methods of a function that compute values and gradients."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from cntk._building import search
from cntk._building.feeding import minibatch_of, plain_data, split_flags
from cntk._building.operators import Operators
from cntk._building.sequence_list import as_list
from cntk.core import Value
from cntk.device import DeviceDescriptor, session_device
from cntk.variables import Variable
from cntk2onnx.errors import GraphError
from cntk2onnx.execution.program import ForwardPass, Minibatch, Programs
from cntk2onnx.execution.request import Request
from cntk2onnx.graph import model
from cntk2onnx.graph.edit import STORED, label
from cntk2onnx.graph.handle import Handle, variables_behind
from cntk2onnx_runtime import PackedValue


def variables_of(items: Any) -> list[model.GraphVariable]:
    """From a variable, a function, which stands for its outputs, or a collection of these."""
    if isinstance(items, Variable):
        return [items.node]
    if isinstance(items, Operators):
        return variables_behind(cast(Handle, items))
    if isinstance(items, Iterable) and not isinstance(items, str):
        return [x for item in items for x in variables_of(item)]
    raise TypeError(f"expected a variable or a function, not {items!r:.80}")


def variable_of(item: Any) -> model.GraphVariable:
    found = variables_of(item)
    if len(found) != 1:
        raise GraphError(f"one variable is needed here, but there are {len(found)}; pick one of `outputs`")
    return found[0]


class Results(dict[Variable, Any]):
    """Values by variable. A function finds the value of its output."""

    def __missing__(self, key: object) -> Any:
        if isinstance(key, Operators) and not isinstance(key, Variable):
            return self[Variable.of(variable_of(key))]
        raise KeyError(key)

    def unwrapped(self) -> Any:
        return next(iter(self.values())) if len(self) == 1 else self


@dataclass(frozen=True)
class BackPropState:
    """What `forward` keeps for `backward`."""

    forward_pass: ForwardPass

    def device(self) -> DeviceDescriptor:
        return DeviceDescriptor(self.forward_pass.runner.device)


class Runnable:
    node: model.GraphFunction
    _final_arguments: list[model.GraphVariable] | None = None

    @functools.cached_property
    def _programs(self) -> Programs:
        return Programs(self.node)

    def _arguments(self) -> list[model.GraphVariable]:
        """A graph without placeholders cannot change, so it is searched once and not on every `eval`."""
        if self._final_arguments is not None:
            return self._final_arguments
        arguments = [x for x in search.leaves(self.node) if x.kind not in STORED]
        if all(x.kind == model.Kind.INPUT for x in arguments):
            self._final_arguments = arguments
        return arguments

    def bind(self, arguments: Any) -> Minibatch:
        """From a dictionary by variable or name, or the data of the only input. Start flags may come with either."""
        arguments, flags = split_flags(arguments)
        if not isinstance(arguments, Mapping):
            wanted = self._arguments()
            if arguments is not None and len(wanted) != 1 and (wanted or len(arguments)):
                raise GraphError(f"the function has {len(wanted)} arguments, so their data must be in a dictionary")
            return minibatch_of({} if arguments is None or not wanted else {wanted[0]: arguments}, flags)
        return minibatch_of({self._argument(key): value for key, value in arguments.items()}, flags)

    def _argument(self, key: Any) -> model.GraphVariable:
        if not isinstance(key, str):
            variable = variable_of(key)
            if variable.kind not in (model.Kind.INPUT, model.Kind.PLACEHOLDER):
                raise GraphError(f"{label(variable)} cannot be fed; clone with a substitution to make it an input")
            return variable
        wanted = self._arguments()
        named = [x for x in wanted if x.name == key] or [x for x in wanted if x.uid == key]
        if len(named) != 1:
            known = ", ".join(repr(x.name or x.uid) for x in wanted) or "none"
            raise GraphError(f"{len(named)} arguments are named {key!r}; the arguments are {known}")
        return named[0]

    def eval(self, arguments: Any = None, outputs: Any = None, device: object = None, as_numpy: bool = True) -> Any:
        """The value of the output, or a dictionary if there are several. Sequences come as a list of arrays."""
        wanted = self._distinct(outputs)
        values = self._run(Request(wanted), arguments, device, as_numpy)
        return values[0] if len(wanted) == 1 else results_of(wanted, values)

    def _distinct(self, outputs: Any) -> tuple[model.GraphVariable, ...]:
        if isinstance(outputs, list) and any(isinstance(item, list | tuple) for item in outputs):
            raise TypeError("expected a list of variables or functions, not a list of lists")
        return tuple(dict.fromkeys(self.node.outputs if outputs is None else variables_of(outputs)))

    def _run(self, request: Request, arguments: Any, device: object, as_numpy: bool) -> list[Any]:
        minibatch, place = self.bind(arguments), session_device(device)
        program = self._programs.select(request, minibatch, place)
        return shown(program.run(minibatch, place), as_numpy, program.parts.sparse_outputs)

    def forward(
        self,
        arguments: Any,
        outputs: Any = None,
        keep_for_backward: Any = None,
        device: object = None,
        as_numpy: bool = True,
    ) -> tuple[BackPropState | None, Results]:
        """A state for `backward`, and the outputs' values. With `keep_for_backward` it runs in training mode."""
        wanted = self._distinct(outputs)
        if not keep_for_backward:
            return None, results_of(wanted, self._run(Request(wanted), arguments, device, as_numpy))
        roots, minibatch, place = self._distinct(keep_for_backward), self.bind(arguments), session_device(device)
        program = self._programs.select(Request(tuple(dict.fromkeys(wanted + roots)), training=True), minibatch, place)
        # A GPU repeats the pass in less time than it takes to fetch its values.
        if len(roots) == 1 and place == "cpu" and (wrt := program.parts.differentiable):
            request = program.request
            split = self._programs[replace(request, wrt=wrt, root=request.outputs.index(roots[0]), split=True)]
            program = split if split.converts(place) else program
        forward_pass, values = program.forward(minibatch, place)
        return BackPropState(forward_pass), results_of(wanted, shown(values, as_numpy, program.parts.sparse_outputs))

    def backward(
        self, state: BackPropState | None, root_gradients: Any, variables: Any, as_numpy: bool = True
    ) -> Results:
        """The gradients of inputs or parameters, given those of outputs that `forward` kept, or of the only output."""
        if state is None:
            raise GraphError("the forward pass kept nothing; name the outputs in its keep_for_backward")
        earlier, wrt, terms = state.forward_pass, self._distinct(variables), []
        request = earlier.program.request
        for key, gradient in (
            root_gradients if isinstance(root_gradients, Mapping) else {self: root_gradients}
        ).items():
            output = self._output(key)
            if output not in request.outputs:
                raise GraphError(f"{label(output)} was not in the keep_for_backward of the forward pass")
            root, seed = request.outputs.index(output), plain_data(output, gradient)
            if request.split and root == request.root and set(wrt) <= set(request.wrt):
                terms.append(earlier.gradients(wrt, seed))
            else:
                program = self._programs[replace(request, wrt=wrt, root=root, split=False)]
                terms.append(program.repeat(earlier, seed)[len(request.outputs) :])
        earlier.assign()
        return results_of(wrt, shown([functools.reduce(_add, parts) for parts in zip(*terms, strict=True)], as_numpy))

    def _output(self, key: Any) -> model.GraphVariable:
        if not isinstance(key, str):
            return variable_of(key)
        named = [x for x in self.node.outputs if x.name == key]
        if len(named) != 1:
            raise GraphError(f"{len(named)} outputs are named {key!r}")
        return named[0]

    def grad(
        self,
        at: Any,
        wrt: Any = None,
        outputs: Any = None,
        device: object = None,
        as_numpy: bool = True,
        grad_root: Any = None,
    ) -> Any:
        """The gradient of the sum of the output, by default for the inputs that have `needs_gradient`.

        Several gradients come as a dictionary. With `outputs`, the result is a pair of gradients and values.
        """
        sources = tuple(x for x in self._arguments() if x.needs_gradient) if wrt is None else self._distinct(wrt)
        if not sources:
            raise GraphError("no argument has needs_gradient=True, so name the variables in wrt")
        root, also = variable_of(self if grad_root is None else grad_root), self._distinct(outputs or ())
        computed = tuple(dict.fromkeys((*also, root)))
        values = self._run(Request(computed, True, sources, computed.index(root), summed=True), at, device, as_numpy)
        gradients = results_of(sources, values[len(computed) :]).unwrapped()
        return (gradients, results_of(also, values).unwrapped()) if also else gradients


def _add(a: Any, b: Any) -> Any:
    return PackedValue.from_padded(a.data + b.data, a.lengths) if isinstance(a, PackedValue) else a + b


def shown(values: list[Any], as_numpy: bool = True, sparse: Iterable[int] = ()) -> list[Any]:
    """Results as CNTK gives them: sequences as a list, and at the places `sparse` each matrix in CSR form."""
    if not as_numpy:
        return list(map(Value.holding, values))
    values = [as_list(value) if type(value) is PackedValue else value for value in values]
    for place in sparse:
        value = values[place]
        values[place] = list(map(_compressed, value)) if isinstance(value, list) else _compressed(value)
    return values


def _compressed(array: Any) -> Any:
    from scipy.sparse import csr_matrix

    return csr_matrix(array) if array.ndim == 2 else array


def results_of(variables: Sequence[model.GraphVariable], values: Sequence[Any]) -> Results:
    return Results(zip(map(Variable.of, variables), values, strict=False))
