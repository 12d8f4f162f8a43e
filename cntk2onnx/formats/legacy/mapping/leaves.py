"""Inputs, parameters and precomputed statistics."""

from __future__ import annotations

from cntk2onnx.formats.legacy.mapping.builder import Builder, Tensor, rule
from cntk2onnx.graph.axis import BATCH_AXIS, DEFAULT_SEQUENCE_AXIS, GraphAxis
from cntk2onnx.graph.model import Kind


def dynamic_axes(name: str) -> tuple[GraphAxis, ...]:
    if name.startswith("__noSequenceAxis"):
        return (BATCH_AXIS,)
    return BATCH_AXIS, DEFAULT_SEQUENCE_AXIS if name[:1] in ("", "*") else GraphAxis.sequence(name)


@rule("InputValue", "SparseInputValue")
def _input(b: Builder) -> Tensor:
    axes = dynamic_axes(b.settings["axis"])
    sparse = b.node.type == "SparseInputValue"
    return b.leaf(Kind.INPUT, b.settings["shape"], axes, is_sparse=sparse, needs_gradient=b.settings["learns"])


@rule("DynamicAxis")
def _dynamic_axis(b: Builder) -> Tensor:
    """A node that declares a sequence axis. Inputs refer to it by name, so other nodes rarely have it as an operand."""
    return b.leaf(Kind.INPUT, (1,), dynamic_axes(b.node.name))


@rule("LearnableParameter")
def _parameter(b: Builder) -> Tensor:
    value, learns = b.settings["value"], b.settings["learns"]
    return b.leaf(Kind.PARAMETER if learns else Kind.CONSTANT, value.shape, value=value, needs_gradient=learns)


@rule("Mean", "InvStdDev")
def _statistic(b: Builder, x: Tensor) -> Tensor:
    value = b.settings["value"]
    if not b.settings["computed"]:
        return b.unsupported(x)
    b.require(value.size == x.size, f"holds {value.size} values for an input of shape {x.shape}")
    return b.constant(value.reshape(x.shape))


@rule("EnvironmentInput")
def _is_training(b: Builder) -> Tensor:
    b.require(b.settings["property"] == "isTraining", "asks for something other than isTraining")
    return b.constant([0])
