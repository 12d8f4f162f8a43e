"""Compare a CNTK or ONNX model's results with what CNTK computed.

Give folders of recorded cases, or a MODEL and one reference: a recorded case, an .npz file or a Text Format file.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from cntk2onnx.cli._data import add_stream_flag, stream_aliases
from cntk2onnx.cli._options import add_build_flags, add_tolerance_flags, build_options
from cntk2onnx.cli._plugins import add_plugin_flag
from cntk2onnx.cli._session import add_device_flag, converted_session
from cntk2onnx.cli._terminal import printable, table, tell
from cntk2onnx.errors import Error

if TYPE_CHECKING:
    from cntk2onnx.graph.model import GraphFunction
    from cntk2onnx_conformance.comparison import Tolerance
    from cntk2onnx_conformance.result import Result
    from cntk2onnx_runtime import Session

_EXIT_STATUS = {"ok": 0, "mismatch": 1, "error": 2, "skipped": 2}
_STANDARD_OUTPUT = "-"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s CASES... [options]\n       %(prog)s MODEL REFERENCE [options]"
    parser.add_argument("paths", metavar="PATH", type=Path, nargs="+", help=argparse.SUPPRESS)
    add = parser.add_argument
    add_tolerance_flags(parser)
    add_device_flag(parser)
    add("--sequences", choices=("padded", "packed"), default="padded", help="how to convert (default: padded)")
    add_stream_flag(parser)
    add(
        "--expected",
        metavar="[NODE=]FILE",
        action="append",
        default=[],
        help="what CNTK's write action produced for one node; may be repeated",
    )
    add_build_flags(parser)
    add = parser.add_argument_group("reports").add_argument
    add("--json", metavar="FILE", nargs="?", const=_STANDARD_OUTPUT, help="write JSON; with no FILE, print it")
    add("--junit", metavar="FILE", help="write JUnit XML")
    add("--html", metavar="FILE", help="write a self-contained page with plots")
    add("-q", "--quiet", action="store_true", help="print only the cases that do not pass")
    add_plugin_flag(parser)


def execute(arguments: argparse.Namespace) -> int:
    from cntk2onnx_conformance import page, reports
    from cntk2onnx_runtime.backend import import_onnxruntime
    from cntk2onnx_runtime.files import atomic_write

    import_onnxruntime()
    forms = ((arguments.json, reports.to_json), (arguments.junit, reports.to_junit), (arguments.html, page.to_html))
    wanted = [(path, render) for path, render in forms if path is not None]
    _check_report_paths([path for path, _ in wanted], arguments)
    prints_report = any(path == _STANDARD_OUTPUT for path, _ in wanted)

    results = []
    for result in _results(arguments):
        results.append(result)
        if not (prints_report or (arguments.quiet and result.verdict == "ok")):
            print(*_lines(result), sep="\n", flush=True)
        if result.error:
            tell(f"cntk2onnx: error: {result.name}: {result.error}")
    print(reports.summary(results), file=sys.stderr if prints_report else sys.stdout)
    for path, render in wanted:
        if path == _STANDARD_OUTPUT:
            sys.stdout.buffer.write(render(results))
        else:
            with atomic_write(path) as file:
                file.write(render(results))
    return _EXIT_STATUS[reports.overall(results)]


def _results(arguments: argparse.Namespace) -> Iterator[Result]:
    from cntk2onnx.export.options import Options
    from cntk2onnx.formats.load import is_onnx, read_model
    from cntk2onnx_conformance.cases import find_cases
    from cntk2onnx_conformance.comparison import Tolerance
    from cntk2onnx_conformance.verify import verify_case, verify_export
    from cntk2onnx_runtime import Session, SetupError

    def convert(model: Path, outputs: Sequence[str], gradients: Sequence[str]) -> Session:
        try:
            return _converted(arguments, read_model(model), outputs, gradients)
        except Error as error:  # The conformance package knows only the runtime's errors.
            raise SetupError(str(error)) from error

    for path in arguments.paths:
        path.stat()
    options = build_options(arguments)
    if options != Options(sequences=options.sequences) and arguments.paths[0].is_file() and is_onnx(arguments.paths[0]):
        raise Error(f"{arguments.paths[0]} is exported already, so the options of convert do not apply")
    tolerance = Tolerance(arguments.rtol, arguments.atol)
    model, references = (None, arguments.paths) if arguments.paths[0].is_dir() else _split(arguments.paths)
    if model and len(references) == 1 and not references[0].is_dir():
        yield _against_data(arguments, model, references[0], tolerance)
        return
    if arguments.stream or arguments.expected:
        raise Error("--stream and --expected go with a MODEL and a data file, not with recorded cases")
    folders = [folder for reference in references for folder in find_cases(reference)]
    if model and is_onnx(model):
        session = Session(model, arguments.device)
        yield from (verify_export(folder, session, tolerance) for folder in folders)
    else:
        # Recorded gradients are sums over sequences of unequal length, which a portable file cannot take at once.
        gradients = options.resolved_target().ragged
        yield from (verify_case(folder, convert, tolerance, model, gradients=gradients) for folder in folders)


def _split(paths: Sequence[Path]) -> tuple[Path, Sequence[Path]]:
    if len(paths) == 1:
        raise Error(f"give {paths[0]} a reference to compare with: a recorded case, an .npz or a Text Format file")
    return paths[0], paths[1:]


def _converted(
    arguments: argparse.Namespace, root: GraphFunction, outputs: Sequence[str], gradients: Sequence[str] = ()
) -> Session:
    options = replace(build_options(arguments), outputs=outputs or None, gradients=gradients)
    return converted_session(root, options, arguments.device)


def _against_data(arguments: argparse.Namespace, model: Path, reference: Path, tolerance: Tolerance) -> Result:
    from cntk2onnx.cli._reference import expected_files, referenced_nodes
    from cntk2onnx.formats.load import is_onnx, read_model
    from cntk2onnx_conformance.data_reference import verify_data
    from cntk2onnx_runtime import Session
    from cntk2onnx_runtime.data import open_data

    aliases = stream_aliases(arguments)
    with open_data(reference) as data:
        if is_onnx(model):
            session = Session(model, arguments.device)
            names = [entry.name for entry in session.signature.outputs if entry.role == "value"]
            return verify_data(session, data, tolerance, aliases, expected_files(arguments.expected, names, names))
        root = read_model(model)
        nodes = referenced_nodes(root, data.names, aliases, arguments.expected)
        session = _converted(arguments, root, nodes.outputs)
        return verify_data(session, data, tolerance, nodes.aliases, nodes.files, nodes.inner)


def _lines(result: Result) -> Iterable[str]:
    from cntk2onnx_conformance.reports import describe_node, details

    yield f"{printable(result.name)}: {result.verdict}"
    cells = [("kind", "name", "max abs", "max rel", "verdict", "")]
    shown = [*result.outputs_and_gradients, *filter(None, [result.divergence])]
    if not result.outputs_and_gradients:
        shown = result.nodes
    for row in shown:
        errors = ("-", "-") if row.skipped else (f"{row.absolute:.2e}", f"{row.relative:.2e}")
        cells.append((row.kind, row.label, *errors, row.verdict, details(row)))
    if len(cells) > 1:
        yield table(cells)
    if result.divergence:
        yield f"  First diverging node: {printable(describe_node(result.divergence))}"
    elif result.nodes:
        yield f"  No inner node diverges ({len(result.nodes)} compared)."


def _check_report_paths(paths: Sequence[str], arguments: argparse.Namespace) -> None:
    """Runs before the work. It also catches `--json MODEL CASES`, which argparse reads as a report named MODEL."""
    from cntk2onnx_conformance.cases import DESCRIPTION
    from cntk2onnx_runtime.files import writable_target

    targets = [Path(path) if path == _STANDARD_OUTPUT else writable_target(path) for path in paths]
    if len(set(targets)) < len(targets):
        raise Error("two reports would go to the same place")
    expected = (path for each in arguments.expected for path in (each, each.partition("=")[2]))
    read = {Path(os.path.realpath(path)) for path in (*expected, *arguments.paths)}
    for target in targets:
        if target.is_file() and (target in read or target.name == DESCRIPTION or _is_binary(target)):
            raise Error(f"a report would replace {target}, which is a model or its data; choose another name")


def _is_binary(path: Path) -> bool:
    with path.open("rb") as file:
        return b"\0" in file.read(1 << 16)
