import re
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from cntk2onnx_custom_ops import DOMAINS, SEQUENCES, function_protos
from cntk2onnx_custom_ops.compiler import scripts
from cntk2onnx_custom_ops.library import COMPILED

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def calls():
    return [(script.opset.domain, script.name) for script in scripts()]


def meaning(body, written_names, outer=None):
    """A hash of what it computes. onnxscript makes up names, and orders a loop's states by their hashes."""
    values = {name: hash(name) for name in body.input} if outer is None else outer | {x.name: 0 for x in body.input}

    def plain(attribute):
        if attribute.HasField("g"):
            return meaning(attribute.g, written_names, values)
        if attribute.HasField("t"):
            array = onnx.numpy_helper.to_array(attribute.t)
            return array.dtype.name, array.shape, array.tobytes()
        return repr(onnx.helper.get_attribute_value(attribute))

    for node in body.node:
        inputs = [values[name] if name else 0 for name in node.input]
        if node.op_type == "Loop":
            inputs[2:] = sorted(inputs[2:])
        attributes = frozenset((attribute.name, plain(attribute)) for attribute in node.attribute)
        label = frozenset(written_names.intersection(node.output))
        values |= dict.fromkeys(node.output, hash((node.domain, node.op_type, *inputs, attributes, label)))
    return hash(tuple(sorted(values[getattr(x, "name", x)] for x in body.output)))


def test_the_compiled_text_is_what_the_scripts_say(calls):
    advice = "run `python -m cntk2onnx_custom_ops.compiler`"
    shipped = onnx.parser.parse_model(COMPILED.read_text("utf-8")).functions
    assert [(function.domain, function.name) for function in shipped] == calls, advice
    for script, function in zip(scripts(), shipped, strict=True):
        names = set(script.function.__code__.co_varnames)
        assert meaning(function, names) == meaning(script.to_function_proto(), names), advice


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
