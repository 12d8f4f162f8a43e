"""Checks a model against a recorded case."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from cntk2onnx_conformance.calls import calls
from cntk2onnx_conformance.cases import Case, CaseVariable
from cntk2onnx_conformance.comparison import Kind, Row, Tolerance, tell_apart
from cntk2onnx_conformance.result import Result, first_divergence
from cntk2onnx_conformance.values import run_afresh, with_role
from cntk2onnx_runtime import DataError, InputError, RunError, Session, SetupError
from cntk2onnx_runtime.errors import quoted

Convert = Callable[[Path, Sequence[str], Sequence[str]], Session]
"""Converts and loads a CNTK file, given the ids of the outputs and of the variables to differentiate, if any."""
_REFUSALS = (DataError, InputError, RunError, SetupError, OSError)
"""These end the check of one case. Anything else is a bug of ours, and must show as such."""


def verify_case(
    folder: Path, convert: Convert, tolerance: Tolerance, model: Path | None = None, *, gradients: bool = True
) -> Result:
    """Checks the conversion of the case's own CNTK file, or of `model` in its place.

    Outputs, inner nodes and gradients each get their own conversion, because asking for more changes the graph.
    """
    result = Result(str(folder))
    try:
        case = Case.read(folder)
        path, outputs = model or case.model, _ids(case.outputs)
        result.rows += _compare(case, "output", case.outputs, convert(path, outputs, ()), tolerance)
        if case.nodes:
            result.rows += _compare(case, "node", case.nodes, convert(path, _ids(case.nodes), ()), tolerance)
            result.divergence = first_divergence(result.nodes)
        if not gradients:
            skipped = [Row("gradient", x.id, x.name, skipped="the target is for inference") for x in case.gradients]
            tell_apart(skipped)
            result.rows += skipped
        elif case.gradients:
            session = convert(path, outputs[:1], _ids(case.gradients))
            result.rows += _compare(case, "gradient", case.gradients, session, tolerance)
    except _REFUSALS as error:
        result.error = str(error)
    return result


def verify_export(folder: Path, session: Session, tolerance: Tolerance) -> Result:
    """Checks an ONNX file as it is, on whatever part of the case it computes."""
    result = Result(str(folder))
    try:
        case = Case.read(folder)
        values = [entry.id for entry in with_role(session.signature.outputs, "value")]
        if not with_role(session.signature.outputs, "gradient"):
            inner = [node for node in case.nodes if node.id in values and node.id not in _ids(case.outputs)]
            result.rows += _compare(case, "output", case.outputs, session, tolerance)
            result.rows += _compare(case, "node", inner, session, tolerance)
            if inner:
                result.divergence = first_divergence(result.nodes)
        elif values[:1] == _ids(case.outputs[:1]):  # Its values are those of training, which the case does not have.
            result.rows += _compare(case, "gradient", case.gradients, session, tolerance)
        if result.verdict == "skipped":
            names = quoted(entry.name for entry in session.signature.outputs)
            raise DataError(f"the case has nothing to compare with the file's outputs {names}")
    except _REFUSALS as error:
        result.error = str(error)
    return result


def _ids(variables: Sequence[CaseVariable]) -> list[str]:
    return list(dict.fromkeys(variable.id for variable in variables))


def _compare(
    case: Case, kind: Kind, variables: Sequence[CaseVariable], session: Session, tolerance: Tolerance
) -> list[Row]:
    role = "gradient" if kind == "gradient" else "value"
    entries = {entry.id: entry for entry in with_role(session.signature.outputs, role)}
    rows, compared = [], []
    for variable in variables:
        row = Row(kind, variable.id, variable.name, variable.op, variable.operands)
        rows.append(row)
        if variable.random:
            row.skipped = "it depends on random draws"
        elif variable.id not in entries:
            row.skipped = "the file does not compute it"
        else:
            compared.append((row, variable))
    tell_apart(rows)
    if not compared:
        return rows
    dtypes = {variable.dtype for variable in case.inputs + case.outputs}
    for call in calls(case, session.signature):
        computed = run_afresh(session, call.inputs())
        for row, variable in compared:
            entry = entries[variable.id]
            allowed = tolerance.for_reference(dtypes | {variable.dtype}, case.rtol, case.atol)
            row.add(computed[entry.name], call.expected(entry, variable.key), allowed, call.feed.index)
    return rows
