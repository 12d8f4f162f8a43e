"""The options of `convert` change the tensors that callers see, and never the numbers."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

import cntk2onnx as C
from cntk2onnx.graph.index import GraphIndex
from cntk2onnx_conformance.cases import Case
from cntk2onnx_conformance.comparison import Tolerance
from cntk2onnx_conformance.values import fed_inputs
from cntk2onnx_conformance.verify import verify_export
from cntk2onnx_runtime import InputError, PackedValue
from tests.core_runs import op_types
from tests.plain_graphs import combine, fed, node
from tests.recorded import CASES, EXAMPLE

TAGGER = EXAMPLE / "model.cntk"
STEPS = CASES / "recurrence" / "named-steps-forward"


def exported(model, **options):
    result = C.convert(model, **options)
    onnx.checker.check_model(result, full_check=True)
    return result


def shapes(values):
    return {x.name: [d.dim_value or d.dim_param for d in x.type.tensor_type.shape.dim] for x in values}


def assert_is_cntks(folder, model):
    assert verify_export(folder, C.Session(model), Tolerance()).verdict == "ok"


def run_plain(model, **tensors):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, tensors)


@pytest.mark.parametrize(
    ("options", "inputs"),
    [
        ({}, {"words": 3, "words_indices": 3, "words_lengths": 1}),
        ({"ids": ["words"]}, {"words": 2, "words_lengths": 1}),
        ({"ids": ["words"], "sequences": "packed"}, {"words": 1, "words_lengths": 1}),
        ({"dense": ["words"]}, {"words": 3, "words_lengths": 1}),
        ({"rename": {"words": "w", "tags": "words"}}, {"w": 3, "w_indices": 3, "w_lengths": 1}),
        ({"outputs": ["embedding"]}, {"words": 2, "words_indices": 2}),
        ({"outputs": ["embedding"], "keep_sequence_axis": True}, {"words": 3, "words_indices": 3, "words_lengths": 1}),
        ({"inputs": ["embedding"]}, {"embedding": 3, "embedding_lengths": 1}),
    ],
    ids=str,
)
def test_each_interface_gives_cntks_values(options, inputs):
    model = exported(TAGGER, **options)
    assert {name: len(shape) for name, shape in shapes(model.graph.input).items()} == inputs
    assert_is_cntks(EXAMPLE, model)


def test_without_optimization_no_cell_is_fused():
    fused, plain = exported(TAGGER), exported(TAGGER, optimize=False, inline_functions=True)
    assert [" LSTM <" in onnx.printer.to_text(model) for model in (fused, plain)] == [True, False]
    assert_is_cntks(EXAMPLE, plain)


def test_outputs_come_in_the_order_asked_for_even_from_inside_a_loop():
    model = exported(STEPS / "model.cntk", outputs=["memory", "readout", "gate"])
    assert [x.name for x in model.graph.output][::2] == ["memory", "readout", "gate"]
    assert_is_cntks(STEPS, model)


@pytest.mark.parametrize("cuts", [["drive"], ["gate"], ["gate", "memory"]], ids=str)
def test_a_cut_inside_a_loop_is_fed_like_any_sequence(cuts):
    model = exported(STEPS / "model.cntk", inputs=cuts)
    assert set(cuts) <= set(shapes(model.graph.input))
    assert_is_cntks(STEPS, model)


def test_a_cut_inside_a_block_that_has_a_shorter_translation_is_kept():
    total = C.sequence.reduce_sum(C.sequence.input_variable(2))
    (unpacked,) = (x.uid for x in GraphIndex(total.node).variables if x.owner and x.owner.op == "UnpackSequence")
    model = exported(total, inputs=[unpacked], rename={unpacked: "x"})
    assert run_plain(model, x=np.ones((1, 3, 2), np.float32))[0].tolist() == [[3, 3]]


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("name", ["lstm-forward", "rnn-sine", "attention-decoder"])
def test_a_fixed_batch_takes_that_many_sequences(name, size):
    case = Case.read(CASES / "recurrence" / name)
    model = exported(case.model, outputs=[case.outputs[0].id], batch_size=size)
    assert {shape[0] for shape in shapes([*model.graph.input, *model.graph.output]).values()} == {size}
    session = C.Session(model)
    for feed in case.feeds():
        data = {key: list(PackedValue(x.array, x.lengths)) for key, x in feed.inputs(fed_inputs(session)).items()}
        expected = feed.value("output/0")
        if len(expected.lengths) > size:
            (found,) = session.run({key: x[:size] for key, x in data.items()}).values()
            frames = expected.lengths[:size].sum()
            np.testing.assert_allclose(np.concatenate(list(found)), expected.array[:frames], atol=1e-5)
            with pytest.raises(InputError, match=f"exported for a batch of {size}"):
                session.run(data)


def test_a_fixed_batch_leaves_no_branch_for_a_single_sequence():
    """ONNX Runtime infers the shapes of dead branches too, and can refuse the file for them."""
    model = exported(CASES / "recurrence" / "rnn-sine" / "model.cntk", batch_size=2)
    assert op_types(model).count("Scan") == 2  # Padded and ragged.


def test_a_shape_fixes_a_free_dimension():
    total = C.reduce_sum(C.input_variable((C.FreeDimension, 2), name="x"), 0)
    model = exported(total, shapes={"x": (3, 2)})
    assert shapes(model.graph.input) == {"x": ["batch", 3, 2]}
    np.testing.assert_array_equal(run_plain(model, x=np.ones((1, 3, 2), np.float32))[0], [[[3, 3]]])


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("wrong", [-1, -3, 3])
def test_an_id_out_of_range_fails_the_run_except_in_the_padding(wrong, optimize):
    words = C.sequence.input_variable(3, is_sparse=True, name="words")
    total = C.sequence.reduce_sum(C.times(words, C.constant(np.float32([[1], [10], [100]]))))
    model, ids = exported(total, ids=["words"], optimize=optimize), np.array([[0, 2], [1, wrong]])
    assert run_plain(model, words=ids, words_lengths=np.array([2, 1]))[0].tolist() == [[101], [10]]
    with pytest.raises(InvalidArgument, match="every index of the input 'words' must be from 0 to 2"):
        run_plain(model, words=ids, words_lengths=np.array([2, 2]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": ["tag"]}, "did you mean 'tags'"),
        ({"outputs": []}, "outputs is empty"),
        ({"inputs": ["loss"]}, "'loss' is not an input of the outputs; theirs are 'words'"),
        ({"ids": ["labels"]}, "'labels' is not an input of the outputs"),
        ({"ids": ["words"], "dense": ["words"]}, "'words' cannot be both"),
        ({"shapes": {"words": (2,)}}, r"\(2,\) does not fit 'words'"),
        ({"rename": {"word": "w"}}, "cannot rename 'word': the inputs and outputs are 'words', 'tags'"),
        ({"rename": {"words": "tags"}}, "names that differ"),
        ({"sequences": "ragged"}, "'padded' or 'packed'"),
        ({"batch_size": 0}, "at least 1"),
        ({"streaming": True, "gradients": "all"}, "cannot have gradients"),
    ],
    ids=str,
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        C.convert(TAGGER, **options)


def test_one_error_lists_every_unsupported_node():
    first = node("Whirl", fed("x", (2,)), name="inner")
    with pytest.raises(C.UnsupportedError, match=r"(?s)2 of the nodes.*Twirl 'outer'.*Whirl 'inner'"):
        C.convert(combine(node("Twirl", first, name="outer")))
