"""What the user asks of an export."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Literal

from cntk2onnx.core.target import FUNCTION_OPSET, LAST_OPSET, ONNXRUNTIME, PORTABLE, TARGETS, Target
from cntk2onnx.errors import Error
from cntk2onnx.graph.model import GraphVariable

Selector = str | GraphVariable
"""A variable, or its id or name."""
OPSETS = range(9, LAST_OPSET + 1)


@dataclass(frozen=True)
class Options:
    outputs: Sequence[Selector] | None = None
    inputs: Sequence[Selector] = ()
    gradients: Sequence[Selector] | Literal["all"] | None = None
    sequences: str = "padded"
    keep_sequence_axis: bool = False
    ids: Sequence[Selector] = ()
    dense: Sequence[Selector] = ()
    sparse: Sequence[Selector] = ()
    """For `eval` and training: inputs that are declared dense, but are given sparse data."""
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    rename: Mapping[str, str] = field(default_factory=dict)
    batch_size: int | None = None
    sequence_length: int | Mapping[str, int] | None = None
    """For all sequence axes, or by the name or id of an input on each."""
    streaming: bool = False
    continuing: bool = False
    """For `eval` and training with CNTK's start flags: each PastValue can go on from the previous call."""
    training: bool = False
    """Training mode without gradients. Gradients imply it."""
    saved_phase: bool = False
    """Leave the learning phase of a Keras model as the graph holds it, as CNTK's `eval` does, whatever the mode."""
    channel_block: int = 0
    """For `eval` and training: see `Target`."""
    optimize: bool = True
    inline_functions: bool = False
    target: str | None = None
    opset: int | None = None
    quantize: Literal["int8", "float16"] | None = None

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
        lengths = self.sequence_length
        for length in lengths.values() if isinstance(lengths, Mapping) else [lengths]:
            if length is not None and not (isinstance(length, Integral) and length > 0):
                raise Error(f"a sequence length must be a whole number above 0, not {length!r}")
        if self.target not in (None, *TARGETS):
            raise Error(f"the target must be one of {', '.join(TARGETS)}, not {self.target!r}")
        if self.quantize not in (None, "int8", "float16"):
            raise Error(f"quantize must be 'int8', 'float16' or None, not {self.quantize!r}")
        if self.opset is not None and self.opset not in OPSETS:
            raise Error(f"the opset must be from {OPSETS[0]} to {OPSETS[-1]}, not {self.opset!r}")
        if self.opset is not None and self.target not in (None, PORTABLE.name):
            raise Error(f"only the portable target has a choice of opset; {self.target} uses {FUNCTION_OPSET}")
        if self.sequences == "packed" and not self.resolved_target().ragged:
            raise Error("a portable file takes sequences of equal length, so they cannot be packed")

    def resolved_target(self) -> Target:
        target = replace(PORTABLE, opset=self.opset) if self.opset else TARGETS[self.target or ONNXRUNTIME.name]
        functions = target.functions and not self.inline_functions
        return replace(target, functions=functions, precision=self.quantize or "full", channel_block=self.channel_block)
