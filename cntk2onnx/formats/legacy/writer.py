"""Writes a graph in the legacy format, for the `cntk` executable and the evaluation library that came with it.

Each op becomes one node. Axes count from 1 at the innermost there, and shapes are column-major.
"""

from __future__ import annotations

import math
import os
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cntk2onnx.core import DType
from cntk2onnx.errors import UnsupportedError
from cntk2onnx.formats.legacy.payloads import PRECISIONS
from cntk2onnx.formats.legacy.reader import NEWEST_VERSION
from cntk2onnx.graph.axis import DEFAULT_SEQUENCE_AXIS, AxisKind, GraphAxis
from cntk2onnx.graph.index import GraphIndex
from cntk2onnx.graph.model import GraphFunction, GraphVariable, Kind
from cntk2onnx.lowering.ops.context import Call, Context
from cntk2onnx.lowering.ops.convolution import kernel_axes
from cntk2onnx.lowering.ops.geometry import Sliding
from cntk2onnx.lowering.ops.operand import position
from cntk2onnx.lowering.ops.pooling import is_global, pool_axes
from cntk2onnx.lowering.steps import Step, Steps
from cntk2onnx_runtime.files import atomic_write

_SAME_NAME = """
    Abs Acos Asin Asinh Atan Atanh BatchNormalization Clip Convolution CosDistance Cosh Dropout ElementTimes Equal Exp
    Floor FutureValue GatherPacked Greater GreaterEqual Hardmax Less LessEqual Log LogPlus LogSoftmax Minus Negate
    NotEqual PackedIndex Pass PastValue Plus Pooling Pow Reciprocal ReconcileDynamicAxis ReduceElements Reshape
    ScatterPacked Sigmoid Sin Sinh Slice Softmax Sqrt StableSigmoid StopGradient Tan Tanh Times TransposeTimes Where
"""
_NODE_TYPES = {op: op for op in _SAME_NAME.split()} | {
    "Cos": "Cosine",
    "ELU": "ExponentialLinearUnit",
    "NoOp": "Pass",
    "ReLU": "RectifiedLinear",
    "Select": "If",
    "Splice": "RowStack",
    "Squeeze": "Reshape",
    "TransposeAxes": "TransposeDimensions",
}
_INPUT_ORDERS = {"Clip": (1, 2, 0), "GatherPacked": (1, 0), "ScatterPacked": (2, 1, 0)}
_WHOLE_AXES = {
    AxisKind.ALL_STATIC: 0,
    AxisKind.ALL: -1,
    AxisKind.SEQUENCE: -2,
    AxisKind.OPERAND_SEQUENCE: -2,
    AxisKind.BATCH: -3,
}
_CHANNELS_FIRST = 1


class _Node(NamedTuple):
    type: str
    name: str
    payload: bytes = b""
    inputs: Sequence[str] = ()


def write_legacy_model(root: GraphFunction, path: str | os.PathLike[str]) -> None:
    """The types of the graph must have been inferred. On failure `path` is left as it was."""
    index = GraphIndex(root)
    steps = Steps(index, root.outputs)
    if missing := sorted({step.op for step in steps.values()} - _NODE_TYPES.keys()):
        raise UnsupportedError(f"the legacy format is not written for {', '.join(missing)}; use model.save(path)")
    variables = [*steps.leaves, *(function.outputs[0] for function in steps)]
    if any(x.shape is None or min(x.shape, default=1) < 1 or x.kind == Kind.PLACEHOLDER for x in variables):
        raise UnsupportedError("the legacy format has no placeholders, and no free or inferred dimensions")
    dtype = np.dtype(root.outputs[0].dtype)
    if any(x.dtype != dtype and x.kind != Kind.CONSTANT for x in variables):
        raise UnsupportedError("the legacy format is only written for a graph with one data type")

    axes = {_axis_name(x.dynamic_axes) for x in steps.leaves if x.kind == Kind.INPUT} - {""}
    nodes = [_Node("DynamicAxis", name) for name in sorted(axes)]
    # A legacy node has the name of the outermost block that it ends, which is how scripts know it.
    names = {x: f"__v2libuid__{x.uid}__v2libname__{(index.outermost(x) if x.owner else x).name}" for x in variables}
    nodes += [_leaf(x, names[x], dtype) for x in steps.leaves]
    for function, step in steps.items():
        call = Call(function.uid, step.attributes, Context())
        payload = _PAYLOADS[step.op](call, step) if step.op in _PAYLOADS else b""
        inputs = [names[step.inputs[i]] for i in _INPUT_ORDERS.get(step.op, range(len(step.inputs)))]
        nodes.append(_Node(_NODE_TYPES[step.op], names[function.outputs[0]], payload, inputs))

    precision = _text(next(name for name, each in PRECISIONS.items() if each == dtype))
    features = [names[x] for x in steps.leaves if x.kind == Kind.INPUT]
    outputs = [*dict.fromkeys(names[index.resolve(x)] for x in root.outputs)]
    lists = {"Feature": features, "Label": [], "Criterion": [], "Eval": [], "Output": outputs}
    with atomic_write(path) as file:
        file.write(_text("BCN") + _section("Version", _pack("Q", NEWEST_VERSION)) + _pack("Q", len(nodes)))
        file.write(_text("BNodeList"))
        file.writelines(precision + _text(node.type) + _text(node.name) + node.payload for node in nodes)
        file.write(_text("ENodeList"))
        file.write(_section("Relation", b"".join(_text(node.name) + _texts(node.inputs) for node in nodes)))
        file.write(_section("RootNodes", b"".join(_section(f"{key}Nodes", _texts(x)) for key, x in lists.items())))
        file.write(_text("ECN"))


