"""Recognises loops that compute the equations of ONNX's LSTM, GRU or RNN."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import permutations

import numpy as np

from cntk2onnx.backend.loops.affine import Affine, AffineReader, Polynomial, polynomial, unwrapped, width
from cntk2onnx.core.loop import Loop
from cntk2onnx.core.node import FLOAT64, Array, Node, Primitive, loop_body
from cntk2onnx.core.primitives.math import multiply, relu, sigmoid, tanh

_ACTIVATIONS: dict[Primitive, str] = {tanh: "Tanh", relu: "Relu", sigmoid: "Sigmoid"}


@dataclass
class Equations:
    op_type: str
    carries: list[int]
    """Which of the loop's carries are the hidden state and, for an LSTM, the cell state."""
    gates: list[Affine]
    """In ONNX's order. The only term that depends on a carry is a matrix for the hidden state."""
    activations: tuple[str, ...]
    resets_last: bool = False
    """Whether a GRU's reset gate scales the product with the hidden state, as in cuDNN, and not the state itself."""
    recurrent_bias: Array | None = None
    peepholes: list[Array] = field(default_factory=list)


@np.errstate(all="ignore")  # Weights may be infinite.
def recognise_cell(loop: Loop, wanted: Sequence[Node]) -> Equations | None:
    """The loop's equations, if a kernel has them, and gives all that is `wanted` at every step."""
    size = width(loop.carries[0])
    if size is None or any(c.dtype.kind != "f" or c.dtype == FLOAT64 or width(c) != size for c in loop.carries):
        return None  # ONNX Runtime has no cells in double.
    if any(width(node) is None for node in loop_body(loop.updates)):
        return None
    weights = {x: x.array.size for node in loop_body(loop.updates) for x in node.inputs if x.array is not None}
    if size * size > sum(weights.values()):
        return None  # It has no matrix for its state, and reading its equations could take a lot of memory.
    for equations in (*_lstm(loop), *_gru(loop), *_rnn(loop)):
        shown = unwrapped(loop.updates[equations.carries[0]])
        if _suits_kernel(equations, loop.carries[equations.carries[0]]) and all(unwrapped(x) is shown for x in wanted):
            return equations
    return None


def _suits_kernel(equations: Equations, hidden: Node) -> bool:
    gates, size = equations.gates, width(hidden)
    sources = {x for gate in gates for x in gate.terms} - {hidden}
    if not sources or any(x.in_loop for x in sources) or any(len(gate.bias) != size for gate in gates):
        return False
    # An elementwise recurrence would have to be spelt out as a diagonal matrix, and would then spread NaN.
    recurrent = [gate.terms[hidden] for gate in gates if hidden in gate.terms]
    if not recurrent or not all(weight.ndim == 2 or size == 1 for weight in recurrent):
        return False
    # The kernels turn the NaN that such weights make into numbers.
    arrays = [*(a for gate in gates for a in (gate.bias, *gate.terms.values())), *equations.peepholes]
    return all(np.isfinite(a).all() for a in (*arrays, equations.recurrent_bias) if a is not None)


def _product(*factors: Node) -> frozenset[Node]:
    return frozenset(factors)


def _activations(equation: Polynomial) -> list[Node]:
    return [x for x in frozenset().union(*equation) if x.primitive in _ACTIVATIONS]


def _argument(reader: AffineReader, activation: Node, sign: float = 1) -> Affine:
    form = reader.read(activation.inputs[0])
    assert form is not None  # Every node of the body has rows of a known width.
    return form if sign == 1 else form.scaled(sign)


def _in_order(loop: Loop, nodes: list[Node]) -> list[Node]:
    """Sets iterate by address, and the same model must always give the same file."""
    return [x for x in loop_body(loop.updates) if x in nodes] if all(x.in_loop for x in nodes) else []


def _without(form: Affine, source: Node) -> Affine:
    return Affine({x: weight for x, weight in form.terms.items() if x is not source}, form.bias)


