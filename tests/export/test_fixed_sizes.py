"""Sequences in portable files and with fixed sizes: CNTK's numbers from a graph without the batching."""

import numpy as np
import onnx
import onnxruntime
import pytest

import cntk2onnx as C
from cntk2onnx import sequence
from cntk2onnx.backend.loops import whole_batch
from cntk2onnx_conformance.cases import Case
from cntk2onnx_conformance.comparison import Tolerance
from cntk2onnx_conformance.verify import verify_export
from cntk2onnx_runtime import InputError, Signature
from tests.core_runs import op_types
from tests.recorded import CASES

BATCHING = {"If", "Loop", "TopK", "Pack", "Unpack", "Starts", "Owners", "First", "Last"}
FRAMES = np.random.default_rng(0).normal(size=(2, 5, 3)).astype(np.float32)


def exported(model, **options):
    result = C.convert(model, **options)
    onnx.checker.check_model(result, full_check=True)
    return result


def recorded(name, **options):
    case = Case.read(CASES / name)
    return exported(case.model, outputs=[x.id for x in case.outputs], **options)


def run_plain(model, **tensors):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return dict(zip((x.name for x in session.get_outputs()), session.run(None, tensors), strict=True))


def frames(name="x", **options):
    return sequence.input_variable(3, name=name, **options)


def running_sum(x, initial=0):
    state = C.placeholder(3)
    total = x + sequence.past_value(state, initial)
    return C.alias(total.replace_placeholders({state: total.output}), name="y")


@pytest.mark.parametrize("options", [{"target": "portable"}, {"opset": 9}, {"target": "cuda"}], ids=str)
@pytest.mark.parametrize(
    "name",
    [
        "recurrence/attention-decoder",
        "recurrence/bidirectional-tagger",
        "recurrence/cudnn-gru",
        "recurrence/lstm-backward",
        "recurrence/two-delays-in-one-loop",
        "sequences/delays-with-a-start-per-sequence",
        "sequences/first-and-last",
        "sequences/time-slice-inside",
    ],
)
def test_a_file_without_batching_gives_cntks_numbers(name, options):
    model = recorded(name, **options)
    assert not {"If", "Loop"} & set(op_types(model))
    assert verify_export(CASES / name, C.Session(model), Tolerance()).verdict == "ok"


@pytest.mark.parametrize(
    "name", ["recurrence/bidirectional-tagger", "recurrence/attention-decoder", "sequences/delays"]
)
def test_a_batch_of_one_leaves_none_of_the_batching(name):
    assert not BATCHING & set(op_types(recorded(name, batch_size=1)))


@pytest.mark.parametrize("length", [0, 2, 5])
def test_a_batch_of_one_still_heeds_its_length(length):
    model = exported(C.combine(running_sum(frames()), C.alias(sequence.last(frames("z")), "last")), batch_size=1)
    found = run_plain(model, x=FRAMES[:1], z=FRAMES[1:], x_lengths=np.int64([length]))
    np.testing.assert_allclose(found["y"][0], FRAMES[0].cumsum(0) * (np.arange(5) < length)[:, None], rtol=1e-5)
    np.testing.assert_array_equal(found["last"][0], FRAMES[1, length - 1] * (length > 0))


@pytest.mark.parametrize("length", [-1, 6])
def test_a_batch_of_one_refuses_a_length_outside_its_tensor(length):
    with pytest.raises(Exception, match="between zero and time"):
        run_plain(exported(running_sum(frames()), batch_size=1), x=FRAMES[:1], x_lengths=np.int64([length]))


def test_a_packed_batch_of_one_checks_a_length_that_it_has_no_use_for():
    model = exported(sequence.reduce_sum(frames()), batch_size=1, sequences="packed")
    with pytest.raises(Exception, match="must add up"):
        run_plain(model, x=FRAMES[0], x_lengths=np.int64([4]))


def test_both_directions_of_a_layer_are_one_node():
    model = recorded("recurrence/cudnn-lstm", target="portable")
    directions = [a.s for node in model.graph.node for a in node.attribute if a.name == "direction"]
    assert directions and set(directions) == {b"bidirectional"}
    assert len(model.graph.node) <= 16 * len(directions)


def test_a_delay_over_equal_lengths_is_a_slice():
    model = exported(sequence.future_value(frames(), 7, 2, name="y"), target="portable")
    assert not {"Range", "Where", "NonZero"} & set(op_types(model))
    np.testing.assert_array_equal(run_plain(model, x=FRAMES)["y"], np.hstack([FRAMES[:, 2:], np.full((2, 2, 3), 7)]))


