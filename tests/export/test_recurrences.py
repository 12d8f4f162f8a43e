import numpy as np
import onnxruntime
import pytest

import cntk2onnx as C
from tests.recorded import CASES


def close(step, size=2, initial=None):
    state = C.placeholder(size)
    output = step(C.sequence.past_value(state, initial))
    return output.replace_placeholders({state: output.output})


def test_a_recurrence_reads_two_slices_that_share_an_axis():
    x, y = (C.sequence.input_variable(2, name=name) for name in "xy")
    a, b = (C.sequence.slice(each, 1, 0) for each in (x, y))
    data = [np.arange(2 * n, dtype=np.float32).reshape(n, 2) for n in (4, 2, 3)]
    sums = close(lambda h: b + (h + a)).eval({x: data, y: [10 * each for each in data]})
    for found, each in zip(sums, data, strict=True):
        np.testing.assert_array_equal(found, 11 * each[1:].cumsum(0))


def test_a_recurrence_over_the_whole_batch_is_refused():
    x = C.sequence.input_variable(2)
    with pytest.raises(C.GraphError, match="combines the samples of a batch"):
        C.convert(close(lambda h: x + C.reduce_sum(h, C.Axis.all_axes())))


def test_an_initial_state_that_its_own_recurrence_computes_is_refused():
    x, state = C.sequence.input_variable(2), C.placeholder(2)
    output = C.sequence.past_value(x, state) + x
    with pytest.raises(C.GraphError, match="initial state"):
        C.convert(output.replace_placeholders({state: output.output}))


@pytest.mark.parametrize("lengths", [[3], [5], [2, 1], [2, 3], [5, -1], [3, -1], []])
def test_packed_lengths_that_do_not_add_up_fail_the_run(lengths):
    x = C.sequence.input_variable(2, name="x")
    model = C.convert(C.sequence.last(close(lambda h: h + x)), sequences="packed")
    session = onnxruntime.InferenceSession(model.SerializeToString())
    with pytest.raises(Exception, match="the lengths must add up"):
        session.run(None, {"x": np.ones((4, 2), np.float32), "x_lengths": np.int64(lengths)})


@pytest.mark.parametrize("optimize", [True, False])
def test_the_last_frame_of_an_emptied_sequence_is_not_the_initial_state(optimize):
    rest = C.sequence.slice(C.sequence.input_variable(2, name="x"), 1, 0)
    model = C.convert(C.sequence.last(close(lambda h: h + rest, initial=7), name="y"), optimize=optimize)
    found = C.Session(model).run({"x": [np.ones((n, 2), np.float32) for n in (1, 3)]})["y"]
    np.testing.assert_array_equal(found, [[0, 0], [9, 9]])


@pytest.mark.parametrize("batch", [1, 2])
def test_a_known_number_of_frames_is_not_taken_for_an_equal_size_of_the_state(batch):
    size, rng = 2 * batch, np.random.default_rng(0)
    weights, data = (rng.normal(size=shape).astype(np.float32) for shape in ((size, size), (batch, 2, size)))
    frames = C.to_sequence(C.input_variable((2, size), name="x"))
    output = C.sequence.last(close(lambda h: C.times(h, C.constant(weights)) + frames, size), name="y")
    found = C.Session(C.convert(output, batch_size=batch)).run({"x": data})["y"]
    np.testing.assert_allclose(found, data[:, 0] @ weights + data[:, 1], atol=1e-5)


def test_a_state_keeps_its_own_type_when_the_frames_have_another():
    x, start = C.sequence.input_variable(1, dtype=np.float32), 2.0**30

    def count(state):
        return state + C.cast(x * C.greater(C.cast(state, np.float32), 0), np.float64)

    output = close(count, 1, C.constant(start, dtype=np.float64))
    assert output.dtype == np.float64
    (found,) = output.eval({x: [np.ones((3, 1), np.float32)]})
    np.testing.assert_array_equal(found, start + np.float64([[1], [2], [3]]))


TARGETS = [{}, {"batch_size": 1}, {"target": "cuda"}, {"target": "portable"}]


def with_a_gap(session):
    """Three sequences. The second has a NaN in its third frame."""
    (entry,) = (x for x in session.signature.inputs if x.role == "data")
    batch = [np.full((n, *entry.shape), 0.5, np.float32) for n in (4, 5, 5)]
    batch[1][2, 0] = np.nan
    return entry.name, batch


def spoilt(frames):
    return np.isnan(frames).any(1).tolist()


@pytest.mark.parametrize("options", TARGETS, ids=str)
@pytest.mark.parametrize("cell", ["lstm", "gru", "rnnReLU"])
def test_a_missing_value_spoils_each_direction_of_a_stack_from_its_frame_on(cell, options):
    weights = C.parameter((C.InferredDimension, C.InferredDimension), init=C.glorot_uniform(seed=1))
    stack = C.optimized_rnnstack(C.sequence.input_variable(3), weights, 4, 1, True, cell, name="y")
    session = C.Session(C.convert(stack, **options))
    name, batch = with_a_gap(session)
    calls = [[each] for each in batch] if session.signature.batch_size else [batch]
    first, second, third = (frames for call in calls for frames in session.run({name: call})["y"])
    assert not any(spoilt(first) + spoilt(third))
    assert (spoilt(second[:, :4]), spoilt(second[:, 4:])) == ([0, 0, 1, 1, 1], [1, 1, 1, 0, 0])


@pytest.mark.parametrize("options", [{}, {"target": "cuda"}, {"target": "portable"}], ids=str)
@pytest.mark.parametrize("name", ["lstm-forward", "gru-forward"])
def test_a_stream_remembers_a_missing_value(name, options):
    session = C.Session(C.convert(CASES / "recurrence" / name / "model.cntk", streaming=True, **options))
    key, batch = with_a_gap(session)
    for rows in ([1], [0, 1, 2]):
        stream = session.stream()
        chunks = [stream.feed({key: [batch[row][part] for row in rows]}) for part in (slice(3), slice(3, 4))]
        for i, row in enumerate(rows):
            found = np.concatenate([next(iter(chunk.values()))[i] for chunk in chunks])
            assert spoilt(found) == [False, False, row == 1, row == 1]
