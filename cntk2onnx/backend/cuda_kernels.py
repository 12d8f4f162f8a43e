"""Which nodes of an ONNX model ONNX Runtime cannot run on CUDA. It runs those on the CPU, with copies both ways."""

from __future__ import annotations

from collections import ChainMap, Counter
from itertools import cycle

import onnx

from cntk2onnx.backend.onnx_file import dtype_name, inline_functions, without_weights
from cntk2onnx.errors import FormatError

_FLOATS = "float16 float32 float64"
_WIDE_INTEGERS = "int32 int64 uint32 uint64"
_INTEGERS = f"{_WIDE_INTEGERS} int8 uint8"

# From onnxruntime-gpu 1.32 at opset 18, for the ops and types that exports use. Any other op counts as lacking one.
_ANY_TYPE = """
    And Cast CastLike Compress Concat ConcatFromSequence Constant ConstantOfShape Expand Flatten Gather GatherElements
    Identity If Loop NonMaxSuppression Not Or Reshape ReverseSequence Scan ScatterElements ScatterND SequenceAt
    SequenceConstruct SequenceEmpty SequenceInsert SequenceLength Shape Size Slice Split Squeeze Transpose Trilu
    Unsqueeze Xor
"""
_SOME_TYPES = {
    """
    ArgMax ArgMin AveragePool BatchNormalization Ceil Conv ConvTranspose Cos DepthToSpace Einsum Elu Erf Exp Floor Gemm
    GlobalAveragePool GlobalMaxPool GRU HardSigmoid IsNaN LayerNormalization LeakyRelu Log LogSoftmax LRN LSTM MatMul
    MaxPool PRelu Reciprocal ReduceLogSumExp ReduceSumSquare Relu RNN Round Selu Sigmoid Sin Softmax Softplus Softsign
    SpaceToDepth Sqrt Sum Tanh
    """: _FLOATS,
    "Abs Add Div Mul Sign Sub": f"{_FLOATS} {_INTEGERS}",
    "CumSum Greater GreaterOrEqual Less LessOrEqual Max Min Mod": f"{_FLOATS} {_WIDE_INTEGERS}",
    "BitwiseAnd BitwiseNot BitwiseOr BitwiseXor": _INTEGERS,
    "BitShift": "uint8 uint32 uint64",
    "Clip": f"{_FLOATS} int8 uint8 int64 uint64",
    "Equal": f"{_FLOATS} {_WIDE_INTEGERS} bool",
    "GatherND": f"{_FLOATS} int64 bool",
    "IsInf": "float32 float64",
    "Neg": f"{_FLOATS} int8 int32 int64",
    "NonZero": "float16 float32 int32 int64 uint8 bool",
    "Pad": f"{_FLOATS} bool",
    "Pow ReduceSum Tile": f"{_FLOATS} int32 int64",
    "Range": "float32 float64 int32 int64",
    "ReduceL1 ReduceL2 ReduceMean ReduceProd": f"{_FLOATS} int32",
    "ReduceMax ReduceMin TopK": f"{_FLOATS} int8 uint8 int32 int64",
    "Where": f"{_FLOATS} uint8 int32 int64",
}
_ACTIVATIONS = {"LSTM": ("sigmoid", "tanh", "tanh"), "GRU": ("sigmoid", "tanh"), "RNN": ("tanh",)}
_UNIVERSAL = frozenset(_ANY_TYPE.split())
_TYPES = {op: frozenset(types.split()) for ops, types in _SOME_TYPES.items() for op in ops.split()}


def nodes_without_kernel(model: onnx.ModelProto) -> Counter[tuple[str, str]]:
    """How many nodes of each op and element type, in functions, loop bodies and branches too.

    Where a setting is the cause, it follows the op, as in "LSTM with peepholes". Arithmetic on sizes is not counted:
    the provider keeps it on the CPU by choice, since that is where sizes are.
    """
    flat = without_weights(model)
    try:
        inline_functions(flat)
        flat = onnx.shape_inference.infer_shapes(flat)
    except (RuntimeError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise FormatError(f"the ONNX graph is not valid: {error}") from error
    found: Counter[tuple[str, str]] = Counter()
    pending: list[tuple[onnx.GraphProto, ChainMap[str, int]]] = [(flat.graph, ChainMap())]
    for graph, outer in pending:
        types = outer.new_child({tensor.name: tensor.data_type for tensor in graph.initializer})
        types.update((x.name, x.type.tensor_type.elem_type) for x in (*graph.input, *graph.value_info, *graph.output))
        for node in graph.node:
            pending += [(attribute.g, types) for attribute in node.attribute if attribute.HasField("g")]
            op = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
            operands = node.input[1:] if op == "Where" else node.input
            dtype = dtype_name(types.get(operands[0], 0) if operands else 0)
            if op not in _UNIVERSAL and (op not in _TYPES or (dtype and dtype not in _TYPES[op])):
                found[op, dtype or "?"] += 1
            elif setting := _setting_that_needs_cpu(node):
                found[f"{op} with {setting}", dtype or "?"] += 1
    return found


def _setting_that_needs_cpu(node: onnx.NodeProto) -> str | None:
    """The provider turns these nodes down although it has a kernel for their op, because cuDNN lacks the setting."""
    if node.op_type not in (*_ACTIVATIONS, "ConvTranspose"):
        return None
    given = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    if node.op_type == "ConvTranspose":
        pads = given.get("pads", [])
        return "unequal pads" if pads[: len(pads) // 2] != pads[len(pads) // 2 :] else None
    activations = [name.decode(errors="replace").lower() for name in given.get("activations", [])]
    settings = {
        "these activations": any(a != b for a, b in zip(activations, cycle(_ACTIVATIONS[node.op_type]))),
        **{key: key in given for key in ("clip", "activation_alpha", "activation_beta")},
        "input_forget": given.get("input_forget"),
        "peepholes": node.op_type == "LSTM" and any(node.input[7:]),
        "linear_before_reset=0": node.op_type == "GRU" and not given.get("linear_before_reset"),
    }
    return next((setting for setting, is_used in settings.items() if is_used), None)
