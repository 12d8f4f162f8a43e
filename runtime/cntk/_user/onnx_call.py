"""An ONNX function in the place of a user function."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass

from cntk2onnx import core
from cntk2onnx.core import Node
from cntk2onnx.core.primitives.foreign import no_gradient
from cntk2onnx.core.primitives.scripts import Script, checked_result
from cntk2onnx.errors import GraphError, UnsupportedError
from cntk2onnx.lowering.ops.context import Call
from cntk2onnx.lowering.ops.operand import Operand, full_rows
from cntk2onnx.lowering.ops.user import state_of


@dataclass(frozen=True)
class OnnxEquivalent:
    """Inputs with dynamic axes share an axis of rows, which all outputs have too. Static inputs have none."""

    forward: Script
    backward: Script | None
    shapes: Sequence[Sequence[int]] | None

    def __call__(self, call: Call, operands: Sequence[Operand]) -> list[Operand]:
        call.context.mixes_batch = True
        state, name = state_of(call.attributes), self.forward.main.name
        layout, aligned = full_rows(*operands)
        inputs = [rows if x.layout else x.only_row() for x, rows in zip(operands, aligned, strict=True)]
        leading, dtype = (layout.rows,) if layout else (), operands[0].dtype

        def backward(node: Node, given: Mapping[int, Node], active: Container[Node]) -> Iterator[tuple[Node, Node]]:
            if self.backward is None:
                raise UnsupportedError(f"the ONNX function {name} has no gradient; register one with backward=")
            gradients = [given.get(i) or core.full(y.shape, 0, dtype) for i, y in enumerate(outputs)]
            pulled = self.backward.call([*node.inputs, *gradients], state, no_gradient)
            for i, x in enumerate(node.inputs):
                if x in active:
                    yield x, checked_result(pulled, i, x.dtype, x.shape)

        node = self.forward.call(inputs, state, backward)
        shapes = self.shapes or [_sample(name, shape, len(leading)) for shape in self.forward.shapes(inputs, state)]
        outputs = [checked_result(node, i, dtype, (*leading, *shape)) for i, shape in enumerate(shapes)]
        return [Operand.of(y, layout) if layout else Operand.static(y) for y in outputs]


def _sample(name: str, inferred: Sequence[int | None] | None, leading: int) -> list[int]:
    if inferred is None or None in inferred[leading:]:
        raise GraphError(f"ONNX cannot infer the shapes that {name} returns; register it with shapes=")
    if len(inferred) < leading or (leading and inferred[0] is not None):
        raise GraphError(f"{name} must return a row for each row of its inputs, but returns the shape {inferred}")
    return [n for n in inferred[leading:] if n is not None]
