"""What the user asks of an export."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from cntk2onnx.errors import Error
from cntk2onnx.graph.model import Variable

Selector = str | Variable
"""A variable, or its id or name."""
ALL_PARAMETERS = "all"


@dataclass(frozen=True)
class Options:
    outputs: Sequence[Selector] | None = None
    inputs: Sequence[Selector] = ()
    gradients: Sequence[Selector] | Literal["all"] | None = None
    sequences: str = "padded"
    keep_sequence_axis: bool = False
    ids: Sequence[Selector] = ()
    dense: Sequence[Selector] = ()
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    rename: Mapping[str, str] = field(default_factory=dict)
    batch_size: int | None = None
    streaming: bool = False
    training: bool = False
    """Training mode without gradients. Gradients imply it."""
    optimize: bool = True
    inline_functions: bool = False

    def __post_init__(self) -> None:
        if self.sequences not in ("padded", "packed"):
            raise Error(f"sequences must be 'padded' or 'packed', not {self.sequences!r}")
        if self.batch_size is not None and self.batch_size < 1:
            raise Error(f"the batch size must be at least 1, not {self.batch_size}")
        if self.outputs is not None and not self.outputs:
            raise Error("outputs is empty; leave it out to export the model's predictions")
        if self.streaming and self.gradients:
            raise Error("a streaming export cannot have gradients")
        if any(n < 1 for shape in self.shapes.values() for n in shape):
            raise Error("the sizes of a shape must be at least 1")
