"""The one list of passes, in the order that they run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from cntk2onnx.core.node import Node
from cntk2onnx.core.target import Target
from cntk2onnx.passes.offsets import fence_large_offsets
from cntk2onnx.passes.rewrite import rewrite_after_gradients, rewrite_before_gradients
from cntk2onnx.passes.rules.blocked import block_channels
from cntk2onnx.passes.rules.convolution import join_small_images
from cntk2onnx.passes.rules.guards import drop_idle_guards
from cntk2onnx.passes.rules.phases import convolve_by_phases
from cntk2onnx.passes.rules.pooling import compare_instead_of_scattering
from cntk2onnx.passes.rules.selection import multiply_gates
from cntk2onnx.passes.rules.sparse import embed_tokens
from cntk2onnx.passes.rules.tiles import tile_gradients
from cntk2onnx.passes.tails import keep_sigmoid_tails

Transform = Callable[[Sequence[Node], Target], list[Node]]
Stage = Literal["before gradients", "after gradients"]


@dataclass(frozen=True)
class Pass:
    transform: Transform
    stage: Stage = "after gradients"
    """A pass may come before only if its result has CNTK's gradient too."""
    follows: tuple[Transform, ...] = ()
    """The passes whose work it needs, or would spoil if it came first."""
    optional: bool = True
    """Whether results are right without it."""
    training_only: bool = False
    cpu_only: bool = False


PASSES = (
    Pass(rewrite_before_gradients, "before gradients"),
    Pass(rewrite_after_gradients),
    # It works on the lookups that the rules make of sparse products.
    Pass(embed_tokens, follows=(rewrite_before_gradients,)),
    Pass(multiply_gates, training_only=True),
    # A rule moves the gate of a ReLU across the scatter that this pass replaces.
    Pass(compare_instead_of_scattering, follows=(rewrite_after_gradients,), training_only=True, cpu_only=True),
    Pass(tile_gradients, training_only=True, cpu_only=True),
    Pass(convolve_by_phases, training_only=True, cpu_only=True),
    # Those two find the ops whose slope can be infinite by their guarded form, which this pass removes.
    Pass(drop_idle_guards, follows=(multiply_gates, compare_instead_of_scattering)),
    # The rules recognise only the ordinary sigmoid.
    Pass(keep_sigmoid_tails, follows=(rewrite_after_gradients,), optional=False),
    # The rules move factors and biases, and so decide which of them end up side by side.
    Pass(fence_large_offsets, follows=(rewrite_after_gradients,), optional=False),
    # These two take the convolutions that tiles and phases leave, and hide them from the passes that look for them.
    Pass(block_channels, follows=(tile_gradients, convolve_by_phases, keep_sigmoid_tails), cpu_only=True),
    Pass(join_small_images, follows=(block_channels,), training_only=True, cpu_only=True),
)


def run_passes(roots: Sequence[Node], stage: Stage, target: Target, *, optimize: bool, training: bool) -> list[Node]:
    for each in PASSES:
        allowed = (optimize or not each.optional) and (training or not each.training_only)
        if each.stage == stage and allowed and (target.cpu_kernels or not each.cpu_only):
            roots = each.transform(roots, target)
    return list(roots)
