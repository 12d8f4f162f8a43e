"""Which part of a graph to translate, and in which mode."""

from __future__ import annotations

from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from cntk2onnx.graph.index import GraphIndex
from cntk2onnx.graph.model import GraphFunction, GraphVariable
from cntk2onnx.lowering.idioms import shortcut
from cntk2onnx.lowering.steps import Step, Steps
from cntk2onnx_runtime.signature import Encoding

ALL_PARAMETERS: Literal["all"] = "all"


@dataclass(frozen=True)
class Selection:
    """The keys of its mappings are resolved: leaves or outputs of primitives, never a block's."""

    index: GraphIndex
    outputs: Sequence[GraphVariable]
    cuts: Mapping[GraphVariable, GraphVariable] = field(default_factory=dict)
    """The inner values that become inputs, each with the variable that the user knows it by."""
    shapes: Mapping[GraphVariable, tuple[int, ...]] = field(default_factory=dict)
    encodings: Mapping[GraphVariable, Encoding] = field(default_factory=dict)
    differentiated: Sequence[GraphVariable] | Literal["all"] = ()
    carried: Collection[GraphVariable] = ()
    """Stored variables that become state, as those that the graph assigns to do."""
    training: bool = False
    streaming: bool = False
    continuing: bool = False
    """Whether a sequence may go on from one of the previous call, as CNTK's start flags allow."""
    learning_phase: int | None = None
    """What the learning phase of a Keras model is set to. None leaves the value that the graph holds."""

    # `settle` fills in the rest.
    replaced: Mapping[GraphFunction, Step] = field(default_factory=dict)
    """The steps that take the place of some functions."""
    open_axes: Mapping[GraphVariable, str] = field(default_factory=dict)
    """The sequence axis for each input whose dynamic axes are unknown."""
    carrying: Collection[GraphFunction] = ()
    """When streaming, the functions that go on from the previous call."""

    def steps(self) -> Steps:
        def choose(index: GraphIndex, step: Step, given: Container[GraphVariable]) -> Step:
            return self.replaced.get(step.function) or shortcut(index, step, given)

        return Steps(self.index, self.outputs, self.cuts, choose)
