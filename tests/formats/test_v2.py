import numpy as np
import pytest

from cntk2onnx.errors import FormatError
from cntk2onnx.formats.v2.blocks import MAX_BLOCK_DEPTH, same_level
from cntk2onnx.formats.v2.dictionary_schema import Size
from cntk2onnx.formats.v2.reader import build_graph
from cntk2onnx.formats.v2.schema import BLOCK_INPUTS_KEY, BLOCK_PLACEHOLDERS_KEY
from cntk2onnx.graph.axis import BATCH_AXIS, DEFAULT_SEQUENCE_AXIS, AxisKind, GraphAxis
from cntk2onnx.graph.model import Kind
from tests.formats import v2_files as files
from tests.formats.v2_files import block, function, model, user_function, variable


def test_closes_a_loop_through_a_block():
    (h,) = build_graph(files.recurrent_model()).inputs
    x, dense = h.owner.inputs
    assert (h.kind, h.uid, h.name, h.shape) == (Kind.OUTPUT, "h_Output_0", "状态", None)
    assert (x.shape, x.dtype, x.dynamic_axes) == ((2,), np.float32, (BATCH_AXIS, DEFAULT_SEQUENCE_AXIS))
    (delayed,) = dense.owner.inputs
    assert delayed.owner.inputs[0] is h
    weights, argument = dense.owner.block.root.inputs
    assert dense.owner.block.placeholders == [argument]
    assert weights.value.tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("op", "stored", "expected"),
    [
        (files.PAD, {"paddingHead": [Size(1), Size(2)]}, {"paddingHead": [2, 1]}),
        (
            files.TRANSPOSE,
            {"axisVec": [GraphAxis.static(0), GraphAxis.static(1)]},
            {"axisVec": [GraphAxis.static(1), GraphAxis.static(0)]},
        ),
        (files.CAST, {"newDataType": 4}, {"newDataType": np.float16}),
        (files.DROPOUT, {"rngSeed": Size(5), "rngOffset": Size(9)}, {"rngSeed": 5, "rngOffset": 9}),
    ],
)
def test_attributes(op, stored, expected):
    attributes = build_graph(model([function("f", op, ["x"], **stored)])).attributes
    assert attributes == expected
    assert not any(isinstance(value, Size) for value in attributes.values())


def test_moves_old_random_state_into_the_function():
    old = model([function("f", files.DROPOUT, ["x"])]) | {"state": {"f": {"rng_seed": Size(7), "rng_offset": Size(3)}}}
    assert build_graph(old).attributes == {"rngSeed": 7, "rngOffset": 3}


@pytest.mark.parametrize(
    ("op", "attributes", "names"),
    [
        (files.TOP_K, {}, ["z", "z_TopKIndexMask"]),
        (files.UNPACK_SEQUENCE, {"sequenceUnpackSuppressMaskOutput": False}, ["z", "z_UnpackSequenceMask"]),
        (files.UNPACK_SEQUENCE, {"sequenceUnpackSuppressMaskOutput": True}, ["z"]),
    ],
)
def test_output_names(op, attributes, names):
    root = build_graph(model([function("f", op, ["x"], **attributes) | {"name": "z"}]))
    assert [output.name for output in root.outputs] == names


def test_unknown_op_loads_under_its_number():
    assert build_graph(model([function("f", 123, ["x"])])).op == "Op123"


def test_placeholder_may_have_no_type():
    untyped = {"shape": (-2,), "data_type": Size(0), "dynamic_axis": [GraphAxis(AxisKind.UNKNOWN)]}
    (x,) = build_graph(model([function("f", files.TANH, ["x"])], [variable("x", files.PLACEHOLDER) | untyped])).inputs
    assert (x.shape, x.dtype, x.dynamic_axes) == (None, None, None)


def test_user_function_is_data_and_has_the_outputs_in_use():
    code = {"module": "os; raise SystemExit", "class": "Scale", "op_name": "scale", "state": {"factor": 2.5}}
    root = build_graph(model([user_function("u", ["x"], code), function("all", files.COMBINE, ["u_Output_1"])]))
    user = root.inputs[0].owner
    assert (user.op, user.attributes, len(user.outputs)) == ("UserFunction", code, 2)
    assert root.outputs == [user.outputs[1]]


def test_function_may_be_listed_twice():
    tanh = function("f", files.TANH, ["x"])
    assert build_graph(model([tanh, dict(tanh)])).op == "Tanh"


def test_depth_needs_no_recursion():
    assert len(same_level(build_graph(files.chain(3000)))) == 3000
    assert build_graph(files.nested_blocks(MAX_BLOCK_DEPTH)).op == "Block"
    with pytest.raises(FormatError, match="nested more than"):
        build_graph(files.nested_blocks(MAX_BLOCK_DEPTH + 1))


@pytest.mark.parametrize(
    ("section", "index", "change", "message"),
    [
        ("inputs", 0, {"uid": "W"}, "variable 'W': another variable has the same uid"),
        ("inputs", 0, {"uid": 3}, r"inputs\[0\]: 'uid' is an int instead of a string"),
        ("inputs", 0, {"kind": Size(1)}, "1 is not a kind"),
        ("inputs", 0, {"kind": Size(files.PARAMETER)}, "variable 'x': 'value' is missing"),
        ("inputs", 0, {"data_type": Size(3)}, "3 is not a data type"),
        ("inputs", 0, {"shape": (2, -2)}, "is impossible"),
        ("inputs", 0, {"dynamic_axis": [BATCH_AXIS, BATCH_AXIS]}, r"dynamic axes are \(batch, batch\)"),
        ("inputs", 1, {"shape": (4,)}, r"declared as float32 \(4,\), but holds float32 \(2, 2\)"),
        ("inputs", 4, {"kind": Size(files.INPUT)}, "has the uid of its output"),
        ("primitive_functions", 0, {"uid": "h"}, "another function has the same uid"),
        ("primitive_functions", 0, {"attributes": {"offset": "1"}}, "'offset' is a string instead of a size"),
        ("primitive_functions", 4, {"attributes": {"axisVec": [1]}}, "an item of 'axisVec' is an int"),
        ("primitive_functions", 4, {"inputs": ["h_Output_1"]}, "function 'y': it refers to 'h_Output_1', which is not"),
        ("primitive_functions", 2, {"block_function_composite": {"root": "gone"}}, "root 'gone' is not in the file"),
        ("primitive_functions", 2, {"block_function_composite": {"root": "dense"}}, "contains itself"),
        ("primitive_functions", 1, {"inputs": ["W", "dense_Output_0"]}, "function 'dense': the block contains itself"),
        ("primitive_functions", 2, {BLOCK_INPUTS_KEY: []}, "binds 1 placeholders to 0 inputs"),
        ("primitive_functions", 2, {BLOCK_PLACEHOLDERS_KEY: ["W"]}, "not distinct placeholders"),
    ],
)
def test_says_what_is_wrong_and_where(section, index, change, message):
    damaged = files.recurrent_model()
    damaged[section][index] |= change
    with pytest.raises(FormatError, match=message):
        build_graph(damaged)


def test_refuses_blocks_that_unfold_exponentially():
    functions = [function("f0", files.TANH, ["x"])]
    for level in range(60):
        functions += [block(f"{side}{level}", f"f{level}", {}) for side in "ab"]
        functions.append(function(f"f{level + 1}", files.PLUS, [f"{side}{level}_Output_0" for side in "ab"]))
    with pytest.raises(FormatError, match="unfold"):
        build_graph(model(functions))
