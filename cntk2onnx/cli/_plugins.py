"""--plugin: Python files that the user names, and that register user functions."""

from __future__ import annotations

import argparse
import runpy
import traceback
from pathlib import Path

from cntk2onnx.errors import Error


def add_plugin_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--plugin",
        metavar="FILE",
        action="append",
        help="run this Python file first, to register equivalents of user functions (repeatable)",
    )


def run_plugins(arguments: argparse.Namespace) -> None:
    for path in getattr(arguments, "plugin", None) or ():
        open(path, "rb").close()  # runpy would also run a folder.
        try:
            runpy.run_path(path, run_name=Path(path).stem)
        except Exception as error:  # It is the user's code, so it can be anything.
            lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
            place = f" at line {lines[-1]}" if lines else ""
            raise Error(f"the plugin {path} failed{place}: {type(error).__name__}: {error}") from error
