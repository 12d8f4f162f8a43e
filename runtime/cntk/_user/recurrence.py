"""A recurrence with Python code inside. ONNX Runtime cannot call Python from a loop, so the loop itself is in Python.

The ops of the cycle are copied into a graph for one time step, which is evaluated on one frame of each sequence. To the
graph around it, the whole recurrence is one call of Python, with all the values of a step side by side as its result.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cntk._building.function import Function
from cntk._building.primitives import binary, primitive
from cntk._user.inlining import has_state, input_like
from cntk._user.python_call import Declaration, call_python
from cntk.variables import Constant, Variable
from cntk2onnx import core
from cntk2onnx.core.node import Array
from cntk2onnx.errors import GraphError
from cntk2onnx.graph import edit
from cntk2onnx.graph.axis import GraphAxis
from cntk2onnx.graph.model import GraphVariable, Kind
from cntk2onnx.lowering.infer import infer_types
from cntk2onnx.lowering.ops.delay import Delay
from cntk2onnx.lowering.ops.layout import SequenceLayout
from cntk2onnx.lowering.ops.operand import Level, Operand, level_of, same_frames
from cntk2onnx.lowering.steps import Step
from cntk2onnx.lowering.walk import Walk


def translate_stepwise(
    walk: Walk, delays: Sequence[Step], body: Sequence[Step], layout: SequenceLayout, op_name: str
) -> dict[GraphVariable, Operand]:
    """The values of a cycle's steps. Those of its `body` are in the order that they run in."""
    label = f"the recurrence around the user function {op_name}"
    if walk.context.streaming:
        raise GraphError(f"{label} runs in Python, so the model cannot stream")
    if stateful := next((step for step in body if has_state(walk, step)), None):
        raise GraphError(f"{label} runs in Python, so it cannot hold {stateful.op}, which has state")
    delayed, computed = ([x for step in steps for x in step.function.outputs] for steps in (delays, body))
    if any(x.shape is None or min(x.shape, default=1) < 1 for x in delayed + computed):
        raise GraphError(f"{label} runs in Python, so its values cannot have free dimensions")

    copies: dict[GraphVariable, GraphVariable] = {}
    fed: dict[GraphVariable, Operand] = {}
    for x in dict.fromkeys(x for step in body for x in step.inputs if x in walk.values):
        operand = walk.values[x]
        if x.kind == Kind.CONSTANT and operand.value.array is not None:
            copies[x] = Constant(operand.value.array[0], dtype=operand.dtype).node
            continue
        copies[x] = input_like(operand)
        is_sequence = isinstance(operand.layout, SequenceLayout)
        fed[copies[x]] = Operand.of(same_frames(operand, layout), layout) if is_sequence else operand
    for x in delayed:
        copies[x] = input_like(Operand.of(core.full((layout.frames, *_shape(x)), 0, np.dtype(x.dtype)), layout))
    for step in body:
        copy = edit.new_function(
            step.op, [copies[x] for x in step.inputs], step.attributes, step.function.name, len(step.function.outputs)
        )
        infer_types(copy.outputs)
        copies.update(zip(step.function.outputs, copy.outputs, strict=True))

    # A delay's operand may be narrower than its state, so each update is broadcast and is a part of its own.
    updates = [
        binary("Plus", Variable.of(copies[step.inputs[0]]), np.zeros(_shape(x))).output
        for step, x in zip(delays, delayed, strict=True)
    ]
    parts = [*updates, *(Variable.of(copies[x]) for x in computed)]
    bounds = list(itertools.accumulate((math.prod(part.shape) for part in parts), initial=0))
    flat = [primitive("Reshape", part, attributes={"newShape": (math.prod(part.shape),)}) for part in parts]
    joined = primitive("Splice", *flat, attributes={"axis": GraphAxis.static(-1)})
    shifts = [
        Delay(walk.call(step), layout, _shape(x), step.op == "FutureValue")
        for step, x in zip(delays, delayed, strict=True)
    ]
    initials = [
        walk.values[step.inputs[1]].map(lambda value: core.cast(value, np.dtype(joined.dtype))) for step in delays
    ]
    histories = [Operand.of(shift.history(x), layout.per_sequence) for shift, x in zip(shifts, initials, strict=True)]
    carries = [
        _Carry(Variable.of(copies[x]), shift.offset, slice(*bounds[i : i + 2]))
        for i, (x, shift) in enumerate(zip(delayed, shifts, strict=True))
    ]
    code = _Loop(joined, {Variable.of(x): level_of(y.layout) for x, y in fed.items()}, carries, shifts[0].future)
    code.label, code.op_name = label, op_name
    (result,) = call_python(shifts[0].call, code, [*fed.values(), *histories])

    values = [
        result.with_value(core.narrow(result.value, 1, start, stop - start)).reshape(part.shape)
        for part, (start, stop) in zip(parts, itertools.pairwise(bounds), strict=True)
    ]
    for i, (shift, history) in enumerate(zip(shifts, histories, strict=True)):
        values[i] = Operand.of(shift.shift(values[i].value, history.value), layout)
    return dict(zip(delayed + computed, values, strict=True))


