import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from cntk2onnx_conformance.comparison import Row, Tolerance
from cntk2onnx_conformance.values import RecordedValue
from cntk2onnx_runtime import PackedValue

DEFAULT = Tolerance().for_reference(["float32"])
tensors = arrays(np.float32, array_shapes(min_dims=0, min_side=0))


def compare(computed, expected, tolerance=DEFAULT):
    row = Row("output", "y")
    row.add(
        *(v if isinstance(v, RecordedValue) else RecordedValue(np.asarray(v)) for v in (computed, expected)), tolerance
    )
    return row


@given(tensors)
def test_any_tensor_matches_itself_even_with_no_tolerance(tensor):
    row = compare(tensor, tensor, Tolerance(0, 0))
    assert (row.verdict, row.absolute, row.relative, row.histogram.sum()) == ("ok", 0, 0, tensor.size)


@given(st.data(), st.floats(0, 2), st.floats(0, 2))
def test_the_verdict_is_numpys(data, rtol, atol):
    numbers = st.sampled_from([np.nan, np.inf, -np.inf, 0.0]) | st.floats(-3, 3)
    computed, expected = (data.draw(arrays(np.float64, (3, 2), elements=numbers)) for _ in range(2))
    row = compare(computed, expected, Tolerance(rtol, atol))
    assert row.wrong == (~np.isclose(computed, expected, rtol, atol, equal_nan=True)).sum()
    assert row.histogram[6:].sum() == row.wrong


def test_errors_and_the_first_difference():
    row = compare([[1.0, 0.5], [4.0, 13.0]], [[1.0, 0.0], [2.0, 10.0]])
    assert (row.absolute, row.relative, row.wrong, row.count) == (3, 1, 3, 4)
    assert row.fault == "batch 0, at [0, 1]: 0.5, expected 0"


@pytest.mark.parametrize(
    ("tolerance", "largest", "bounds"),
    [
        (DEFAULT, 20, (1e-4, 2e-3)),
        (DEFAULT, 0, (1e-4, 1e-5)),
        (DEFAULT, 1e30, (1e-4, 0.1)),
        (Tolerance().for_reference(["float64"]), 1, (1e-6, 1e-6)),
        (Tolerance().for_reference(["float64", "float16"]), 1, (1e-2, 1e-2)),
        (Tolerance().for_reference(["float32"], rtol=0.1, atol=0.2), 1, (0.1, 0.2)),
        (Tolerance(1e-7, 1e-9).for_reference(["float32"], rtol=0.1, atol=0.2), 1, (1e-7, 1e-9)),
        (Tolerance(rtol=1e-7).for_reference(["float32"]), 2, (1e-7, 2e-7)),
    ],
)
def test_tolerances(tolerance, largest, bounds):
    assert tolerance.bounds(np.array([0, -largest, np.inf])) == pytest.approx(bounds)


@pytest.mark.parametrize(
    ("computed", "fault"),
    [
        (RecordedValue(np.zeros(3), np.array([1, 2])), "lengths [1 2], expected [2 1]"),
        (RecordedValue(np.zeros((3, 1)), np.array([2, 1])), "shape (3, 1), expected (3,)"),
        (RecordedValue(np.zeros(3, np.float32), np.array([2, 1])), "type float32, expected float64"),
        (RecordedValue.of(PackedValue.from_padded(np.array([[0, 0], [0, np.nan]]), [2, 1])), "the padding is not zero"),
    ],
)
def test_equal_numbers_in_another_form_do_not_match(computed, fault):
    assert compare(computed, RecordedValue(np.zeros(3), np.array([2, 1]))).fault == f"batch 0: {fault}"
