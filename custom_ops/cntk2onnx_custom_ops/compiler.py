"""Compiles the scripts to ONNX text. After changing one, run `python -m cntk2onnx_custom_ops.compiler`.

The text ships with the package, because importing onnxscript takes longer than converting most models.
"""

from __future__ import annotations

import importlib

import onnx
import onnx.printer
import onnxscript

from cntk2onnx_custom_ops.library import COMPILED, DOMAINS

_HEADER = """\
# Generated from the scripts by `python -m cntk2onnx_custom_ops.compiler`. Do not edit.
<ir_version: 8, opset_import: ["" : 18]>
library () => () {}
"""


def scripts() -> list[onnxscript.OnnxFunction[..., object]]:
    modules = [importlib.import_module(f"{__package__}.{domain.rpartition('.')[2]}") for domain in DOMAINS]
    return [x for module in modules for x in vars(module).values() if isinstance(x, onnxscript.OnnxFunction)]


def _text(function: onnx.FunctionProto) -> str:
    # onnxscript reads a bare annotation such as INT64 as a scalar, and IR version 8 has no such field.
    function.ClearField("value_info")
    for node in function.node:
        node.ClearField("name")
    return onnx.printer.to_text(function)


if __name__ == "__main__":
    texts = [_text(script.to_function_proto()) + "\n" for script in scripts()]
    COMPILED.write_text("\n".join([_HEADER, *texts]), encoding="utf-8", newline="\n")
