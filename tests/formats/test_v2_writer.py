import numpy as np
import pytest

from cntk2onnx.errors import GraphError, UnsupportedError
from cntk2onnx.formats.load import read_model
from cntk2onnx.formats.v2.blocks import same_level
from cntk2onnx.formats.v2.dictionary import read_dictionary
from cntk2onnx.formats.v2.dictionary_schema import Single, Size
from cntk2onnx.formats.v2.reader import build_graph
from cntk2onnx.formats.v2.schema import BLOCK_PLACEHOLDERS_KEY
from cntk2onnx.formats.v2.writer import write_model
from cntk2onnx.graph.axis import BATCH_AXIS
from cntk2onnx.graph.model import GraphFunction, GraphVariable, Kind
from tests.formats import v2_files as files


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.model"


def stored(root, path):
    write_model(root, path)
    with open(path, "rb") as file:
        return read_dictionary(file)


def leaf(uid="x"):
    return GraphVariable(Kind.INPUT, uid, shape=(2,), dtype=np.dtype(np.float32), dynamic_axes=(BATCH_AXIS,))


def apply(op, inputs, **attributes):
    function = GraphFunction(op, "f", inputs=inputs, attributes=attributes)
    function.outputs = [GraphVariable(Kind.OUTPUT, "result", owner=function)]
    return function


def described(root):
    def variables(group):
        return [(v.kind, v.uid, v.name, v.shape, v.dtype, v.dynamic_axes, np.array(v.value).tolist()) for v in group]

    return [
        (
            (f.op, f.uid, f.name, f.attributes, variables(f.inputs), variables(f.outputs)),
            f.block and (f.block.op_name, variables(f.block.placeholders), described(f.block.root)),
        )
        for f in same_level(root)
    ]


PYTHON_CODE = {"module": "m", "class": "C", "op_name": "m.C", "state": {"factors": [2.5, 1]}}
NATIVE_CODE = {"module": "m", "deserialize_method": "make", "op": "Proposal", "user_defined_state": {"n": Size(3)}}


@pytest.mark.parametrize(
    "dictionary",
    [
        files.recurrent_model(),
        files.chain(1500),
        files.nested_blocks(5),
        files.model([files.function("f", files.DROPOUT, ["x"], rngSeed=Size(2**63), rngOffset=Size(10))]),
        files.model([files.function("f", files.PAD, ["x"], paddingHead=[Size(1), Size(2)])]),
        files.model([files.user_function("u", ["x"], PYTHON_CODE)]),
        files.model([files.user_function("u", ["x"], NATIVE_CODE, native=True)]),
    ],
)
def test_graph_survives(path, dictionary):
    write_model(build_graph(dictionary), path)
    assert described(read_model(path)) == described(build_graph(dictionary))


def test_stores_everything_before_its_first_use(path):
    """CNTK resolves uids in one pass, so a loop needs a placeholder."""
    saved = stored(build_graph(files.recurrent_model()), path)
    known = {variable["uid"] for variable in saved["inputs"]}
    for function in saved["primitive_functions"]:
        assert known.issuperset(function["inputs"])
        known.add(f"{function['uid']}_Output_0")


@pytest.mark.parametrize(
    ("key", "given", "expected"),
    [
        ("outputRank", 1, Size(1)),
        ("beginIndex", np.int64(1), 1),
        ("epsilon", 1, 1.0),
        ("DeletionPenalty", 1, Single(1)),
        ("spatial", 1, True),
        ("strides", [1, 2], (1, 2)),
        ("sharing", (True, False), [False, True]),
        ("newDataType", np.dtype(np.float64), 2),
    ],
)
def test_plain_values_get_the_type_that_cntk_demands(path, key, given, expected):
    (function,) = stored(apply("Tanh", [leaf()], **{key: given}), path)["primitive_functions"]
    assert (type(function["attributes"][key]), function["attributes"][key]) == (type(expected), expected)


@pytest.mark.parametrize(("input_count", "version"), [(5, 3), (6, 24)])
def test_old_batch_normalization_keeps_its_old_version(path, input_count, version):
    (function,) = stored(apply("BatchNormalization", [leaf()] * input_count), path)["primitive_functions"]
    assert function["version"] == version


def test_repeated_uids_stay_apart(path):
    write_model(apply("Plus", [apply(op, [leaf()]).outputs[0] for op in ("Tanh", "Exp")]), path)
    left, right = (variable.owner for variable in read_model(path).inputs)
    assert (left.op, right.op) == ("Tanh", "Exp")
    assert left.inputs[0] is not right.inputs[0]


def test_leaves_out_a_block_argument_that_nothing_uses(path):
    root = build_graph(files.nested_blocks(1))
    root.block.placeholders.append(GraphVariable(Kind.PLACEHOLDER, "unused"))
    root.inputs.append(leaf())
    assert stored(root, path)["primitive_functions"][-1][BLOCK_PLACEHOLDERS_KEY] == ["p0"]


@pytest.mark.parametrize(
    ("root", "error", "message"),
    [
        (apply("KhatriRaoProduct", [leaf()]), UnsupportedError, "no op for: KhatriRaoProduct 'f'"),
        (apply("Tanh", [leaf()], note=object()), UnsupportedError, "cannot hold the object"),
        (apply("Tanh", [GraphVariable(Kind.PARAMETER, "W", shape=(-1, 2))]), GraphError, "parameter 'W' has no value"),
    ],
)
def test_failure_leaves_the_old_file(path, root, error, message):
    path.write_bytes(b"old")
    with pytest.raises(error, match=message):
        write_model(root, path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]


def test_a_legacy_convolution_gets_the_memory_limit_that_cntk_needs_to_run_it(path):
    root = build_graph(files.model([files.function("f", files.PAD, ["x"])]))
    root.op = "Convolution"
    write_model(root, path)
    assert read_model(path).attributes == {"maxTempMemSizeInSamples": 0}
