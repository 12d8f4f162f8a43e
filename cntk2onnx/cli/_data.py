"""What the commands that run a model on a data file share."""

from __future__ import annotations

import argparse

from cntk2onnx.errors import Error


def add_stream_flag(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--stream",
        metavar="STREAM=NAME",
        type=_alias,
        action="append",
        default=[],
        help="the model's name for a stream or array of the data file; may be repeated",
    )


def stream_aliases(arguments: argparse.Namespace) -> dict[str, str]:
    """Streams, by the model's name for them."""
    aliases = {target: stream for stream, target in arguments.stream}
    if len(aliases) < len(set(arguments.stream)):
        raise Error("--stream gives one input two different streams")
    return aliases


def _alias(text: str) -> tuple[str, str]:
    stream, _, target = text.partition("=")
    if not (stream and target):
        raise argparse.ArgumentTypeError(f"expected STREAM=INPUT, such as S0=query, not {text!r}")
    return stream, target
