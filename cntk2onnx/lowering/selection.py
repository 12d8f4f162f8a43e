"""Which part of a graph to translate, and in which mode."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from cntk2onnx.graph.index import GraphIndex
from cntk2onnx.graph.model import GraphVariable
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
