"""The graphs that legacy files are read as, and the errors that damaged ones give."""

import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cntk2onnx.errors import FormatError
from cntk2onnx.formats.legacy.mapping.builder import RULES
from cntk2onnx.formats.legacy.payloads import READERS
from cntk2onnx.formats.legacy.reader import NEWEST_VERSION, read
from cntk2onnx.graph.axis import BATCH_AXIS, DEFAULT_SEQUENCE_AXIS, GraphAxis
from cntk2onnx.graph.model import Kind, Tag
from tests.formats.legacy_writer import Network, pack, shape, text

VERSIONS = range(1, NEWEST_VERSION + 1)


def variables(network):
    """Every variable that the model's root reaches, by uid."""
    found, pending = {}, list(read(network.to_bytes()).inputs)
    while pending:
        variable = pending.pop()
        if variable.uid not in found and variable.owner:
            pending += variable.owner.inputs
        assert found.setdefault(variable.uid, variable) is variable
    return found


def batch_normalization(net, x, channels):
    inputs = [net.parameter(np.full((1, channels), 2), name=name) for name in ("scale", "bias", "mean", "spread")]
    if net.version >= 19:
        inputs.append(net.parameter([7], learns=False))
    if net.version < 6:
        payload = pack("ii??diQd?", 0x10004, 0x10004, True, True, 500, 1, 3, 0.125, True)
    else:
        payload = pack("?ddi" + ("?" if net.version == 19 else "Q") + "d?", True, 500, 0, 1, 3, 0.125, True)
    return net.node("BatchNormalization", x, *inputs, payload=payload, name="normalized")


def mixed_network(version, dtype=np.float32):
    """Holds each node type whose payload changed with the model version."""
    net = Network(version, dtype)
    h = net.delay("h", 3, initial=0.5, name="before")  # The first node: no matrix has told the precision yet.
    kernels = net.parameter(np.arange(36).reshape(18, 2), name="kernels")
    y = net.image_convolution(kernels, net.input("image", 2, 5, 4), (3, 3), (1, 1), 2, padded=True, hwc=False)
    y = net.image_pooling("MaxPooling", batch_normalization(net, y, 2), (2, 2), (2, 2), hwc=False)
    y = net.node("Dropout", y, payload=net.since(16, pack("QQ", 11, 22)), name="dropped")
    y = net.times(net.parameter(np.arange(24).reshape(8, 3), name="W"), y)
    h = net.node("Plus", y, h, name="h")
    z = net.node("RowStack", net.slice(h, 1, 3), h, payload=net.since(3, pack("i", 1)), name="z")
    net.node("CrossEntropyWithSoftmax", net.input("labels", 5), z, name="loss")
    net.lists = {"Feature": ["image"], "Label": ["labels"], "Criterion": ["loss"], "Criteria": ["loss"], "Output": [z]}
    return net


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("version", VERSIONS)
def test_every_version(version, dtype):
    found = variables(mixed_network(version, dtype))
    assert found["image"].shape == (2, 5, 4)
    assert found["image"].dynamic_axes == (BATCH_AXIS, DEFAULT_SEQUENCE_AXIS)
    assert found["image"].dtype == found["W"].value.dtype == dtype
    np.testing.assert_array_equal(found["W"].value, np.arange(24).reshape(2, 2, 2, 3))
    np.testing.assert_array_equal(found["kernels"].value, np.arange(36).reshape(2, 2, 3, 3))
    np.testing.assert_array_equal(found["spread"].value, [[2, 2]] if version >= 13 else [[0.375, 0.375]])
    assert found["normalized"].owner.attributes["normalizationTimeConstant"] == 500
    assert found["normalized"].owner.inputs[5].value == (7 if version >= 19 else 0)
    assert found["dropped"].owner.attributes["rngOffset"] == (22 if version >= 16 else 0)
    operand, initial = found["before"].owner.inputs
    assert operand is found["h"]
    assert initial.value == dtype(0.5 if version >= 2 else 0.1)
    assert found["loss"].owner.inputs[0] is found["z"]
    tags = {uid: variable.tags for uid, variable in found.items() if variable.tags}
    assert tags == {"image": {Tag.FEATURE}, "labels": {Tag.LABEL}, "loss": {Tag.CRITERION}, "z": {Tag.OUTPUT}}


