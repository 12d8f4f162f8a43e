"""Serve a CNTK or ONNX model over HTTP, with the Open Inference Protocol v2.

A CNTK model is converted first, and takes the options of convert except --quantize.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from cntk2onnx.cli._options import add_export_flags, export_options, positive
from cntk2onnx.cli._plugins import add_plugin_flag
from cntk2onnx.cli._session import add_device_flag, add_threads_flag, converted_session
from cntk2onnx.cli._terminal import tell
from cntk2onnx.errors import Error
from cntk2onnx_runtime.server import Limits

if TYPE_CHECKING:
    from cntk2onnx_runtime import Session

_LIMITS = {
    "max_body_bytes": "bytes in a request, as sent and decompressed",
    "max_sequence_length": "frames in a sequence",
    "max_frames": "samples in a request, or its sequences times the longest",
    "max_queue": "requests that wait or run",
    "max_batch_size": "samples or sequences of different requests in one call; 1 turns batching off",
    "body_timeout": "seconds for a request's body to arrive, or for a client to go on reading its answer",
    "header_timeout": "seconds for a request's headers to arrive",
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a CNTK model, or an ONNX file that convert wrote")
    parser.add_argument("--name", help="the model's name in URLs (default: the file's, without its ending)")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=int, default=8000, help="0 takes any free port (default: %(default)s)")
    add_device_flag(parser)
    add_threads_flag(parser)
    limits = parser.add_argument_group("limits")
    for name, meaning in _LIMITS.items():
        flag, default = f"--{name.replace('_', '-')}", getattr(Limits, name)
        limits.add_argument(flag, metavar="N", type=positive, default=default, help=f"{meaning} (default: {default})")
    add_export_flags(parser)
    add_plugin_flag(parser)


def execute(arguments: argparse.Namespace) -> int:
    from cntk2onnx_runtime.independence import obstacle_to_batching
    from cntk2onnx_runtime.server import create_app, listen, serve

    name = Path(arguments.model).stem if arguments.name is None else arguments.name
    with listen(arguments.host, arguments.port) as listener:
        session = _load(arguments)
        app = create_app(session, name, Limits(**{limit: getattr(arguments, limit) for limit in _LIMITS}))
        host, port = listener.getsockname()[:2]
        lines = [f"Serving {name} at http://{f'[{host}]' if ':' in host else host}:{port}/v2/models/{name}"]
        if obstacle := obstacle_to_batching(session.signature):
            lines.append(f"Requests run one at a time, because {obstacle}.")
        serve(app, listener, on_ready=lambda: tell("\n".join(lines)))
    return 0


def _load(arguments: argparse.Namespace) -> Session:
    from cntk2onnx.export.options import Options
    from cntk2onnx.formats.load import is_onnx, read_model
    from cntk2onnx_runtime import Session

    options = export_options(arguments)
    if not is_onnx(arguments.model):
        return converted_session(read_model(arguments.model), options, arguments.device, arguments.threads)
    if options != Options():
        raise Error(f"{arguments.model} is an ONNX file already, so the options of convert do not apply to it")
    return Session(arguments.model, arguments.device, arguments.threads)
