"""What the commands that run a model share: where it runs, and converting it first."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from cntk2onnx.cli._options import positive

if TYPE_CHECKING:
    from cntk2onnx.export.options import Options
    from cntk2onnx.graph.model import GraphFunction
    from cntk2onnx_runtime import Session


def add_device_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N (default: cpu)")


def add_threads_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", metavar="N", type=positive, help="threads to compute with (default: all cores)")


def converted_session(root: GraphFunction, options: Options, device: str, threads: int | None = None) -> Session:
    """A session on the very file that `convert` would write for the device."""
    from cntk2onnx.execution.session import options_for
    from cntk2onnx.execution.stages import load_through_file
    from cntk2onnx.export.pipeline import export
    from cntk2onnx_runtime import Session

    model = export(root, options_for(device, options)).model
    return Session.from_backend(load_through_file(model, device, threads), device)