def test_every_rule_has_a_reader():
    assert RULES.keys() <= READERS.keys()


def test_roots_are_listed_or_unused_and_sorted():
    net = Network()
    x = net.input("x", 2)
    net.parameter([1], name="unused")
    net.node("Exp", net.node("Tanh", net.node("Abs", x, name="inner"), name="b"), name="a")
    net.node("Log", x, name="Z")
    net.lists = {"Eval": ["b"], "Output": ["x"]}
    root = read(memoryview(net.to_bytes()))
    assert root.op == "Combine"
    assert [output.uid for output in root.outputs] == ["Z", "a", "b"]


def test_names():
    net = Network()
    x = net.input("__v2libuid__Input2__v2libname__", 2)
    y = net.node("MatrixL1Reg", x, name="größe 𠮷")
    net.node("Exp", y, name="größe 𠮷/1")
    net.node("Exp", y, name="__v2libuid__Exp3__v2libname__z")
    found = variables(net)
    assert [found[uid].name for _, uid, *_ in net.nodes] == ["", "größe 𠮷", "größe 𠮷/1", "z"]
    assert found["größe 𠮷/2"].owner.op == "Abs"


def test_dynamic_axes():
    net = Network()
    net.node("DynamicAxis", name="source")
    axes = {"a": "", "b": "*1", "c": "source", "d": "__noSequenceAxis2"}
    for name, axis in axes.items():
        net.node("Pass", net.input(name, 3, axis=axis, sparse=name == "c"))
    found = variables(net)
    assert found["a"].dynamic_axes == found["b"].dynamic_axes == (BATCH_AXIS, DEFAULT_SEQUENCE_AXIS)
    assert found["c"].dynamic_axes == (BATCH_AXIS, GraphAxis.sequence("source"))
    assert found["d"].dynamic_axes == (BATCH_AXIS,)
    assert [name for name in axes if found[name].is_sparse] == ["c"]


def test_a_parameter_that_does_not_learn_is_a_constant():
    net = Network()
    net.node("Plus", net.parameter([1], name="fixed", learns=False), net.parameter([2], name="free"))
    found = variables(net)
    assert (found["fixed"].kind, found["free"].kind) == (Kind.CONSTANT, Kind.PARAMETER)


@pytest.mark.parametrize(("second_input", "stored_shape"), [((2, 3), (2, 3, 4)), ((3, 2), (6, 4)), ((6,), (6, 4))])
def test_a_shared_matrix_takes_a_shape_only_if_all_users_agree(second_input, stored_shape):
    net = Network()
    weights = net.parameter(np.ones((6, 4)), name="W")
    net.times(weights, net.input("x", 2, 3))
    net.times(weights, net.input("y", *second_input))
    assert variables(net)["W"].shape == stored_shape


@pytest.mark.parametrize("seed_code", ["I", "Q"])
def test_version_16_seeds_from_windows_and_linux(seed_code):
    net = Network(16)
    payload = pack(seed_code + "Q", 5, 6)
    net.node("Dropout", net.node("Dropout", net.input("x", 2), payload=payload, name="a"), payload=payload, name="b")
    for name in "ab":
        assert variables(net)[name].owner.attributes == {"dropoutRate": 0, "rngSeed": 5, "rngOffset": 6}


@pytest.mark.parametrize(("version", "cell"), [(13, "RNN_RELU"), (14, "rnnReLU")])
def test_rnn_stack_inputs_and_cell_names(version, cell):
    net = Network(version)
    inputs = [net.input("x", 2), net.parameter(np.ones((7, 3)), name="W")]
    payload = pack("QQQ", 0, 1, 3) + text(cell) + net.since(14, pack("i", -1))
    net.node("RNN", *(inputs if version < 14 else inputs[::-1]), payload=payload, name="y")
    stack = variables(net)["y"].owner
    assert [variable.uid for variable in stack.inputs] == ["x", "W"]
    assert stack.attributes == {"bidirectional": False, "numLayers": 1, "hiddenSize": 3, "recurrentOp": "rnnReLU"}


