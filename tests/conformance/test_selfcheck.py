import numpy as np
import pytest

from cntk2onnx_conformance.selfcheck import SelfCheckError, check
from tests.runtime.models import build, doubler, entry, node


def model(nodes, constants=None, layout="batch", shape=(3,), **more):
    x, y = entry("x", layout, shape), entry("y", layout, shape, role="value")
    if layout == "sequence":
        nodes = [*nodes, node("Identity", ["time_lengths"], ["y_lengths"])]
    return build([x], [y], nodes, constants, **more)


ACROSS_THE_BATCH = [node("Softmax", ["x"], ["y"], axis=0)]
WRONG_SIZE = [node("Reshape", ["x", "size"], ["y"])], {"size": np.array([7, 11, 13])}


@pytest.mark.parametrize("encoding", ["dense", "sparse", "ids"])
@pytest.mark.parametrize("layout", ["batch", "frames", "packed"])
def test_a_sound_file_passes(layout, encoding):
    assert "a batch agrees" in check(doubler(layout, encoding))


def test_a_leak_between_samples_is_found():
    with pytest.raises(SelfCheckError, match="output 'y', sample 0"):
        check(model(ACROSS_THE_BATCH))


def test_a_leak_is_found_with_a_fixed_batch_size():
    with pytest.raises(SelfCheckError, match="run alone"):
        check(model(ACROSS_THE_BATCH, batch_size=4))


def test_reading_the_padding_is_found():
    total = node("ReduceSum", ["x", "time"], ["y"], keepdims=0)
    x, y = entry("x", "sequence", (3,)), entry("y", "batch", (3,), role="value")
    with pytest.raises(SelfCheckError, match="output 'y', sample 1"):
        check(build([x], [y], [total], {"time": np.array([1])}))


def test_passing_the_padding_on_is_found():
    with pytest.raises(SelfCheckError, match="padding of the output 'y'"):
        check(doubler("sequence"))


def test_a_model_that_declares_mixing_is_only_run():
    assert "mixes the samples" in check(model(ACROSS_THE_BATCH, mixes_batch=True))


def test_a_file_that_cannot_run_is_refused():
    with pytest.raises(SelfCheckError, match="does not run"):
        check(model(*WRONG_SIZE))


def test_a_free_dimension_that_made_up_data_does_not_fit_is_no_fault():
    assert "was not run" in check(model(*WRONG_SIZE, shape=(None,)))


def test_nan_results_are_no_fault():
    assert "a batch agrees" in check(model([node("Neg", ["x"], ["minus"]), node("Sqrt", ["minus"], ["y"])]))


def test_a_result_that_rounding_decides_is_no_fault():
    # Stands for a kernel that rounds by batch size, ahead of something that magnifies the last bit.
    nodes = [
        node("Size", ["x"], ["count"]),
        node("Cast", ["count"], ["real"], to=1),
        node("Mul", ["real", "tiny"], ["rounding"]),
        node("Add", ["x", "rounding"], ["rounded"]),
        node("Mul", ["rounded", "huge"], ["angle"]),
        node("Sin", ["angle"], ["y"]),
    ]
    assert "could not be compared" in check(model(nodes, {"tiny": np.float32(3e-8), "huge": np.float32(1e6)}))
