"""What applies to every live graph of the process: the number of threads, checks for NaN, and profiling."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from cntk2onnx.errors import Error

_session_numbers = itertools.count()


@dataclass(frozen=True, eq=False)
class Profile:
    """The sessions that record their runs, each into a JSON file of the folder."""

    folder: Path
    sessions: list[Any] = field(default_factory=list)

    def next_prefix(self) -> str:
        return str(self.folder / f"graph_{next(_session_numbers)}")


@dataclass(frozen=True)
class Settings:
    """A session is made with these, so graphs load again after a change."""

    threads: int | None = None
    deterministic: bool = False
    profile: Profile | None = None


current = Settings()
refuses_nan = False
"""Whether a call raises if a result or a new stored value has a NaN. It needs no new session."""
_started: Profile | None = None


def set_threads(threads: int | None) -> None:
    """Limits the threads of one call. None gives each core one."""
    global current
    current = replace(current, threads=threads)


def set_deterministic(deterministic: bool) -> None:
    """Asks for GPU kernels that give the same bits on every run, where ONNX Runtime has such."""
    global current
    current = replace(current, deterministic=deterministic)


def start_profiler(folder: str | Path) -> None:
    """Nothing is recorded until `enable_profiler`."""
    global _started
    if _started is not None:
        raise Error("the profiler has already been started")
    Path(folder).mkdir(parents=True, exist_ok=True)
    _started = Profile(Path(folder))


def enable_profiler(enabled: bool) -> None:
    global current
    current = replace(current, profile=_started if enabled else None)


def stop_profiler() -> list[Path]:
    """Writes a trace for each graph that ran while the profiler was enabled, and returns their paths."""
    global _started
    enable_profiler(False)
    sessions, _started = _started.sessions if _started else [], None
    return [Path(session.end_profiling()) for session in sessions]
