"""Data that could be read in two ways gets one answer, whether it comes through Session, a file or a Spark column."""

from functools import cache

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from scipy.sparse import csr_matrix

from cntk2onnx_runtime import DataError, InputError, PackedValue, Session, SparseRows
from cntk2onnx_runtime.columns import InputColumn
from cntk2onnx_runtime.data import match_streams, open_data
from tests.runtime import models

EYE = np.eye(4)
FRAMES = np.arange(14.0).reshape(7, 2)
AMBIGUOUS = "could be token ids, or samples"


@cache
def doubler(*arguments):
    return Session(models.doubler(*arguments), threads=1)


def as_lists(result):
    return [(each / 2).tolist() for each in result]


def through_array(session, integers, _):
    return as_lists(session.run({"x": np.array(integers)})["y"])


def through_lists(session, integers, _):
    return as_lists(session.run({"x": integers})["y"])


def through_file(session, integers, folder):
    np.save(folder / "data.npy", integers)
    return run_file(session, folder / "data.npy")


def through_column(session, integers, _):
    column = pa.array(integers)
    source = InputColumn.of("c", column.type, session.signature.inputs[0])
    source.check(column)
    return as_lists(session.run({"x": source.read(column)})["y"])


def run_file(session, path, aliases=None):
    entries = session.signature.inputs
    with open_data(path) as data:
        # Batches of 4 have the shape of a sample, which must not bring back a doubt that the whole array has not.
        batches = data.read(entries, match_streams(data, entries, aliases), 4)
        return [row for batch in batches for row in as_lists(batch.run_on(session)["y"])]


@pytest.mark.parametrize("through", [through_array, through_lists, through_file, through_column])
@pytest.mark.parametrize(
    ("layout", "encoding", "integers", "reading"),
    [
        ("batch", "sparse", [3, 0, 2, 1, 1], "ids"),
        ("batch", "ids", [0, 0, 1, 0, 1], "ids"),
        ("batch", "sparse", [[2, 0, 1, 0], [0, 1, 0, 9]], "samples"),
        ("batch", "ids", [[0, 0, 1, 0]], "samples"),
        ("frames", "sparse", [[2, 0, 1], [0, 1, 3]], "ids"),
        ("frames", "sparse", [[2, 0, 1, 0], [0, 1, 0, 3]], None),
        ("frames", "sparse", [[2, 0, 1, 0], [0, 1, 0, 9]], None),
        ("packed", "sparse", [[3, 3, 2, 1]], None),
        ("packed", "sparse", [[[3, 3, 2, 1]], [[0, 0, 7, 0]]], "samples"),
        ("uniform", "sparse", [[0, 1, 0, 0]], None),
        ("packed", "ids", [[0, 1, 0, 0], [1, 1, 0, 0]], None),
        ("packed", "ids", [[0, 1, 0, 0]] * 4 + [[3, 3, 2, 1]], "ids"),
        ("frames", "dense", [[2, 0, 1, 0]], "samples"),
    ],
)
def test_integers(tmp_path, through, layout, encoding, integers, reading):
    session = doubler(layout, encoding)
    if reading is None:
        with pytest.raises((InputError, DataError), match=AMBIGUOUS):
            through(session, integers, tmp_path)
    else:
        assert through(session, integers, tmp_path) == (EYE[integers].tolist() if reading == "ids" else integers)


@pytest.mark.parametrize("through", [through_array, through_lists, through_file])
@pytest.mark.parametrize("layout", ["batch", "frames", "packed"])
def test_as_many_ids_as_a_sample_has_numbers(tmp_path, through, layout):
    with pytest.raises((InputError, DataError), match=AMBIGUOUS):
        through(doubler(layout, "sparse"), [0, 0, 1, 0], tmp_path)


def test_the_ways_to_say_which():
    ids, session = [0, 0, 1, 0], doubler("frames", "sparse")
    assert as_lists(session.run({"x": np.float32([ids])})["y"]) == [ids]
    assert as_lists(session.run({"x": [ids, [0, 0.5, 0, 0]]})["y"]) == [ids, [0, 0.5, 0, 0]]
    assert as_lists(session.run({"x": SparseRows.one_hot(ids, 4)})["y"]) == EYE[ids].tolist()
    for form in (PackedValue(ids, [4]), ([ids], [4])):
        assert as_lists(session.run({"x": form})["y"]) == [EYE[ids].tolist()]


@pytest.mark.parametrize(
    ("value", "lengths"),
    [
        ((FRAMES, [3, 4]), [3, 4]),
        ((csr_matrix(FRAMES), np.int32([3, 4])), [3, 4]),
        ((FRAMES, None), [7]),
        ((FRAMES, [True] * 7), [1] * 7),
        (([FRAMES[:2], FRAMES[2:]], np.array([True, True])), [2, 5]),
        ([np.ma.masked_equal(FRAMES, -1)], [7]),
    ],
)
@pytest.mark.parametrize("layout", ["sequence", "packed", "uniform"])
def test_lengths_and_start_flags_are_honoured(layout, value, lengths):
    result = doubler(layout, "dense", (2,)).run({"x": value})["y"]
    assert result.lengths.tolist() == lengths
    assert_array_equal(np.concatenate(result), 2 * FRAMES)


MASKED = np.ma.masked_equal([[1.0], [-999.0]], -999)


