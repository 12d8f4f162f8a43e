"""Write out the script that records a model on a machine that still has CNTK, for verify."""

from __future__ import annotations

import argparse
import sys

from cntk2onnx.cli._terminal import printable


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", metavar="FILE", default="record_cntk.py", help="default: record_cntk.py; - prints it"
    )


def execute(arguments: argparse.Namespace) -> int:
    from importlib.resources import files

    from cntk2onnx_runtime.files import atomic_write

    script = files("cntk2onnx_conformance").joinpath("recorder.py").read_bytes()
    if arguments.output == "-":
        sys.stdout.buffer.write(script)
        return 0
    with atomic_write(arguments.output) as file:
        file.write(script)
    name = printable(arguments.output)
    print(f"Wrote {name}. Copy it to the machine that has CNTK and run: python {name} MODEL FOLDER")
    return 0