@pytest.mark.parametrize("options", [{}, {"sequences": "packed"}, {"target": "cuda"}], ids=str)
def test_a_fixed_length_is_used_and_enforced(options):
    model = exported(running_sum(frames()), sequence_length=5, **options)
    assert not BATCHING & set(op_types(model)) and Signature.of(model).inputs[0].sequence_length == 5
    x = FRAMES.reshape(10, 3) if "sequences" in options else FRAMES
    found = run_plain(model, x=x, x_lengths=np.int64([5, 5]))
    np.testing.assert_allclose(found["y"].reshape(FRAMES.shape), FRAMES.cumsum(1), rtol=1e-5)
    for given, lengths in ((x, [5, 4]), (x, [4, 6]), (x, [5]), (x[:0], [])):
        with pytest.raises(Exception, match="each must have 5 frames"):
            run_plain(model, x=given, x_lengths=np.int64(lengths))


def test_with_all_sizes_fixed_a_portable_file_computes_no_shape_and_has_no_scan():
    model = exported(running_sum(sequence.slice(frames(), 1, -1)), target="portable", sequence_length=5)
    assert Signature.of(model).batch_size == 1 and not {"Shape", "Scan", "NonZero"} & set(op_types(model))
    assert [n.dim_value for n in model.graph.output[0].type.tensor_type.shape.dim] == [1, 3, 3]
    np.testing.assert_allclose(run_plain(model, x=FRAMES[:1])["y"], FRAMES[:1, 1:-1].cumsum(1), rtol=1e-5)


def test_each_axis_can_have_a_length_of_its_own():
    y = running_sum(frames(), sequence.last(frames("start", sequence_axis=C.Axis("other"))))
    lengths = {x.name: x.sequence_length for x in Signature.of(exported(y, sequence_length={"start": 2})).inputs}
    assert lengths == {"x": None, "start": 2}
    with pytest.raises(C.GraphError, match=r"cannot fix the length of 'begin'.*'start'"):
        C.convert(y, sequence_length={"begin": 2})
    with pytest.raises(C.GraphError, match="shares its sequence axis"):
        C.convert(running_sum(frames() + frames("z")), sequence_length={"x": 2, "z": 3})


def test_unrolling_has_a_limit():
    with pytest.raises(C.UnsupportedError, match=f"past {whole_batch.MAX_UNROLLED:,} ops"):
        C.convert(running_sum(frames()), target="portable", sequence_length=whole_batch.MAX_UNROLLED + 1)


def test_an_output_whose_length_depends_on_the_data_fixes_the_batch_at_one():
    x = frames()
    picked = sequence.gather(x, C.greater(C.slice(x, 0, 0, 1), 0), name="y")
    model = exported(picked, target="portable")
    assert Signature.of(model).batch_size == 1
    np.testing.assert_array_equal(run_plain(model, x=FRAMES[:1])["y"][0], FRAMES[0, FRAMES[0, :, 0] > 0])
    with pytest.raises(C.GraphError, match="'y' depends on the data"):
        C.convert(picked, target="portable", batch_size=2)


def test_a_session_compares_the_axes_that_a_portable_file_cannot():
    x, z = frames(), frames("z", sequence_axis=C.Axis("other"))
    session = C.Session(exported(x + C.reconcile_dynamic_axes(z, x), target="portable"))
    with pytest.raises(InputError, match="is combined with"):
        session.run({"x": [FRAMES[0, :3]], "z": [FRAMES[1]]})


@pytest.mark.parametrize("name", ["recurrence/lstm-forward", "recurrence/gru-forward", "recurrence/rnn-tanh"])
def test_one_step_of_a_stream_is_plain_ops_with_explicit_state(name):
    case = Case.read(CASES / name)
    model = recorded(name, target="portable", streaming=True, sequence_length=1, batch_size=1)
    assert not {"LSTM", "GRU", "RNN", "Scan", "Shape"} & set(op_types(model))
    assert not {x.name for x in model.graph.input} & {x.name for x in model.graph.initializer}
    signature = Signature.of(model)
    (data, *states), links = signature.inputs, signature.links(recurrent=True)
    state = {x.name: np.zeros((1, *x.shape), x.dtype) for x in states}
    (given, wanted), *_ = [(feed.value("input/0"), feed.value("output/0")) for feed in case.feeds()]
    for frame, expected in zip(given.array[: given.lengths[0]], wanted.array, strict=False):
        found = run_plain(model, **{data.name: frame[None, None]}, **state)
        np.testing.assert_allclose(found[signature.outputs[0].name][0, 0], expected, rtol=1e-4, atol=1e-5)
        state = {key: found[following] for key, following in links.items()}


def test_zeros_start_a_stream_whatever_its_initial_state():
    session = C.Session(exported(running_sum(frames(), initial=7), target="portable", streaming=True))
    stream = session.stream()
    chunks = [np.stack(list(stream.feed({"x": list(chunk)})["y"])) for chunk in np.split(FRAMES, [2, 3], 1)]
    np.testing.assert_allclose(np.hstack(chunks), 7 + FRAMES.cumsum(1), rtol=1e-5)