@pytest.mark.parametrize(
    ("layout", "value", "message"),
    [
        ("packed", (np.ones(7), [3, 4]), "frames with their lengths, or a batch of two"),
        ("packed", (np.ones((7, 1)), [3, 3]), "does not fit 2 sequences of 6 frames"),
        ("packed", (np.ones((2, 1)), [True, False]), "cannot continue a sequence"),
        ("packed", (np.ones((2, 1)), [True]), "1 start flags for 2 sequences"),
        ("batch", (np.ones((2, 1)), [True, True]), "for an input with a sequence axis"),
        ("packed", (np.ones((2, 1)), np.ones((2, 1), bool)), "a mask is not taken"),
        *((layout, MASKED, "masked value") for layout in ("static", "batch", "packed")),
        *(("packed", form, "masked value") for form in ([MASKED], [list(MASKED)], (MASKED, [2]), (MASKED,) * 3)),
    ],
)
def test_what_has_no_one_reading(layout, value, message):
    with pytest.raises(InputError, match=message):
        doubler(layout, "dense", (1,)).run({"x": value})


def test_a_packed_value_keeps_no_mask():
    for make in (lambda: PackedValue(MASKED, [2]), lambda: PackedValue.from_sequences([MASKED])):
        with pytest.raises(InputError, match="masked value"):
            make()


PADDED = np.arange(12.0).reshape(2, 3, 2)


@pytest.mark.parametrize(
    ("x", "others"),
    [
        (PADDED, {"seq_lengths": [1, 2]}),
        (PADDED, {"n": [[3.0], [2.0]]}),
        (PADDED, {"X.lengths": [1, 3]}),
        (PADDED, {"y": [0, 1], "y_lengths": [1, 3]}),
        (PADDED, {"mask": [[True, True, False], [True, True, True]]}),
        (PADDED, {"pad": [[[1.0], [0.0], [0.0]], [[0.0], [0.0], [0.0]]]}),
        (PADDED, {"m": [[2, 0, 0], [2, 1, 0]]}),
        (PADDED, {"attentionMask": [[1, 0, 1], [1, 1, 0]]}),
        (PADDED, {"mask": np.repeat([[[1], [0], [0]], [[1], [1], [0]]], 2, axis=2)}),
        (PADDED, {"seqlen": [0, 2]}),
        (FRAMES, {"seq_id": [4, 4, 4, 1, 1, 1, 1]}),
        (FRAMES, {"starts": [True, False, False, True, False, False, False]}),
        (FRAMES, {"sizes": [3, 4]}),
        (FRAMES, {"offsets": [0, 3, 7]}),
        (FRAMES, {"starts": [0, 3]}),
        (FRAMES, {"splits": [3]}),
        (FRAMES, {"engine_id": [4, 4, 4, 1, 1, 1, 1]}),
        (FRAMES, {"patient": [7.0, 7, 8, 8, 8, 9, 9]}),
        (FRAMES, {"cycle": [1, 2, 3, 1, 2, 3, 4]}),
        (FRAMES, {"done": [0, 0, 1, 0, 0, 0, 1]}),
    ],
)
def test_lengths_under_another_name_are_not_passed_over(tmp_path, x, others):
    np.savez(tmp_path / "data.npz", x=x, **others)
    name = list(others)[-1]
    with pytest.raises(DataError, match=f"the array '{name}' looks as if.*--stream {name}=x.lengths"):
        run_file(doubler("packed", "dense", (2,)), tmp_path / "data.npz")


@pytest.mark.parametrize(
    ("x", "others"),
    [
        (PADDED, {"labels": [1, 2], "y_test": [2, 1], "names": ["a", "b"], "weights": [0.5, 2], "ids": [0, 1]}),
        (PADDED, {"seq_lengths": [3, 3], "mask": np.ones((2, 3), bool), "tags": [[0, 1, 0], [1, 1, 1]]}),
        (PADDED, {"trainY": [1, 2], "sample_weight": [1.0, 1.0], "ids": [1, 2], "tags": [[0, 0, 1], [0, 1, 1]]}),
        (FRAMES, {"mean": [0.0, 1.0], "seq_id": [3] * 7, "starts": [1, 0, 0, 0, 0, 0, 0]}),
        (FRAMES, {"time": np.arange(7), "count": 7, "nothing": []}),
        (FRAMES, {"labels": [0, 0, 0, 1, 1, 2, 2], "word_ids": [5, 2, 2, 5, 1, 9, 3], "rain": [0, 1, 0, 0, 1, 1, 0]}),
    ],
)
def test_other_arrays_do_no_harm(tmp_path, x, others):
    np.savez(tmp_path / "data.npz", x=x, **others)
    assert run_file(doubler("packed", "dense", (2,)), tmp_path / "data.npz") == x.reshape(-1, *x.shape[-2:]).tolist()


def test_lengths_can_be_named(tmp_path):
    np.savez(tmp_path / "data.npz", features=PADDED, n=[1, 2])
    found = run_file(doubler("uniform", "dense", (2,)), tmp_path / "data.npz", {"x.lengths": "n"})
    assert found == [PADDED[0, :1].tolist(), PADDED[1, :2].tolist()]


@pytest.mark.parametrize(
    "value", [(FRAMES, np.float32([3, 4])), [FRAMES.astype(np.float32), np.array([3, 4])], ([FRAMES, FRAMES], [1, 1])]
)
def test_lengths_or_flags_of_an_unusual_type_are_not_taken_for_something_else(value):
    with pytest.raises(InputError, match="could be"):
        doubler("packed", "dense", (2,)).run({"x": value})
