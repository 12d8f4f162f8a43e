"""The outcome of checking one model against one reference, and where a difference begins."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from cntk2onnx_conformance.comparison import Row, Verdict

_NOTICEABLE = 0.1
"""A share of the tolerance that rounding alone rarely uses."""
_GROWTH = 10
"""A node whose error is this many times that of its operands has added its own."""
_DELAYS = ("PastValue", "FutureValue")


@dataclass
class Result:
    name: str
    rows: list[Row] = field(default_factory=list)
    error: str = ""
    """Why the check could not be finished."""
    divergence: Row | None = None

    @property
    def verdict(self) -> Verdict:
        verdicts = {row.verdict for row in self.rows}
        if "mismatch" in verdicts:
            return "mismatch"
        return "error" if self.error else "ok" if "ok" in verdicts else "skipped"

    @property
    def nodes(self) -> list[Row]:
        return [row for row in self.rows if row.kind == "node"]

    @property
    def outputs_and_gradients(self) -> list[Row]:
        return [row for row in self.rows if row.kind != "node"]


def first_divergence(nodes: Sequence[Row]) -> Row | None:
    """The node at which a mismatch begins. `nodes` has operands before their users, except around loops.

    That need not be the first one to fail: an error may start below the tolerance, and a loop carries it to every
    node in the loop. So we follow it upstream, and take the first node that did not merely inherit it.
    """
    failed = next((node for node in nodes if node.verdict == "mismatch"), None)
    if failed is None:
        return None
    by_id = {node.id: node for node in nodes}
    upstream: dict[str, list[Row]] = {}
    waiting = [failed]
    while waiting:
        node = waiting.pop()
        if node.id not in upstream:
            upstream[node.id] = [by_id[key] for key in node.operands if key in by_id and by_id[key].worst > _NOTICEABLE]
            waiting += upstream[node.id]
    return next((node for node in nodes if node.id in upstream and _adds_error(node, upstream[node.id])), failed)


def _adds_error(node: Row, faulty_operands: Sequence[Row]) -> bool:
    """Whether it is off in some frame in which its operands are right."""
    if not faulty_operands:
        return True
    own = np.concatenate(node.shares)
    theirs = [np.concatenate(operand.shares) for operand in faulty_operands]
    if node.op in _DELAYS or any(shares.shape != own.shape for shares in theirs):
        return False
    return bool(((own > _NOTICEABLE) & (own > _GROWTH * np.max(theirs, axis=0))).any())
