import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from cntk2onnx_runtime import InputError, PackedValue, SparseRows
from cntk2onnx_runtime.values import BATCH_AXIS

FRAMES = np.arange(1.0, 9).reshape(4, 2)
PADDED = [[[1, 2], [0, 0], [0, 0]], [[3, 4], [5, 6], [7, 8]]]


def test_shape_and_masked_count_need_no_unpacking():
    value = PackedValue(FRAMES, [1, 3])
    assert (value.shape, value.sample_shape, value.masked_count, len(value)) == ((2, 3, 2), (2,), 2, 2)
    assert np.shares_memory(value[-1], FRAMES)
    assert value.is_packed
    assert value.packed_data()[0] is FRAMES


def test_unpacks_once_even_from_many_threads():
    value = PackedValue(FRAMES, [1, 3])
    with ThreadPoolExecutor(4) as pool:
        assert len({id(data) for data in pool.map(lambda _: value.data, range(16))}) == 1
    assert_array_equal(value.data, PADDED)
    assert_array_equal(value.mask, [[True, False, False], [True, True, True]])
    assert (value.is_packed, value.masked_count) == (False, 2)
    assert_array_equal(value[1], FRAMES[1:])
    with pytest.raises(ValueError, match="already been unpacked"):
        value.packed_data()


@pytest.mark.parametrize(
    ("lengths", "axes", "message"),
    [
        ([1, 3], (), "at least one dynamic axis"),
        (None, (BATCH_AXIS,), "cannot have dynamic axes"),
        ([1, 3], (BATCH_AXIS,), "exactly one frame"),
        ([1, 2], None, "add up to 3"),
        ([5, -1], None, "none negative"),
        ([1.5, 2.5], None, "whole numbers"),
    ],
)
def test_impossible_layouts(lengths, axes, message):
    with pytest.raises(InputError, match=message):
        PackedValue(FRAMES, lengths, axes)


def test_values_without_a_sequence_axis():
    batch, static = PackedValue(FRAMES, [1] * 4, [BATCH_AXIS]), PackedValue(FRAMES)
    assert (batch.shape, batch.sample_shape, static.shape, static.sample_shape) == ((4, 2), (2,), (4, 2), (4, 2))
    assert_array_equal(list(batch), FRAMES)
    assert (batch.mask, static.mask, static.masked_count) == (None, None, 0)
    assert_array_equal(static.data, FRAMES)


def test_clone_erase_and_read_only():
    value = PackedValue(FRAMES.copy(), [1, 3])
    clone = value.deep_clone(read_only=True)
    value[0][:] = -1
    value.erase()
    assert (value.is_valid, clone.is_valid, clone.is_packed, clone.is_read_only) == (False, True, True, True)
    with pytest.raises(InputError, match="erased"):
        value.unpack()
    for array in (clone[0], clone.data):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 0
    assert_array_equal(clone.data, PADDED)
    writable = clone.deep_clone(read_only=False)
    assert not writable.is_packed
    assert writable.data.flags.writeable


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_survives_copying_between_processes(duplicate):
    assert_array_equal(duplicate(PackedValue(FRAMES, [1, 3])).data, PADDED)


@given(st.lists(st.integers(0, 5), min_size=1, max_size=6), st.booleans())
def test_packing_and_padding_are_inverses(lengths, sparse):
    sequences = [np.random.default_rng(index).integers(0, 2, (length, 3)) for index, length in enumerate(lengths)]
    packed = PackedValue.from_sequences([scipy.sparse.csr_matrix(each) for each in sequences] if sparse else sequences)
    assert [len(each) for each in packed] == lengths
    again = PackedValue.from_padded(packed.data, lengths)
    assert [each.tolist() for each in again] == [each.tolist() for each in sequences]
    assert_array_equal(again.packed_data()[0], np.concatenate(sequences))


def test_repeated_sparse_indices_add_up():
    rows = SparseRows(np.array([2, 0]), np.array([1, 1]), np.array([2.0, 3.0]), 2)
    assert_array_equal(rows.toarray(), [[0, 5], [0, 0]])
