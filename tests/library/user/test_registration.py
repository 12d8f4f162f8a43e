import json
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxscript import opset13, script
from onnxscript import opset18 as op

import cntk2onnx as C
from cntk._user import loading
from cntk2onnx.cli import main
from cntk2onnx.lowering.ops import user
from cntk2onnx_runtime import Session
from tests.doc_examples import run_examples
from tests.user_functions import SEQUENCES, Custom, SumAndProduct, assert_sequences, square

NAME = "tests.user_functions.SumAndProduct"
DATA = {"a": SEQUENCES, "b": [s + 2 for s in SEQUENCES]}
EXPECTED = [s * (s + 2) - (2 * s + 2) for s in SEQUENCES]


@script(default_opset=op)
def sum_and_product(a, b):
    return a + b, a * b


@script(default_opset=op)
def sum_and_product_backward(a, b, of_sum, of_product):
    return of_sum + of_product * b, of_sum + of_product * a


def from_ops(inputs, state):
    return [inputs[0] + inputs[1], inputs[0] * inputs[1]]


def pair():
    return C.user_function(SumAndProduct(*(C.sequence.input_variable(2, name=name) for name in "ab"), "pair"))


@pytest.fixture
def saved(tmp_path):
    total, product = pair().outputs
    C.minus(product, total, name="y").save(tmp_path / "pair.model")
    return str(tmp_path / "pair.model")


def plain(model, **options):
    exported = C.convert(model, keep_sequence_axis=True, **options)
    onnx.checker.check_model(exported, full_check=True)
    return Session(exported)


def test_a_class_that_the_script_has_defined_is_found(saved):
    assert_sequences(C.load_model(saved).eval(DATA), EXPECTED)


def test_a_class_that_was_unknown_on_loading_can_be_registered_later(saved, monkeypatch):
    monkeypatch.delitem(loading.known_classes, ("tests.user_functions", "SumAndProduct"))
    model = C.load_model(saved)
    with pytest.raises(C.UnsupportedError, match=rf"'pair'.*register_equivalent\('{NAME}'.*--inputs and --outputs"):
        model.eval(DATA)
    assert model.shape == (-2,)
    C.register_user_function(SumAndProduct)
    assert model.shape == (2,)
    for each in (model, C.load_model(saved)):
        assert_sequences(each.eval(DATA), EXPECTED)
    with pytest.raises(C.UnsupportedError, match=r"only as Python code.*register_equivalent.*--inputs and --outputs"):
        C.convert(saved)


