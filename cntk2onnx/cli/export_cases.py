"""Write recorded cases in ONNX's test_data_set_N layout, to check other runtimes against CNTK."""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

from cntk2onnx.cli._terminal import printable, tell
from cntk2onnx.errors import Error


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("cases", metavar="CASES", type=Path, help="a recorded case, or a folder with cases below it")
    add("-o", "--output", metavar="FOLDER", type=Path, required=True, help="a new folder for the tests")
    add("--sequences", choices=("padded", "packed"), default="padded", help="as for convert (default: padded)")
    add("--inline-functions", action="store_true", help="use no model-local functions, for runtimes that lack them")


def execute(arguments: argparse.Namespace) -> int:
    from cntk2onnx import convert
    from cntk2onnx.backend.onnx_test_data import write_test
    from cntk2onnx_conformance.cases import Case, find_cases
    from cntk2onnx_conformance.tensor_sets import tensor_sets, tolerances
    from cntk2onnx_runtime.signature import Signature

    target: Path = arguments.output.resolve()
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise Error(f"{arguments.output} exists already; name a new folder")
    folders, written = find_cases(arguments.cases), 0
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".", suffix=".partial") as scratch:
        partial = Path(scratch, "tests")
        for folder in folders:
            try:
                case = Case.read(folder)
                exact = list(dict.fromkeys(output.id for output in case.outputs if not output.random))
                if not exact:
                    raise Error("all its outputs are random")
                model = convert(
                    case.model,
                    outputs=exact,
                    sequences=arguments.sequences,
                    inline_functions=arguments.inline_functions,
                )
                sets = list(tensor_sets(case, Signature.of(model)))
            except ValueError as error:
                tell(f"Left out {folder}: {error}")
                continue
            write_test(partial / folder.relative_to(arguments.cases), model, sets, tolerances(case))
            written += 1
        if not written:
            raise Error("no case could be exported")
        if target.exists():
            target.rmdir()
        partial.rename(target)
    print(f"Wrote {written} of {len(folders)} cases to {printable(str(arguments.output))}")
    return 0