def _lstm(loop: Loop) -> Iterator[Equations]:
    if len(loop.carries) != 2:
        return
    for hidden, cell in permutations(range(2)):
        old, new = loop.carries[cell], unwrapped(loop.updates[cell])
        reader, shown, kept = AffineReader([new]), polynomial(loop.updates[hidden]), polynomial(new)
        for output, squashed in permutations(_in_order(loop, _activations(shown)), 2):
            if shown != {_product(output, squashed): 1} or unwrapped(squashed.inputs[0]) is not new:
                continue
            for write, write_sign, forget, forget_sign, content in _mixtures(loop, kept, old):
                gates = [
                    _argument(reader, write, write_sign),
                    _argument(reader, output),
                    _argument(reader, forget, forget_sign),
                ]
                pairs = list(zip(gates, (old, new, old), strict=True))
                peepholes = [gate.terms.get(source, np.zeros_like(gate.bias)) for gate, source in pairs]
                if output.primitive is sigmoid and all(weight.ndim == 1 for weight in peepholes):
                    activations = "Sigmoid", _ACTIVATIONS[content.primitive], _ACTIVATIONS[squashed.primitive]
                    gates = [*(_without(*pair) for pair in pairs), _argument(reader, content)]
                    yield Equations("LSTM", [hidden, cell], gates, activations, peepholes=peepholes)


def _mixtures(loop: Loop, equation: Polynomial, old: Node) -> Iterator[tuple[Node, int, Node, int, Node]]:
    """Reads `write * content + keep * old`. A gate of sign -1 stands for 1 - gate, the sigmoid of the negation."""
    nodes = _in_order(loop, _activations(equation))
    if len(nodes) == 2:
        for gate, content in (pair for pair in permutations(nodes) if pair[0].primitive is sigmoid):
            if equation == {_product(content): 1, _product(gate, content): -1, _product(gate, old): 1}:
                yield gate, -1, gate, 1, content
            if equation == {_product(old): 1, _product(gate, old): -1, _product(gate, content): 1}:
                yield gate, 1, gate, -1, content
    if len(nodes) == 3:
        for write, keep, content in permutations(nodes):
            gated = write.primitive is sigmoid and keep.primitive is sigmoid
            if gated and equation == {_product(write, content): 1, _product(keep, old): 1}:
                yield write, 1, keep, 1, content


def _gru(loop: Loop) -> Iterator[Equations]:
    if len(loop.carries) != 1:
        return
    hidden, reader = loop.carries[0], AffineReader()
    for write, _, keep, sign, content in _mixtures(loop, polynomial(loop.updates[0]), hidden):
        candidate = _argument(reader, content)
        gated = [x for x in candidate.terms if x.in_loop]
        if write is not keep or len(gated) != 1 or gated[0].primitive is not multiply:
            continue
        outer = candidate.terms[gated[0]]
        for reset, state in permutations(map(unwrapped, gated[0].inputs)):
            inner = reader.read(state)
            if reset.primitive is not sigmoid or inner is None or list(inner.terms) != [hidden]:
                continue
            weight, bias, reset_last = inner.terms[hidden], None, outer.ndim == 1
            if reset_last:
                weight, bias = weight * outer, inner.bias * outer
            elif weight.ndim == 1 and not inner.bias.any():
                weight = weight[:, None] * outer
            else:
                continue
            last = Affine(_without(candidate, gated[0]).terms | {hidden: weight}, candidate.bias)
            gates = [_argument(reader, keep, sign), _argument(reader, reset), last]
            yield Equations("GRU", [0], gates, ("Sigmoid", _ACTIVATIONS[content.primitive]), reset_last, bias)


def _rnn(loop: Loop) -> Iterator[Equations]:
    update = unwrapped(loop.updates[0])
    if len(loop.carries) == 1 and update.in_loop and update.primitive in _ACTIVATIONS:
        gate = _argument(AffineReader(), update)
        yield Equations("RNN", [0], [gate], (_ACTIVATIONS[update.primitive],))
