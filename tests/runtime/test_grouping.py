"""Ragged batches on portable files, whose calls take equally long sequences."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_matrix

import cntk2onnx
from cntk2onnx_runtime import InputError, OrtBackend, PackedValue, Session
from cntk2onnx_runtime.made_up import made_up_batches
from tests.runtime import models

EYE = np.eye(2, dtype=np.float32)
LENGTHS = st.lists(st.integers(1, 4), min_size=1, max_size=5)


class Spy(OrtBackend):
    def __init__(self, model):
        super().__init__(model, threads=1)
        self.shapes = []

    def run(self, tensors, resident=()):
        self.shapes.append(np.shape(tensors["x"])[:2])
        return super().run(tensors, resident)


@cache
def spy(*arguments, **options):
    return Spy(models.portable_sum(*arguments, **options))


def session(*arguments, **options):
    backend = spy(*arguments, **options)
    backend.shapes.clear()
    return Session.from_backend(backend), backend.shapes


def one_hot(lengths, seed=0):
    random = np.random.default_rng([seed, *lengths])
    return [EYE[random.integers(0, 2, length)] for length in lengths]


def assert_sums(found, sequences):
    assert [each.tolist() for each in found] == [each.cumsum(0).tolist() for each in sequences]


@given(LENGTHS, st.sampled_from(["dense", "sparse", "ids"]), st.sampled_from([np.asarray, csr_matrix]))
def test_each_length_has_one_call(lengths, encoding, form):
    (model, shapes), sequences = session(encoding, total=True), one_hot(lengths)
    results = model.run({"x": [form(each) for each in sequences]})
    assert_sums(results["y"], sequences)
    assert_array_equal(results["z"], [each.sum(0) for each in sequences])
    assert sorted(shapes) == sorted((lengths.count(length), length) for length in set(lengths))


@given(LENGTHS, st.booleans())
def test_every_call_has_the_fixed_batch_size(lengths, alone):
    size = 1 if alone else len(lengths)
    (model, shapes), sequences = session(batch_size=size), one_hot(lengths)
    assert_sums(model.run({"x": sequences})["y"], sequences)
    assert {batch for batch, _ in shapes} == {size}


def test_each_axis_counts():
    both = Session(models.adder("uniform", "uniform", "other"))
    a, b = one_hot([1, 2, 1, 1]), one_hot([3, 3, 2, 3])
    results = both.run({"a": a, "b": b})
    for name, given_sequences in (("y", a), ("z", b)):
        assert [each.tolist() for each in results[name]] == [(2 * each).tolist() for each in given_sequences]
    with pytest.raises(InputError, match="shares its axis"):
        Session(models.adder("uniform", "uniform")).run({"a": a, "b": b})


def test_axes_that_the_model_combines_must_agree_unless_one_has_single_frames():
    both = Session(models.adder("uniform", "uniform", "other", reconciled_axes=("time",)))
    for lengths in ([2, 3], [1, 1]):
        assert both.run({"a": one_hot([2, 3]), "b": one_hot(lengths)})["z"].lengths.tolist() == lengths
    with pytest.raises(InputError, match=r"'b' got sequences of lengths \[1 3\], but it is combined with 'a'"):
        both.run({"a": one_hot([2, 3]), "b": one_hot([1, 3])})


def test_a_fixed_length_holds_in_other_layouts_too():
    with pytest.raises(InputError, match="exported for sequences of 3 frames"):
        Session(models.adder("batch", "packed", sequence_length=3)).check({"a": EYE, "b": one_hot([3, 2])})


@pytest.mark.parametrize(
    ("options", "value", "message"),
    [
        ({"mixes_batch": True}, one_hot([2, 2, 3]), "sequences 0 and 2 differ in length.*cannot be split"),
        ({"mixes_batch": True, "batch_size": 1}, one_hot([2, 2]), "exported for a batch of 1"),
        ({"batch_size": 2}, one_hot([2]), "exported for a batch of 2"),
        ({"sequence_length": 3}, one_hot([3, 6]), "sequence 1 of input 'x' has 6 frames.*sequences of 3"),
        ({"sequence_length": 2, "streaming": True}, one_hot([3]), "has 3 frames.*chunks of 2"),
        ({"encoding": "ids"}, [[0, -1, 1], [1]], "index -1 is outside"),
        ({"encoding": "sparse"}, [[0, 2, 1], [1]], "index 2 is outside"),
    ],
)
def test_refusals_come_before_any_call(options, value, message):
    model, shapes = session(**options)
    for method in (model.check, model.run):
        with pytest.raises(InputError, match=message):
            method({"x": value})
    assert not shapes


@pytest.mark.parametrize("options", [{"mixes_batch": True}, {"sequence_length": 7}, {"batch_size": 2}])
def test_made_up_data_fits(options):
    model, _ = session(**options)
    feed, _ = next(made_up_batches(model.signature))
    assert_array_equal(model.run(feed)["y"].lengths, feed["x"].lengths)


@given(
    st.lists(st.lists(st.integers(0, 3), min_size=3, max_size=3), min_size=1, max_size=4),
    st.sampled_from([None, 1]),
    st.sampled_from([None, 1, 3]),
)
def test_a_stream_takes_chunks_of_any_lengths(sizes, step, batch_size):
    model, shapes = session(sequence_length=step, batch_size=batch_size, streaming=True)
    stream, chunks = model.stream(), [one_hot(lengths, seed) for seed, lengths in enumerate(sizes)]
    results = [stream.feed({"x": chunk})["y"] for chunk in chunks]
    joined = [[np.concatenate([each[row] for each in side]) for row in range(3)] for side in (results, chunks)]
    assert_sums(*joined)
    assert all(time == (step or time) and batch == (batch_size or batch) for batch, time in shapes)


def test_a_file_of_one_step_runs_whole_sequences():
    (model, _), sequences = session(sequence_length=1, streaming=True, total=True), one_hot([4, 2])
    for _ in range(2):
        results = model.run({"x": sequences})
        assert_sums(results["y"], sequences)
        assert_array_equal(results["z"], [each.sum(0) for each in sequences])
    with pytest.raises(InputError, match="cannot answer an empty chunk"):
        model.stream().feed({"x": one_hot([1, 0])})


def test_state_without_a_default_starts_from_zeros_without_sequences_too():
    inputs = [models.entry("x", "batch", (2,)), models.entry("sum", "batch", (2,), role="state", recurrent=True)]
    following = models.entry("next_sum", "batch", (2,), role="state", id="sum_id", recurrent=True)
    nodes = [models.node("Add", ["x", "sum"], [name]) for name in ("y", "next_sum")]
    model = Session(
        models.build(inputs, [models.entry("y", "batch", (2,), role="value"), following], nodes, streaming=True)
    )
    stream = model.stream()
    assert_array_equal([stream.feed({"x": EYE})["y"] for _ in range(2)], [EYE, 2 * EYE])
    assert_array_equal(model.run({"x": EYE})["y"], EYE)


@pytest.mark.parametrize("options", [{}, {"batch_size": 1}, {"streaming": True, "sequence_length": 1}])
def test_a_real_export_gives_what_cntk_recorded(pytestconfig, options):
    folder = pytestconfig.rootpath / "conformance/cases/example"
    model = Session(cntk2onnx.convert(folder / "model.cntk", target="portable", **options))
    with np.load(folder / "data.npz") as recorded:
        words, tags = (PackedValue(recorded[key], recorded[f"{key}.lengths"]) for key in ("0/input/0", "0/output/0"))
    assert len(set(words.lengths)) > 1
    for found, wanted in zip(model.run({"words": words})["tags"], tags, strict=True):
        assert_allclose(found, wanted, rtol=1e-4, atol=1e-5)


def test_lengths_can_be_given_beside_a_padded_array():
    model = cntk2onnx.sequence.reduce_sum(cntk2onnx.sequence.input_variable(2, name="x"), name="y")
    portable = Session(cntk2onnx.convert(model, target="portable"))
    assert portable.run({"x": np.ones((2, 3, 2)), "x_lengths": [1, 2]})["y"].tolist() == [[1, 1], [2, 2]]
