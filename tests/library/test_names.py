"""The smaller things that CNTK scripts touch, and what is refused."""

import importlib
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import _cntk_py
import cntk as C
from cntk import _missing
from tests.doc_examples import DOCS
from tests.user_functions import SEQUENCES, Custom, assert_sequences

REFUSED = [name for name, value in vars(_missing).items() if str(value.__doc__).startswith("Not available")]


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_missing_says_so_and_is_listed(name):
    with pytest.raises(ValueError, match=f"{name} is not available: .+"):
        (getattr(C, name, None) or getattr(C.debugging, name))()
    assert f"`{name}`" in (DOCS / "missing.md").read_text("utf-8")


def test_contrib_says_that_it_is_missing():
    with pytest.raises(ImportError, match="is not available"):
        importlib.import_module("cntk.contrib.netopt.factorization")


def test_seeds_count_up_until_one_is_fixed():
    def draws():
        return C.parameter(4, C.glorot_uniform()).value.tolist(), C.dropout(C.placeholder(), 0.5).attributes["rngSeed"]

    try:
        _cntk_py.set_fixed_random_seed(7)
        assert draws() == draws()
        assert draws()[1] == 7
    finally:
        _cntk_py.reset_random_seed(0)
    first, second = draws(), draws()
    assert first[0] != second[0]
    assert first[1] != second[1]


def test_a_name_finds_the_node_and_not_the_placeholder_for_it():
    x, inner = C.input_variable(2), C.placeholder(name="h")
    model = C.as_block(inner * 2, [(inner, C.relu(x, name="h"))], "Twice")
    assert model.h.op_name == "ReLU"


def test_a_model_loads_from_bytes_with_its_custom_attributes(tmp_path):
    model = C.layers.Dense(2, init=1)(C.input_variable(4 / 2))
    model.custom_attributes["classes"] = ["cat", "dog"]
    model.save(tmp_path / "model")
    loaded = C.load_model((tmp_path / "model").read_bytes())
    assert loaded.custom_attributes == {"classes": ["cat", "dog"]}
    assert_array_equal(loaded.eval([[1, 2]]), [[3, 3]])


def test_restore_continues_the_random_draws_or_changes_nothing(tmp_path):
    def build(size):
        return C.parameter(1, name="a") + C.parameter(size, name="b") + C.random.uniform(3, seed=5)

    saved, resumed, other = build(3), build(3), build(1)
    saved.a.value = np.float32([9])
    saved.eval()
    saved.save(tmp_path / "model")
    resumed.restore(tmp_path / "model")
    assert_array_equal(resumed.eval(), saved.eval())
    with pytest.raises(ValueError, match=re.escape("'b' (float32, shape (3,)) where the function has")):
        other.restore(tmp_path / "model")
    assert other.a.value == 0


def test_a_parameter_of_unknown_type_takes_its_operands():
    weights = C.parameter((C.InferredDimension, 1), 1, C.cntk_py.DataType_Unknown)
    C.times(C.input_variable(2, np.float64), weights)
    assert (weights.value.dtype, weights.get_data_type()) == (np.float64, C.cntk_py.DataType_Double)


def test_keras_counts_the_batch_axis_in_an_index():
    x = C.input_variable((2, 3))
    C.set_global_option("align_axis", 1)
    try:
        assert x[:, 1:].shape == (1, 3)
    finally:
        C.set_global_option("align_axis", 0)
    assert x[:, 1:].shape == (2, 2)


def test_a_converter_may_keep_or_drop_the_op_that_it_is_given():
    x = C.input_variable(2)
    model = C.layers.Activation(C.negate)(C.negate(C.negate(x)))
    wrapped, dropped = (
        C.misc.convert(model, lambda op: op.op_name == "Negate", converter)
        for converter in (lambda op: op + 1, lambda op: op.inputs[0])
    )
    data = {x: [[2, 5]]}
    assert_array_equal([f.eval(data) for f in (model, wrapped, dropped)], [[[-2, -5]], [[-1, -4]], [[2, 5]]])


def test_a_user_function_can_work_on_values_and_be_an_operand():
    def doubled(value):
        assert value.shape() == value.data().shape() == (2, 3, 2)
        return C.Value([2 * frames for frames in value.as_sequences()])

    x = C.sequence.input_variable(2, needs_gradient=True)
    function = Custom(x, doubled, lambda state, gradient: doubled(gradient))
    function.as_numpy = False
    model = 3 * function
    assert_sequences(model.eval(SEQUENCES), [6 * frames for frames in SEQUENCES])
    assert_allclose(np.concatenate(model.grad(SEQUENCES)), np.full((4, 2), 6))


def test_a_graph_is_printed_with_the_inside_of_its_blocks(capsys):
    C.debugging.dump_function(C.layers.Dense(2, name="out")(C.input_variable(3, name="x")))
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "out: Dense(x: Tensor[3]) -> Tensor[2]"
    assert {line.split()[0] for line in lines[1:]} == {"Dense", "Input", "Plus", "Times", "Parameter"}


@pytest.mark.parametrize("format", list(C.ModelFormat))
def test_save_makes_the_folders_that_are_missing(format, tmp_path):
    C.relu(C.input_variable(2)).save(tmp_path / "models" / "today" / "relu", format)
    assert (tmp_path / "models" / "today" / "relu").stat().st_size
