"""Layers that work along a sequence: delays, recurrences, folds and unfolds."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cntk import ops
from cntk._building import tracing
from cntk._building.function import BlockFunction, Function
from cntk._building.signatures import required_arguments
from cntk.axis import AxisLike
from cntk.default_options import default_options
from cntk.layers._options import NO, ZERO, layer, named
from cntk.layers.blocks import ForwardDeclaration, _get_initial_state_or_default
from cntk.ops import sequence
from cntk.variables import Variable
from cntk2onnx.errors import GraphError

__all__ = ["Delay", "Fold", "PastValueWindow", "Recurrence", "RecurrenceFrom", "UnfoldFrom"]

_STATE_NAMES = "hcabdefgij"
"""What CNTK calls the initial states among the arguments of a `RecurrenceFrom`."""


@layer
def Delay(T: int = 1, initial_state: Any = ZERO, name: str = "") -> Function:
    """The frame T steps earlier, or later if T is negative, and `initial_state` where there is none."""
    initial = _get_initial_state_or_default(initial_state)
    return BlockFunction("Delay", name)(lambda x: sequence.delay(x, initial, T))


@layer
def PastValueWindow(window_size: int, axis: AxisLike, go_backwards: bool = NO, name: str = "") -> Function:
    """Two outputs for each sequence: its last frames along a static axis, latest first, and 1 where a frame exists.

    With `go_backwards` they are its first frames, earliest first.
    """
    edge, direction = (sequence.first, -1) if go_backwards else (sequence.last, 1)

    def stacked(x: Any, name: str) -> Function:
        return ops.splice(*(edge(Delay(direction * t)(x)) for t in range(window_size)), axis=axis, name=name)

    def window(x: Variable) -> tuple[Function, Function]:
        return stacked(x, "value"), stacked(sequence.broadcast_as(1, x), "valid")

    return BlockFunction("PastValueWindow", name)(window)


def _traced_step(step_function: Callable[..., Any]) -> Function:
    with default_options(pure=True):
        step = Function(step_function)
    names = [x.name or x.uid for x in step.signature]
    if not isinstance(step_function, Function) and len(names) > len(required_arguments(step_function)):
        raise TypeError(
            f"the step function uses inputs or placeholders that are not its arguments; it depends on {names}. "
            "Splice them onto the sequence, or build the recurrence inside a @Function that takes them."
        )
    if len(step.outputs) != len(names) - 1:
        raise TypeError(
            "a step function takes its states and then one input, and returns the new states; "
            f"this one takes {names} and returns {len(step.outputs)} values"
        )
    return step


_santize_step_function = _traced_step
"""CNTK's name for it, misspelt, which the add-on library cntkx imports."""


def _loop(step: Function, initial_states: Any, x: Any, go_backwards: bool, return_full_state: bool) -> Function:
    states = [ForwardDeclaration(state.name) for state in step.signature[:-1]]
    previous = [sequence.delay(*pair, -1 if go_backwards else 1) for pair in zip(states, initial_states, strict=True)]
    result: Function = step(*previous, x)
    result.replace_placeholders(dict(zip(states, result.outputs, strict=True)))
    return result if return_full_state else ops.combine(result.outputs[0])


@layer
def RecurrenceFrom(
    step_function: Callable[..., Any], go_backwards: bool = NO, return_full_state: bool = False, name: str = ""
) -> Function:
    """Like `Recurrence`, but the initial states are arguments: `(*initial_states, x)`."""
    step = _traced_step(step_function)
    if len(step.outputs) > len(_STATE_NAMES):
        raise GraphError(f"as in CNTK, a recurrence has at most {len(_STATE_NAMES)} states; splice some together")
    names = _STATE_NAMES[: len(step.outputs)]

    def recurrence(*arguments: Variable) -> Function:
        return _loop(step, arguments[:-1], arguments[-1], go_backwards, return_full_state)

    return named(Function.of(tracing.trace(recurrence, dict.fromkeys([*names, "x"]))), name)


@layer
def Recurrence(
    step_function: Callable[..., Any],
    go_backwards: bool = NO,
    initial_state: Any = ZERO,
    return_full_state: bool = False,
    name: str = "",
) -> Function:
    """Runs `step_function(*states, frame)` along a sequence, and gives the first state, or all, at each frame.

    `initial_state` is one value for all states, or a tuple with one for each.
    """
    from_states = RecurrenceFrom(step_function, go_backwards, return_full_state)
    initial, count = _get_initial_state_or_default(initial_state), len(from_states.signature) - 1
    states = initial if isinstance(initial, tuple) else (initial,)
    if len(states) not in (1, count):
        raise TypeError(f"the step function has {count} states, but initial_state has {len(states)} values")
    recurrence = Function(lambda x: from_states(*states * (count // len(states)), x))
    if len(recurrence.signature) > 1:
        raise TypeError("an initial_state that depends on an input needs RecurrenceFrom, which takes it as an argument")
    return named(recurrence, name)


@layer
def Fold(
    folder_function: Callable[..., Any],
    go_backwards: bool = NO,
    initial_state: Any = ZERO,
    return_full_state: bool = False,
    name: str = "",
) -> Function:
    """Like `Recurrence`, but gives only the state after the final step."""
    states = Recurrence(folder_function, go_backwards, initial_state, return_full_state)
    final = sequence.first if go_backwards else sequence.last
    return named(ops.combine([final(state) for state in states.outputs]), name)


def UnfoldFrom(
    generator_function: Callable[..., Any],
    until_predicate: Callable[..., Any] | None = None,
    length_increase: float = 1,
    name: str = "",
) -> Function:
    """Generates a sequence: `(initial_state, dynamic_axes_like)` to the outputs of repeated calls of the generator.

    The generator maps a state to the next one, or to a pair of an output and the next state. The result is
    `length_increase` times as long as `dynamic_axes_like`, and ends with the first frame that meets `until_predicate`.
    """
    generator = Function(generator_function)
    if len(generator.signature) != 1 or len(generator.outputs) > 2:
        raise TypeError("a generator takes one state, and returns the next state or a pair of an output and that state")

    def unfold(initial_state: Variable, dynamic_axes_like: Any) -> Any:
        if length_increase != 1:
            dynamic_axes_like = sequence.where(sequence.broadcast_as(length_increase, dynamic_axes_like))
        state = ForwardDeclaration("unfold_state_fwd")
        results = generator(sequence.past_value(state, initial_state, name="unfold_prev_state")).outputs
        state.resolve_to(ops.reconcile_dynamic_axes(results[-1], dynamic_axes_like))
        output = ops.combine(results[0], name="unfold_output")
        return output if until_predicate is None else _cut_after_first(output, until_predicate(output))

    return named(Function(unfold), name)


def _cut_after_first(frames: Function, is_end: Function) -> Function:
    """The frames up to and including the first that `is_end` marks. Ops and names are those of CNTK's saved models."""

    def is_open(was_open: Variable, ends: Variable) -> Function:
        just_ended = sequence.past_value(ends)
        return (1 - just_ended) * was_open

    kept = Recurrence(is_open, initial_state=1, name="valid_frames")(is_end)
    return sequence.gather(frames, kept, name="valid_output")
