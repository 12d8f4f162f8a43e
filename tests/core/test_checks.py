import numpy as np
import onnxscript.optimizer
import pytest

from cntk2onnx import core
from cntk2onnx.core.primitives.random import frequency
from cntk2onnx.core.target import CUDA, ONNXRUNTIME, PORTABLE
from cntk2onnx.errors import GraphError
from tests.core_runs import compile_graph, op_types, runner

OPTIMIZERS = {"onnxruntime": lambda model: model, "onnxscript": onnxscript.optimizer.optimize}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("target", [ONNXRUNTIME, CUDA], ids=["onnxruntime", "cuda"])
def test_a_bad_index_fails_even_where_no_gather_would(target, optimizer):
    ids = core.leaf("ids", np.int64, [core.symbol("rows"), 2])
    flat = core.reshape(core.checked_indices(ids, 5, "the ids"), [core.size(ids.shape)])
    run = runner(OPTIMIZERS[optimizer](compile_graph([ids], [flat], target=target)))
    assert run([[0, 4]])[0].tolist() == [0, 4]
    assert run(np.zeros((0, 2), np.int64))[0].size == 0
    for wrong in (-1, 5, -(2**63), 2**63 - 1, 2**32):
        with pytest.raises(Exception, match="every index of the ids must be from 0 to 4"):
            run([[0, 1], [wrong, 2]])


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.bool_])
@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_a_requirement_survives_optimizers(shape, dtype, optimizer):
    x, holds = core.leaf("x", dtype, shape), core.leaf("holds", np.bool_, ())
    y = core.reshape(core.require(x, holds, "it must hold"), [core.size(shape), 1])
    run, ones = runner(OPTIMIZERS[optimizer](compile_graph([x, holds], [y]))), np.ones(shape, dtype)
    assert run(ones, True)[0].ravel().tolist() == ones.ravel().tolist()
    with pytest.raises(Exception, match="it must hold"):
        run(ones, False)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_the_checks_of_sampling_weights_survive_optimizers(optimizer):
    weights = core.leaf("weights", np.float32, [2])
    run = runner(OPTIMIZERS[optimizer](compile_graph([weights], [frequency(weights, 8)])))
    assert run(np.float32([1, 3]))[0].tolist() == [2, 6]
    for wrong, message in ([2, -1], "not_negative"), ([0, 0], "too_few_classes"):
        with pytest.raises(Exception, match=message):
            run(np.float32(wrong))


def test_indices_that_conversion_can_judge_need_no_check():
    best = core.argmax(core.leaf("x", np.float32, [2, 5]), 1)
    assert core.checked_indices(best, 5, "it") is best
    assert core.checked_indices(best, 4, "it") is not best
    with pytest.raises(GraphError, match="from 0 to 4"):
        core.checked_indices(core.constant([-1], np.int64), 5, "it")


def test_a_portable_file_has_no_checks():
    ids, holds = core.leaf("ids", np.int64, [2]), core.leaf("holds", np.bool_, ())
    y = -core.require(core.checked_indices(ids, 5, "it"), holds, "it must hold")
    assert op_types(compile_graph([ids, holds], [y], target=PORTABLE)) == ["Neg"]
