"""The order of stages from a translation to an ONNX model."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cntk2onnx.backend.loops.schedule import schedule_loops
from cntk2onnx.backend.serialize import to_onnx
from cntk2onnx.export.interface import Interface, build_interface
from cntk2onnx.lowering.translation import Translation
from cntk2onnx.passes.rewrite import AFTER_GRADIENTS, rewrite
from cntk2onnx.passes.rules.guards import drop_idle_guards
from cntk2onnx.passes.rules.selection import multiply_gates
from cntk2onnx.passes.rules.sparse import embed_tokens
from cntk2onnx.passes.rules.tiles import tile_gradients
from cntk2onnx.passes.tails import keep_sigmoid_tails
from cntk2onnx_runtime.signature import METADATA_KEY

if TYPE_CHECKING:
    import onnx


def complete(translation: Translation) -> None:
    """Adds the state and the gradients that the options ask for."""
    translation.give_out_state()
    if translation.options.optimize:
        translation.optimize()
    if translation.differentiated:
        translation.boundary.sinks += translation.gradients(translation.feed_output_gradient())


def interface_of(translation: Translation) -> Interface:
    boundary, options = translation.boundary, translation.options
    if options.optimize:
        boundary.transform(lambda roots: rewrite(roots, AFTER_GRADIENTS))
        boundary.transform(embed_tokens)
        if translation.context.training:
            boundary.transform(multiply_gates)
            boundary.transform(tile_gradients)
        boundary.transform(drop_idle_guards)  # Last, since `multiply_gates` knows a steep root by its guard.
    boundary.transform(keep_sigmoid_tails)
    mixes_batch = translation.context.mixes_batch or bool(translation.differentiated)
    interface = build_interface(boundary, options, mixes_batch=mixes_batch)
    interface.transform(lambda roots: schedule_loops(roots, fuse=options.optimize))
    return interface


def emit(interface: Interface) -> onnx.ModelProto:
    model = to_onnx(interface.inputs, interface.outputs, interface.sizes)
    model.metadata_props.add(key=METADATA_KEY, value=interface.signature.to_json())
    return model
