"""Hand-built v2 files, in CNTK's stored form, for tests to read and to damage."""

import numpy as np

from cntk2onnx.formats.v2.dictionary_schema import Size
from cntk2onnx.formats.v2.dictionary_writer import write_dictionary
from cntk2onnx.formats.v2.schema import BLOCK_INPUTS_KEY, BLOCK_PLACEHOLDERS_KEY
from cntk2onnx.graph.axis import BATCH_AXIS, DEFAULT_SEQUENCE_AXIS, GraphAxis

INPUT, PARAMETER, PLACEHOLDER = 0, 2, 4
TANH, TRANSPOSE, DROPOUT, PLUS, TIMES, PAST_VALUE, BATCH_NORM, COMBINE, BLOCK = 2, 12, 15, 19, 31, 37, 40, 44, 57
UNPACK_SEQUENCE, PAD, TOP_K, CAST = 72, 83, 87, 91


def variable(uid, kind=INPUT, value=None):
    record = {
        "uid": uid,
        "kind": Size(kind),
        "data_type": Size(1),
        "shape": (2,),
        "dynamic_axis": [DEFAULT_SEQUENCE_AXIS, BATCH_AXIS],
        "is_sparse": False,
        "needs_gradient": False,
    }
    if value is not None:
        record |= {"value": np.float32(value)[...], "shape": np.shape(value), "dynamic_axis": []}
    return record


def function(uid, op, inputs, **attributes):
    return {"type": "PrimitiveFunction", "uid": uid, "op": Size(op), "inputs": inputs, "attributes": attributes}


def block(uid, root, bindings):
    return function(uid, BLOCK, list(bindings.values())) | {
        "block_function_composite": {"root": root},
        "block_function_op_name": "Dense",
        BLOCK_PLACEHOLDERS_KEY: list(bindings),
        BLOCK_INPUTS_KEY: list(bindings.values()),
    }


def user_function(uid, inputs, code, native=False):
    return {"type": "UserDefinedFunction", "uid": uid, "inputs": inputs, "native": native, "user_defined_state": code}


def model(functions, variables=None):
    return {"root": functions[-1]["uid"], "inputs": variables or [variable("x")], "primitive_functions": functions}


def recurrent_model():
    """transpose(h) where h = x + Dense(past_value(h))."""
    return model(
        [
            function("delay", PAST_VALUE, ["h_Output_0", "zero"], offset=Size(1)),
            function("product", TIMES, ["W", "argument"], outputRank=Size(1), inferInputRankToMap=-1),
            block("dense", "product", {"argument": "delay_Output_0"}),
            function("h", PLUS, ["x", "dense_Output_0"]) | {"name": "状态"},
            function("y", TRANSPOSE, ["h_Output_0"], axisVec=[GraphAxis.static(-1)]),
        ],
        [
            variable("x"),
            variable("W", PARAMETER, [[1, 2], [3, 4]]),
            variable("zero", PARAMETER, 0),
            variable("argument", PLACEHOLDER),
            variable("h_Output_0", PLACEHOLDER),
        ],
    )


def chain(length):
    inputs = ["x", *(f"f{index}_Output_0" for index in range(length - 1))]
    return model([function(f"f{index}", TANH, [uid]) for index, uid in enumerate(inputs)])


def nested_blocks(depth):
    functions = [function("f0", TANH, ["p0"])]
    functions += [block(f"f{level + 1}", f"f{level}", {f"p{level}": f"p{level + 1}"}) for level in range(depth)]
    return model(functions, [variable(f"p{level}", PLACEHOLDER) for level in range(depth + 1)])


def save(dictionary, path):
    with open(path, "wb") as file:
        write_dictionary(dictionary, file)
    return path
