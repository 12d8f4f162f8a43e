"""The command line. Each module here whose name has no leading underscore is a command.

A command's docstring is its help. It has `configure(parser)`, and `execute(arguments)`, which returns the exit status.
All of them are imported for `--help`, so they import anything heavy inside `execute`.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import io
import os
import pkgutil
import signal
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

from cntk2onnx.cli._plugins import run_plugins
from cntk2onnx.cli._terminal import tell
from cntk2onnx.errors import Error
from cntk2onnx_runtime.errors import DataError, InputError, RunError, SetupError

BAD_INPUT = 2
OUR_FAULT = 70  # EX_SOFTWARE in sysexits.h. Python's own status for a crash, 1, would read as "results differ".
# A shell reports 128 plus the signal's number for a process that a signal ended.
SIGNALLED, INTERRUPTED, PIPE_CLOSED = 128, 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    sys.stdout = sys.stdout or io.TextIOWrapper(io.BytesIO())  # It is None for a process started without one.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # Names come in any script, and terminals do not.
    try:
        with _cleaning_up_when_terminated():
            arguments = build_parser().parse_args(argv)
            run_plugins(arguments)
            status: int = arguments.execute(arguments)
            sys.stdout.flush()
            return status
    except BrokenPipeError:
        _abandon_stdout()
        return PIPE_CLOSED
    except KeyboardInterrupt:
        tell("cntk2onnx: interrupted")
        return INTERRUPTED
    except MemoryError:
        cause = "out of memory"
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename and error.strerror else str(error)
        try:
            sys.stdout.flush()
        except OSError:
            _abandon_stdout()
    except (Error, DataError, InputError, RunError, SetupError) as error:
        cause = str(error)
    except Exception:
        tell(traceback.format_exc())
        tell("cntk2onnx: internal error: this is a bug in cntk2onnx. Please report it with the text above.")
        return OUR_FAULT
    tell(f"cntk2onnx: error: {cause}")
    return BAD_INPUT


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="cntk2onnx",
        description="Convert trained CNTK models to ONNX, without CNTK.",
        epilog="Exit status: 0 done, 1 results differ, 2 bad input or usage, 70 a bug in cntk2onnx.",
    )
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in (found.name for found in pkgutil.iter_modules(__path__) if not found.name.startswith("_")):
        module = importlib.import_module(f"{__name__}.{name}")
        about = module.__doc__ or ""
        command = commands.add_parser(name.replace("_", "-"), help=about.partition("\n")[0], description=about)
        module.configure(command)
        command.set_defaults(execute=module.execute)
    return parser


class _ShowVersion(argparse.Action):
    """argparse's own action wants the version up front, and looking it up would slow every command."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(parser.prog, version("cntk2onnx"))
        parser.exit()


@contextlib.contextmanager
def _cleaning_up_when_terminated() -> Iterator[None]:
    """By default SIGTERM and SIGHUP end Python on the spot, which would leave partial files behind."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]
    with contextlib.ExitStack() as stack:
        for number in numbers:
            # A signal that is ignored, as under nohup, stays ignored.
            if threading.current_thread() is threading.main_thread() and signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, lambda received, _: sys.exit(SIGNALLED + received))
                stack.callback(signal.signal, number, signal.SIG_DFL)
        yield


def _abandon_stdout() -> None:
    """Python flushes it once more on exit, and would report the same failure with a traceback."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
