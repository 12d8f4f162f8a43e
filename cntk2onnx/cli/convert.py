"""Convert a CNTK model to an ONNX file.

With no options it exports the predictions, and drops losses, metrics and label inputs.
"""

from __future__ import annotations

import argparse
import gc
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from cntk2onnx.cli._data import stream_aliases
from cntk2onnx.cli._interface import describe_interface, dropped_lines, dropped_names, interface_table
from cntk2onnx.cli._options import add_export_flags, add_quantization_flags, export_options
from cntk2onnx.cli._plugins import add_plugin_flag
from cntk2onnx.cli._terminal import printable, tell
from cntk2onnx.errors import Error

if TYPE_CHECKING:
    from cntk2onnx.export.options import Options

CHECK_FAILED = 1
_MAX_CHECKED_ELEMENTS = 2**25
# Other endings are part of the name: trainers save epochs as model.dnn.1, model.dnn.2 and so on.
_MODEL_SUFFIXES = (".cmf", ".cntk", ".dnn", ".model")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a CNTK model, in the v2 or the legacy format")
    parser.add_argument("-o", "--output", metavar="FILE", help="where to write (default: beside MODEL, as .onnx)")
    parser.add_argument("--no-check", action="store_true", help="do not try the result on ONNX Runtime")
    add_export_flags(parser)
    add_quantization_flags(parser)
    add_plugin_flag(parser)


def execute(arguments: argparse.Namespace) -> int:
    from cntk2onnx.api import check_quantization, refuse_to_overwrite
    from cntk2onnx_conformance.selfcheck import SelfCheckError
    from cntk2onnx_runtime.files import draft_of

    options = export_options(arguments)
    check_quantization(arguments.quantize, arguments.calibrate, stream_aliases(arguments))
    if arguments.output == "-":
        raise Error("an ONNX file cannot go to standard output; give -o a file's name")
    open(arguments.model, "rb").close()  # A fault in the model's path is the one to name first.
    path = default_output(Path(arguments.model)) if arguments.output is None else arguments.output
    try:
        # The result is checked as a draft, so that a bad one never replaces a good one.
        with draft_of(path) as draft:
            refuse_to_overwrite(arguments.model, path, arguments.calibrate)
            written = _write_draft(arguments.model, options, draft)
            gc.collect()  # The graph has cycles, and ONNX Runtime needs the memory of its weights.
            notes = [] if arguments.no_check else [written.unchecked or _check(draft)]
            files = written.files
            if arguments.quantize:
                # Only the float model can show that samples stay apart. Quantizing runs both, and compares them.
                files, report = _quantize(draft, options, arguments)
                notes = [*(note.replace("Checked", "Checked in float", 1) for note in notes), *map(printable, report)]
    except SelfCheckError as error:
        tell(f"cntk2onnx: the result failed its check, so nothing was written: {error}")
        tell("This is a fault in cntk2onnx, or a model that CNTK could not run either. --no-check writes it anyway.")
        return CHECK_FAILED

    print("Wrote", " and ".join(printable(os.fspath(Path(path).with_name(file.name))) for file in files))
    print(*written.description, *notes, sep="\n")
    return 0


@dataclass(frozen=True)
class _Written:
    """What is left of a conversion once its graph and weights have been freed."""

    files: list[Path]
    description: list[str]
    unchecked: str
    """Why the file must not be run, if so."""


def _write_draft(source: str, options: Options, draft: Path) -> _Written:
    from cntk2onnx.backend.onnx_file import write_draft
    from cntk2onnx.export.pipeline import export
    from cntk2onnx.formats.load import read_model

    exported = export(read_model(source), options)
    model, dropped = exported.model, dropped_lines(dropped_names(exported.roles))
    stored, computed = exported.translation.boundary.largest_values()
    unchecked = ""
    if computed > max(stored, _MAX_CHECKED_ELEMENTS):  # A small file can declare any shape.
        unchecked = f"Not checked, because running the model takes a value of {computed:,} elements for one sample"
    del exported
    gc.collect()
    return _Written(write_draft(model, draft), [interface_table(describe_interface(model)), *dropped], unchecked)


def _check(draft: Path) -> str:
    from cntk2onnx_conformance.selfcheck import check
    from cntk2onnx_runtime.backend import import_onnxruntime
    from cntk2onnx_runtime.errors import SetupError

    try:
        import_onnxruntime()
    except SetupError as error:
        if isinstance(error.__cause__, ModuleNotFoundError):
            return 'Not checked, because ONNX Runtime is not installed: pip install "cntk2onnx[cpu]"'
        return f"Not checked, because ONNX Runtime does not load: {printable(str(error.__cause__))}"
    try:
        return f"Checked: {check(draft)}"
    except MemoryError:
        raise Error("out of memory while checking the result, so nothing was written; --no-check needs less") from None


def _quantize(draft: Path, options: Options, arguments: argparse.Namespace) -> tuple[list[Path], list[str]]:
    import onnx

    from cntk2onnx.backend.onnx_file import write_draft
    from cntk2onnx.quantize import quantize

    model = onnx.load(draft, format="protobuf")
    model, report = quantize(model, options.resolved_target(), arguments.calibrate, stream_aliases(arguments))
    return write_draft(model, draft), list(report.lines())


def default_output(model: Path) -> Path:
    return model.with_name(f"{model.stem if model.suffix.lower() in _MODEL_SUFFIXES else model.name}.onnx")