def test_the_module_that_a_file_names_is_not_imported(tmp_path, monkeypatch):
    (tmp_path / "named_in_file.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    kind = type("Named", (Custom,), {"__module__": "named_in_file"})
    C.user_function(kind(C.input_variable(2), abs)).save(tmp_path / "named.model")
    with pytest.raises(C.UnsupportedError, match=r"named_in_file\.Named"):
        C.Session(C.load_model(tmp_path / "named.model"))
    assert "named_in_file" not in sys.modules


def test_loading_restores_outputs_that_nothing_uses(tmp_path):
    pair().save(tmp_path / "pair.model")
    C.Function.register_udf_deserialize_callback(NAME, SumAndProduct.deserialize)
    assert [x.name for x in C.load_model(tmp_path / "pair.model").outputs] == ["sum", "product"]


@pytest.mark.parametrize("inline_functions", [False, True])
@pytest.mark.parametrize(
    "equivalent", [{"equivalent": from_ops}, {"equivalent": sum_and_product, "backward": sum_and_product_backward}]
)
def test_an_equivalent_gives_plain_onnx_with_gradients(saved, equivalent, inline_functions):
    C.register_equivalent(NAME, **equivalent)
    session = plain(saved, gradients=["a"], inline_functions=inline_functions)
    results = session.run(DATA | {"y_gradient": SEQUENCES})
    assert_sequences(results["y"], EXPECTED)
    assert_sequences(results["a_gradient"], [s * (s + 1) for s in SEQUENCES])


def test_an_equivalent_from_ops_can_be_inside_a_recurrence():
    C.register_equivalent(Custom, lambda inputs, state: C.square(inputs[0]))
    before = C.placeholder(1)
    y = square(C.sequence.input_variable(1, name="x") + C.sequence.past_value(before))
    y.replace_placeholders({before: y.output})
    assert_sequences(plain(y).run({"x": [np.ones((3, 1), np.float32)]})["custom"], [np.float32([[1], [4], [25]])])


@pytest.mark.parametrize(
    ("equivalent", "cause"),
    [
        (lambda inputs, state: inputs[0], "uses 2 outputs"),
        (lambda inputs, state: [x * C.parameter(2) for x in inputs], "not an input of it or a constant"),
        (lambda inputs, state: [C.dropout(x, 0.5) for x in inputs], "cannot have state"),
        (sum_and_product, "no gradient; register one with backward="),
        (sum_and_product_backward, "takes 4 inputs, and is given 2"),
    ],
)
def test_equivalents_that_do_not_fit(saved, equivalent, cause):
    C.register_equivalent(NAME, equivalent)
    with pytest.raises(C.Error, match=cause):
        C.convert(saved, gradients=["a"])


def test_shapes_that_onnx_cannot_infer_are_declared_and_checked():
    @script()
    def where_positive(x):
        return op.Compress(x, op.ReduceMax(x, [0], keepdims=0) > 0.0, axis=1)

    y = square(C.input_variable(2, name="x"))
    C.register_equivalent(Custom, where_positive)
    with pytest.raises(C.GraphError, match="shapes="):
        C.convert(y)
    C.register_equivalent(Custom, where_positive, shapes=[(1,)])
    session = plain(y)
    assert session.run({"x": SEQUENCES[1]})["custom"].tolist() == [[2]]
    with pytest.raises(ValueError, match="another shape"):
        session.run({"x": SEQUENCES[0]})


def test_a_script_whose_ops_have_changed_is_refused():
    @script()
    def mean(x):
        return opset13.ReduceMean(x, axes=[1])

    with pytest.raises(C.Error, match="ReduceMean of opset 13"):
        C.register_equivalent(Custom, mean)


def test_a_plugin_on_the_command_line(saved, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["convert", saved]) == 2
    assert "--plugin" in capsys.readouterr().err
    Path("broken.py").write_text("\n1 / 0")
    assert main(["convert", saved, "--plugin", "broken.py"]) == 2
    assert "broken.py failed at line 2: ZeroDivisionError" in capsys.readouterr().err

    Path("plugin.py").write_text(
        f"import cntk2onnx as C\nC.register_equivalent('{NAME}', lambda x, state: [x[0], x[1] * 3])"
    )
    assert main(["inspect", saved, "--json", "--plugin", "plugin.py"]) == 0
    assert json.loads(capsys.readouterr().out)["unsupported"] == []
    assert main(["convert", saved, "--plugin", "plugin.py"]) == 0
    assert_sequences(Session("pair.onnx").run(DATA)["y"], [2 * s + 6 for s in SEQUENCES])
    frames = np.concatenate(SEQUENCES)
    np.savez("reference.npz", a=frames, b=frames + 2, y=2 * frames + 6)
    user.equivalents.clear()
    assert main(["verify", saved, "reference.npz", "--plugin", "plugin.py"]) == 0


def test_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_examples("user-functions.md")
    data = names["data"]
    scripted = Session(names["from_script"]).run({"x": data, "y_gradient": np.ones_like(data)})
    from_its_ops = Session(names["from_ops"]).run({"x": data})
    for value in (names["value"], names["loaded"].eval(data), from_its_ops["y"], scripted["y"]):
        assert value.tolist() == [[6, 1, 11]]
    assert names["gradient"].tolist() == scripted["x_gradient"].tolist() == [[2.5, 0, 2.5]]
