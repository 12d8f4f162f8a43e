"""The flags that shape an export, which several commands share."""

from __future__ import annotations

import argparse
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from cntk2onnx.cli._data import add_stream_flag, stream_aliases
from cntk2onnx.errors import Error

if TYPE_CHECKING:
    import onnx

    from cntk2onnx.export.options import Options

T = TypeVar("T")


def add_export_flags(parser: argparse.ArgumentParser) -> None:
    names: dict[str, Any] = {"metavar": "NAME", "nargs": "+", "action": "extend"}
    pairs: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}

    add = parser.add_argument_group(
        "what to compute", "A NAME is a node's name or id; inspect lists them."
    ).add_argument
    add("--outputs", **names, help="the outputs, in this order (default: the model's predictions)")
    add("--inputs", **names, help="inner nodes at which to cut the graph; they become inputs")
    add("--gradients", **names, help="also return the gradients of these parameters or inputs; 'all' is all parameters")
    add("--training", action="store_true", help="run dropout and batch normalization in training mode")
    add("--streaming", action="store_true", help="expose recurrent state, so that sequences can be fed in chunks")

    add = parser.add_argument_group("how the file is called").add_argument
    add(
        "--shape",
        metavar="NAME=3,32,32",
        type=_shape,
        **pairs,
        help="the sample shape of an input that has none, or another size for a fully convolutional model",
    )
    add("--rename", metavar="OLD=NEW", type=_renaming, **pairs, help="a new name for an input or output")
    add("--ids", **names, help="one-hot inputs to feed as token ids")
    add("--dense", **names, help="sparse inputs to feed as dense tensors")
    add(
        "--sequences",
        choices=("padded", "packed"),
        default="padded",
        help="[batch, time, ...] with padding (default), or [frames, ...] end to end",
    )
    add("--keep-sequence-axis", action="store_true", help="keep a sequence axis that nothing looks along")
    add("--batch-size", metavar="N", type=positive, help="fix the size of the batch axis (default: free)")
    add(
        "--sequence-length",
        metavar="[NAME=]N",
        type=_length,
        action="append",
        default=[],
        help="fix the size of the time axis",
    )

    add_build_flags(parser)


def add_build_flags(parser: argparse.ArgumentParser) -> None:
    """Those that leave the results as they are, which `verify` takes too."""
    add = parser.add_argument_group("how the file is built").add_argument
    add(
        "--target",
        choices=("onnxruntime", "cuda", "portable"),
        help="where the file will run (default: onnxruntime, which is tuned for a CPU)",
    )
    add("--opset", metavar="N", type=positive, help="the ONNX opset, from 9 up; implies --target portable")
    add("--inline-functions", action="store_true", help="use no model-local functions, for runtimes that lack them")
    add("--no-optimize", action="store_true", help="translate each op as it was saved: no rewrites, no fused cells")


def add_quantization_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("quantization")
    group.add_argument(
        "--quantize", choices=("int8", "float16"), help="the type of the large layers; reports the error"
    )
    group.add_argument(
        "--calibrate", metavar="DATA", help="typical inputs, as run takes them; convolutions stay in float without"
    )
    add_stream_flag(group)


def build_options(arguments: argparse.Namespace) -> Options:
    from cntk2onnx.export.options import Options

    return Options(
        sequences=arguments.sequences,
        optimize=not arguments.no_optimize,
        inline_functions=arguments.inline_functions,
        target=arguments.target,
        opset=arguments.opset,
    )


def export_options(arguments: argparse.Namespace) -> Options:
    from cntk2onnx.lowering.selection import ALL_PARAMETERS

    return replace(
        build_options(arguments),
        outputs=arguments.outputs,
        inputs=arguments.inputs or (),
        gradients=ALL_PARAMETERS if arguments.gradients == [ALL_PARAMETERS] else arguments.gradients,
        keep_sequence_axis=arguments.keep_sequence_axis,
        ids=arguments.ids or (),
        dense=arguments.dense or (),
        shapes=_mapping("--shape", arguments.shape),
        rename=_mapping("--rename", arguments.rename),
        batch_size=arguments.batch_size,
        sequence_length=_sequence_length(arguments.sequence_length),
        streaming=arguments.streaming,
        training=arguments.training,
        quantize=getattr(arguments, "quantize", None),
    )


def quantized(model: onnx.ModelProto, options: Options, arguments: argparse.Namespace) -> onnx.ModelProto:
    """The float export as the quantization flags want it."""
    if not options.quantize:
        return model
    from cntk2onnx.quantize import quantize

    return quantize(model, options.resolved_target(), arguments.calibrate, stream_aliases(arguments))[0]


def add_tolerance_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--rtol", type=_tolerance, help="relative tolerance (default: 1e-4; 1e-2 for float16, 1e-6 for float64)")
    add("--atol", type=_tolerance, help="absolute tolerance (default: rtol times the tensor's largest value)")


def _tolerance(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number that is not negative, not {text!r}")
    return float(text)


def positive(text: str) -> int:
    if not (text.strip().isdecimal() and 0 < int(text) < 2**63):
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    if not name:
        raise argparse.ArgumentTypeError(f"expected a name and its sizes, such as image=3,32,32, not {text!r}")
    return name, tuple(map(positive, sizes.split(","))) if sizes else ()


def _length(text: str) -> tuple[str, int]:
    name, _, length = text.rpartition("=")
    return name, positive(length)


def _sequence_length(pairs: Iterable[tuple[str, int]]) -> int | dict[str, int] | None:
    lengths = _mapping("--sequence-length", pairs)
    if "" in lengths and len(lengths) > 1:
        raise Error("--sequence-length takes one number for all inputs, or NAME=N for each, but not both")
    return lengths.get("") or lengths or None


def _renaming(text: str) -> tuple[str, str]:
    old, _, new = text.rpartition("=")
    if not (old and new):
        raise argparse.ArgumentTypeError(f"expected OLD=NEW, such as Input3=image, not {text!r}")
    return old, new


def _mapping(flag: str, pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
    mapping: dict[str, T] = {}
    for key, value in pairs:
        if mapping.setdefault(key, value) != value:
            raise Error(f"{flag} gives {key!r} two different values")
    return mapping
