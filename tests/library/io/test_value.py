"""`Value` and `NDArrayView`, against the plain arrays that they stand for."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import csr_matrix

import cntk as C

quick = settings(max_examples=25, deadline=None, derandomize=True)


@quick
@given(st.lists(st.tuples(st.integers(1, 4), st.booleans()), min_size=1, max_size=4), st.booleans())
def test_a_value_pads_masks_and_gives_back_its_sequences(layout, is_sparse):
    lengths, starts = zip(*layout, strict=True)
    random = np.random.default_rng(0)
    sequences = [random.integers(0, 3, (length, 2, 3)).astype(np.float32) for length in lengths]
    x = C.sequence.input_variable((2, 3), is_sparse=is_sparse)
    value = C.Value.create(x, [csr_matrix(each.reshape(-1, 3)) if is_sparse else each for each in sequences], starts)
    assert (value.shape, value.is_sparse) == ((len(lengths), max(lengths), 2, 3), is_sparse)
    padded = value.deep_clone().data.asarray()
    for number, (sequence, back) in enumerate(zip(sequences, value.as_sequences(x), strict=True)):
        padding = max(lengths) - len(sequence)
        assert value.mask[number].tolist() == [1 + starts[number]] + [1] * (len(sequence) - 1) + [0] * padding
        np.testing.assert_array_equal(padded[number], np.pad(sequence, [(0, padding), (0, 0), (0, 0)]))
        np.testing.assert_array_equal(back.toarray().reshape(-1, 2, 3) if is_sparse else back, sequence)


def test_one_hot_takes_sequences_samples_and_shapes():
    eye = np.eye(4)
    skipping = C.Value.one_hot([[1, C.Value.ONE_HOT_SKIP], [3, 0]], 4)
    np.testing.assert_array_equal(skipping.asarray(), [[eye[1], np.zeros(4)], [eye[3], eye[0]]])
    np.testing.assert_array_equal(C.Value.one_hot(np.array([2, 0]), 4).asarray().toarray(), eye[[2, 0]])
    pairs = C.Value.one_hot([[1, 2, 3, 0]], (2, 4), np.float64)
    np.testing.assert_array_equal(pairs.asarray(), eye[[[[1, 2], [3, 0]]]])
    assert pairs.dtype == np.float64
    for wrong in ([[4]], [[-1]], [[1.5]], []):
        with pytest.raises(ValueError, match=r"one.hot"):
            C.Value.one_hot(wrong, 4)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_view_is_sliced_and_reshaped_like_an_array(is_sparse):
    array = np.arange(24, dtype=np.float32).reshape(2, 3, 4) % 5
    view = C.NDArrayView.from_data(csr_matrix(array.reshape(6, 4)) if is_sparse else array).as_shape((2, 3, 4))
    np.testing.assert_array_equal(view.slice_view((1, 0, 0), (3, 4)), array[1])
    np.testing.assert_array_equal(view.slice_view((0, 1, 2), (2, 2, 1)), array[:, 1:, 2:3])
    np.testing.assert_array_equal(view.as_shape((4, 6)), array.reshape(4, 6))
    with pytest.raises(ValueError, match="outside"):
        view.slice_view((1, 0, 0), (2, 3, 4))


def test_a_value_keeps_its_own_copy():
    array = np.ones((2, 3), np.float32)
    values = [C.Value(array), C.Value.create(C.sequence.input_variable(3), [array])]
    array[:] = 0
    for value in values:
        value.asarray()[:] = 5
        assert (value.asarray() == 1).all()


def test_a_flat_stream_feeds_an_input_of_any_shape_of_its_size(tmp_path):
    (tmp_path / "a.ctf").write_text("|x 1 2 3 4\n|x 5 6 7 8\n")
    source = C.io.MinibatchSource(
        C.io.CTFDeserializer(tmp_path / "a.ctf", {"x": C.io.StreamDef("x", 4)}), randomize=False
    )
    x = C.input_variable((2, 2))
    result = C.reduce_sum(x, axis=1).eval(source.next_minibatch(2, {x: source.streams.x}))
    np.testing.assert_array_equal(result, [[[3], [7]], [[11], [15]]])


def test_a_sparse_value_feeds_an_input_with_a_free_dimension():
    x = C.input_variable((C.FreeDimension, 3), is_sparse=True)
    rows = C.times(x, np.eye(3, dtype=np.float32))
    value = C.Value.one_hot([[2, 0], [1, 1]], (2, 3))
    for data in (value, C.Value(value.data.as_shape((2, 2, 3)))):
        np.testing.assert_array_equal(rows.eval({x: data}), np.eye(3)[[[2, 0], [1, 1]]])
