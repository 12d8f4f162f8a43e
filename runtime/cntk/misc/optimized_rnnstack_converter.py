"""Turns cuDNN's recurrent stacks into layers. We run those stacks on any device, but CNTK does so only on a GPU."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from cntk import ops
from cntk._building.function import Function
from cntk.layers import LSTM, Recurrence, RNNStep
from cntk.misc.converter import convert
from cntk.variables import Stored, Variable
from cntk2onnx.errors import UnsupportedError
from cntk2onnx.lowering.ops.context import Call, Context
from cntk2onnx.lowering.ops.rnn_stack import blob_shapes

_ACTIVATIONS = {"lstm": ops.tanh, "rnnTanh": ops.tanh, "rnnReLU": ops.relu}
_LSTM_GATES = [0, 2, 1, 3]
"""cuDNN has the forget gate before the candidate, and CNTK has it after."""


def convert_optimized_rnnstack(cudnn_model: Function) -> Function:
    """A copy of the model with `Recurrence` layers for each `optimized_rnnstack`. Shared weights stay shared."""
    cells: dict[Variable, list[list[Function]]] = {}

    def unrolled(stack: Function) -> Any:
        x: Any
        x, blob = stack.inputs
        if blob not in cells:
            cells[blob] = _cells(stack)
        for directions in cells[blob]:
            x = ops.splice(*(Recurrence(cell, bool(back), 0)(x) for back, cell in enumerate(directions)))
        return x

    return convert(cudnn_model, lambda op: op.op_name == "OptimizedRNNStack", unrolled)


def _cells(stack: Function) -> list[list[Function]]:
    """For each layer, the cell of each direction."""
    (x, blob), settings = stack.inputs, stack.node.attributes
    if not isinstance(blob, Stored):
        raise UnsupportedError("the weights of the stack are computed, so layers cannot hold them")
    kind, size = settings["recurrentOp"], settings["hiddenSize"]
    if kind not in _ACTIVATIONS:
        raise UnsupportedError(f"as in CNTK, a stack of {kind!r} cells has no equivalent among the layers")
    shapes = blob_shapes(Call(stack.uid, settings, Context()), math.prod(x.shape))
    pieces = np.split(blob.value.ravel(), np.cumsum([math.prod(shape) for shape in shapes])[:-1])
    parts = [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)]
    matrices, biases = iter(parts[: len(parts) // 2]), iter(parts[len(parts) // 2 :])

    def cell(name: str) -> Function:
        plain: dict[str, Any] = {"enable_self_stabilization": False, "name": name}
        made = (
            LSTM(size, use_peepholes=False, activation=ops.tanh, **plain)
            if kind == "lstm"
            else RNNStep(size, activation=_ACTIVATIONS[kind], **plain)
        )
        weights = {"W": next(matrices).T, "H": next(matrices).T, "b": (next(biases) + next(biases))[0]}
        for key, value in weights.items():
            gates = value.reshape(*value.shape[:-1], -1, size)
            getattr(made, key).value = (gates[..., _LSTM_GATES, :] if kind == "lstm" else gates).reshape(value.shape)
        return made

    directions = ("_fw", "_bw") if settings["bidirectional"] else ("_",)
    return [[cell(f"{stack.name}{each}{layer}") for each in directions] for layer in range(settings["numLayers"])]
