"""Results in the forms that programs read: JSON and JUnit XML."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any
from xml.etree import ElementTree

from cntk2onnx_conformance.comparison import Row, Verdict
from cntk2onnx_conformance.result import Result


def overall(results: Sequence[Result]) -> Verdict:
    verdicts = {result.verdict for result in results}
    by_weight: tuple[Verdict, ...] = ("mismatch", "error", "ok")
    return next((verdict for verdict in by_weight if verdict in verdicts), "skipped")


def summary(results: Sequence[Result]) -> str:
    counts = Counter(result.verdict for result in results)
    rare: dict[Verdict, str] = {"error": "could not be checked", "skipped": "skipped"}
    parts = [f"{counts['ok']} passed", f"{counts['mismatch']} failed"]
    return ", ".join(parts + [f"{counts[verdict]} {words}" for verdict, words in rare.items() if counts[verdict]])


def details(row: Row) -> str:
    if row.wrong:
        return f"{row.wrong} of {row.count} values differ, first in {row.fault}"
    return row.fault or row.skipped


def describe_node(row: Row) -> str:
    return f"{row.name} ({row.op}, id {row.id})" if row.name not in ("", row.id) else f"{row.id} ({row.op})"


def to_json(results: Sequence[Result]) -> bytes:
    cases = [
        {
            "name": result.name,
            "verdict": result.verdict,
            "error": result.error or None,
            "first_diverging_node": result.divergence and _row_as_json(result.divergence),
            "rows": [_row_as_json(row) for row in result.rows],
        }
        for result in results
    ]
    return json.dumps({"verdict": overall(results), "cases": cases}, indent=2, allow_nan=False).encode() + b"\n"


def _row_as_json(row: Row) -> dict[str, Any]:
    errors = {"max_abs_error": row.absolute, "max_rel_error": row.relative, "tolerance_used": row.worst}
    return {
        "kind": row.kind,
        "id": row.id,
        "name": row.name,
        "op": row.op or None,
        "verdict": row.verdict,
        **{key: error if math.isfinite(error) and not row.skipped else None for key, error in errors.items()},
        "values": row.count,
        "wrong_values": row.wrong,
        "details": details(row) or None,
    }


def to_junit(results: Sequence[Result]) -> bytes:
    """A suite for each case, with a test for each output and gradient and one for all inner nodes."""
    root = ElementTree.Element("testsuites", name="cntk2onnx verify")
    for result in results:
        suite = ElementTree.SubElement(root, "testsuite", name=_xml_text(result.name))
        for row in result.outputs_and_gradients:
            _add_test(suite, f"{row.kind} {row.label}", "skipped" if row.skipped else "failure", details(row))
        if result.nodes:
            node = result.divergence
            _add_test(suite, "inner nodes", "failure", f"first diverging: {describe_node(node)}" if node else "")
        if result.error:
            _add_test(suite, "check", "error", result.error)
    for element in (root, *root):
        counted = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
        element.attrib.update({key: str(len(element.findall(f".//{tag}"))) for key, tag in counted.items()})
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, "utf-8", xml_declaration=True)
    return document + b"\n"


def _add_test(suite: ElementTree.Element, name: str, outcome: str, message: str) -> None:
    """A test with no message has passed."""
    test = ElementTree.SubElement(suite, "testcase", classname=suite.attrib["name"], name=_xml_text(name))
    if message:
        ElementTree.SubElement(test, outcome, message=_xml_text(message))


def _xml_text(text: str) -> str:
    """XML has no way to write most control characters."""
    return "".join(c if c.isprintable() else "\N{REPLACEMENT CHARACTER}" for c in text.replace("\n", " "))
