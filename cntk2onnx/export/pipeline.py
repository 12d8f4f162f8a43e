"""From a CNTK graph to an ONNX model. `convert`, `Session`, `eval` and the trainer all come through `export`."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial

import onnx

from cntk2onnx.backend.loops.schedule import schedule_loops
from cntk2onnx.backend.loops.whole_batch import run_whole_batches
from cntk2onnx.backend.onnx_file import inline_functions
from cntk2onnx.backend.serialize import to_onnx
from cntk2onnx.collector import paused_collection
from cntk2onnx.core.primitives.foreign import PythonCall, python_calls
from cntk2onnx.errors import UnsupportedError
from cntk2onnx.export.choice import choose
from cntk2onnx.export.interface import build_interface
from cntk2onnx.export.options import Options
from cntk2onnx.export.roles import Roles
from cntk2onnx.export.state import make_state_explicit
from cntk2onnx.graph.model import GraphFunction, GraphVariable
from cntk2onnx.lowering.ops.user import ways_out
from cntk2onnx.lowering.translation import Translation
from cntk2onnx.passes.order import run_passes
from cntk2onnx_runtime.signature import METADATA_KEY


@dataclass(frozen=True)
class Export:
    model: onnx.ModelProto
    translation: Translation
    roles: Roles | None
    """What was kept and dropped, if the outputs were not named."""
    python_calls: list[PythonCall]


def add_gradients(translation: Translation, of_output: int = 0) -> None:
    """An input for the gradient of one output, and an output for that of each differentiated variable."""
    if translation.differentiated:
        output = translation.boundary.sinks[of_output]
        translation.boundary.sinks += translation.gradients(output, translation.feed_gradient_of(output))


@paused_collection()
def export(
    root: GraphFunction,
    options: Options,
    *,
    carried: Collection[GraphVariable] = (),
    derive: Callable[[Translation], None] = add_gradients,
    allow_python: bool = False,
) -> Export:
    """Runs every stage.

    Args:
        carried: Stored variables that become state, as those that the graph assigns to do.
        derive: Adds what is computed from the forward pass: gradients, or a whole training step.
        allow_python: Whether the result may call user functions in Python, and so is not plain ONNX.
    """
    target = options.resolved_target()
    selection, roles = choose(root, options, carried)

    translation = Translation(selection)
    options = replace(options, batch_size=translation.batch_size(options.batch_size))
    translation.give_out_state()

    passes = partial(run_passes, target=target, optimize=options.optimize, training=selection.training)
    translation.transform(partial(passes, stage="before gradients"))
    derive(translation)
    translation.boundary.transform(partial(passes, stage="after gradients"))

    if not target.ragged:
        make_state_explicit(translation.boundary)
    interface = build_interface(translation.boundary, options, mixes_batch=translation.mixes_batch)
    target = interface.target
    interface.transform(partial(run_whole_batches, target=target, fuse=options.optimize, fixed=interface.fixed))
    seeds = interface.gradient_seeds()
    interface.transform(partial(schedule_loops, target=target, fuse=options.optimize, seeds=seeds))

    calls = list(python_calls(port.node for port in interface.outputs))
    if calls and not allow_python:
        raise _only_in_python(calls)
    model = to_onnx(interface.inputs, interface.outputs, interface.sizes, target)
    model.metadata_props.add(key=METADATA_KEY, value=interface.signature.to_json())
    if not target.functions and not target.any_runtime:
        inline_functions(model)
    return Export(model, translation, roles, calls)


def _only_in_python(calls: list[PythonCall]) -> UnsupportedError:
    op_names = {call.label: call.op_name for call in calls}
    faults = (f"{label} exists only as Python code. {ways_out(op_name)}" for label, op_name in op_names.items())
    return UnsupportedError("\n".join([*faults, "To run the graph as it is, give it to Session, or use its eval."]))
