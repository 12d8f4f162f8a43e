"""Nodes whose result has the shape of their broadcast inputs."""

from __future__ import annotations

from cntk2onnx.formats.legacy.mapping.builder import Builder, Tensor, rule

_V2_NAMES = {"Cosine": "Cos", "ExponentialLinearUnit": "ELU", "RectifiedLinear": "ReLU", "Trace": "Pass"}


@rule("Abs", "Acos", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Cosine", "Exp", "ExponentialLinearUnit", "Floor")
@rule("Hardmax", "LabelsToGraph", "Log", "LogSoftmax", "Negate", "Pass", "Reciprocal", "RectifiedLinear", "Sigmoid")
@rule("Sin", "Sinh", "Softmax", "Sqrt", "StableSigmoid", "StopGradient", "StraightThrough", "Tan", "Tanh", "Trace")
def _unary(b: Builder, x: Tensor) -> Tensor:
    return b.elementwise(_V2_NAMES.get(b.node.type, b.node.type), x)


@rule("Plus", "Minus", "ElementTimes", "LogPlus", "Pow", "Assign")
@rule("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual")
def _binary(b: Builder, left: Tensor, right: Tensor) -> Tensor:
    # Before version 3, these nodes paired the elements of two samples in order, whatever their declared shapes.
    if b.node.version < 3:
        if left.dynamic:
            right = b.column_like(right, left)
        else:
            left = b.column_like(left, right)
    return b.elementwise(b.node.type, left, right)


@rule("Clip")
def _clip(b: Builder, low: Tensor, high: Tensor, x: Tensor) -> Tensor:
    return b.elementwise("Clip", x, low, high)


@rule("ClipByValue")
def _clip_by_value(b: Builder, x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return _clip(b, low, high, x)


@rule("If")
def _select(b: Builder, condition: Tensor, then: Tensor, otherwise: Tensor) -> Tensor:
    return b.elementwise("Select", condition, then, otherwise)


@rule("DiagTimes")
def _diagonal_times(b: Builder, diagonal: Tensor, x: Tensor) -> Tensor:
    return b.elementwise("ElementTimes", b.column_like(diagonal, x), x)


@rule("PerDimMeanVarNormalization")
def _normalize(b: Builder, x: Tensor, mean: Tensor, inverse_deviation: Tensor) -> Tensor:
    centred = b.elementwise("Minus", x, b.column_like(mean, x))
    return b.elementwise("ElementTimes", centred, b.column_like(inverse_deviation, x))


@rule("PerDimMeanVarDeNormalization")
def _denormalize(b: Builder, x: Tensor, mean: Tensor, inverse_deviation: Tensor) -> Tensor:
    deviation = b.elementwise("Reciprocal", b.column_like(inverse_deviation, x))
    return b.reshape(
        b.elementwise("Plus", b.elementwise("ElementTimes", x, deviation), b.column_like(mean, x)), x.shape
    )


@rule("Dropout")
def _dropout(b: Builder, x: Tensor) -> Tensor:
    # A legacy file holds no dropout rate: the training configuration set it.
    return b.apply("Dropout", [x], x.shape, dropoutRate=0.0, **b.settings)


@rule("Cast")
def _cast(b: Builder, x: Tensor) -> Tensor:
    return b.apply("Cast", [x], x.shape, newDataType=b.node.dtype)


@rule("BatchNormalization")
def _batch_normalization(
    b: Builder, x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, count: Tensor | None = None
) -> Tensor:
    inputs = [x, scale, bias, mean, variance, count or b.constant([0])]
    return b.apply("BatchNormalization", inputs, x.shape, **b.settings)
