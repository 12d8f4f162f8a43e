"""What each type of legacy node stores, in each model version.

A payload carries no length, so a type that is not listed here cannot be skipped. Settings that v2 knows too get
their v2 attribute keys, and shapes and per-axis lists are made row-major.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cntk2onnx.formats.legacy.stream import MAX_RANK, ByteReader
from cntk2onnx.graph.model import Tag

Settings = dict[str, Any]

PRECISIONS: dict[str, np.dtype[Any]] = {
    "float": np.dtype(np.float32),
    "double": np.dtype(np.float64),
    "half": np.dtype(np.float16),
}


@dataclass(slots=True)
class NodeRecord:
    """A node as the file has it."""

    type: str
    name: str
    dtype: np.dtype[Any]
    version: int
    settings: Settings = field(default_factory=dict)
    inputs: list[str] = field(default_factory=list)
    tags: set[Tag] = field(default_factory=set)


ALIASES = {
    "ColumnElementTimes": "ElementTimes",
    "Delay": "PastValue",
    "DeprecatedReshape": "LegacyReshape",
    "ErrorPrediction": "ClassificationError",
    "Parallel": "RowStack",
    "PerDimMeanVarDeNormalizationNode": "PerDimMeanVarDeNormalization",
    "PerDimMeanVarNormalizationNode": "PerDimMeanVarNormalization",
    "ReconcileMBLayout": "ReconcileDynamicAxis",
    "RNN": "OptimizedRNNStack",
    "RowElementTimes": "ElementTimes",
    "RowSlice": "Slice",
    "Scale": "ElementTimes",
    "SparseLearnableParameter": "LearnableParameter",
    "Transpose": "TransposeDimensions",
    "UnpackBatchAixs": "UnpackBatchAxis",
}

_WITHOUT_PAYLOAD = """
    Abs Acos Asin Asinh Assign Atan Atanh CRF Cast ClassBasedCrossEntropyWithSoftmax ClassificationError Clip
    ClipByValue ConstantOp CosDistance CosDistanceWithNegativeSamples Cosh Cosine CrossEntropy CrossEntropyWithSoftmax
    CustomProxyOpNode DiagTimes Diagonal DummyCriterion DynamicAxis ElementTimes EpochAccumulator Equal Exp
    ExponentialLinearUnit Floor GMMLogLikelihood Gather GatherPacked Greater GreaterEqual Hardmax If KhatriRaoProduct
    LabelsToGraph LambdaRank Less LessEqual Log LogPlus LogSoftmax Logistic LookupTable MatrixL1Reg MatrixL2Reg Minus
    NDCG1Eval Negate NotEqual OneHot OutputMultiplexer PackedIndex Padding PairNetwork Pass
    PerDimMeanVarDeNormalization PerDimMeanVarNormalization Plus Pow RandomDistribution Reciprocal
    ReconcileDynamicAxis RectifiedLinear ScatterPacked SequenceDecoderNode SequenceWithSoftmax Sigmoid Sin Sinh
    Softmax Sqrt SquareError StableSigmoid StopGradient StraightThrough StrideTimes SumColumnElements SumElements Tan
    Tanh ToBatchAxisNode ToSequenceLike TopK UnpackBatchAxis UserDefinedV2Function
