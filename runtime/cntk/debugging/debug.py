"""CNTK's aids to debugging. No switch changes a result, so those that we have no use for are accepted."""

import os
import warnings

from cntk._building.function import Function
from cntk._missing import debug_model
from cntk2onnx.execution import settings
from cntk2onnx.execution.request import prepare
from cntk2onnx.formats.legacy.writer import write_legacy_model
from cntk2onnx.lowering.infer import infer_types

__all__ = [
    "debug_model", "save_as_legacy_model", "set_checked_mode", "set_computation_network_trace_level", "set_node_timing"
]  # fmt: skip


def save_as_legacy_model(root_op: Function, filename: str | os.PathLike[str]) -> None:
    """Writes the format of BrainScript models, which keeps no blocks and no dropout rates."""
    prepare(root_op.node)
    infer_types(root_op.node.outputs)
    write_legacy_model(root_op.node, filename)


def set_checked_mode(enable: bool) -> None:
    """Makes a call raise if it gives a NaN. A training step that raises leaves the parameters as they were."""
    settings.refuses_nan = bool(enable)


def set_computation_network_trace_level(level: int) -> None:
    """Has no effect: there is no such log."""


def set_node_timing(enable: bool) -> None:
    if enable:
        warnings.warn("the time of each node is in the files of cntk.debugging.start_profiler", stacklevel=2)
