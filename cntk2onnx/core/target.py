"""All that depends on where an exported file will run. The rest of the compiler asks this value, never a name."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from cntk2onnx.core.costs import Costs

Precision = Literal["full", "float16", "int8"]
FUNCTION_OPSET = 18
"""The opset that primitives speak. It is also that of model-local functions, and of every file that may have them."""
LAST_OPSET = 21
"""From 22 on, ONNX Runtime lacks kernels that exports need."""


@dataclass(frozen=True)
class Target:
    name: str
    opset: int = FUNCTION_OPSET
    functions: bool = True
    """Whether the file may hold model-local functions."""
    control_flow: frozenset[str] = frozenset({"If", "Loop", "Scan"})
    any_runtime: bool = False
    """Whether the file keeps to the ops of `opset` in the forms that every runtime computes correctly."""
    cpu_kernels: bool = False
    """Whether the graph may be shaped around ONNX Runtime's CPU kernels, as `costs` advise."""
    cuda_kernels: bool = False
    """Whether the graph avoids the ops and attributes for which ONNX Runtime's CUDA provider falls back on the CPU."""
    channel_block: int = 0
    """The channels in a block of ONNX Runtime's internal convolutions, or 0 if the graph may leave this process."""
    precision: Precision = "full"
    costs: Costs = field(default_factory=Costs)

    @property
    def ragged(self) -> bool:
        """Whether the sequences of one call may differ in length. Several runtimes ignore a cell's lengths."""
        return not self.any_runtime

    @property
    def assertions(self) -> bool:
        """Whether the file may hold nodes that only make a run fail on bad input. Several runtimes reject them."""
        return not self.any_runtime


ONNXRUNTIME = Target("onnxruntime", cpu_kernels=True)
CUDA = Target("cuda", cuda_kernels=True)
PORTABLE = Target("portable", 15, functions=False, control_flow=frozenset({"Scan"}), any_runtime=True)
TARGETS = {target.name: target for target in (ONNXRUNTIME, CUDA, PORTABLE)}
