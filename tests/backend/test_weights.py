import numpy as np
import pytest

import cntk as C
from cntk2onnx import core
from cntk2onnx.core.target import TARGETS
from tests.core_runs import compile_graph, runner

rng = np.random.default_rng(0)
WEIGHT, ROWS = rng.normal(size=(60, 40)).astype(np.float32), rng.normal(size=(2, 60)).astype(np.float32)
every_target = pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)


def stored_and_result(build, target):
    x = core.leaf("x", np.float32, ROWS.shape)
    model = compile_graph([x], [build(x)], target=target)
    return sum(np.prod(tensor.dims) for tensor in model.graph.initializer), runner(model)(ROWS)[0]


@every_target
def test_a_weight_that_is_read_in_several_forms_is_stored_once(target):
    def tied(x):
        weight = core.constant(WEIGHT)
        return core.matmul(core.matmul(x, weight), core.swap_last(weight) * 2) + core.reduce_sum(
            core.matmul(x, -weight), 1
        )

    stored, result = stored_and_result(tied, target)
    assert WEIGHT.size <= stored < WEIGHT.size + 20
    np.testing.assert_allclose(result, ROWS @ WEIGHT @ WEIGHT.T * 2 - (ROWS @ WEIGHT).sum(1, keepdims=True), atol=1e-3)


@every_target
def test_a_weight_that_is_read_in_one_form_is_stored_in_that_form(target):
    x = core.leaf("x", np.float32, ROWS.shape)
    model = compile_graph([x], [core.matmul(x, core.swap_last(core.constant(WEIGHT.T)) * 2)], target=target)
    assert [node.op_type for node in model.graph.node] == ["MatMul"]


@every_target
def test_equal_weights_are_stored_once_and_nearly_equal_ones_apart(target):
    other = WEIGHT.copy()
    other[7, 3] += 1
    weights = WEIGHT, WEIGHT.copy(), other
    stored, result = stored_and_result(
        lambda x: core.concat([core.matmul(x, core.constant(w)) for w in weights], 1), target
    )
    assert stored == 2 * WEIGHT.size
    np.testing.assert_allclose(result, ROWS @ np.hstack(weights), atol=1e-4)


@every_target
def test_a_form_that_equals_its_weight_is_not_made_from_itself(target):
    def frozen(x):
        weight = core.squeeze(core.unsqueeze(core.constant(WEIGHT), 0), 0)
        return core.matmul(core.matmul(x, weight), core.swap_last(weight))

    np.testing.assert_allclose(stored_and_result(frozen, target)[1], ROWS @ WEIGHT @ WEIGHT.T, atol=1e-3)


@every_target
def test_an_identity_matrix_is_not_stored(target):
    stored, result = stored_and_result(lambda x: core.matmul(x, core.constant(np.eye(60), np.float32)), target)
    assert stored <= 2 * 60
    assert result.tolist() == ROWS.tolist()


def test_a_form_of_a_repeated_weight_can_be_divided_by_a_root():
    weight, data = np.random.default_rng(0).random((2, 1, 32, 96), np.float32)
    w, x = C.constant(weight[0]), C.input_variable((32, 96))
    model = (w * 0.5) / (C.sqrt(x) + 1) + w * w * x
    np.testing.assert_allclose(model.eval(data), weight * 0.5 / (np.sqrt(data) + 1) + weight**2 * data, rtol=1e-5)