def _pack(layout: str, *values: Any) -> bytes:
    return struct.pack("<" + layout, *values)


def _text(string: str) -> bytes:
    return (string + "\0").encode("utf-16-le")


def _texts(strings: Sequence[str]) -> bytes:
    return _pack("Q", len(strings)) + b"".join(map(_text, strings))


def _section(name: str, content: bytes) -> bytes:
    return _text("B" + name) + content + _text("E" + name)


def _shape(sizes: Sequence[int] | None) -> bytes:
    return _pack(f"I{len(sizes or ())}I", len(sizes or ()), *reversed(sizes or ()))


def _flags(values: Sequence[bool]) -> bytes:
    return _pack(f"Q{len(values)}?", len(values), *reversed(values))


def _axis_name(axes: Iterable[GraphAxis] | None) -> str:
    if not axes:
        raise UnsupportedError("in the legacy format, every input has a batch axis")
    sequence = next((axis for axis in axes if axis.kind == AxisKind.SEQUENCE), None)
    return "__noSequenceAxis" if sequence is None else "" if sequence == DEFAULT_SEQUENCE_AXIS else sequence.name


def _leaf(x: GraphVariable, name: str, dtype: DType) -> _Node:
    learns = _pack("f", x.needs_gradient)
    if x.kind == Kind.INPUT:
        payload = _pack("QQ", 0, 0) + _shape(x.shape) + _pack("I", 1) + _text(_axis_name(x.dynamic_axes)) + learns
        return _Node("SparseInputValue" if x.is_sparse else "InputValue", name, payload)
    value = np.asarray(x.value, dtype)
    rows = value.shape[-1] if value.ndim else 1
    header = _pack("Q", dtype.itemsize) + _text("unnamed") + _pack("iQQ", 0, rows, value.size // rows)
    return _Node(
        "LearnableParameter", name, learns + _shape(x.shape) + b"d" + _section("MAT", header + value.tobytes())
    )


def _rank(step: Step) -> int:
    return max(len(x.shape or ()) for x in step.inputs)


def _axis(axis: GraphAxis, step: Step) -> int:
    return _WHOLE_AXES[axis.kind] if axis.kind in _WHOLE_AXES else _rank(step) - position(axis, _rank(step))


def _times(call: Call, step: Step) -> bytes:
    return _pack("Qi", call["outputRank"], call.get("inferInputRankToMap", -1))


def _delay(call: Call, step: Step) -> bytes:
    """The initial state is the node's second input, so the number that older files have in its place is unused."""
    output = step.function.outputs[0]
    return _pack("i", call["offset"]) + _shape(output.shape) + bytes(np.dtype(output.dtype).itemsize)


def _reshape(call: Call, step: Step) -> bytes:
    return _pack("ii", 0, 0) + _shape(step.function.outputs[0].shape)


def _slice(call: Call, step: Step) -> bytes:
    keys = ("axis", "beginIndex", "endIndex", "sliceStrides")
    if "axisVec" in call:
        cuts = list(zip(*(call.get(key + "Vec", [1] * len(call["axisVec"])) for key in keys), strict=True))
    else:
        cuts = [tuple(call.get(key, 1) for key in keys)]
    ranges = (_pack("qqii", begin, end - begin, _axis(axis, step), stride) for axis, begin, end, stride in cuts)
    return _pack("i", len(cuts)) + b"".join(ranges)


def _transpose(call: Call, step: Step) -> bytes:
    if "axisVec" not in call:
        return _pack("ii", _axis(call["axis1"], step), _axis(call["axis2"], step))
    order = [_axis(axis, step) - 1 for axis in reversed(call["axisVec"])]
    return _pack(f"iiQ{len(order)}Q", 0, 0, len(order), *order)


def _reduce(call: Call, step: Step) -> bytes:
    axes = [_axis(axis, step) for axis in (call["axisVec"] if "axisVec" in call else [call["axis"]])]
    keeps = len(step.function.outputs[0].shape or ()) >= _rank(step)
    return _pack(f"i{len(axes)}i", len(axes), *axes) + _text(call["reductionOpName"]) + _pack("?", keeps)


def _window(call: Call, step: Step, axes: Sequence[Sliding], maps: int, pooling: int) -> bytes:
    # A legacy file cannot leave the first stride to be inferred, so it is capped at the length of that axis.
    length = (1, *(step.inputs[-1].shape or ()))[-len(axes)]
    strides = [min(axes[0].stride, length), *(axis.stride for axis in axes[1:])]
    transposed = call.get("transpose", False)
    return b"".join(
        [
            _shape([axis.size for axis in axes]) + _shape([maps]),
            _shape([axis.stride for axis in axes] if transposed else strides),
            _flags([True]) + _flags([axis.automatic for axis in axes]),
            _shape([axis.lower for axis in axes]) + _shape([axis.upper for axis in axes]),
            _pack("iiQ?", pooling, _CHANNELS_FIRST, 0, transposed),
            _shape(step.function.outputs[0].shape if transposed else [0]),
            _pack("??", call.get("ceilOutDim", False), call.get("includePad", False)),
        ]
    )


def _convolution(call: Call, step: Step) -> bytes:
    kernels, rank = step.inputs[0].shape or (), len(step.inputs[1].shape or ())
    if call.get("groups", 1) != 1 or not all(call["sharing"]) or len(kernels) > rank + 1:
        raise UnsupportedError("the legacy format is only written for convolutions with shared kernels and no groups")
    axes = kernel_axes(call, kernels, rank)
    window = _window(call, step, axes, math.prod(kernels[:-rank]), pooling=0)
    return window + _pack("?", False) + _shape([axis.dilation for axis in axes])


def _pooling(call: Call, step: Step) -> bytes:
    shape = step.inputs[0].shape or ()
    whole = [Sliding(size, 1, 1, False, 0, 0, False) for size in (1, *shape[1:])]
    return _window(call, step, whole if is_global(call) else pool_axes(call, len(shape)), 1, call["poolingType"] + 1)


def _batch_normalization(call: Call, step: Step) -> bytes:
    times = call["normalizationTimeConstant"], call["blendTimeConstant"]
    return _pack("?ddiQd?", call["spatial"], *times, _CHANNELS_FIRST, 0, call["epsilon"], not call["useCuDNNEngine"])


_PAYLOADS: dict[str, Callable[[Call, Step], bytes]] = {
    "BatchNormalization": _batch_normalization,
    "Convolution": _convolution,
    "Dropout": lambda call, step: _pack("QQ", call.get("rngSeed", 0), call.get("rngOffset", 0)),
    "FutureValue": _delay,
    "PastValue": _delay,
    "Pooling": _pooling,
    "ReduceElements": _reduce,
    "Reshape": _reshape,
    "Slice": _slice,
    "Splice": lambda call, step: _pack("i", _axis(call["axis"], step)),
    "Squeeze": _reshape,
    "Times": _times,
    "TransposeAxes": _transpose,
    "TransposeTimes": _times,
    "Where": lambda call, step: _text(_axis_name(step.function.outputs[0].dynamic_axes)),
}
