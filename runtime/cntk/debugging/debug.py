"""CNTK's switches for diagnostics. None of them changes a result, so those that we have no use for are accepted."""

import warnings

from cntk._missing import debug_model, save_as_legacy_model

__all__ = [
    "debug_model", "save_as_legacy_model", "set_checked_mode", "set_computation_network_trace_level", "set_node_timing"
]  # fmt: skip


def set_checked_mode(enable: bool) -> None:
    """Has no effect: the lengths of sequences are always checked."""


def set_computation_network_trace_level(level: int) -> None:
    """Has no effect: there is no such log."""


def set_node_timing(enable: bool) -> None:
    if enable:
        warnings.warn("the time of each node is in the files of cntk.debugging.start_profiler", stacklevel=2)