"""

Reader = Callable[[ByteReader, NodeRecord], Settings]
READERS: dict[str, Reader] = dict.fromkeys(_WITHOUT_PAYLOAD.split(), lambda stream, node: {})


def _reads(*types: str) -> Callable[[Reader], Reader]:
    def register(reader: Reader) -> Reader:
        READERS.update(dict.fromkeys(types, reader))
        return reader

    return register


def _fields(stream: ByteReader, **codes: str) -> Settings:
    return {key: stream.number(code) for key, code in codes.items()}


def _ends(stream: ByteReader, after: int = 0) -> bool:
    """Whether the next node, or the end of the node list, comes `after` bytes from here.

    CNTK added fields to some nodes without raising the model version, so only this shows whether they are there.
    """
    word = stream.peek_text(after)
    return word == "ENodeList" or word in PRECISIONS or ALIASES.get(word, word) in READERS


@_reads("LearnableParameter")
def _parameter(stream: ByteReader, node: NodeRecord) -> Settings:
    if node.version >= 3:
        learns, shape = bool(stream.number("f")), stream.shape()
    else:
        learns, rows, columns = stream.unpack("?QQ")
        shape = (columns, rows) if rows else (columns,) * (columns > 1) + stream.shape(maybe_image=True)
    value = stream.matrix(node.dtype)
    if math.prod(shape) != value.size or not value.size:
        raise stream.error(f"{value.size} values for a parameter of shape {shape}")
    return {"learns": learns, "value": value.reshape(shape)}


@_reads("InputValue", "SparseInputValue")
def _input(stream: ByteReader, node: NodeRecord) -> Settings:
    rows, _columns = stream.unpack("QQ")
    if node.type == "SparseInputValue" and node.version == 1 and _ends(stream, 32):
        _allocated = stream.number("Q")
    shape = stream.shape(maybe_image=node.version < 3)
    return {
        "shape": shape if rows in (0, math.prod(shape)) else (rows,),
        "axis": stream.text() if node.version >= 8 and stream.count("I", 1) else "",
        "learns": node.version >= 10 and bool(stream.number("f")),
    }


@_reads("EnvironmentInput")
def _environment_input(stream: ByteReader, node: NodeRecord) -> Settings:
    return {"property": stream.text()}


@_reads("Mean", "InvStdDev")
def _statistic(stream: ByteReader, node: NodeRecord) -> Settings:
    return {"computed": stream.number("?"), "value": stream.matrix(node.dtype)}


@_reads("Times", "TransposeTimes", "QuantizedTimes")
def _times(stream: ByteReader, node: NodeRecord) -> Settings:
    settings = {
        "outputRank": stream.count(most=MAX_RANK) if node.version >= 3 else 1,
        "inferInputRankToMap": stream.number("i") if node.version >= 12 else -1,
    }
    if node.type == "QuantizedTimes":
        stream.unpack("QQ")
    return settings


@_reads("PastValue", "FutureValue")
def _delay(stream: ByteReader, node: NodeRecord) -> Settings:
    return {
        "offset": stream.number("i"),
        "shape": stream.shape() if node.version >= 4 else stream.unpack("QQ")[:1],
        "initial": stream.number(node.dtype.char) if node.version >= 2 else 0.1,
    }


@_reads("TimeReverse")
def _time_reverse(stream: ByteReader, node: NodeRecord) -> Settings:
    if not _ends(stream):
        _last_minibatch = _statistic(stream, node)
    return {}


@_reads("LSTM")
def _lstm(stream: ByteReader, node: NodeRecord) -> Settings:
    return _fields(stream, inputSize="Q", hiddenSize="Q", initial=node.dtype.char)


@_reads("EyeLikeOp")
def _eye_like(stream: ByteReader, node: NodeRecord) -> Settings:
    return _fields(stream, OutputSparse="?")


@_reads("Shift")
def _shift(stream: ByteReader, node: NodeRecord) -> Settings:
    return _fields(stream, offset="i", boundaryMode="i", axis="i")


@_reads("OptimizedRNNStack")
def _rnn_stack(stream: ByteReader, node: NodeRecord) -> Settings:
    settings = {"bidirectional": bool(stream.number("Q")), **_fields(stream, numLayers="Q", hiddenSize="Q")}
    cell = stream.text()
    old_cells = {"LSTM": "lstm", "GRU": "gru", "RNN_RELU": "rnnReLU", "RNN_TANH": "rnnTanh"}
    axis = stream.number("i") if node.version >= 14 else -1
    return {**settings, "recurrentOp": old_cells.get(cell, cell), "axis": axis}


@_reads("TransposeDimensions")
def _transpose(stream: ByteReader, node: NodeRecord) -> Settings:
    axes = stream.unpack("ii") if node.version >= 3 else (1, 2)
    if axes == (0, 0) and node.version >= 25:
        return {"permutation": stream.numbers("Q", MAX_RANK)}
    return {"axes": axes}


@_reads("Reshape")
def _reshape(stream: ByteReader, node: NodeRecord) -> Settings:
    if node.version < 3:  # For most of version 2, this was the name of LegacyReshape.
        start = stream.position
        rows, high_half = stream.unpack("II")
        if rows and not high_half:
            image = (0, 0, 0) if _ends(stream) else stream.shape(maybe_image=True)
            if len(image) == 3 and math.prod(image) in (0, rows):
                node.type = "LegacyReshape"
                return {"rows": rows, "image": image}
        stream.position = start
    return {**_fields(stream, begin="i", end="i"), "shape": stream.shape()}


@_reads("LegacyReshape")
def _legacy_reshape(stream: ByteReader, node: NodeRecord) -> Settings:
    return {"rows": stream.number("Q"), "image": stream.shape(maybe_image=node.version < 3)}


@_reads("RowStack")
def _stacking_axis(stream: ByteReader, node: NodeRecord) -> Settings:
    return {"axis": 1 if node.version < 3 or (node.version == 3 and _ends(stream)) else stream.number("i")}


@_reads("Slice")
def _slice(stream: ByteReader, node: NodeRecord) -> Settings:
    ranges = []
    for _ in range(stream.count("i", MAX_RANK) if node.version >= 22 else 1):
        begin, length = stream.unpack("qq")
        axis = _stacking_axis(stream, node)["axis"]
        stride = stream.number("i") if node.version >= 27 else 1
        ranges.append((axis, begin, begin + length, stride))
    return {"ranges": ranges}


@_reads("RowRepeat")
def _row_repeat(stream: ByteReader, node: NodeRecord) -> Settings:
    return _fields(stream, repeats="Q")


@_reads("Crop")
def _crop(stream: ByteReader, node: NodeRecord) -> Settings:
    return {"offset": stream.unpack("dd")}


@_reads("ReduceElements")
def _reduce(stream: ByteReader, node: NodeRecord) -> Settings:
    axes = stream.unpack(f"{stream.count('i', MAX_RANK + 2) if node.version >= 27 else 1}i")
    return {"axes": axes, "operation": stream.text(), "keep": stream.number("?") if node.version >= 24 else None}


@_reads("Where", "ToSequence")
def _new_axis(stream: ByteReader, node: NodeRecord) -> Settings:
    return {"axis": stream.text() if node.version >= 11 else "WhereNodeAxis"}


@_reads("UnpackSequence")
def _unpack_sequence(stream: ByteReader, node: NodeRecord) -> Settings:
    return _fields(stream, sequenceUnpackPaddingValue=node.dtype.char, sequenceUnpackSuppressMaskOutput="?")


def _is_hwc(layout: int) -> bool:
    return layout == 0


def _plain_window(kernel: tuple[int, ...], strides: tuple[int, ...], layout: int, padded: bool = False) -> Settings:
    """The settings of a window that has no more than a kernel and strides."""
    return {
        "kernel": kernel,
        "maps": (1,),
        "strides": strides,
        "sharing": [True],
        "autoPadding": [padded],
        "lowerPad": (0,),
        "upperPad": (0,),
        "hwc": _is_hwc(layout),
        "dilation": (1,),
        "transpose": False,
        "outputShape": (0,),
        "ceilOutDim": False,
        "includePad": False,
    }


@_reads("Pooling", "MaxUnpooling")
def _window(stream: ByteReader, node: NodeRecord) -> Settings:
    kernel, maps, strides = stream.shape(), stream.shape(), stream.shape()
    sharing, padding = stream.numbers("?", MAX_RANK)[::-1], stream.numbers("?", MAX_RANK)[::-1]
    lower, upper = stream.shape(), stream.shape()
    pool_kind, layout, _workspace = stream.unpack("iiQ")
    settings = _plain_window(kernel, strides, layout)
    settings.update(maps=maps, sharing=sharing, autoPadding=padding, lowerPad=lower, upperPad=upper)
    settings["poolingType"] = pool_kind - 1
    if node.version >= 9:
        settings["transpose"] = stream.number("?")
    if node.version >= 20:
        settings["outputShape"] = stream.shape()
    if node.version >= 21:
        settings["ceilOutDim"] = stream.number("?")
    if node.version >= 23:
        settings["includePad"] = stream.number("?")
    return settings


@_reads("Convolution", "ConvolutionSequenceShape")
def _convolution(stream: ByteReader, node: NodeRecord) -> Settings:
    if node.version < 5:
        width, height, across, down, maps, layout, padded, _workspace = stream.unpack("QQQQII?Q")
        return _plain_window((1, height, width), (1, down, across), layout, padded) | {"maps": (maps,), "image": True}
    settings = _window(stream, node) | {"image": stream.number("?")}
    if node.version >= 18:
        settings["dilation"] = stream.shape()
    return settings


@_reads("MaxPooling", "AveragePooling")
def _image_pooling(stream: ByteReader, node: NodeRecord) -> Settings:
    width, layout, height, across, down = stream.unpack("IIQQQ")
    pooling_type = int(node.type == "AveragePooling")
    return _plain_window((1, height, width), (1, down, across), layout) | {"poolingType": pooling_type}


@_reads("ROIPooling")
def _roi_pooling(stream: ByteReader, node: NodeRecord) -> Settings:
    shape = stream.shape()
    pool_kind, scale = stream.unpack("id") if node.version >= 26 else (1, 1 / 16)
    return {"roiOutputShape": shape, "poolingType": pool_kind - 1, "spatialScale": scale}


@_reads("BatchNormalization")
def _batch_normalization(stream: ByteReader, node: NodeRecord) -> Settings:
    time_constant, blend, epsilon, own_engine = 0.0, 0.0, 0.0, True
    if node.version >= 6:
        spatial, time_constant, blend, _layout = stream.unpack("?ddi")
        _run_count, epsilon, own_engine = stream.unpack("?d?" if node.version == 19 else "Qd?")
    else:  # The node kept a version of its own.
        revision, _readable, _evaluating, spatial, averaging = stream.unpack("ii??d")
        if revision >= 0x10002:
            stream.unpack("iQ")
        if revision >= 0x10003:
            epsilon, own_engine = stream.unpack("d?")
        if revision >= 0x10004:
            time_constant = averaging
    return {
        "spatial": spatial,
        "normalizationTimeConstant": time_constant,
        "blendTimeConstant": blend,
        "epsilon": epsilon,
        "useCuDNNEngine": not own_engine,
        "disableRegularization": False,
    }


@_reads("Dropout")
def _random_state(stream: ByteReader, node: NodeRecord) -> Settings:
    if node.version < 16:
        return {"rngSeed": 0, "rngOffset": 0}
    # Version 16 wrote the seed as a C long, which has four bytes on Windows and eight on Linux.
    short_seed = node.version == 16 and _ends(stream, 12)
    return _fields(stream, rngSeed="I" if short_seed else "Q", rngOffset="Q")


@_reads("RandomSample", "RandomSampleInclusionFrequency")
def _random_sample(stream: ByteReader, node: NodeRecord) -> Settings:
    return _fields(stream, allowDuplicates="?", numSamples="Q") | _random_state(stream, node)


@_reads("EditDistanceError")
def _edit_distance(stream: ByteReader, node: NodeRecord) -> Settings:
    settings = _fields(stream, SubstitutionPenalty="f", DeletionPenalty="f", InsertionPenalty="f", SquashInputs="?")
    return settings | {"TokensToIgnore": stream.numbers("Q")}


@_reads("ForwardBackward")
def _forward_backward(stream: ByteReader, node: NodeRecord) -> Settings:
    return _fields(stream, DelayConstraint="i", BlankTokenId="Q")


@_reads("NCEBasedCrossEntropyWithSoftmax")
def _noise_contrastive(stream: ByteReader, node: NodeRecord) -> Settings:
    return {} if _ends(stream) else _fields(stream, evaluationMode="i")


@_reads("LatticeSequenceWithSoftmax")
def _lattice(stream: ByteReader, node: NodeRecord) -> Settings:
    for _path in range(4):
        stream.text()
    if not _ends(stream, 50):
        _configuration_path = stream.text()
    stream.unpack("6d2?")
    return {}


@_reads("Trace")
def _trace(stream: ByteReader, node: NodeRecord) -> Settings:
    """Skips the node's message and print format, which do not affect its value."""
    stream.text()
    stream.unpack("QQ??")
    stream.text()
    stream.unpack("??")
    for _separator in range(8):
        stream.skip_narrow_text()
    stream.unpack("QQ")
    return {}
