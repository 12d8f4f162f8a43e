"""Show what is in a CNTK model and what convert would make of it, or describe an exported ONNX file."""

from __future__ import annotations

import argparse
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from cntk2onnx.cli._data import stream_aliases
from cntk2onnx.cli._interface import describe_interface, dropped_lines, dropped_names, interface_table, shape_text
from cntk2onnx.cli._options import add_export_flags, add_quantization_flags, export_options, quantized
from cntk2onnx.cli._plugins import add_plugin_flag
from cntk2onnx.cli._terminal import printable, table
from cntk2onnx.errors import Error

if TYPE_CHECKING:
    import onnx

Report = dict[str, Any]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a CNTK model, or an ONNX file")
    parser.add_argument("--json", action="store_true", help="print JSON in place of tables")
    add_export_flags(parser)
    add_quantization_flags(parser)
    add_plugin_flag(parser)


def execute(arguments: argparse.Namespace) -> int:
    import json

    from cntk2onnx.api import check_quantization
    from cntk2onnx.formats.load import is_onnx

    check_quantization(arguments.quantize, arguments.calibrate, stream_aliases(arguments))
    report = _onnx_report(arguments) if is_onnx(arguments.model) else _cntk_report(arguments)
    print(json.dumps(report, indent=2) if arguments.json else "\n\n".join(_sections(report)))
    return 0


def _onnx_report(arguments: argparse.Namespace) -> Report:
    from cntk2onnx.backend.onnx_file import read_onnx
    from cntk2onnx.export.options import Options

    if export_options(arguments) != Options():
        raise Error(f"{arguments.model} is exported already, so the options of convert do not apply")
    return {"onnx": _describe_onnx(read_onnx(arguments.model))}


def _describe_onnx(model: onnx.ModelProto) -> Report:
    from cntk2onnx.backend.cuda_kernels import nodes_without_kernel

    lacking = sorted(nodes_without_kernel(model).items())
    return describe_interface(model) | {
        "weights": sum(math.prod(tensor.dims) for tensor in model.graph.initializer),
        "without_cuda_kernel": [{"op": op, "dtype": dtype, "count": count} for (op, dtype), count in lacking],
    }


def _cntk_report(arguments: argparse.Namespace) -> Report:
    from cntk2onnx.export.pipeline import export
    from cntk2onnx.export.summary import summarize
    from cntk2onnx.formats.load import read_model

    root, options = read_model(arguments.model), export_options(arguments)
    report = summarize(root, options.shapes) | {"onnx": None, "dropped": None, "error": None}
    try:
        exported = export(root, options)
        report["onnx"] = _describe_onnx(quantized(exported.model, options, arguments))
        report["dropped"] = dropped_names(exported.roles)
    except Error as error:
        report["error"] = str(error)
    return report


def _sections(report: Report) -> Iterator[str]:
    if "inputs" in report:
        yield _variables("Inputs", report["inputs"], "role")
        yield _variables("Outputs", report["outputs"], "role", "op")
        yield _variables("Named nodes", report["nodes"], "op", "block")
        stored = [(kind, report[kind]) for kind in ("parameters", "constants")]
        rows = [
            (kind, f"{x['values']:,} values", f"{x['tensors']:,} tensors", f"{x['bytes']:,} bytes")
            for kind, x in stored
        ]
        yield f"Weights\n{table(rows)}"
        yield _listing("Unsupported nodes", [(text,) for text in report["unsupported"]])
    if exported := report["onnx"]:
        yield "\n".join(["ONNX interface", interface_table(exported), *dropped_lines(report.get("dropped") or {})])
        lacking = [(f"{x['count']} x", x["op"], x["dtype"]) for x in exported["without_cuda_kernel"]]
        yield f"ONNX weights: {exported['weights']:,} values\n" + _listing("Nodes that CUDA leaves to the CPU", lacking)
    else:
        yield "\n  ".join(["Convert would refuse it:", *map(printable, report["error"].split("\n"))])


def _variables(title: str, variables: Sequence[Mapping[str, Any]], *extra: str) -> str:
    rows = [("name", "id", "type", "axes", "shape", *extra)]
    for x in variables:
        dtype = f"{x['dtype'] or '?'}{' sparse' if x['sparse'] else ''}"
        axes = "?" if x["dynamic_axes"] is None else ", ".join(x["dynamic_axes"]) or "-"
        rows.append((x["name"] or "-", x["id"], dtype, axes, shape_text(x["shape"]), *(x[key] for key in extra)))
    if all(x["name"] == x["id"] for x in variables):  # As in every legacy file.
        rows = [(row[0], *row[2:]) for row in rows]
    return _listing(title, rows if variables else [])


def _listing(title: str, rows: Sequence[Sequence[str]]) -> str:
    return f"{title}\n{table(rows)}" if rows else f"{title}: none"