@pytest.mark.parametrize(
    ("node_type", "payload"),
    [
        ("ClassBasedCrossEntropyWithSoftmax", b""),
        ("CRF", b""),
        ("NCEBasedCrossEntropyWithSoftmax", b""),
        ("NCEBasedCrossEntropyWithSoftmax", pack("i", 2)),
        ("LatticeSequenceWithSoftmax", text("path") * 4 + bytes(50)),
        ("LatticeSequenceWithSoftmax", text("path") * 5 + bytes(50)),
    ],
)
def test_training_criteria_keep_their_type(node_type, payload):
    net = Network()
    net.node(node_type, "z", "z", "z", "z", payload=payload, name="loss")
    net.node("Exp", net.input("x", 2), name="z")
    assert variables(net)["loss"].owner.op == node_type


def test_nothing_is_guessed_after_an_untranslated_node():
    net = Network()
    padded = net.node("Padding", net.node("Exp", net.input("x", 2), name="before"), name="padded")
    net.node("Reshape", padded, payload=pack("ii", 0, 0) + shape(0, 5), name="after")
    ops = {uid: variable.owner.op for uid, variable in variables(net).items() if variable.owner}
    assert ops == {"before": "Exp", "padded": "legacy Padding", "after": "legacy Reshape"}


def test_a_deep_graph_needs_no_recursion():
    net = Network()
    y = net.input("x", 1)
    for _ in range(3000):
        y = net.node("Negate", y)
    assert len(variables(net)) == 3001


def stacked_on_itself(net):
    net.node("RowStack", "x", net.delay("y", 2), payload=pack("i", 1), name="y")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda net: net.node("Exp", "ghost"), "no node 'ghost' at byte"),
        (lambda net: net.node("Frobnicate", "x", name="y"), "'Frobnicate' is no node type.* node 'y'"),
        (lambda net: net.node("Exp", "x", name="x"), "same name"),
        (lambda net: net.node("Plus", "x", name="y"), "Plus node 'y' has 1 inputs"),
        (lambda net: net.node("Plus", "x", "y", name="y"), "'y' is in a loop with no delay"),
        (lambda net: net.delay("x", 2, steps=0, name="y"), "'y' has a delay of 0"),
        (stacked_on_itself, "changes with every step"),
        (lambda net: net.input("y", 2**31, 2**31), "'y' would have the impossible shape"),
        (lambda net: net.input("y", *[1] * 13), "count of 13 where at most 12"),
        (lambda net: net.slice("x", 0, 1, axis=2**30), "impossible axes"),
        (lambda net: net.node("RowRepeat", "x", payload=pack("Q", 2**30)), "limit is 65536"),
        (
            lambda net: net.node("LearnableParameter", payload=pack("f", 1) + shape(3) + net.matrix([1, 2])),
            r"2 values for a parameter of shape \(3,\)",
        ),
        (lambda net: setattr(net, "version", 32), "version 32"),
        (lambda net: None, "computes nothing"),
    ],
)
def test_inconsistent_models(damage, message):
    net = Network()
    net.input("x", 2)
    damage(net)
    with pytest.raises(FormatError, match=message):
        read(net.to_bytes())


def test_a_matrix_is_measured_against_the_file_before_it_is_allocated():
    content = mixed_network(31).to_bytes().replace(pack("iQQ", 0, 3, 8), pack("iQQ", 0, 2**30, 2**30))
    with pytest.raises(FormatError, match=r"the file ends .* at byte \d+, in node 'W'"):
        read(content)


@pytest.mark.parametrize("version", [1, 31])
def test_every_truncation_is_refused(version):
    content = mixed_network(version).to_bytes()
    for length in range(0, len(content), 3):
        with pytest.raises(FormatError, match="at byte"):
            read(content[:length])


@settings(max_examples=300)
@given(
    st.sampled_from(VERSIONS), st.lists(st.tuples(st.floats(0, 1, exclude_max=True), st.integers(0, 255)), max_size=4)
)
def test_changed_bytes_give_a_graph_or_a_format_error(version, changes):
    content = bytearray(mixed_network(version).to_bytes())
    for place, byte in changes:
        content[int(place * len(content))] = byte
    with contextlib.suppress(FormatError):
        assert read(bytes(content)).outputs
