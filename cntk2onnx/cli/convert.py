"""Convert a CNTK model to an ONNX file.

With no options it exports the predictions, and drops losses, metrics and label inputs.
"""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import TYPE_CHECKING

from cntk2onnx.cli._data import add_stream_flag, stream_aliases
from cntk2onnx.cli._interface import describe_interface, dropped_lines, dropped_names, interface_table
from cntk2onnx.cli._options import add_export_flags, export_options
from cntk2onnx.cli._plugins import add_plugin_flag
from cntk2onnx.cli._terminal import printable, tell

if TYPE_CHECKING:
    import onnx

    from cntk2onnx.lowering.translation import Translation

CHECK_FAILED = 1
_MAX_CHECKED_ELEMENTS = 2**25
# Other endings are part of the name: trainers save epochs as model.dnn.1, model.dnn.2 and so on.
_MODEL_SUFFIXES = (".cmf", ".cntk", ".dnn", ".model")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a CNTK model, in the v2 or the legacy format")
    parser.add_argument("-o", "--output", metavar="FILE", help="where to write (default: beside MODEL, as .onnx)")
    parser.add_argument("--no-check", action="store_true", help="do not try the result on ONNX Runtime")
    add_export_flags(parser)
    group = parser.add_argument_group("quantization")
    group.add_argument(
        "--quantize", choices=("int8", "float16"), help="the type of the large layers; reports the error"
    )
    group.add_argument(
        "--calibrate", metavar="DATA", help="typical inputs, as run takes them; convolutions stay in float without"
    )
    add_stream_flag(group)
    add_plugin_flag(parser)


def execute(arguments: argparse.Namespace) -> int:
    from cntk2onnx.api import check_quantization, refuse_to_overwrite
    from cntk2onnx.backend.onnx_file import write_onnx
    from cntk2onnx.export.pipeline import export
    from cntk2onnx.formats.load import read_model

    options = export_options(arguments)
    streams = stream_aliases(arguments)
    check_quantization(arguments.quantize, arguments.calibrate, streams)
    root = read_model(arguments.model)
    path = Path(arguments.output) if arguments.output else default_output(Path(arguments.model))
    refuse_to_overwrite(arguments.model, path, arguments.calibrate)
    exported = export(root, options)
    model = exported.model
    try:
        verdict = None if arguments.no_check else _check(model, path, exported.translation)
    except ValueError as error:
        tell(f"cntk2onnx: the result failed its check, so nothing was written: {error}")
        tell("This is a fault in cntk2onnx, or a model that CNTK could not run either. --no-check writes it anyway.")
        return CHECK_FAILED
    notes = [verdict] if verdict else []
    if arguments.quantize:
        # Only the float model can show that samples stay apart. Quantizing runs both, and compares them.
        from cntk2onnx.quantize import quantize

        model, report = quantize(model, options.resolved_target(), arguments.calibrate, streams)
        notes = [*(note.replace("Checked", "Checked in float", 1) for note in notes), *map(printable, report.lines())]
    written = write_onnx(model, path)

    print("Wrote", " and ".join(printable(os.fspath(file)) for file in written))
    print(interface_table(describe_interface(model)))
    for line in (*dropped_lines(dropped_names(exported.roles)), *notes):
        print(line)
    return 0


def _check(model: onnx.ModelProto, path: Path, translation: Translation) -> str:
    """Runs before anything is written to `path`, so that a bad result never replaces a good one."""
    import tempfile

    from cntk2onnx.backend.onnx_file import is_large, write_onnx
    from cntk2onnx_conformance.selfcheck import check
    from cntk2onnx_runtime.backend import import_onnxruntime
    from cntk2onnx_runtime.errors import SetupError

    try:
        import_onnxruntime()
    except SetupError:
        return 'Not checked, because ONNX Runtime is not installed: pip install "cntk2onnx[cpu]"'
    stored, computed = translation.boundary.largest_values()
    if computed > max(stored, _MAX_CHECKED_ELEMENTS):  # A small file can declare any shape.
        return f"Not checked, because running the model takes a value of {computed:,} elements for one sample"
    if not is_large(model):
        return f"Checked: {check(model)}"
    # It can only be loaded from files. They go beside the output, where there must be room for them.
    with tempfile.TemporaryDirectory(prefix=".check", dir=path.parent, ignore_cleanup_errors=True) as folder:
        return f"Checked: {check(write_onnx(model, Path(folder, 'model.onnx'))[0])}"


def default_output(model: Path) -> Path:
    return model.with_name(f"{model.stem if model.suffix.lower() in _MODEL_SUFFIXES else model.name}.onnx")
