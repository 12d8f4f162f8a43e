"""Inputs whose sequence axes the file leaves open, and inputs that get another size than they were saved with."""

import numpy as np
import pytest
from scipy.signal import correlate

import cntk2onnx as C
from cntk2onnx import sequence
from cntk2onnx.graph.axis import BATCH_AXIS, GraphAxis
from cntk2onnx.graph.model import Kind
from tests.plain_graphs import combine, fed, node, stored, times


def unbound(name):
    variable = fed(name, (2,), None)
    variable.kind = Kind.PLACEHOLDER
    return variable


def delayed(x, initial=None):
    return node("PastValue", x, initial or stored(0), offset=1)


def summed(x):
    return node("ReduceElements", x, reductionOpName="Sum", axis=GraphAxis.sequence(""))


def groups(*outputs):
    found = {}
    for entry in C.Session(C.convert(combine(*outputs), outputs=[x.uid for x in outputs])).signature.inputs:
        found[entry.axis] = found.get(entry.axis, "") + entry.name
    return sorted("".join(sorted(names)) for names in found.values())


def test_unbound_inputs_share_an_axis_only_where_an_op_joins_their_frames():
    a, b, c, d = map(unbound, "abcd")
    assert groups(delayed(a), delayed(b)) == ["a", "b"]
    assert groups(delayed(node("Plus", a, b)), delayed(c, summed(d))) == ["ab", "c", "d"]
    assert groups(node("Plus", a, b), node("Plus", c, d), node("Minus", b, c)) == ["abcd"]
    assert groups(node("Plus", a, fed("x", (2,), (BATCH_AXIS, GraphAxis.sequence("own")))), delayed(b)) == ["ax", "b"]


def test_an_unbound_decoder_takes_a_source_of_another_length():
    session = C.Session(C.convert(delayed(unbound("history"), summed(unbound("source"))).owner))
    (result,) = session.run({"history": [np.float32([[1, 2], [3, 4]])], "source": [np.ones((5, 2), "f")]}).values()
    assert result[0].tolist() == [[5, 5], [1, 2]]


def test_axes_that_are_cut_alike_join_their_sources():
    a, b = (C.placeholder((2,), name=name) for name in "ab")
    model = C.convert(sequence.slice(a, 1, 0) + sequence.slice(b, 1, 0))
    assert len({entry.axis for entry in C.Session(model).signature.inputs}) == 1


KERNEL = np.random.default_rng(0).normal(size=(1, 2, 3, 3)).astype(np.float32)


def convolved():
    return C.convolution(C.constant(KERNEL), C.input_variable((2, 6, 6), name="x"), auto_padding=[False] * 3)


@pytest.mark.parametrize("finish", [lambda y: y, lambda y: C.reshape(y, (-1,))])
def test_a_fully_convolutional_model_takes_another_size(finish):
    image = np.random.default_rng(1).normal(size=(2, 5, 9)).astype(np.float32)
    (result,) = C.Session(C.convert(finish(convolved()), shapes={"x": image.shape})).run({"x": image[None]}).values()
    np.testing.assert_allclose(result.ravel(), correlate(image, KERNEL[0], "valid").ravel(), atol=1e-5)


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (convolved, (4, 6, 6)),
        (convolved, (2, 2, 2)),
        (lambda: C.reshape(convolved(), (-1, 4)), (2, 6, 10)),
        (lambda: C.reshape(convolved(), (16,)), (2, 4, 10)),
        (lambda: C.slice(convolved(), 1, 0, 3), (2, 8, 6)),
        (lambda: times(fed("x", (3,)), np.ones((3, 2))).owner, (2, 3)),
    ],
    ids=["other channels", "too small", "rows of the old width", "as many cells", "fixed rows", "other rank"],
)
def test_a_size_that_the_model_would_misread_is_refused(build, shape):
    with pytest.raises(C.GraphError, match="does not fit 'x'"):
        C.convert(build(), shapes={"x": shape})
