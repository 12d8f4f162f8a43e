"""Shares conversions among graphs of the same structure, which `clone` and `softmax(z).eval()` make all the time."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from cntk2onnx.execution import settings
from cntk2onnx.execution.buffers import Content
from cntk2onnx.execution.compiled import BuiltIn, Compiled, compile_request
from cntk2onnx.execution.request import Parts

MAX_STRUCTURES = 16
_BUILT_IN_SETS = 3
"""A graph runs fastest with its values built in, so the first few sets of values of a structure each get their own
conversion. From then on the values that differ are fed, and one conversion serves all."""


@dataclass
class _Latest:
    """The latest conversion of one structure."""

    compiled: Compiled | None
    built_in: BuiltIn
    changing: frozenset[int]
    conversions: int

    def release(self) -> None:
        self.compiled = None


_recent: OrderedDict[Hashable, _Latest] = OrderedDict()
_lock = threading.Lock()


def compiled_for(parts: Parts, contents: Sequence[Content], changing: set[int], device: str) -> Compiled:
    """A conversion that is right for the stored values `contents`. A new one feeds at least those `changing`."""
    if (structure := parts.structure()) is None:
        return compile_request(parts, changing, device)
    key = structure, device, settings.current
    with _lock:
        if latest := _recent.get(key):
            _recent.move_to_end(key)
    if latest:
        compiled, differences = latest.compiled, latest.built_in.differences(contents)
        if compiled and not differences:
            return compiled
        if latest.conversions >= _BUILT_IN_SETS:
            changing = changing | latest.changing | differences
    compiled = compile_request(parts, changing, device)
    latest = _Latest(compiled, compiled.built_in, compiled.changing, latest.conversions + 1 if latest else 1)
    compiled.built_in.on_loss = latest.release  # So a model that a script has dropped leaves no session behind.
    with _lock:
        _recent[key] = latest
        if len(_recent) > MAX_STRUCTURES:
            _recent.popitem(last=False)
    return compiled


def clear() -> None:
    with _lock:
        _recent.clear()
