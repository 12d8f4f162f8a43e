"""Whether the padding of an unpacked sequence shows in the results.

UnpackSequence pads to the longest sequence of the batch, so whatever depends on the padding depends on the other
samples. Attention does not: it masks the padded cells before its softmax, and then sums with their weights of zero.
To see that, we follow the number that the padded cells hold from op to op, until a sum or a maximum removes the axis.
An op that is not understood here is taken to show the padding.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from cntk2onnx import core
from cntk2onnx.core import Node
from cntk2onnx.graph.axis import AxisKind
from cntk2onnx.graph.model import GraphVariable
from cntk2onnx.graph.recurrences import DELAYS
from cntk2onnx.lowering.ops.operand import Operand
from cntk2onnx.lowering.steps import Step, components

if TYPE_CHECKING:
    from cntk2onnx.lowering.walk import Walk

_UNKNOWN = math.nan
_MASKED = -1e9
"""A score this low gets a weight of exactly zero from a softmax, and never is the maximum."""
_NOT_CELL_BY_CELL = {"LogSoftmax", "Hardmax", "Dropout", "RandomDistribution"}


@dataclass(frozen=True)
class _Padded:
    """A value whose only free axis is an unpacked sequence."""

    lengths: Node
    fill: float
    """What every padded cell holds."""


class _Shows(Exception):
    pass


def padding_shows(walk: Walk, outputs: Iterable[GraphVariable]) -> bool:
    if not any(step.op == "UnpackSequence" for step in walk.steps.values()):
        return False
    padded: dict[GraphVariable, _Padded] = {}
    delays = [step for step in walk.steps.values() if step.op in DELAYS]
    cut = set(delays)
    try:
        for (step,) in components(walk.steps.values(), lambda step: [] if step in cut else walk.needs(step)):
            if step not in cut:
                padded |= _follow(walk, step, [padded.get(x) for x in step.inputs])
    except _Shows:
        return True
    return any(x in padded for x in (*outputs, *(x for delay in delays for x in delay.inputs)))


def _follow(walk: Walk, step: Step, inputs: list[_Padded | None]) -> dict[GraphVariable, _Padded]:
    """The outputs of the step that have a padded axis."""
    operands, outputs = [walk.values[x] for x in step.inputs], step.function.outputs
    if step.op in ("ReconcileDynamicAxis", "ToSequenceLike"):
        inputs = inputs[:1]  # The other operand only lends its dynamic axes.
    given = [each for each in inputs if each]
    if step.op == "UnpackSequence" and not given:
        lengths = operands[0].sequences.lengths
        if lengths in walk.context.equal_lengths:
            return {}
        fills = [step.attributes["sequenceUnpackPaddingValue"], 0.0]
        return {x: _Padded(lengths, fill) for x, fill in zip(outputs, fills, strict=False)}
    if not given:
        return {}
    result, op = walk.values[outputs[0]], walk.op(step)
    _require(len({each.lengths for each in given}) == 1)
    _require(all(len(_free_axes(x)) == bool(each) for x, each in zip(operands, inputs, strict=False)))
    fills = [each.fill if each else _number(x) for x, each in zip(operands, inputs, strict=False)]
    if not _free_axes(result):
        _require(_removes_padding(step, operands, inputs))
        return {}
    _require(len(_free_axes(result)) == 1)
    if step.op in _RULES:
        fill = _RULES[step.op](step, operands, fills, result)
    else:
        _require(op.broadcasts and step.op not in _NOT_CELL_BY_CELL)
        fill = _cell_by_cell(step.op, fills, lambda: op.translate(walk.call(step), *map(_scalar, fills)))
    return {outputs[0]: replace(given[0], fill=fill)}


def _require(condition: bool) -> None:
    if not condition:
        raise _Shows


def _free_axes(x: Operand) -> list[int]:
    """Counted from the end, as broadcasting aligns them."""
    return [axis - x.rank for axis, n in enumerate(x.shape) if not isinstance(n, int)]


def _number(x: Operand) -> float:
    array = x.value.array
    return float(array.item()) if array is not None and array.size == 1 else _UNKNOWN


def _scalar(number: float) -> Operand:
    return Operand.static(core.constant(number, core.FLOAT64))


def _cell_by_cell(op: str, fills: Sequence[float], compute: Callable[[], Operand | tuple[Operand, ...]]) -> float:
    if op == "Select" and not math.isnan(fills[0]):
        return fills[1 if fills[0] else 2]
    if op == "ElementTimes" and 0 in fills:
        return 0.0
    if op == "Exp" and fills[0] <= _MASKED:
        return 0.0
    if not any(map(math.isnan, fills)):
        computed = compute()
        return _number(computed) if isinstance(computed, Operand) else _UNKNOWN
    if (op in ("Plus", "Minus") and fills[0] <= _MASKED) or (op == "Plus" and fills[1] <= _MASKED):
        return _MASKED
    return _MASKED if op == "Minus" and fills[1] >= -_MASKED else _UNKNOWN


def _removes_padding(step: Step, operands: list[Operand], inputs: list[_Padded | None]) -> bool:
    """For a step whose result has lost the padded axis."""
    fills = [each.fill for each in inputs if each]
    if step.op == "ReduceElements":
        name = step.attributes["reductionOpName"]
        return fills[0] == 0 if name == "Sum" else name in ("Max", "LogSum") and fills[0] <= _MASKED
    if step.op == "ToSequenceLike" and (padded := inputs[0]):
        return operands[1].sequences.lengths is padded.lengths
    return step.op in ("Times", "TransposeTimes") and len(fills) == 2 and 0 in fills


def _moved(step: Step, operands: list[Operand], fills: list[float], result: Operand) -> float:
    return fills[0]


def _reshaped(step: Step, operands: list[Operand], fills: list[float], result: Operand) -> float:
    """The padded axis must not be merged with its neighbours."""
    sides = [
        (core.size(x.shape[:axis]), core.size(x.shape[axis:][1:]))
        for x in (operands[0], result)
        for axis in _free_axes(x)
    ]
    _require(sides[0] == sides[1])
    return fills[0]


def _along_other_axes(step: Step, operands: list[Operand], fills: list[float], result: Operand) -> float:
    axes = step.attributes.get("axisVec") or [step.attributes["axis"]]
    places = {axis.index - result.rank * (axis.index >= 0) for axis in axes if axis.kind == AxisKind.STATIC}
    _require(places.isdisjoint(_free_axes(result)))
    return fills[0] if all(fill == fills[0] for fill in fills) else _UNKNOWN


def _reduced(step: Step, operands: list[Operand], fills: list[float], result: Operand) -> float:
    return 0.0 if fills[0] == 0 and step.attributes["reductionOpName"] in ("Sum", "Mean", "Max", "Min") else _UNKNOWN


def _product(step: Step, operands: list[Operand], fills: list[float], result: Operand) -> float:
    _require(sum(len(_free_axes(x)) for x in operands) == 1)
    return 0.0 if 0 in fills else _UNKNOWN


def _softmax(step: Step, operands: list[Operand], fills: list[float], result: Operand) -> float:
    _require(fills[0] <= _MASKED)
    return 0.0


_RULES: dict[str, Callable[[Step, list[Operand], list[float], Operand], float]] = {
    "ReconcileDynamicAxis": _moved,
    "TransposeAxes": _moved,
    "Reshape": _reshaped,
    "Squeeze": _reshaped,
    "Slice": _along_other_axes,
    "Splice": _along_other_axes,
    "ReduceElements": _reduced,
    "Times": _product,
    "TransposeTimes": _product,
    "Softmax": _softmax,
}
"""For steps whose result keeps the padded axis: what its padded cells hold."""
