"""Recognises loops that compute the equations of ONNX's LSTM, GRU or RNN, and runs them on those kernels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import permutations
from typing import Any

import numpy as np

from cntk2onnx.backend.loops.affine import Affine, AffineReader, Polynomial, as_dense, polynomial, unwrapped, width
from cntk2onnx.backend.loops.steppers import Segment
from cntk2onnx.core.costs import Costs
from cntk2onnx.core.emit import Emitter
from cntk2onnx.core.loop import Loop
from cntk2onnx.core.node import FLOAT64, Array, Node, Primitive, constant, loop_body
from cntk2onnx.core.primitives.math import multiply, relu, sigmoid, tanh
from cntk2onnx.core.primitives.move import broadcast, concat, is_full_of, reshape

_ACTIVATIONS: dict[Primitive, str] = {tanh: "Tanh", relu: "Relu", sigmoid: "Sigmoid"}
_SMALL_MATRIX = 256 * 256


@dataclass
class Equations:
    op_type: str
    carries: list[int]
    """Which of the loop's carries are the hidden state and, for an LSTM, the cell state."""
    gates: list[Affine]
    """In ONNX's order. The only term that depends on a carry is a matrix for the hidden state."""
    attributes: dict[str, Any]
    recurrent_bias: Array | None = None
    peepholes: list[Array] = field(default_factory=list)


class CellStepper:
    heeds_lengths = True

    def __init__(self, loop: Loop, equations: Equations, wanted: Sequence[Node], costs: Costs) -> None:
        self._loop, self._equations, self._wanted = loop, equations, wanted
        hidden, gates = loop.carries[equations.carries[0]], equations.gates
        size = len(gates[0].bias)
        sources = list(dict.fromkeys(x for gate in gates for x in gate.terms if x is not hidden))

        def stacked(xs: Sequence[Node]) -> Array:
            blocks = [[gate.terms.get(x, np.zeros((width(x) or 0, size), np.float32)) for x in xs] for gate in gates]
            return np.block([[as_dense(weight).T for weight in row] for row in blocks])

        recurrent_bias = np.zeros((len(gates), size))
        if equations.recurrent_bias is not None:
            recurrent_bias[-1] = equations.recurrent_bias
        arrays = {
            "W": stacked(sources),
            "R": stacked([hidden]),
            "B": np.concatenate([*(gate.bias for gate in gates), *recurrent_bias]),
        }
        if any(weight.any() for weight in equations.peepholes):
            arrays["P"] = np.concatenate(equations.peepholes)
        self._weights = {
            key: constant(a[None], hidden.dtype, f"{equations.op_type}_{key}") for key, a in arrays.items()
        }
        self.op_type, self.size = equations.op_type, size
        products = sum(w.size for gate in gates for x, w in gate.terms.items() if w.ndim == 2 and x is not hidden)
        self.wasted: int = arrays["W"].size - products
        """Multiply-adds for each frame that only pass on an input which is at the gates already."""
        self.frame_cost: int | None = arrays["W"].size + arrays["R"].size + costs.cell_activations * size
        rows = [broadcast(reshape(x, (x.shape[0], width(x) or 0)), (loop.frames, width(x) or 0)) for x in sources]
        self.scanned = [concat(rows, 1)]
        self.per_sequence: list[Node] = []
        self.shared: list[Node] = []

    def run(self, op: Emitter, segment: Segment) -> tuple[list[Node], list[Node]]:
        order, weights, dtype = self._equations.carries, self._weights, segment.states[0].dtype
        shape = (1, segment.rows, self.size)
        states = [None if is_full_of(segment.states[i], 0) else reshape(segment.states[i], shape) for i in order]
        every, *finals = op.node(
            self.op_type,
            [
                segment.scanned[0],
                op.local(weights["W"]),
                op.local(weights["R"]),
                weights["B"],
                segment.lengths and op.cast(segment.lengths, np.dtype(np.int32)),
                *states,
                *([weights["P"]] if "P" in weights else []),
            ],
            outputs=1 + len(order),
            hidden_size=self.size,
            direction="reverse" if segment.reverse else "forward",
            **self._equations.attributes,
        )
        after = [reshape(op.wrap(finals[order.index(i)], dtype, shape), x.shape) for i, x in enumerate(segment.states)]
        hidden = op.wrap(every, dtype, (segment.steps, *shape))
        return after, [reshape(hidden, (segment.steps, segment.rows, *x.shape[1:])) for x in self._wanted]


@np.errstate(all="ignore")  # Weights may be infinite.
def fuse_cell(loop: Loop, wanted: Sequence[Node], costs: Costs) -> CellStepper | None:
    size = width(loop.carries[0])
    if size is None or any(c.dtype.kind != "f" or c.dtype == FLOAT64 or width(c) != size for c in loop.carries):
        return None  # ONNX Runtime has no cells in double.
    if any(width(node) is None for node in loop_body(loop.updates)):
        return None
    weights = {x: x.array.size for node in loop_body(loop.updates) for x in node.inputs if x.array is not None}
    if size * size > _SMALL_MATRIX + sum(weights.values()):
        return None  # An elementwise recurrence, which the kernels would need spelt out as a diagonal matrix.
    for equations in (*_lstm(loop), *_gru(loop), *_rnn(loop)):
        hidden = equations.carries[0]
        sources = {x for gate in equations.gates for x in gate.terms} - {loop.carries[hidden]}
        if (
            sources
            and not any(x.in_loop for x in sources)
            and all(len(gate.bias) == size for gate in equations.gates)
            and all(unwrapped(x) is unwrapped(loop.updates[hidden]) for x in wanted)
        ):
            return CellStepper(loop, equations, wanted, costs)
    return None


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
    for hidden, cell in permutations(range(2)) if len(loop.carries) == 2 else ():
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
                    activations = ["Sigmoid", _ACTIVATIONS[content.primitive], _ACTIVATIONS[squashed.primitive]]
                    gates = [*(_without(*pair) for pair in pairs), _argument(reader, content)]
                    yield Equations("LSTM", [hidden, cell], gates, {"activations": activations}, peepholes=peepholes)


def _mixtures(loop: Loop, equation: Polynomial, old: Node) -> Iterator[tuple[Node, int, Node, int, Node]]:
    """Reads `write * content + keep * old`. A gate of sign -1 stands for 1 - gate, the sigmoid of the negation."""
    nodes = _in_order(loop, _activations(equation))
    for gate, content in permutations(nodes, 2) if len(nodes) == 2 else ():
        if gate.primitive is sigmoid:
            if equation == {_product(content): 1, _product(gate, content): -1, _product(gate, old): 1}:
                yield gate, -1, gate, 1, content
            if equation == {_product(old): 1, _product(gate, old): -1, _product(gate, content): 1}:
                yield gate, 1, gate, -1, content
    for write, keep, content in permutations(nodes) if len(nodes) == 3 else ():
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
            attributes = {
                "activations": ["Sigmoid", _ACTIVATIONS[content.primitive]],
                "linear_before_reset": int(reset_last),
            }
            yield Equations(
                "GRU", [0], [_argument(reader, keep, sign), _argument(reader, reset), last], attributes, bias
            )


def _rnn(loop: Loop) -> Iterator[Equations]:
    update = unwrapped(loop.updates[0])
    if len(loop.carries) == 1 and update.in_loop and update.primitive in _ACTIVATIONS:
        gate = _argument(AffineReader(), update)
        yield Equations("RNN", [0], [gate], {"activations": [_ACTIVATIONS[update.primitive]]})
