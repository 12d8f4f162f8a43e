import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy.sparse import csr_matrix

from cntk2onnx_runtime import InputError, PackedValue, SparseRows
from cntk2onnx_runtime.inputs import Input
from cntk2onnx_runtime.lone_matrix import LoneMatrix
from tests.runtime.models import entry

LAYOUTS = ["static", "batch", "frames", "sequence", "packed"]


def matrix_of(rows, width=4, dtype=np.float32):
    indices = [index for row in rows for index in row]
    parts = np.arange(1, len(indices) + 1, dtype=dtype), np.int32(indices), np.cumsum([0, *map(len, rows)])
    return csr_matrix(parts, (len(rows), width))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("listed", [False, True])
@given(st.lists(st.lists(st.integers(0, 3), max_size=2), min_size=1, max_size=3))
def test_it_gives_what_the_general_way_gives(layout, listed, rows):
    x, matrix, quick, general = entry("x", layout, (4,), "sparse"), matrix_of(rows), {}, {}
    if found := LoneMatrix(x).encode([matrix] if listed else matrix, quick):
        same = SparseRows.of(matrix)
        np.testing.assert_equal(found, Input(x).encode([same] if listed else same, general))
    assert quick.keys() == general.keys()
    for name, tensor in general.items():
        assert_array_equal(quick[name], tensor, strict=True)


@pytest.mark.parametrize("layout", LAYOUTS)
@given(st.lists(st.lists(st.integers(0, 3), max_size=2), min_size=1, max_size=3), st.booleans())
def test_a_packed_value_gives_what_its_sequences_give(layout, rows, apart):
    x, matrix, quick, general = entry("x", layout, (4,), "sparse"), matrix_of(rows), {}, {}
    value = PackedValue(matrix, [1] * len(rows) if apart else [len(rows)])
    if found := LoneMatrix(x).encode(value, quick):
        np.testing.assert_equal(found, Input(x).encode(list(value), general))
    np.testing.assert_equal(quick, general)


def test_it_takes_one_row_and_one_hot_sequences():
    assert LoneMatrix(entry("x", "batch", (4,), "sparse")).encode(matrix_of([[0, 3]]), {})
    assert LoneMatrix(entry("x", "sequence", (4,), "sparse")).encode([matrix_of([[2], [0]])], {})
    assert LoneMatrix(entry("x", "packed", (4,), "sparse")).encode(PackedValue(matrix_of([[2], [0]]), [2]), {})


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (matrix_of([[1], [4]]), "index 4 is outside"),
        (matrix_of([[1, -1]]), "index -1 is outside"),
        (matrix_of([[1]], width=5), "5 wide"),
        (matrix_of([[1]], dtype=np.complex64), "cannot be converted"),
    ],
)
def test_faults_still_get_their_messages(matrix, message):
    with pytest.raises(InputError, match=message):
        Input(entry("x", "packed", (4,), "sparse")).encode([matrix], {})
