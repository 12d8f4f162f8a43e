"""Convert a CNTK model to an ONNX file.

With no options it exports the predictions, and drops losses, metrics and label inputs.
"""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from cntk2onnx.cli._interface import describe_interface, dropped_lines, interface_table
from cntk2onnx.cli._options import add_export_flags, export_options
from cntk2onnx.cli._terminal import printable

# Other endings are part of the name: trainers save epochs as model.dnn.1, model.dnn.2 and so on.
_MODEL_SUFFIXES = (".cmf", ".cntk", ".dnn", ".model")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a CNTK model, in the v2 or the legacy format")
    parser.add_argument("-o", "--output", metavar="FILE", help="where to write (default: beside MODEL, as .onnx)")
    parser.add_argument("--no-check", action="store_true", help="do not try the result on ONNX Runtime")
    add_export_flags(parser)


def execute(arguments: argparse.Namespace) -> int:
    from cntk2onnx.api import export, refuse_to_overwrite
    from cntk2onnx.formats.load import read_model
    from cntk2onnx.onnx_file import write_onnx
    from cntk2onnx.translate.translation import Translation

    options = export_options(arguments)
    root = read_model(arguments.model)
    path = Path(arguments.output) if arguments.output else default_output(Path(arguments.model))
    refuse_to_overwrite(arguments.model, path)
    translation = Translation(root, options)
    model = export(translation)
    written = write_onnx(model, path)

    print("Wrote", " and ".join(printable(os.fspath(file)) for file in written))
    print(interface_table(describe_interface(model)))
    for line in dropped_lines(translation.roles) if translation.roles else ():
        print(line)
    return 0


def default_output(model: Path) -> Path:
    return model.with_name(f"{model.stem if model.suffix.lower() in _MODEL_SUFFIXES else model.name}.onnx")
