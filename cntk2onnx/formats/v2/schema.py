"""The numbers and types that the v2 format gives to ops, variables and attributes."""

from __future__ import annotations

from cntk2onnx.formats.v2.dictionary_schema import Single, Size
from cntk2onnx.graph.attributes import KINDS, AttributeKind
from cntk2onnx.graph.axis import GraphAxis
from cntk2onnx.graph.model import Kind

OP_NAMES = (
    "Negate", "Sigmoid", "Tanh", "ReLU", "Exp", "Log", "Sqrt", "Floor", "Abs", "Reciprocal", "Softmax", "Hardmax",
    "TransposeAxes", "Where", "Slice", "Dropout", "Reshape", "Pooling", "SumAll", "Plus", "Minus", "ElementTimes",
    "Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual", "PackedIndex", "GatherPacked",
    "ScatterPacked", "Times", "TransposeTimes", "Convolution", "SquaredError", "CrossEntropyWithSoftmax",
    "ClassificationError", "PastValue", "FutureValue", "ReduceElements", "BatchNormalization", "Clip", "Select",
    "Splice", "Combine", "RandomSample", "RandomSampleInclusionFrequency", "ROIPooling", "Logistic",
    "OptimizedRNNStack", "ReconcileDynamicAxis", "LogSoftmax", "LogPlus", "CosDistance", "Sin", "Cos", "Pass",
    "Block", "Unpooling", "LambdaRank", "NDCG", "EditDistanceError", "NoOp", "LabelsToGraph", "StopGradient", "ELU",
    "ForwardBackward", "CosDistanceWithNegativeSamples", "OneHot", "Pow", "ToSequence", "ToSequenceLike",
    "UnpackSequence", "Assign", "Gather", "StableSigmoid", "RandomDistribution", "Sinh", "Cosh", "UnpackBatch",
    "ToBatch", "Asin", "Acos", "Pad", "Crop", "Atanh", "Asinh", "TopK", "Squeeze", "ConstantOp",
    "LatticeSequenceWithSoftmax", "Cast", "EyeLikeOp", "CustomProxyOp", "StraightThrough", "Tan", "Atan",
    "ConvolutionSequenceShape",
)  # fmt: skip
"""Each op's position is its number in a file."""

OP_NUMBERS = {name: number for number, name in enumerate(OP_NAMES)}

RANDOM_OPS = frozenset({"Dropout", "RandomDistribution", "RandomSample", "RandomSampleInclusionFrequency"})

SECOND_OUTPUT_SUFFIXES = {"TopK": "_TopKIndexMask", "UnpackSequence": "_UnpackSequenceMask"}
"""What CNTK adds to the name of a function to name its second output."""

LEAF_KINDS = {0: Kind.INPUT, 2: Kind.PARAMETER, 3: Kind.CONSTANT, 4: Kind.PLACEHOLDER}

UNKNOWN_SHAPE = (-2,)

MAX_BLOCK_OUTPUTS = 1000
BLOCK_PLACEHOLDERS_KEY = "block_function_composite_arguments_map_keys"
BLOCK_INPUTS_KEY = "block_function_composite_arguments_map_values"

_STORED_TYPES: dict[AttributeKind, type] = {
    AttributeKind.FLAG: bool,
    AttributeKind.INTEGER: int,
    AttributeKind.COUNT: Size,
    AttributeKind.SINGLE: Single,
    AttributeKind.DOUBLE: float,
    AttributeKind.TEXT: str,
    AttributeKind.SHAPE: tuple,
    AttributeKind.AXIS: GraphAxis,
    AttributeKind.DATA_TYPE: int,
}
ATTRIBUTE_TYPES = {name: _STORED_TYPES[kind] for name, kind in KINDS.items()}
"""The stored type of each attribute or, where it is a list, of its items."""

_REVERSED_ATTRIBUTES = frozenset({"autoPadding", "paddingFoot", "paddingHead", "sharing"})


def is_reversed(op: str, attribute: str) -> bool:
    """Whether the attribute has one item per axis, so that its order in a file is the reverse of ours."""
    return attribute in _REVERSED_ATTRIBUTES or (op, attribute) == ("TransposeAxes", "axisVec")


def output_uid(function_uid: str, index: int) -> str:
    return f"{function_uid}_Output_{index}"
