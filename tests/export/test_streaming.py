"""Chunks give the results of whole sequences, or the model is refused."""

import functools
from itertools import product

import numpy as np
import onnxruntime
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import cntk2onnx as C
from cntk2onnx import sequence
from cntk2onnx_conformance.cases import Case
from cntk2onnx_conformance.values import fed_inputs
from cntk2onnx_runtime import InputError, PackedValue
from tests.recorded import CASES, EXAMPLE

LAYOUTS = ("padded", "packed")
FRAMES = np.random.default_rng(0).normal(size=(2, 8, 2)).astype(np.float32)
cuts_of_two = st.integers(0, 4).flatmap(
    lambda n: st.lists(st.lists(st.floats(0, 1), min_size=n, max_size=n), min_size=2, max_size=2)
)


def split(frames, fractions):
    return np.split(frames, sorted(round(fraction * len(frames)) for fraction in fractions))


def delayed(frames, steps):
    return np.concatenate([np.full((steps, 2), 0.5), frames[:-steps]])


def every_third_sum(x):
    state = C.placeholder(2)
    total = x + sequence.past_value(state, 0, 3)
    return total.replace_placeholders({state: total.output})


MODELS = {
    "delay": (lambda x: sequence.past_value(x, 0.5, 5), lambda x: delayed(x, 5)),
    "delay in a loop": (every_third_sum, lambda x: [x[t::-3].sum(0) for t in range(len(x))]),
    "last": (sequence.last, lambda x: x[-1]),
    "final state": (lambda x: sequence.last(every_third_sum(x)), lambda x: x[::-3].sum(0)),
    "first": (sequence.first, lambda x: x[0]),
    "change since the first": (lambda x: x - sequence.broadcast_as(sequence.first(x), x), lambda x: x - x[0]),
    "sum": (sequence.reduce_sum, lambda x: x.sum(0)),
    "maximum": (lambda x: sequence.reduce_max(x - 9), lambda x: x.max(0) - 9),
}


def over_frames(build):
    return build(sequence.input_variable(2, name="x"))


@functools.cache
def streaming(name, layout):
    return C.Session(C.convert(over_frames(MODELS[name][0]), streaming=True, sequences=layout), threads=1)


def joined(results, row):
    """What the chunks' results say about one whole sequence."""
    if isinstance(results[0], PackedValue):
        return np.concatenate([each[row] for each in results])
    return results[-1][row]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=15)
@given(cuts=cuts_of_two)
def test_any_chunks_give_the_result_of_the_whole(name, layout, cuts):
    stream = streaming(name, layout).stream()
    chunks = zip(*map(split, FRAMES, cuts), strict=True)
    results = [result for chunk in chunks for result in stream.feed({"x": list(chunk)}).values()]
    for row, frames in enumerate(FRAMES):
        np.testing.assert_allclose(joined(results, row), MODELS[name][1](frames), atol=1e-5)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "name", ["lstm-forward", "gru-forward", "lstm-with-both-states-in-and-out", "two-delays-in-one-loop", "cudnn-tanh"]
)
def test_recorded_recurrences_give_cntks_values_frame_by_frame(name, layout):
    case = Case.read(CASES / "recurrence" / name)
    session = C.Session(C.convert(case.model, outputs=[case.outputs[0].id], streaming=True, sequences=layout))
    stream, results = session.stream(), []
    for feed in case.feeds():
        values, expected = feed.inputs(fed_inputs(session)), feed.value("output/0")
        for time in range(-1, expected.lengths.max()):
            chunk = {
                key: x.array
                if x.lengths is None
                else [each[max(time, 0) : time + 1] for each in PackedValue(x.array, x.lengths)]
                for key, x in values.items()
            }
            results += stream.feed(chunk).values()
        found = np.concatenate([joined(results, row) for row in range(len(expected.lengths))])
        np.testing.assert_allclose(found, expected.array, atol=1e-5)
        stream.reset()
        results.clear()


@pytest.mark.parametrize(
    ("encoding", "form"),
    [
        *product([{}, {"ids": ["words"]}], ["ids", "dense", "sparse"]),
        *product([{"dense": ["words"]}], ["dense", "sparse"]),
    ],
    ids=str,
)
def test_empty_chunks_fit_every_encoding(encoding, form):
    session = C.Session(C.convert(EXAMPLE / "model.cntk", streaming=True, **encoding))
    eye = np.eye(session.signature.inputs[0].size, dtype=np.float32)
    written = {"ids": list, "dense": eye.__getitem__, "sparse": lambda ids: scipy.sparse.csr_matrix(eye[ids])}[form]
    stream = session.stream()
    chunks = ([[], []], [[], [3]], [[2, 4], []], [[], []], [[5], [1, 9]])
    results = [stream.feed({"words": list(map(written, chunk))})["tags"] for chunk in chunks]
    for row, whole in enumerate(session.run({"words": [eye[[2, 4, 5]], eye[[3, 1, 9]]]})["tags"]):
        np.testing.assert_allclose(joined(results, row), whole, atol=1e-5)


def test_only_a_stream_takes_an_empty_sequence():
    with pytest.raises(InputError, match="sequence 1 is empty"):
        streaming("last", "padded").run({"x": [FRAMES[0], FRAMES[1, :0]]})


