"""The converter against real CNTK, on every recorded case."""

import onnx
import pytest

import cntk2onnx
from cntk2onnx.formats.load import read_model
from cntk2onnx.graph.index import GraphIndex
from cntk2onnx.lowering.ops.registry import all_ops
from cntk2onnx_conformance import selfcheck
from cntk2onnx_conformance.cases import Case
from cntk2onnx_conformance.comparison import Tolerance
from cntk2onnx_conformance.reports import details
from cntk2onnx_conformance.verify import verify_case
from cntk2onnx_runtime import Session
from tests.recorded import FOLDERS, case_name

NOT_RECORDABLE = {
    "LegacyReshape": "CNTK 2.7 does not load this legacy node",
    "TimeReverse": "CNTK 2.7 does not load this legacy node",
    "UserFunction": "it computes whatever its owner's Python code does",
}


def has_sequences(folder):
    return '"layout": "sequence"' in (folder / "case.json").read_text()


@pytest.mark.parametrize(
    ("folder", "sequences"),
    [
        pytest.param(folder, sequences, id=f"{case_name(folder)}-{sequences}")
        for folder in FOLDERS
        for sequences in ("padded", "packed")
        if sequences == "padded" or has_sequences(folder)
    ],
)
def test_values_and_gradients_are_cntks(folder, sequences):
    def convert(path, outputs, gradients):
        model = cntk2onnx.convert(path, outputs=outputs, gradients=gradients, sequences=sequences)
        onnx.checker.check_model(model, full_check=True)
        if not gradients:
            selfcheck.check(model)
        return Session(model, threads=1)

    result = verify_case(folder, convert, Tolerance())
    assert not result.error
    assert [f"{row.kind} {row.label}: {details(row)}" for row in result.rows if row.verdict == "mismatch"] == []
    assert {row.id for row in result.rows if row.skipped} == {x.id for x in Case.read(folder).outputs if x.random}


def test_every_op_is_in_a_case_or_has_a_reason_not_to_be():
    functions = [f for folder in FOLDERS for f in GraphIndex(read_model(Case.read(folder).model)).enclosing]
    covered = {f.attributes["op_name"] if f.op == "UserFunction" else f.op for f in functions}
    assert set(all_ops()) - covered == set(NOT_RECORDABLE)
