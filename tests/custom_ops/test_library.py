import importlib
import re
import subprocess
import sys
from pathlib import Path

import onnx
import onnxscript
import pytest

from cntk2onnx_custom_ops import DOMAINS, SEQUENCES, function_protos

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def calls():
    modules = [importlib.import_module(domain.replace("cntk2onnx", "cntk2onnx_custom_ops")) for domain in DOMAINS]
    members = [member for module in modules for member in vars(module).values()]
    return [(member.opset.domain, member.name) for member in members if isinstance(member, onnxscript.OnnxFunction)]


def test_callees_come_first_and_once():
    functions = function_protos([(SEQUENCES, "Last"), (SEQUENCES, "First"), (SEQUENCES, "Last")])
    assert [function.name for function in functions] == ["Starts", "Pick", "First", "Last"]


def test_the_order_of_calls_does_not_matter(calls):
    assert function_protos(calls) == function_protos(reversed(calls))


def test_functions_are_valid_and_name_no_file(calls):
    opsets = [onnx.helper.make_opsetid(*item) for item in {"": 18, **DOMAINS}.items()]
    graph = onnx.helper.make_graph([], "empty", [], [])
    model = onnx.helper.make_model(graph, functions=function_protos(calls), opset_imports=opsets, ir_version=8)
    onnx.checker.check_model(model, full_check=True)
    assert b".py" not in model.SerializeToString()
    assert not any(function.value_info or function.metadata_props for function in model.functions)


def test_the_manual_gives_the_signature_of_every_op(calls):
    documented = re.findall(r"^\| `(\w+\(.*?\))` \|", (ROOT / "docs/custom-ops.md").read_text("utf-8"), re.MULTILINE)
    assert sorted(documented) == sorted(f"{f.name}({', '.join(f.input)})" for f in function_protos(calls))


@pytest.mark.parametrize("call", [("ai.onnx.ml", "Pack"), (SEQUENCES, "Hardmax"), (SEQUENCES, "domain")])
def test_unknown_ops_are_refused(call):
    with pytest.raises(ValueError, match=r"no custom domain|has no op"):
        function_protos([call])


def test_onnx_is_not_imported_until_an_op_is_needed():
    code = "import sys, cntk2onnx_custom_ops as ops; ops.function_protos([]); sys.exit('onnx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT / "custom_ops").returncode == 0
