"""CNTK graphs as the readers return them, built by hand."""

import itertools

import numpy as np

from cntk2onnx.graph.axis import BATCH_AXIS, DEFAULT_SEQUENCE_AXIS
from cntk2onnx.graph.model import Block, GraphFunction, GraphVariable, Kind

SEQUENCE = (BATCH_AXIS, DEFAULT_SEQUENCE_AXIS)
_ids = itertools.count()


def node(op, *inputs, name="", **attributes):
    function = GraphFunction(op, f"{op}{next(_ids)}", name, list(inputs), attributes)
    function.outputs.append(GraphVariable(Kind.OUTPUT, f"{function.uid}_Output_0", name, owner=function))
    return function.outputs[0]


def block(op_name, body, *inputs, name=""):
    placeholders = [GraphVariable(Kind.PLACEHOLDER, f"Placeholder{next(_ids)}") for _ in inputs]
    output = node("Block", *inputs, name=name)
    output.owner.block = Block(op_name, body(*placeholders).owner, placeholders)
    return output


def combine(*outputs):
    return GraphFunction("Combine", f"Combine{next(_ids)}", inputs=list(outputs), outputs=list(outputs))


def fed(name, shape, axes=(BATCH_AXIS,), dtype=np.float32, sparse=False):
    return GraphVariable(Kind.INPUT, f"Input{next(_ids)}", name, shape, np.dtype(dtype), axes, is_sparse=sparse)


def stored(value, kind=Kind.CONSTANT, name=""):
    value = np.asarray(value, np.float32)
    return GraphVariable(kind, f"{kind.name.title()}{next(_ids)}", name, value.shape, value.dtype, (), value=value)


def times(x, weights, name=""):
    return node("Times", stored(weights, Kind.PARAMETER, "W"), x, name=name, outputRank=1, inferInputRankToMap=-1)
