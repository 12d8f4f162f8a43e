"""Random draws, as pure functions of a state and a key. A backward pass therefore sees the forward pass's draws."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from cntk2onnx.core.node import (
    INT64,
    Dim,
    DType,
    Gradients,
    Node,
    Primitive,
    Type,
    as_dim,
    as_node,
    as_nodes,
    as_shape,
    constant,
)
from cntk2onnx.core.primitives.index import take
from cntk2onnx.core.primitives.math import cast
from cntk2onnx.core.primitives.reduce import sum_all

if TYPE_CHECKING:
    from cntk2onnx.core.emit import Argument, Emitted, Emitter


def _sampling(op: Emitter, op_type: str, *inputs: Argument) -> str:
    if op.target.any_runtime:  # OpenVINO computes integers in 32 bits, so its draws would not be random.
        raise op.refusal("random draws, made with 64-bit integers")
    return op.custom("sampling", op_type, *inputs)


@dataclass(frozen=True)
class RandomStream:
    rng: Node
    """The seed and the offset."""
    key: int
    """Streams with different keys are independent."""

    @property
    def inputs(self) -> tuple[Node, Node]:
        return self.rng, as_node(self.key)

    def frozen(self) -> RandomStream:
        """A stream whose draws are the same on every call, so that a runtime can make them once as it loads a file."""
        return RandomStream(constant([0, 0], INT64), self.key)

    def continued(self, count: int) -> RandomStream:
        """For `count` draws on every call: one stream, in which each call goes on where the last one stopped."""
        seed_zero_offset = take(self.rng, constant([0, 0, 1], INT64))
        return RandomStream(seed_zero_offset * constant([1, 0, count], INT64), self.key)


@dataclass(frozen=True)
class Draw(Primitive):
    """Its inputs are sizes, not a value to take them from, so the draws of a recurrence are made outside its loop."""

    op_type: str
    parameters: tuple[float, ...]
    dtype: DType

    def infer(self, rng: Node, key: Node, *dims: Node) -> Type:
        return self.dtype, as_shape(dims)

    def emit(self, op: Emitter, y: Node, rng: Node, key: Node, *dims: Node) -> Emitted:
        parameters = (constant(value, self.dtype) for value in self.parameters)
        return _sampling(op, self.op_type, rng, key, op.vector(dims), *parameters)


def draw(stream: RandomStream, op_type: str, parameters: Sequence[float], shape: Sequence[Dim], dtype: DType) -> Node:
    """`op_type` names a distribution of the sampling domain."""
    return Draw(op_type, tuple(parameters), dtype)(*stream.inputs, *as_nodes(shape))


@dataclass(frozen=True)
class Sample(Primitive):
    distinct: bool

    def infer(self, rng: Node, key: Node, weights: Node, count: Node) -> Type:
        return INT64, (as_dim(count),)

    def emit(self, op: Emitter, y: Node, *inputs: Node) -> Emitted:
        return _sampling(op, "SampleDistinct" if self.distinct else "Sample", *inputs)


def sample(stream: RandomStream, weights: Node, count: int, *, distinct: bool) -> Node:
    """The indices of `count` classes, drawn by weight."""
    return Sample(distinct)(*stream.inputs, weights, as_node(count))


@dataclass(frozen=True)
class Frequency(Primitive):
    """Its last inputs are the weights and the count."""

    op_type: str

    def infer(self, *inputs: Node) -> Type:
        weights = inputs[-2]
        return weights.dtype, weights.shape

    def grad(self, *_: Node) -> Gradients:
        return ()

    def emit(self, op: Emitter, y: Node, *inputs: Node) -> Emitted:
        if op.target.any_runtime and self.op_type == "Frequency":
            weights, count = inputs
            return weights * (cast(count, y.dtype) / sum_all(weights))
        return _sampling(op, self.op_type, *inputs)


def frequency(weights: Node, count: int) -> Node:
    """How often each class is expected in a sample with duplicates."""
    return Frequency("Frequency")(weights, as_node(count))


def frequency_distinct(stream: RandomStream, weights: Node, count: int) -> Node:
    """CNTK's estimate of the chance that each class is in a sample without duplicates."""
    return Frequency("FrequencyDistinct")(*stream.inputs, weights, as_node(count))