def _shape(variable: GraphVariable) -> tuple[int, ...]:
    return variable.shape or ()


class _Carry(NamedTuple):
    variable: Variable
    """The input of the step graph that stands for a delay's output."""
    offset: int
    columns: slice
    """Where its update lies in the step's result."""


class _Loop:
    """Its arguments are the values of `inputs`, and then for each carry what the first `offset` steps see."""

    label: str
    op_name: str

    def __init__(
        self, step: Function, inputs: Mapping[Variable, Level], carries: Sequence[_Carry], reverse: bool
    ) -> None:
        self._step, self._inputs, self._carries, self._reverse = step, list(inputs.items()), carries, reverse
        self._lender = list(inputs.values()).index(Level.FRAME)
        dtype = np.dtype(step.dtype)
        self.outputs: Sequence[Declaration] = [Declaration("", step.shape, dtype, Level.FRAME, "", self._lender, True)]

    def _times(self, lengths: Array) -> Iterator[tuple[int, Array, Array]]:
        """Each step's number, the sequences that have not ended, and their frames' rows when all are end to end."""
        ends = lengths.cumsum()
        for time in range(lengths.max()):
            running = np.flatnonzero(lengths > time)
            yield time, running, ends[running] - (1 + time if self._reverse else lengths[running] - time)

    def _earlier(self, rows: Array, carry: _Carry) -> tuple[Array, slice]:
        return rows + (carry.offset if self._reverse else -carry.offset), carry.columns

    def forward(self, arguments: Sequence[Any], retain: bool) -> tuple[Any, Sequence[Any]]:
        lengths = np.array([len(sequence) for sequence in arguments[self._lender]])
        values = [np.concatenate(x) if isinstance(x, list) else x for x in arguments]
        result, states = np.empty((lengths.sum(), *self._step.shape), self._step.dtype), []
        for time, running, rows in self._times(lengths):
            feeds = {x: values[i][_index(level, running, rows)] for i, (x, level) in enumerate(self._inputs)}
            for carry, history in zip(self._carries, values[len(self._inputs) :], strict=True):
                seen = history[running, time] if time < carry.offset else result[self._earlier(rows, carry)]
                feeds[carry.variable] = seen.reshape(len(rows), 1, *carry.variable.shape)
            state, outputs = self._step.forward(feeds, keep_for_backward=self._step.outputs if retain else None)
            result[rows] = np.concatenate(outputs.unwrapped())
            states.append(state)
        return (arguments, states), [np.split(result, lengths.cumsum()[:-1])]

    def backward(self, state: Any, gradients: Sequence[Any], wanted: Sequence[int]) -> Mapping[int, Any]:
        arguments, states = state
        if states[0] is None:  # The forward pass was not one of training, so it kept nothing.
            states = self.forward(arguments, retain=True)[0][1]
        lengths = np.array([len(sequence) for sequence in arguments[self._lender]])
        totals = [np.zeros_like(np.concatenate(x) if isinstance(x, list) else x) for x in arguments]
        inputs = {i: self._inputs[i] for i in wanted if i < len(self._inputs)}
        variables = [*(x for x, _ in inputs.values()), *(carry.variable for carry in self._carries)]
        pending = np.concatenate(gradients[0])
        for time, running, rows in reversed(list(self._times(lengths))):
            found = self._step.backward(states[time], pending[rows, None], variables)
            for i, (x, level) in inputs.items():
                totals[i][_index(level, running, rows)] += np.asarray(found[x])
            for carry, history in zip(self._carries, totals[len(self._inputs) :], strict=True):
                gradient = np.concatenate(found[carry.variable])
                if time < carry.offset:
                    history[running, time] = gradient
                else:
                    pending[self._earlier(rows, carry)] += gradient.reshape(len(rows), -1)
        return {
            i: np.split(totals[i], lengths.cumsum()[:-1]) if isinstance(arguments[i], list) else totals[i]
            for i in wanted
        }


def _index(level: Level, running: Array, rows: Array) -> Any:
    """Picks a step's part of a value. Frames become sequences of length 1, which is how CNTK passes them too."""
    return {Level.STATIC: ..., Level.SAMPLE: running, Level.FRAME: rows[:, None]}[level]
