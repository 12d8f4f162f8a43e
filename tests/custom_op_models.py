"""Runs one custom op on ONNX Runtime."""

import functools

import numpy as np
import onnx
from onnx import helper

from cntk2onnx_custom_ops import DOMAINS, function_protos
from tests.core_runs import quiet_session


@functools.cache
def _session(domain, name, input_types, attributes):
    inputs = [
        helper.make_tensor_value_info(f"x{i}", helper.np_dtype_to_tensor_dtype(dtype), [None] * rank)
        for i, (dtype, rank) in enumerate(input_types)
    ]
    functions = function_protos([(domain, name)])
    outputs = [onnx.ValueInfoProto(name=f"y{i}") for i in range(len(functions[-1].output))]
    node = helper.make_node(
        name, [x.name for x in inputs], [y.name for y in outputs], domain=domain, **dict(attributes)
    )
    model = helper.make_model(
        helper.make_graph([node], name, inputs, outputs),
        functions=functions,
        opset_imports=[helper.make_opsetid("", 18), helper.make_opsetid(domain, DOMAINS[domain])],
        ir_version=8,
    )
    onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    return quiet_session(model)


def run_op(domain, name, *inputs, **attributes):
    arrays = [np.asarray(x) for x in inputs]
    session = _session(domain, name, tuple((x.dtype, x.ndim) for x in arrays), tuple(attributes.items()))
    (result,) = session.run(None, {f"x{i}": x for i, x in enumerate(arrays)})
    return result
