"""Write recorded cases in ONNX's test_data_set_N layout, to check other runtimes against CNTK."""

from __future__ import annotations

import argparse
import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from cntk2onnx.cli._data import stream_aliases
from cntk2onnx.cli._options import (
    add_export_flags,
    add_quantization_flags,
    add_tolerance_flags,
    export_options,
    quantized,
)
from cntk2onnx.cli._plugins import add_plugin_flag
from cntk2onnx.cli._terminal import printable, tell
from cntk2onnx.errors import Error

if TYPE_CHECKING:
    from cntk2onnx.export.options import Options

_QUANTIZED_RTOL = {"float16": 1e-2, "int8": 5e-2}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("cases", metavar="CASES", type=Path, help="a recorded case, or a folder with cases below it")
    add("-o", "--output", metavar="FOLDER", required=True, help="a new folder for the tests")
    add("--all-outputs", action="store_true", help="export every recorded output, losses and metrics too")
    add_tolerance_flags(parser)
    add_export_flags(parser)
    add_quantization_flags(parser)
    add_plugin_flag(parser)


def execute(arguments: argparse.Namespace) -> int:
    from cntk2onnx.api import check_quantization
    from cntk2onnx_conformance.cases import find_cases
    from cntk2onnx_runtime import DataError, InputError

    options = export_options(arguments)
    check_quantization(arguments.quantize, arguments.calibrate, stream_aliases(arguments))
    if options.training or options.gradients:
        raise Error("a case holds no outputs of training mode to go with such a file; verify checks its gradients")
    if arguments.all_outputs and options.outputs:
        raise Error("give either --outputs or --all-outputs")
    if arguments.output in ("", "-"):
        raise Error("the tests are a folder of files; give -o its name")
    target = Path(os.path.realpath(arguments.output))
    if os.path.lexists(target) and not (target.is_dir() and not any(target.iterdir())):
        raise Error(f"{arguments.output} exists already; name a new folder")
    folders, written = find_cases(arguments.cases), 0
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".", suffix=".partial") as scratch:
        partial = Path(scratch, "tests")
        for folder in folders:
            try:
                _export_case(folder, partial / folder.relative_to(arguments.cases), options, arguments)
                written += 1
            except (Error, DataError, InputError) as error:
                tell(f"Left out {folder}: {error}")
        if not written:
            raise Error("no case could be exported")
        if target.exists():
            target.rmdir()
        partial.rename(target)
    print(f"Wrote {written} of {len(folders)} cases to {printable(arguments.output)}")
    return 0


def _export_case(folder: Path, destination: Path, options: Options, arguments: argparse.Namespace) -> None:
    from cntk2onnx.backend.onnx_test_data import write_test
    from cntk2onnx.export.pipeline import export
    from cntk2onnx.formats.load import read_model
    from cntk2onnx_conformance.cases import Case
    from cntk2onnx_conformance.comparison import Tolerance
    from cntk2onnx_conformance.tensor_sets import tensor_sets, tolerances
    from cntk2onnx_runtime.signature import Signature

    case = Case.read(folder)
    if arguments.all_outputs:
        exact = list(dict.fromkeys(output.id for output in case.outputs if not output.random))
        if not exact:
            raise Error("all its outputs are random")
        options = replace(options, outputs=exact)
    model = quantized(export(read_model(case.model), options).model, options, arguments)
    signature = Signature.of(model)
    sets = list(tensor_sets(case, model, signature))
    rtol = _QUANTIZED_RTOL.get(arguments.quantize) if arguments.rtol is None else arguments.rtol
    write_test(destination, model, sets, tolerances(case, signature, Tolerance(rtol, arguments.atol)))
