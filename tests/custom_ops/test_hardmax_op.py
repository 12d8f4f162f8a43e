import numpy as np
import pytest

from cntk2onnx_custom_ops import HARDMAX
from tests.custom_op_models import run_op


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int64])
@pytest.mark.parametrize("shape", [(1,), (5,), (9, 4), (2, 3, 4), (3, 1), (0, 4)])
def test_marks_the_first_of_tied_maxima(dtype, shape):
    x = np.random.default_rng(0).integers(-2, 1, shape).astype(dtype)
    expected = np.eye(shape[-1], dtype=dtype)[x.argmax(-1)]
    np.testing.assert_array_equal(run_op(HARDMAX, "Hardmax", x), expected, strict=True)


def test_tells_apart_doubles_that_round_to_one_float():
    assert run_op(HARDMAX, "Hardmax", [1, 1 + 1e-12]).tolist() == [0, 1]


def test_infinities():
    assert run_op(HARDMAX, "Hardmax", [[-np.inf, -np.inf], [0, np.inf]]).tolist() == [[1, 0], [0, 1]]
