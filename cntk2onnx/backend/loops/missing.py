"""Gives back the NaN that cell kernels swallow.

ONNX Runtime's LSTM and GRU clip their gates in a way that turns NaN into a number, and so does its RNN with ReLU. By
the equations, a NaN at a gate reaches the hidden state, and through the recurrent matrix every later frame. So the
results of such a kernel have *marks* added to them: 0 where all is well, and NaN from the first spoilt frame on.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cntk2onnx.backend.loops.kernels import CellStepper, Kernel
from cntk2onnx.backend.loops.steppers import by_row
from cntk2onnx.core.emit import Emitted, Emitter
from cntk2onnx.core.node import FLOAT32, Node, Primitive, Type, constant, size
from cntk2onnx.core.primitives.math import less, tanh, total
from cntk2onnx.core.primitives.move import Broadcast, Reshape, concat, move_axis, reshape, unsqueeze
from cntk2onnx.core.primitives.reduce import cumulative_sum, matmul, reduce_sum
from cntk2onnx.core.primitives.sequences import longest, pack, unpack
from cntk2onnx.core.primitives.trigonometry import atan
from cntk2onnx.core.target import Target

_CUMSUM_OPSET = 11


@dataclass(frozen=True)
class _Magnitude(Primitive):
    """The sum of the absolute values along the last axis. It is NaN only if one of them is."""

    def infer(self, x: Node) -> Type:
        return x.dtype, (*x.shape[:-1], 1)

    def emit(self, op: Emitter, y: Node, x: Node) -> Emitted:
        return x if x.shape[-1] == 1 else op.ReduceL1(x, op.vector([x.rank - 1]))


@dataclass(frozen=True)
class _SumOfSquares(Primitive):
    """It keeps its axes, since CUDA cannot drop one that is empty."""

    def infer(self, x: Node) -> Type:
        return FLOAT32, (1,) * x.rank

    def emit(self, op: Emitter, y: Node, x: Node) -> Emitted:
        return op.ReduceSumSquare(x)


@dataclass(frozen=True)
class _Probed(Primitive):
    """A product that is no layer of the model. As a Gemm, it is not taken for one to quantize."""

    def infer(self, x: Node, probes: Node) -> Type:
        return matmul.infer(x, probes)

    def emit(self, op: Emitter, y: Node, x: Node, probes: Node) -> Emitted:
        return op.Gemm(x, probes) if x.rank == 2 else matmul(x, probes)


def swallows_nan(cell: CellStepper) -> bool:
    return cell.kernel.op_type != "RNN" or cell.kernel.activations == ("Relu",)


def _doubtful(states: Sequence[Node]) -> list[Node]:
    """Those that are not known to be finite."""

    def is_finite(x: Node) -> bool:
        while isinstance(x.primitive, Broadcast | Reshape):
            x = x.inputs[0]
        return x.array is not None and bool(np.isfinite(x.array).all())

    return [x for x in dict.fromkeys(states) if not is_finite(x)]


def all_finite(cells: Sequence[CellStepper]) -> Node:
    """Whether the cells need no marks. Every call asks this, so it is one pass over each input."""
    inputs = _doubtful([x for cell in cells for x in (*cell.scanned, *cell.loop.initials)])
    return less(total([_SumOfSquares()(x) for x in inputs]), np.inf) if inputs else constant(True)


def one_if_usable(cells: Sequence[CellStepper]) -> Node | None:
    """1 only if `all_finite` holds and there are frames, or else NaN. That says both in very few nodes.

    Frames of nothing but zeros also give NaN. The result is None if the cells read nothing but constants.
    """
    frames = [_SumOfSquares()(x) for x in _doubtful([cell.scanned[0] for cell in cells])]
    if not frames:
        return None
    states = [_SumOfSquares()(x) for x in _doubtful([x for cell in cells for x in cell.loop.initials])]
    squares = total(frames)
    return squares / total([squares, *(x - x for x in states)])


def _row_marks(x: Node, target: Target) -> Node:
    """One mark for each vector along the last axis. An infinity alone is no NaN: it only saturates a gate."""
    # Several runtimes swallow NaN in Tanh as well, and CUDA has no Atan.
    bounded = (atan if target.any_runtime else tanh)(_Magnitude()(x))
    return bounded - bounded


def frame_marks(cell: CellStepper, x: Node, target: Target) -> Node:
    """A mark for each frame of the cell's input, whatever came before it.

    Infinities in several columns make NaN where their weights differ in sign, which a few units are enough to show.
    """
    return _row_marks(x if x.shape[-1] == 1 else _Probed()(x, cell.probes), target)


def state_marks(states: Sequence[Sequence[Node]], target: Target) -> list[Node]:
    """The marks of each direction's initial states as [directions, rows, 1], or none if they are known to be finite."""
    if not any(map(_doubtful, states)):
        return []
    rows = [concat([reshape(x, (1, x.shape[0], size(x.shape[1:]))) for x in each], 2) for each in states]
    return [_row_marks(concat(rows, 0), target)]


def carried_on(marks: Node, direction: str, target: Target) -> Node:
    """From the marks of single frames, [steps, rows, 1], to those of a kernel's [steps, directions, rows, size]."""
    if target.opset >= _CUMSUM_OPSET:
        if direction != "bidirectional":
            return unsqueeze(cumulative_sum(marks, reverse=direction == "reverse"), 1)
        return concat([cumulative_sum(unsqueeze(marks, 1), reverse=reverse) for reverse in (False, True)], 1)
    # An RNN of one unit passes on zeros and NaN as a running sum would.
    ones = constant(np.ones((2 if direction == "bidirectional" else 1, 1, 1)), marks.dtype)
    return Kernel("RNN", ("Tanh",)).run(direction, {"X": marks, "W": ones, "R": ones})[0]


def mark_packed(cell: CellStepper, finals: Sequence[Node], values: Sequence[Node], target: Target) -> list[Node]:
    """Marks the final states and the packed values of a whole loop."""
    loop = cell.loop
    padded = unpack(frame_marks(cell, cell.scanned[0], target), loop.lengths, longest(loop.lengths))
    marks, at_start = move_axis(padded, 0, 1), state_marks([loop.initials], target)
    at_end = total([reduce_sum(marks, 0), *at_start])
    running = total([carried_on(marks, "reverse" if loop.reverse else "forward", target), *at_start])
    by_frame = pack(move_axis(running, 2, 0), loop.lengths, loop.frames)
    return [*(x + by_row(at_end, x) for x in finals), *(x + by_row(by_frame, x) for x in values)]
