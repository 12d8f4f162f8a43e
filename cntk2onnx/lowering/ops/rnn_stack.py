"""OptimizedRNNStack: cuDNN's recurrent layers, whose weights are one blob."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

from cntk2onnx import core
from cntk2onnx.core import Node
from cntk2onnx.errors import GraphError, UnsupportedError
from cntk2onnx.lowering.ops.context import Call
from cntk2onnx.lowering.ops.delay import CarriedDelay, Delay
from cntk2onnx.lowering.ops.operand import Operand
from cntk2onnx.lowering.ops.registry import cntk_op

Cell = Callable[[Node, Node, Sequence[Node]], list[Node]]
"""(projected input, projected hidden state, states) to the new states, the hidden one first."""


def _lstm(x: Node, h: Node, states: Sequence[Node]) -> list[Node]:
    write, forget, content, output = core.split(x + h, 1, 4)
    cell = core.sigmoid(forget) * states[1] + core.sigmoid(write) * core.tanh(content)
    return [core.sigmoid(output) * core.tanh(cell), cell]


def _gru(x: Node, h: Node, states: Sequence[Node]) -> list[Node]:
    xs, hs = core.split(x, 1, 3), core.split(h, 1, 3)
    reset, keep = core.sigmoid(xs[0] + hs[0]), core.sigmoid(xs[1] + hs[1])
    return [(1 - keep) * core.tanh(xs[2] + reset * hs[2]) + keep * states[0]]


_CELLS: dict[str, tuple[Cell, int, int]] = {
    # Each with its numbers of gates and of states.
    "lstm": (_lstm, 4, 2),
    "gru": (_gru, 3, 1),
    "rnnTanh": (lambda x, h, states: [core.tanh(x + h)], 1, 1),
    "rnnReLU": (lambda x, h, states: [core.relu(x + h)], 1, 1),
}


def blob_shapes(call: Call, input_size: int) -> list[tuple[int, int]]:
    """The parts of the blob: two matrices for each layer and direction, and after all of those two biases for each."""
    if call["recurrentOp"] not in _CELLS:
        raise UnsupportedError(f"the cell {call['recurrentOp']!r} is unknown")
    size, directions, layers = call["hiddenSize"], 1 + call["bidirectional"], call["numLayers"]
    if size < 1 or not 1 <= layers <= 1000:
        raise GraphError(f"a stack cannot have {layers} layers of size {size}")
    gates = _CELLS[call["recurrentOp"]][1] * size
    widths = [input_size] * directions + [size * directions] * directions * (layers - 1)
    return [(gates, n) for width in widths for n in (width, size)] + [(1, gates)] * 2 * len(widths)


@cntk_op("OptimizedRNNStack")
def rnn_stack(call: Call, x: Operand, blob: Operand) -> Operand:
    """Layers of LSTM, GRU or plain cells, in one or both directions."""
    layout, frames = x.sequences, x.flatten().all_rows()
    if not isinstance(frames.shape[1], int):
        raise GraphError("the input has a free dimension")
    shapes, flat = blob_shapes(call, frames.shape[1]), blob.flatten().only_row()
    ends = list(accumulate((rows * columns for rows, columns in shapes), initial=0))
    if flat.shape[0] != ends[-1]:
        raise GraphError(f"the stack needs {ends[-1]} weights, but has {flat.shape[0]}")
    parts = [core.reshape(core.narrow(flat, 0, a, b - a), s) for (a, b), s in zip(pairwise(ends), shapes, strict=True)]
    matrices, biases = iter(parts[: len(parts) // 2]), iter(parts[len(parts) // 2 :])
    cell, _, state_count = _CELLS[call["recurrentOp"]]
    zero = Operand.static(core.constant(0, x.dtype))

    for layer in range(call["numLayers"]):
        outputs = []
        for reverse in (False, True)[: 1 + call["bidirectional"]]:
            calls = [replace(call, uid=f"{call.uid}_{layer}_{i}", attributes={"offset": 1}) for i in range(state_count)]
            delays = [CarriedDelay.open(Delay(c, layout, (call["hiddenSize"],), reverse), zero) for c in calls]
            states = [delay.carry for delay in delays]
            projected = [core.matmul(v, core.swap_last(next(matrices))) + next(biases) for v in (frames, states[0])]
            updates = cell(projected[0], projected[1], states)
            loop = core.Loop.close(layout.lengths, states, [d.initial for d in delays], updates, reverse=reverse)
            for i, delay in enumerate(delays):
                delay.suspend(loop.final(i))
            outputs += loop.values(updates[:1])
        frames = core.concat(outputs, 1)
    return Operand.of(frames, layout)
