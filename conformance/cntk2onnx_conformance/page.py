"""Results as one HTML page that loads nothing and runs no script."""

from __future__ import annotations

import math
from collections.abc import Sequence
from html import escape
from importlib.resources import files

from cntk2onnx_conformance.comparison import DECADES, Row
from cntk2onnx_conformance.reports import describe_node, details, overall, summary
from cntk2onnx_conformance.result import Result

_HEADLINES = {
    "ok": "The results match the reference",
    "mismatch": "The results differ from the reference",
    "error": "The check is incomplete",
    "skipped": "Nothing could be compared",
}
_WIDTH, _HEIGHT, _LEFT, _MARGIN = 900, 190, 64, 12
_BAR, _BAR_HEIGHT = 10, 22


def to_html(results: Sequence[Result]) -> bytes:
    verdict = overall(results)
    worst = [(result.name, max((row.worst for row in result.rows), default=0)) for result in results if result.rows]
    overview = _chart("Largest error of each case", worst) if len(worst) > 1 else ""
    failures_first = sorted(results, key=lambda result: result.verdict in ("ok", "skipped"))
    page = f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>cntk2onnx verify: {summary(results)}</title>
<style>{files(__package__).joinpath("page.css").read_text("utf-8")}</style>
<h1 class="{verdict}">{_HEADLINES[verdict]}</h1>
<p>{summary(results)}. Plots show errors as multiples of the tolerance, which is the dashed line.</p>
{overview}
{"".join(_section(result, is_open=len(results) == 1 or result.verdict != "ok") for result in failures_first)}
</html>
"""
    return page.encode(errors="backslashreplace")


def _section(result: Result, is_open: bool) -> str:
    parts = [f"<summary>{_badge(result.verdict)} {escape(result.name)}</summary>"]
    if result.error:
        parts.append(f'<pre class="error">{escape(result.error)}</pre>')
    if result.divergence:
        parts.append(f"<p>First diverging node: <strong>{escape(describe_node(result.divergence))}</strong></p>")
    if result.outputs_and_gradients:
        parts.append(_table(result.outputs_and_gradients))
    if nodes := result.nodes:
        points = [(describe_node(node), node.worst) for node in nodes]
        marked = next((index for index, node in enumerate(nodes) if node is result.divergence), None)
        parts.append(_chart("Largest error of each inner node, from the inputs to the outputs", points, marked))
        parts.append(f"<details><summary>All {len(nodes)} inner nodes</summary>{_table(nodes)}</details>")
    return f'<details class="case"{" open" * is_open}>{"".join(parts)}</details>\n'


def _badge(verdict: str) -> str:
    return f'<span class="badge {verdict}">{verdict}</span>'


def _table(rows: Sequence[Row]) -> str:
    titles = ("Kind", "Name", "Max abs error", "Max rel error", "Spread of errors", "Verdict")
    lines = ["".join(f"<th>{title}" for title in titles)]
    for row in rows:
        errors = ("", "") if row.skipped else (f"{row.absolute:.2e}", f"{row.relative:.2e}")
        verdict = f"{_badge(row.verdict)} <small>{escape(details(row))}</small>"
        cells = (escape(row.op or row.kind), escape(row.label), *errors, _histogram(row), verdict)
        lines.append("".join(f"<td>{cell}" for cell in cells))
    return f'<div class="scroll"><table>{"".join(f"<tr>{line}" for line in lines)}</table></div>'


def _histogram(row: Row) -> str:
    """A bar for each power of ten. Heights are logarithmic, so that one wrong value among millions shows."""
    if not row.count:
        return ""
    bars = []
    for index, (decade, count) in enumerate(zip(DECADES, row.histogram.tolist(), strict=False)):
        if count:
            height = 3 + (_BAR_HEIGHT - 3) * math.log1p(count) / math.log1p(row.count)
            size = f"above 1e{decade}" if decade == DECADES[-2] else f"up to 1e{decade + 1}"
            bars.append(
                f'<rect class="{"mismatch" if decade >= 0 else "ok"}" x="{index * _BAR + 1}" width="{_BAR - 2}" '
                f'y="{_BAR_HEIGHT - height:.1f}" height="{height:.1f}"><title>{count} values, {size}</title></rect>'
            )
    width, limit = len(row.histogram) * _BAR, DECADES.index(0) * _BAR
    lines = f'<path class="grid" d="M0 {_BAR_HEIGHT}H{width}"/><path class="limit" d="M{limit} 0V{_BAR_HEIGHT}"/>'
    return f'<svg width="{width}" height="{_BAR_HEIGHT + 1}" role="img">{"".join(bars)}{lines}</svg>'


def _chart(title: str, points: Sequence[tuple[str, float]], marked: int | None = None) -> str:
    """A dot for each (label, share of the tolerance), on a logarithmic scale. `marked` gets a ring."""

    def height_of(share: float) -> float:
        decade = math.log10(min(max(share, 10.0 ** DECADES[0]), 10.0 ** DECADES[-1]))
        return round(_MARGIN + (_HEIGHT - 2 * _MARGIN) * (DECADES[-1] - decade) / (len(DECADES) - 1), 1)

    shapes = []
    for decade in DECADES[::3]:
        y, label = height_of(10.0**decade), f"1e{decade}" if decade else "tolerance"
        shapes.append(f'<path class="{"grid" if decade else "limit"}" d="M{_LEFT} {y}H{_WIDTH}"/>')
        shapes.append(f'<text x="{_LEFT - 6}" y="{y + 4}">{label}</text>')
    radius = 4 if len(points) < 150 else 2
    for index, (label, share) in enumerate(points):
        place = f'cx="{_LEFT + (_WIDTH - _LEFT) * (index + 0.5) / len(points):.1f}" cy="{height_of(share)}"'
        tip = f"<title>{escape(label)}: {share:.3g}</title>"
        shapes.append(f'<circle class="{"mismatch" if share > 1 else "ok"}" {place} r="{radius}">{tip}</circle>')
        if index == marked:
            shapes.append(f'<circle class="ring" {place} r="9"/>')
    plot = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{title}">{"".join(shapes)}</svg>'
    return f"<figure><figcaption>{title}</figcaption>{plot}</figure>"
