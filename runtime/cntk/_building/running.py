"""The methods of a function that compute values and gradients."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cntk._building import search
from cntk.core import Value
from cntk.variables import Stored, Variable
from cntk2onnx.errors import GraphError
from cntk2onnx.execution.program import Program, Request, Snapshot
from cntk2onnx.graph import model
from cntk2onnx.graph.edit import STORED, label
from cntk2onnx_runtime import PackedValue


def variables_of(items: Any) -> list[model.GraphVariable]:
    """From a variable, a function, which stands for its outputs, or a collection of these."""
    if isinstance(items, Variable):
        return [items.node]
    if isinstance(items, Runnable):
        return list(items.node.outputs)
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
        if isinstance(key, Runnable):
            return self[Variable.of(variable_of(key))]
        raise KeyError(key)

    def unwrapped(self) -> Any:
        return next(iter(self.values())) if len(self) == 1 else self


@dataclass(frozen=True)
class BackPropState:
    """What `forward` keeps for `backward`, which repeats the pass with the same values and random draws."""

    arguments: Mapping[model.GraphVariable, Any]
    outputs: tuple[model.GraphVariable, ...]
    snapshot: Snapshot


class Runnable:
    node: model.GraphFunction
    _final_arguments: list[model.GraphVariable] | None = None

    @functools.cached_property
    def _programs(self) -> dict[Request, Program]:
        return {}

    def _program(self, request: Request) -> Program:
        if (program := self._programs.get(request)) is None:
            program = self._programs[request] = Program(replace(request, scope=tuple(self.node.outputs)))
        return program

    def _arguments(self) -> list[model.GraphVariable]:
        """A graph without placeholders cannot change, so it is searched once and not on every `eval`."""
        if self._final_arguments is not None:
            return self._final_arguments
        arguments = [x for x in search.leaves(self.node) if x.kind not in STORED]
        if all(x.kind == model.Kind.INPUT for x in arguments):
            self._final_arguments = arguments
        return arguments

    def bind(self, arguments: Any) -> dict[model.GraphVariable, Any]:
        """The data for each input, from a dictionary by variable or name, or from the data of the only input."""
        if isinstance(arguments, tuple) and len(arguments) == 2 and isinstance(arguments[0], Mapping):
            arguments = Value(*arguments).batch
        if not isinstance(arguments, Mapping):
            wanted = self._arguments()
            if arguments is not None and len(wanted) != 1 and (wanted or len(arguments)):
                raise GraphError(f"the function has {len(wanted)} arguments, so their data must be in a dictionary")
            arguments = {} if arguments is None or not wanted else {Variable.of(wanted[0]): arguments}
        return {self._argument(key): _data(value) for key, value in arguments.items()}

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
        return self.forward(arguments, outputs, None, device, as_numpy)[1].unwrapped()

    def forward(
        self,
        arguments: Any,
        outputs: Any = None,
        keep_for_backward: Any = None,
        device: object = None,
        as_numpy: bool = True,
    ) -> tuple[BackPropState | None, Results]:
        """A state for `backward`, and the outputs' values. With `keep_for_backward` it runs in training mode."""
        wanted = variables_of(self if outputs is None else outputs)
        kept = variables_of(keep_for_backward) if keep_for_backward else []
        computed, data = tuple(dict.fromkeys(wanted + kept)), self.bind(arguments)
        snapshot, values = self._program(Request(computed, training=bool(kept))).run(data)
        results = results_of(computed[: len(set(wanted))], values, as_numpy)
        return BackPropState(data, computed, snapshot) if kept else None, results

    def backward(
        self, state: BackPropState | None, root_gradients: Mapping[Any, Any], variables: Any, as_numpy: bool = True
    ) -> Results:
        """The gradients of inputs or parameters, given those of outputs that `forward` kept."""
        if state is None:
            raise GraphError("the forward pass kept nothing; name the outputs in its keep_for_backward")
        wrt, terms = tuple(dict.fromkeys(variables_of(variables))), []
        for key, gradient in root_gradients.items():
            root = variable_of(key)
            if root not in state.outputs:
                raise GraphError(f"{label(root)} was not in the keep_for_backward of the forward pass")
            program = self._program(Request(state.outputs, True, wrt, root))
            terms.append(program.run(state.arguments, _data(gradient), state.snapshot)[1][len(state.outputs) :])
        return results_of(wrt, [functools.reduce(_add, parts) for parts in zip(*terms, strict=True)], as_numpy)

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
        sources = [x for x in self._arguments() if x.needs_gradient] if wrt is None else variables_of(wrt)
        if not sources:
            raise GraphError("no argument has needs_gradient=True, so name the variables in wrt")
        root = variable_of(self if grad_root is None else grad_root)
        shown = tuple(dict.fromkeys(variables_of(outputs or ())))
        request = Request(tuple(dict.fromkeys((*shown, root))), True, tuple(dict.fromkeys(sources)), root, summed=True)
        _, values = self._program(request).run(self.bind(at))
        gradients = results_of(request.wrt, values[len(request.outputs) :], as_numpy).unwrapped()
        return (gradients, results_of(shown, values, as_numpy).unwrapped()) if shown else gradients


def _data(value: Any) -> Any:
    if isinstance(value, tuple) and len(value) == 2 and _is_sequence_starts(value[1]):
        value = Value(*value)
    if isinstance(value, Stored):
        return value.value
    return value.batch if isinstance(value, Value) else value


def _is_sequence_starts(flags: Any) -> bool:
    return isinstance(flags, list | tuple) and all(isinstance(flag, bool) for flag in flags)


def _add(a: Any, b: Any) -> Any:
    return PackedValue.from_padded(a.data + b.data, a.lengths) if isinstance(a, PackedValue) else a + b


def results_of(variables: Sequence[model.GraphVariable], values: Sequence[Any], as_numpy: bool) -> Results:
    results = Results()
    for x, value in zip(variables, values, strict=False):
        results[Variable.of(x)] = Value(value) if not as_numpy else list(value) if type(value) is PackedValue else value
    return results