def normalized(x):
    stored = [C.parameter(2, init=1), C.parameter(2), C.constant(0, 2), C.constant(1, 2)]
    return C.batch_normalization(x, *stored, spatial=False, running_count=C.constant(0), name="culprit")


@pytest.mark.parametrize(
    "build",
    [
        lambda x: sequence.future_value(x, name="culprit"),
        lambda x: x * sequence.broadcast_as(sequence.last(x, name="culprit"), x),
        lambda x: sequence.softmax(x, name="culprit"),
        lambda x: sequence.past_value(x, x, name="culprit"),
        lambda x: sequence.past_value(x, sequence.first(x, name="culprit")),
        lambda x: sequence.unpack(x, 0, name="culprit"),
        lambda x: C.reduce_sum(x, C.Axis.all_axes(), name="culprit"),
        lambda x: x - C.reduce_mean(x, C.Axis.all_axes(), name="culprit"),
        normalized,
    ],
)
def test_what_chunks_would_change_is_refused_by_name(build):
    with pytest.raises(C.GraphError, match=r"culprit.*cannot stream"):
        C.convert(over_frames(build), streaming=True, training=build is normalized)


def test_a_sum_over_time_does_not_mix_the_batch():
    assert not C.Session(C.convert(over_frames(sequence.softmax))).signature.mixes_batch


@pytest.mark.parametrize("name", ["lstm-forward", "gru-backward", "cudnn-lstm", "rnn-sine"])
def test_a_plain_runtime_takes_empty_batches_and_sequences(name):
    model = C.convert(CASES / "recurrence" / name / "model.cntk")
    session = onnxruntime.InferenceSession(model.SerializeToString())
    frames, lengths = session.get_inputs()
    for sizes, time in (([], 0), ([], 3), ([0], 0), ([0, 0], 0), ([0, 0], 2)):
        padded = np.ones((len(sizes), time, frames.shape[2]), np.float32)
        values, found = session.run(None, {frames.name: padded, lengths.name: np.array(sizes, np.int64)})
        assert (values.shape[:2], values.any(), found.tolist()) == ((len(sizes), time), False, sizes)


def test_an_empty_initial_sequence_never_shows_its_neighbour():
    start = sequence.input_variable(2, sequence_axis=C.Axis("other"), name="start")
    model = C.convert(over_frames(lambda x: sequence.past_value(x, start)))
    feed = {"x": FRAMES, "x_lengths": np.array([8, 8]), "start": FRAMES, "start_lengths": np.array([0, 3])}
    values, _ = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    np.testing.assert_array_equal(values[:, 0], [[0, 0], FRAMES[1, 2]])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_attention_decoder_steps_with_its_source_whole_on_each_call(layout):
    case = Case.read(CASES / "recurrence" / "attention-decoder")
    session = C.Session(C.convert(case.model, outputs=[case.outputs[0].id], streaming=True, sequences=layout))
    feeds = case.feeds()  # The data stays open as long as this does.
    feed = next(feeds)
    values = {key: list(PackedValue(x.array, x.lengths)) for key, x in feed.inputs(fed_inputs(session)).items()}
    (history,) = (entry.name for entry in session.signature.inputs if entry.axis == session.signature.outputs[0].axis)
    stream, expected, results = session.stream(), feed.value("output/0"), []
    for time in range(expected.lengths.max()):
        results += stream.feed(values | {history: [each[time : time + 1] for each in values[history]]}).values()
    found = np.concatenate([joined(results, row) for row in range(len(expected.lengths))])
    np.testing.assert_allclose(found, expected.array, atol=1e-5)


def test_a_source_may_look_ahead_and_keeps_no_state():
    source = sequence.input_variable(2, sequence_axis=C.Axis("source"), name="source")
    summary = sequence.reduce_sum(sequence.future_value(source))
    model = over_frames(lambda x: sequence.past_value(x) + sequence.broadcast_as(summary, x))
    stream = C.Session(C.convert(model, streaming=True)).stream()
    results = [y for frame in FRAMES[0] for y in stream.feed({"source": [FRAMES[1]], "x": [frame[None]]}).values()]
    expected = np.concatenate([[[0, 0]], FRAMES[0, :-1]]) + FRAMES[1, 1:].sum(0)
    np.testing.assert_allclose(joined(results, 0), expected, atol=1e-5)


@pytest.mark.parametrize("target", ["onnxruntime", "portable"])
def test_a_source_cannot_come_in_chunks(target):
    source = sequence.input_variable(2, sequence_axis=C.Axis("source"), name="source")
    model = over_frames(lambda x: sequence.past_value(x) + sequence.broadcast_as(sequence.reduce_sum(source), x))
    session = C.Session(C.convert(model, streaming=True, target=target))
    assert [entry.name for entry in session.signature.inputs if entry.whole] == ["source"]
    stream = session.stream()
    stream.feed({"source": [FRAMES[1, :1]], "x": [FRAMES[0, :1]]})
    following = {"source": [FRAMES[1, 1:2]], "x": [FRAMES[0, 1:2]]}
    with pytest.raises(ValueError, match="'source' cannot come in chunks"):
        stream.feed(following)
    stream.reset()
    (result,) = stream.feed(following).values()
    np.testing.assert_allclose(result[0], FRAMES[1, 1:2])
