"""Whatever the file holds, converting gives a valid model or one of our errors, in memory that the file justifies."""

import contextlib
import functools
import gc
import random
import tracemalloc

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cntk2onnx.api import convert
from cntk2onnx.errors import Error
from cntk2onnx.export.summary import summarize
from cntk2onnx.formats.load import read_model
from cntk2onnx.graph.axis import GraphAxis
from cntk2onnx.graph.index import GraphIndex
from cntk2onnx.graph.model import Kind
from cntk2onnx.lowering.ops.registry import Op, all_ops
from tests.damage import damage_graph, damaged_bytes, random_use, structure_of
from tests.plain_graphs import SEQUENCE, block, fed, node, stored, times
from tests.recorded import CASES

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

MODELS = sorted([*CASES.rglob("model.*"), *CASES.parent.glob("keras-models/*.cntk")])
OPTIONS = ({}, {"gradients": "all"}, {"sequences": "packed"}, {"streaming": True})
seeded = settings(max_examples=200, derandomize=True, database=None, deadline=None)


def converts_or_is_refused(model, **options):
    with contextlib.suppress(Error):
        onnx.checker.check_model(convert(model, **options), full_check=True)


@seeded
@given(path=st.sampled_from(MODELS), seed=st.integers(0))
def test_damaged_files(tmp_path_factory, path, seed):
    content, copy = path.read_bytes(), tmp_path_factory.getbasetemp() / "damaged.model"
    copy.write_bytes(damaged_bytes(content, structure_of(content, read_model(path)), random.Random(seed)))
    converts_or_is_refused(copy)


@seeded
@given(path=st.sampled_from(MODELS), seed=st.integers(0), options=st.sampled_from(OPTIONS))
def test_damaged_graphs(path, seed, options):
    root = read_model(path)
    damage_graph(root, random.Random(seed))
    converts_or_is_refused(root, **options)
    with contextlib.suppress(Error):
        summarize(root, {})


@functools.cache
def examples():
    """Real functions, by their op."""
    found = {}
    for function in (f for path in MODELS for f in GraphIndex(read_model(path)).enclosing):
        if function.op not in ("Block", "Combine", "UserFunction"):
            found.setdefault(function.op, []).append(function)
    return list(found.values())


@seeded
@given(seed=st.integers(0), options=st.sampled_from(OPTIONS))
def test_any_op_on_any_operands(seed, options):
    draw = random.Random(seed)
    converts_or_is_refused(random_use(draw.choice(draw.choice(examples())), draw), **options)


def test_a_bug_in_an_op_is_not_blamed_on_the_model(monkeypatch):
    monkeypatch.setitem(all_ops(), "Exp", Op(lambda call, x: x.no_such_field))
    with pytest.raises(AttributeError) as caught:
        convert(node("Exp", fed("x", (3,)), name="here").owner)
    assert "Exp 'here'" in caught.value.__notes__[0]


def recurrence(x, step, offset=1):
    previous = node("PastValue", x, stored(0), offset=offset)
    previous.owner.inputs[0] = step(previous)
    return previous.owner.inputs[0]


def own_input(output):
    output.owner.inputs[0] = output
    return output


def integers(shape):
    variable = stored(np.ones(shape), Kind.PARAMETER)
    variable.value, variable.dtype = variable.value.astype(np.int8), np.dtype(np.int8)
    return variable


