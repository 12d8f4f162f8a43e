"""Rewrites the table in docs/ops.md from the docstrings of the registered ops."""

import inspect
import re
from pathlib import Path

from cntk2onnx.lowering.ops.registry import Op, all_ops

PAGE = Path(__file__).parents[1] / "docs" / "ops.md"
MARKER = "<!-- conformance/make_ops_table.py writes the rest of this page. -->\n"


def row(name: str, op: Op) -> str:
    summary = (inspect.getdoc(op.translate) or "").splitlines()[0]
    escaped = re.sub(r"[*|<]", r"\\\g<0>", summary)
    return f"| `{name}` | {escaped}{' Needs whole sequences.' if op.along_sequence else ''} |\n"


def current_page() -> str:
    introduction = PAGE.read_text("utf-8").partition(MARKER)[0]
    rows = "".join(row(name, op) for name, op in sorted(all_ops().items()))
    return f"{introduction}{MARKER}\n| Op | Computes |\n|---|---|\n{rows}"


if __name__ == "__main__":
    PAGE.write_text(current_page(), "utf-8")
