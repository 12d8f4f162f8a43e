"""ONNX Runtime's profiler. It writes a JSON file for each graph that ran, in the format of Chrome's trace viewer."""

from __future__ import annotations

from pathlib import Path

from cntk2onnx.execution import settings

__all__ = ["disable_profiler", "enable_profiler", "start_profiler", "stop_profiler"]


def start_profiler(dir: str | Path = "profiler", sync_gpu: bool = True, reserve_mem: int | None = None) -> None:
    """Chooses the folder for the files. Nothing is recorded until `enable_profiler`."""
    settings.start_profiler(dir)


def enable_profiler() -> None:
    settings.enable_profiler(True)


def disable_profiler() -> None:
    settings.enable_profiler(False)


def stop_profiler() -> list[Path]:
    """Writes the files, and returns their paths."""
    return settings.stop_profiler()