X, FRAMES = fed("x", (3,)), fed("x", (3,), SEQUENCE)
REFUSED = {
    r"Exp 'bad'.*inputs must be 1, not 2": node("Exp", X, X, name="bad"),
    r"Plus 'bad'.*inputs must be 2, not 1": node("Plus", X, name="bad"),
    r"Times 'bad'.*inputs must be 2, not 3": node("Times", X, X, X, name="bad"),
    r"Splice 'bad'.*inputs must be at least 1, not 0": node("Splice", name="bad", axis=GraphAxis.static(0)),
    r"TopK 'bad'.*outputs must be 2, not 1": node("TopK", X, name="bad", numItems=1),
    r"Sin 'bad'.*int8": node("Sin", integers(3), name="bad"),
    r"input 'bad' is int16": node("Sin", fed("bad", (3,), dtype=np.int16)),
    r"input 'bad' has the shape \(0,\)": node("Sin", fed("bad", (0,))),
    r"Where 'bad'.*no values": node("Where", node("Plus", fed("x", (1,), SEQUENCE), stored([])), name="bad"),
    r"TopK 'bad'.*'numItems' must be a whole number.*'2'": node("TopK", X, name="bad", numItems="2"),
    r"Reshape 'bad'.*'newShape' must be a shape": node("Reshape", X, name="bad", newShape=3),
    r"Pad 'bad'.*same number of items": node("Pad", X, name="bad", paddingMode=0, paddingHead=[1], paddingFoot=[]),
    r"Crop 'bad'.*2 items": node("Crop", X, X, name="bad", offset=[1]),
    r"Error 'bad'.*constant count": node("ClassificationError", X, X, stored(np.nan), name="bad"),
    r"Cast 'bad'.*int8": node("Cast", X, name="bad", newDataType=np.dtype(np.int8)),
    r"OneHot 'bad'.*64 bits": node("OneHot", X, name="bad", numClass=2**64 - 1, onehotAxis=GraphAxis.static(-1)),
    r"OneHot 'bad'.*impossible shape": node("OneHot", X, name="bad", numClass=2**50, onehotAxis=GraphAxis.static(-1)),
    r"PastValue.*frames, not 2147483647": recurrence(FRAMES, lambda h: node("Plus", h, FRAMES), 2**31 - 1),
    r"Tanh 'bad'.*no PastValue": own_input(node("Tanh", X, name="bad")),
    r"Tanh.* in bad.*no PastValue": own_input(block("Layer", lambda x: node("Tanh", x), X, name="bad")),
}


@pytest.mark.parametrize("message", REFUSED)
def test_the_error_says_what_and_where(message):
    with pytest.raises(Error, match=message):
        convert(REFUSED[message].owner)


def test_stored_integers_can_be_cast():
    model = convert(node("Plus", X, node("Cast", integers(3), newDataType=np.dtype(np.float32))).owner)
    assert [onnx.numpy_helper.to_array(x).ravel().tolist() for x in model.graph.initializer] == [[1, 1, 1]]


@pytest.mark.parametrize("between", ["Tanh", None])
def test_a_long_line_of_delays_in_a_loop_finds_its_shapes(between):
    def step(h):
        for _ in range(200):
            h = node("PastValue", node(between, h) if between else h, stored(0), offset=1)
        return node("Plus", h, FRAMES)

    (output, _) = convert(recurrence(FRAMES, step).owner).graph.output
    assert output.type.tensor_type.shape.dim[-1].dim_value == 3


WIDE = 10_000_000


def wide_state(x):
    return recurrence(x, lambda h: node("Tanh", node("Plus", x, h)))


def wide_beside_a_product(x):
    return recurrence(x, lambda h: node("Tanh", times(node("Plus", x, h), np.ones((5000, 1)))))


def doubled(value, rounds):
    for _ in range(rounds):
        value = node("Splice", value, node("Negate", value), axis=GraphAxis.static(0))
    return value


@pytest.mark.parametrize(
    "output",
    [
        wide_state(fed("x", (5000,), SEQUENCE)),
        wide_state(fed("x", (WIDE,), SEQUENCE)),
        wide_beside_a_product(fed("x", (5000,), SEQUENCE)),
        wide_state(node("Slice", fed("x", (WIDE,), SEQUENCE), axis=GraphAxis.static(0), beginIndex=0, endIndex=3)),
        node("Exp", node("ConstantOp", fed("x", (WIDE,)), fillValue=1.0)),
        node("Plus", stored(np.ones((5000, 1))), stored(np.ones(5000))),
        node("Slice", fed("x", (WIDE,)), axis=GraphAxis.static(0), beginIndex=0, endIndex=0, sliceStrides=-1),
        doubled(stored(np.ones(100)), 18),
        node("Splice", *[stored(np.ones(10_000))] * 200, axis=GraphAxis.static(0)),
    ],
    ids=["state", "wider state", "product", "sliced", "filled", "outer sum", "reversed", "doubled", "repeated"],
)
def test_a_declared_size_takes_no_memory(output):
    convert(wide_state(FRAMES).owner)  # The first conversion imports the ops.
    tracemalloc.start()
    try:
        convert(output.owner)
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("enabled", [True, False])
def test_a_refusal_leaves_the_garbage_collector_as_it_was(enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        with pytest.raises(Error):
            convert(node("Exp", X, X).owner)
        assert gc.isenabled() is enabled
    finally:
        gc.enable()
