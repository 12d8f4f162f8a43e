"""Cycles of steps to core loops."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from cntk2onnx import core
from cntk2onnx.core import DType, Shape
from cntk2onnx.errors import Error, GraphError
from cntk2onnx.graph.model import GraphVariable
from cntk2onnx.graph.recurrences import DELAYS, solve_shapes
from cntk2onnx.lowering.ops import user
from cntk2onnx.lowering.ops.delay import CarriedDelay, Delay
from cntk2onnx.lowering.ops.layout import SequenceLayout
from cntk2onnx.lowering.ops.operand import Operand, align
from cntk2onnx.lowering.steps import Step, components

if TYPE_CHECKING:
    from cntk2onnx.lowering.walk import Walk


def translate_cycle(walk: Walk, steps: list[Step]) -> None:
    """A step that takes only its dynamic axes from the cycle is first cut out of it, since it needs no value there."""
    members = set(steps)
    for step in steps:
        if step.op == "ReconcileDynamicAxis" and len(step.inputs) == 2:
            step.inputs[1] = _on_same_axis(walk, step.inputs[1], members) or step.inputs[1]
    for part in components(steps, _within(walk, members)):
        if len(part) > 1 or part[0] in walk.needs(part[0]):
            _Recurrence(walk, part).translate()
        else:
            walk.values.update(walk.apply(part[0], walk.values))


def _within(walk: Walk, members: set[Step]) -> Callable[[Step], list[Step]]:
    return lambda step: [other for other in walk.needs(step) if other in members]


def _on_same_axis(walk: Walk, variable: GraphVariable, members: set[Step]) -> GraphVariable | None:
    """A variable from outside the cycle that lies on the same sequence axis as `variable`."""
    pending, seen = [variable], {variable}
    for candidate in pending:
        step = walk.steps.producer(candidate)
        if step is None or step not in members:
            if candidate is variable or isinstance(walk.values[candidate].layout, SequenceLayout):
                return candidate
            continue
        sources = step.inputs
        if step.op == "ReconcileDynamicAxis":
            sources = sources[1:]
        elif step.op in DELAYS:
            sources = sources[:1]
        pending += [x for x in sources if x not in seen]
        seen.update(sources)
    return None


class _Recurrence:
    def __init__(self, walk: Walk, steps: list[Step]) -> None:
        self.walk, members = walk, set(steps)
        self.delays = [step for step in steps if step.op in DELAYS and len(step.inputs) == 2]
        inside = members.difference(self.delays)
        # The search listed the cycle backwards. In the order that values flow, its shapes settle in fewer rounds.
        others, needs = [step for step in reversed(steps) if step in inside], _within(walk, inside)
        self.body = []
        for part in components(others, needs):
            if len(part) > 1 or part[0] in needs(part[0]):
                self._refuse(part[0], "it is part of a cycle that has no PastValue or FutureValue")
            if walk.op(part[0]).along_sequence:
                self._refuse(part[0], "it needs whole sequences, so it cannot be part of a recurrence")
            self.body.append(part[0])
        for step in self.delays:
            if step.op != self.delays[0].op:
                self._refuse(step, "one recurrence cannot look both back and ahead")
            if walk.steps.producer(step.inputs[1]) in members:
                self._refuse(step, "its initial state depends on its own recurrence")
        lender = _on_same_axis(walk, self.delays[0].inputs[0], members)
        if lender is None:
            self._refuse(self.delays[0], "nothing gives its recurrence a sequence axis")
        assert lender is not None
        self.frames = walk.values[lender]
        self.dtypes = self._dtypes(steps)

    def _dtypes(self, steps: list[Step]) -> dict[Step, DType]:
        """The type of each step's result. A Cast within the cycle decides it for the steps that follow."""
        walk, needs = self.walk, _within(self.walk, set(steps))
        dtypes = {}
        for step in steps:
            if step.op == "Cast":
                with walk.blame(step):
                    dtypes[step] = walk.call(step)["newDataType"]
        readers: dict[Step, list[Step]] = {step: [] for step in steps}
        for step in steps:
            for source in needs(step):
                readers[source].append(step)
        pending = list(dtypes)
        for step in pending:
            fresh = {reader: dtypes[step] for reader in readers[step] if reader not in dtypes}
            dtypes |= fresh
            pending += fresh
        return dtypes or dict.fromkeys(steps, self.frames.dtype)

    def _refuse(self, step: Step, reason: str) -> None:
        raise GraphError(f"{self.walk.index.describe(step.function)}: {reason}")

    def translate(self) -> None:
        walk, layout = self.walk, self.frames.sequences
        for step in self.body:
            if step.op == user.USER_FUNCTION and (code := user.python_code(step.attributes)):
                op_name = step.attributes["op_name"]
                walk.values.update(code.translate_recurrence(walk, self.delays, self.body, layout, op_name))
                return
        shapes = self._shapes()
        carried: dict[tuple[object, ...], tuple[Step, CarriedDelay]] = {}
        values = ChainMap[GraphVariable, Operand]({}, walk.values)
        for step in self.delays:
            with walk.blame(step):
                # Layers often delay one value in several places, and those delays can share one carry.
                key = step.inputs[0], self._initial(step).value, walk.call(step)["offset"]
                if key not in carried:
                    carried[key] = step, self._open(step, shapes[step])
                values[step.function.outputs[0]] = carried[key][1].output
        for step in self.body:
            values.update(walk.apply(step, values))

        delays, updates = [delay for _, delay in carried.values()], []
        for step, delay in carried.values():
            with walk.blame(step):
                update = align(delay.output, values[step.inputs[0]].with_rank(len(shapes[step])))[1]
                frames = core.cast(update.value, delay.carry.dtype)
                if not _same(core.broadcast_shapes(update.shape, shapes[step]), shapes[step]):
                    raise GraphError(
                        f"its state grows from {core.describe(shapes[step])} to {core.describe(update.shape)}"
                    )
                updates.append(delay.update(frames))
        with walk.blame(self.delays[0]), core.originating(walk.origins.label(self.delays[0].function)):
            reverse = self.delays[0].op == "FutureValue"
            carries, initials = [d.carry for d in delays], [d.initial for d in delays]
            loop = core.Loop.close(layout.lengths, carries, initials, updates, reverse=reverse)
        for i, delay in enumerate(delays):
            delay.suspend(loop.final(i))
        inside = values.maps[0]
        bound = loop.values([operand.value for operand in inside.values()])
        walk.values.update(
            (x, operand.with_value(value)) for (x, operand), value in zip(inside.items(), bound, strict=True)
        )

    def _initial(self, step: Step) -> Operand:
        initial = self.walk.values[step.inputs[1]]
        value = core.cast(initial.value, self.dtypes[step])
        return initial.with_value(value if value.array is None else core.constant(value.array, value.dtype))

    def _open(self, step: Step, shape: Shape) -> CarriedDelay:
        delay = Delay(self.walk.call(step), self.frames.sequences, shape, step.op == "FutureValue")
        return CarriedDelay.open(delay, self._initial(step))

    def _shapes(self) -> dict[Step, Shape]:
        def try_body(shapes: Mapping[Step, Shape]) -> dict[Step, Shape]:
            values, found = self._probe(shapes), {}
            for step in self.delays:
                if step.inputs[0] in values:
                    with suppress(Error):
                        found[step] = self._state_shape(step, values)
            return found

        def from_initial_states(shapes: Mapping[Step, Shape]) -> dict[Step, Shape]:
            return {step: self._initial(step).shape for step in self.delays if step not in shapes}

        # A state that keeps growing is reported when the loop is closed, where both of its shapes are at hand.
        return solve_shapes(self.delays, {}, try_body, from_initial_states, _same)[0]

    def _state_shape(self, delay: Step, values: Mapping[GraphVariable, Operand]) -> Shape:
        return core.broadcast_shapes(values[delay.inputs[0]].shape, self._initial(delay).shape)

    def _probe(self, shapes: Mapping[Step, Shape]) -> Mapping[GraphVariable, Operand]:
        """Runs the body on the states whose shapes are known so far. What fails for want of the others is left out."""
        layout, walk = self.frames.sequences, self.walk
        values = ChainMap[GraphVariable, Operand]({}, walk.values)
        readers: dict[GraphVariable, list[Step]] = {}
        for step in self.delays:
            readers.setdefault(step.inputs[0], []).append(step)

        def assume(delay: Step, shape: Shape) -> None:
            carry = core.carry(self.dtypes[delay], (layout.frames, *shape))
            values[delay.function.outputs[0]] = Operand.of(carry, layout)

        for step, shape in shapes.items():
            assume(step, shape)
        for step in self.body:
            values.update(self._attempt(step, values))
            # Give each delay its shape as soon as its operand has one. Otherwise a chain of n delays takes n rounds.
            fresh = [x for x in step.function.outputs if x in values]
            for delay in (delay for x in fresh for delay in readers.pop(x, ())):
                with suppress(Error):
                    assume(delay, self._state_shape(delay, values))
                    fresh.append(delay.function.outputs[0])
        return values

    def _attempt(self, step: Step, values: Mapping[GraphVariable, Operand]) -> dict[GraphVariable, Operand]:
        """The step's outputs, or else a guess at the shape of the first, or nothing."""
        walk = self.walk
        if all(x in values for x in step.inputs):
            with suppress(Error):
                return walk.apply(step, values)
        with suppress(Error), walk.blame(step):
            if (guess := walk.op(step).suggest(walk.call(step), [values.get(x) for x in step.inputs])) is not None:
                return {step.function.outputs[0]: guess}
        return {}


def _same(a: Shape, b: Shape) -> bool:
    return core.describe(a) == core.describe(b)
