"""How much the library says about its work."""

from __future__ import annotations

import enum


class TraceLevel(enum.IntEnum):
    Error = 0
    Warning = 1
    Info = 2


_level = TraceLevel.Warning


def set_trace_level(value: int) -> None:
    global _level
    _level = TraceLevel(value)


def get_trace_level() -> TraceLevel:
    return _level
