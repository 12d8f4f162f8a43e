"""What each attribute of CNTK's ops holds. The v2 format stores them by this table, and ops rely on it."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np

from cntk2onnx.errors import GraphError
from cntk2onnx.graph.axis import GraphAxis


class AttributeKind(enum.Enum):
    FLAG = "true or false"
    INTEGER = "a whole number"
    COUNT = "a whole number that is not negative"
    SINGLE = "a number in single precision"
    DOUBLE = "a number"
    TEXT = "a string"
    SHAPE = "a shape"
    AXIS = "an axis"
    DATA_TYPE = "a data type"


_NAMES_BY_KIND: dict[AttributeKind, tuple[str, ...]] = {
    AttributeKind.FLAG: (
        "OutputSparse", "SquashInputs", "allowDuplicates", "autoPadding", "bidirectional", "ceilOutDim",
        "disableRegularization", "includePad", "oneHotOutputSparse", "reductionKeepDimensions",
        "sequenceUnpackSuppressMaskOutput", "sequential", "sharing", "spatial", "transpose", "useCuDNNEngine",
    ),
    AttributeKind.INTEGER: (
        "DelayConstraint", "beginIndex", "beginIndexVec", "endIndex", "endIndexVec", "inferInputRankToMap",
        "newSequenceAxisLengthAdditiveFactor", "sliceStrides", "sliceStridesVec",
    ),
    AttributeKind.COUNT: (
        "BlankTokenId", "TokensToIgnore", "blockSize", "depthRadius", "groups", "hiddenSize",
        "maxTempMemSizeInSamples", "newSequenceAxisLengthScalingFactor", "numClass", "numItems", "numLayers",
        "numSamples", "offset", "outputRank", "paddingFoot", "paddingHead", "paddingMode", "poolingType", "rngOffset",
        "rngSeed",
    ),
    AttributeKind.SINGLE: (
        "DeletionPenalty", "FrameDropThresh", "HSmoothingWeight", "InsertionPenalty", "SeqGammarAMF",
        "SeqGammarBMMIFactor", "SeqGammarLMF", "SeqGammarWordPen", "SubstitutionPenalty",
    ),
    AttributeKind.DOUBLE: (
        "blendTimeConstant", "dropoutRate", "epsilon", "fillValue", "normalizationTimeConstant",
        "paddingConstantValue", "randomDistributionArgs", "sequenceUnpackPaddingValue", "spatialScale",
    ),
    AttributeKind.TEXT: (
        "customOp", "randomDistributionType", "recurrentOp", "reductionOpName", "sequenceAxis",
    ),
    AttributeKind.SHAPE: (
        "dilation", "kernelShape", "lowerPad", "newShape", "outputShape", "poolingWindowShape", "roiOutputShape",
        "strides", "unpoolingWindowShape", "upperPad",
    ),
    AttributeKind.AXIS: (
        "axis", "axis1", "axis2", "axisVec", "beginAxis", "endAxis", "newDynamicAxes", "onehotAxis",
    ),
    AttributeKind.DATA_TYPE: ("newDataType",),
}  # fmt: skip
KINDS = {name: kind for kind, names in _NAMES_BY_KIND.items() for name in names}
"""The kind of each attribute or, where it is a list, of its items."""

_LISTS = frozenset({
    "TokensToIgnore", "autoPadding", "axisVec", "beginIndexVec", "endIndexVec", "newDynamicAxes", "paddingFoot",
    "paddingHead", "randomDistributionArgs", "sharing", "sliceStridesVec",
})  # fmt: skip

_PARALLEL_LISTS = (("axisVec", "beginIndexVec", "endIndexVec", "sliceStridesVec"), ("paddingHead", "paddingFoot"))
_PAIRS = {"Crop": "offset", "ROIPooling": "roiOutputShape"}

_PROPOSAL_LAYER_KINDS = {"scales": AttributeKind.SHAPE, "feat_stride": AttributeKind.COUNT} | {
    f"{mode}_{name}": kind
    for mode in ("train", "test")
    for name, kind in (
        ("pre_nms_topN", AttributeKind.INTEGER),
        ("post_nms_topN", AttributeKind.INTEGER),
        ("nms_thresh", AttributeKind.DOUBLE),
        ("min_size", AttributeKind.DOUBLE),
    )
}
"""It is a native user function, whose state a file may fill with anything."""


def _is_integer(value: Any) -> bool:
    return isinstance(value, int | Integral)


_FITS: dict[AttributeKind, Callable[[Any], bool]] = {
    AttributeKind.FLAG: lambda value: isinstance(value, int | np.bool_) and value in (0, 1),
    AttributeKind.INTEGER: _is_integer,
    AttributeKind.COUNT: lambda value: _is_integer(value) and value >= 0,
    AttributeKind.SINGLE: lambda value: isinstance(value, Real),
    AttributeKind.DOUBLE: lambda value: isinstance(value, Real),
    AttributeKind.TEXT: lambda value: isinstance(value, str),
    AttributeKind.SHAPE: lambda value: isinstance(value, tuple | list) and all(map(_is_integer, value)),
    AttributeKind.AXIS: lambda value: isinstance(value, GraphAxis),
    AttributeKind.DATA_TYPE: lambda value: isinstance(value, np.dtype),
}


def is_list(op: str, attribute: str) -> bool:
    return attribute in _LISTS or (op, attribute) == ("Crop", "offset")


def check_attributes(op: str, attributes: Mapping[str, Any]) -> None:
    """Raises unless each known attribute is of its kind. Whether the values fit the operands is for the op to say."""
    kinds = _PROPOSAL_LAYER_KINDS if op == "ProposalLayerOp" else KINDS
    for name, value in attributes.items():
        if (kind := kinds.get(name)) is None:
            continue
        if not is_list(op, name):
            if not _FITS[kind](value):
                raise GraphError(f"the attribute {name!r} must be {kind.value}, not {value!r:.80}")
        elif not isinstance(value, tuple | list) or not all(map(_FITS[kind], value)):
            raise GraphError(f"the attribute {name!r} must be a list, each item {kind.value}, not {value!r:.80}")
    if kinds is not KINDS:
        return
    for names in _PARALLEL_LISTS:
        if len({len(attributes[name]) for name in names if name in attributes}) > 1:
            raise GraphError(f"the attributes {', '.join(map(repr, names))} must have the same number of items")
    if op in _PAIRS and len(attributes.get(_PAIRS[op], (0, 0))) != 2:
        raise GraphError(f"the attribute {_PAIRS[op]!r} must have 2 items, not {len(attributes[_PAIRS[op]])}")


def hashable(value: Any) -> Any:
    """Attributes, or one of them, in a form that can be a key."""
    if isinstance(value, Mapping):
        return tuple((key, hashable(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(hashable, value))
    return (value.dtype, value.shape, value.tobytes()) if isinstance(value, np.ndarray) else value
