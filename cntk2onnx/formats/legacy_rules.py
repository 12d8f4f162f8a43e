"""Legacy node types as v2 ops. The ones with a sliding window are in `legacy_windows`."""

from __future__ import annotations

import itertools
import math
import operator
from typing import Any

import numpy as np

from cntk2onnx.formats.legacy_builder import Builder, Shape, Tensor, broadcast, padded, rule
from cntk2onnx.graph.model import Kind
from cntk2onnx.ops.axis import BATCH_AXIS, DEFAULT_SEQUENCE_AXIS, Axis, AxisKind

MAX_REPEATS = 65_536

_V2_NAMES = {
    "Cosine": "Cos",
    "ExponentialLinearUnit": "ELU",
    "NDCG1Eval": "NDCG",
    "RectifiedLinear": "ReLU",
    "SquareError": "SquaredError",
    "Trace": "Pass",
}
_WHOLE_AXES = {
    0: Axis(AxisKind.ALL_STATIC),
    -1: Axis(AxisKind.ALL),
    -2: Axis(AxisKind.OPERAND_SEQUENCE),
    -3: BATCH_AXIS,
}


def _v2_name(b: Builder) -> str:
    return _V2_NAMES.get(b.node.type, b.node.type)


def _dynamic_axes(name: str) -> tuple[Axis, ...]:
    if name.startswith("__noSequenceAxis"):
        return (BATCH_AXIS,)
    return BATCH_AXIS, DEFAULT_SEQUENCE_AXIS if name[:1] in ("", "*") else Axis.sequence(name)


def _is_column(x: Tensor) -> bool:
    return x.shape[-1:] == (x.size,)


# Leaves


@rule("InputValue", "SparseInputValue")
def _input(b: Builder) -> Tensor:
    axes = _dynamic_axes(b.settings["axis"])
    sparse = b.node.type == "SparseInputValue"
    return b.leaf(Kind.INPUT, b.settings["shape"], axes, is_sparse=sparse, needs_gradient=b.settings["learns"])


@rule("DynamicAxis")
def _dynamic_axis(b: Builder) -> Tensor:
    """Inputs refer to it by name, so it has users only in the rare model that takes its layout."""
    return b.leaf(Kind.INPUT, (1,), _dynamic_axes(b.node.name))


@rule("LearnableParameter")
def _parameter(b: Builder) -> Tensor:
    value, learns = b.settings["value"], b.settings["learns"]
    return b.leaf(Kind.PARAMETER if learns else Kind.CONSTANT, value.shape, value=value, needs_gradient=learns)


@rule("Mean", "InvStdDev")
def _statistic(b: Builder, x: Tensor) -> Tensor:
    value = b.settings["value"]
    if not b.settings["computed"]:
        return b.unsupported(x)
    b.require(value.size == x.size, f"holds {value.size} values for an input of shape {x.shape}")
    return b.constant(value.reshape(x.shape))


@rule("EnvironmentInput")
def _is_training(b: Builder) -> Tensor:
    b.require(b.settings["property"] == "isTraining", "asks for something other than isTraining")
    return b.constant([0])


# Elementwise nodes


@rule("Abs", "Acos", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Cosine", "Exp", "ExponentialLinearUnit", "Floor")
@rule("Hardmax", "LabelsToGraph", "Log", "LogSoftmax", "Negate", "Pass", "Reciprocal", "RectifiedLinear", "Sigmoid")
@rule("Sin", "Sinh", "Softmax", "Sqrt", "StableSigmoid", "StopGradient", "StraightThrough", "Tan", "Tanh", "Trace")
def _unary(b: Builder, x: Tensor) -> Tensor:
    return b.elementwise(_v2_name(b), x)


@rule("Plus", "Minus", "ElementTimes", "LogPlus", "Pow", "Assign")
@rule("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual")
def _binary(b: Builder, left: Tensor, right: Tensor) -> Tensor:
    if b.node.version < 3:  # These were still matrix operations, and an input's shape was a mere label.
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
    return b.apply("Dropout", [x], x.shape, dropoutRate=0.0, **b.settings)  # The rate belonged to the trainer.


@rule("Cast")
def _cast(b: Builder, x: Tensor) -> Tensor:
    data_type = {"float32": 1, "float64": 2, "float16": 4}[b.node.dtype.name]
    return b.apply("Cast", [x], x.shape, newDataType=data_type)


@rule("BatchNormalization")
def _batch_normalization(
    b: Builder, x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, count: Tensor | None = None
) -> Tensor:
    inputs = [x, scale, bias, mean, variance, count or b.constant([0])]
    return b.apply("BatchNormalization", inputs, x.shape, **b.settings)


# Products


def _times(b: Builder, left: Tensor, right: Tensor, output_rank: int = 1, rank_to_map: int = -1) -> Tensor:
    contracted = left.rank - output_rank
    shape = right.shape[: right.rank - contracted] + left.shape[contracted:]
    return b.apply("Times", [left, right], shape, outputRank=output_rank, inferInputRankToMap=rank_to_map)


@rule("Times")
def _matrix_product(b: Builder, left: Tensor, right: Tensor) -> Tensor:
    if not left.rank or not right.rank:
        return b.elementwise("ElementTimes", left, right)
    output_rank = b.settings["outputRank"]
    b.require(output_rank <= left.rank, f"keeps {output_rank} axes of the shape {left.shape}")
    if output_rank == 0:  # v2 has no inner product.
        product = _times(b, b.reshape(left, (*left.shape, 1)), right)
        return b.reshape(product, product.shape[:-1])
    if left.rank == 2 and output_rank == 1:  # A plain matrix takes as many axes as fill its columns.
        sizes = list(itertools.accumulate(reversed(right.shape), operator.mul))
        if left.shape[0] in sizes:
            left = b.view(left, right.shape[-1 - sizes.index(left.shape[0]) :] + left.shape[1:])
    return _times(b, left, right, output_rank, b.settings["inferInputRankToMap"])


@rule("TransposeTimes")
def _transpose_times(b: Builder, left: Tensor, right: Tensor) -> Tensor:
    left, right = b.with_axes(left, 1), b.with_axes(right, 1)
    if left.dynamic and right.dynamic and b.node.version < 3:
        left, right = b.flatten(left), b.flatten(right)
    shape = (*right.shape[:-1], padded(left.shape, 2)[0])
    return b.apply("TransposeTimes", [left, right], shape, outputRank=b.settings["outputRank"])


@rule("LookupTable")
def _lookup_table(b: Builder, table: Tensor, words: Tensor) -> Tensor:
    """A sample may hold several one-hot words end to end; so does the result."""
    width = padded(table.shape, 1)[-1]
    vocabulary = table.size // width
    count, rest = divmod(words.size, vocabulary)
    b.require(not rest, f"has a table of {vocabulary} words for an input of shape {words.shape}")
    if count == 1:  # No reshape comes between a sparse input and its product.
        return _times(b, b.view(table, (*words.shape, width)), words)
    return b.flatten(_times(b, b.view(table, (vocabulary, width)), b.reshape(words, (count, vocabulary))))


@rule("KhatriRaoProduct")
def _khatri_rao(b: Builder, left: Tensor, right: Tensor) -> Tensor:
    return b.flatten(b.elementwise("ElementTimes", b.flatten(left), b.reshape(right, (right.size, 1))))


@rule("CosDistance")
def _cosine_distance(b: Builder, left: Tensor, right: Tensor) -> Tensor:
    return b.apply("CosDistance", [b.column_like(left, right), right], ())


@rule("CosDistanceWithNegativeSamples")
def _cosine_with_negatives(b: Builder, left: Tensor, right: Tensor, shift: Tensor, negatives: Tensor) -> Tensor:
    value = negatives.variable.value
    count = value.item() if value is not None and value.size == 1 else math.nan
    b.require(math.isfinite(count), "has no constant number of negative samples")
    return b.apply("CosDistanceWithNegativeSamples", [left, right, shift, negatives], (int(count) + 1,))


# Shapes


@rule("Reshape")
def _reshape(b: Builder, x: Tensor) -> Tensor:
    """Replaces a range of axes. Zero stands for the innermost or outermost bound, and for a size to infer."""
    begin, end, new = max(b.settings["begin"] - 1, 0), b.settings["end"] - 1, b.settings["shape"]
    sizes = b.with_axes(x, max(begin, end, 1)).shape if max(begin, end) > x.rank else x.shape
    end = len(sizes) if end < 0 else end
    outer, replaced, inner = sizes[: len(sizes) - end], sizes[::-1][begin:end], sizes[len(sizes) - begin :]
    inferred = math.prod(replaced) // math.prod(filter(None, new))
    shape = (*outer, *(size or inferred for size in new), *inner)
    return b.apply("Reshape", [x], shape, newShape=shape)


@rule("LegacyReshape")
def _legacy_reshape(b: Builder, x: Tensor) -> Tensor:
    """Gives the minibatch matrix another number of rows, which joins or splits the frames of a sequence."""
    rows, image = b.settings["rows"], b.settings["image"]
    b.require(rows, "has no rows")
    inferred = rows // math.prod(filter(None, image))
    shape = tuple(size or inferred for size in image) if any(image) else (1, rows, 1)
    b.require(math.prod(shape) == rows, f"has {rows} rows for the shape {image}")
    if x.size == rows:
        return b.reshape(x, shape)
    b.require(not x.size % rows or (x.dynamic and not rows % x.size), f"cannot make {rows} rows of {x.size}")
    if not x.dynamic:
        return b.reshape(x, (x.size // rows, rows))
    return b.apply("LegacyReshape", [x], shape, newShape=shape)


@rule("TransposeDimensions")
def _transpose(b: Builder, x: Tensor) -> Tensor:
    if "permutation" in b.settings:
        permutation = b.settings["permutation"]
        b.require(sorted(permutation) == list(range(x.rank)), f"has no permutation for the shape {x.shape}")
        return b.transpose(x, [x.rank - 1 - axis for axis in reversed(permutation)])
    first, second = b.settings["axes"]
    x = b.with_axes(x, first, second)
    shape = list(x.shape)
    shape[-first], shape[-second] = shape[-second], shape[-first]
    return b.apply("TransposeAxes", [x], tuple(shape), axis1=Axis.static(-first), axis2=Axis.static(-second))


def _slice(b: Builder, x: Tensor, ranges: list[tuple[int, int, int, int]]) -> Tensor:
    x = b.with_axes(x, *(axis for axis, *_ in ranges))
    shape = list(x.shape)
    for axis, begin, end, stride in ranges:
        b.require(stride, "has a stride of 0")
        shape[-axis] = len(range(shape[-axis])[begin : end or None : abs(stride)])
    axes, begins, ends, strides = map(list, zip(*ranges, strict=True))
    lists: dict[str, list[Any]] = {
        "axis": [Axis.static(-axis) for axis in axes],
        "beginIndex": begins,
        "endIndex": ends,
        "sliceStrides": strides,
    }
    attributes = {key + "Vec": items for key, items in lists.items()}
    if len(ranges) == 1:
        attributes = {key: items[0] for key, items in lists.items()}
    return b.apply("Slice", [x], tuple(shape), **attributes)


@rule("Slice")
def _row_slice(b: Builder, x: Tensor) -> Tensor:
    whole_sample = b.node.version < 3 and x.dynamic and not _is_column(x)  # Rows still ran through all of a sample.
    return _slice(b, b.flatten(x) if whole_sample else x, b.settings["ranges"])


@rule("Diagonal")
def _diagonal(b: Builder, x: Tensor) -> Tensor:
    side = padded(x.shape, 1)[-1]
    b.require(x.size == side * side, f"has an input of shape {x.shape}, which is not square")
    return b.reshape(_slice(b, b.flatten(x), [(1, 0, x.size, side + 1)]), (side, 1))


@rule("RowStack")
def _row_stack(b: Builder, first: Tensor, *others: Tensor) -> Tensor:
    parts, axis = [first, *others], b.settings["axis"]
    if b.node.version < 3 and not all(map(_is_column, parts)):  # Whole samples were still laid end to end.
        if any(x.shape[1:] != first.shape[1:] for x in others):
            parts = [b.flatten(x) for x in parts]
        axis = max(parts[0].rank, 1)
    parts = [b.with_axes(x, axis) for x in parts]
    shape = list(broadcast(*(x.shape for x in parts)))
    shape[-axis] = sum(x.shape[-axis] for x in parts)
    return b.apply("Splice", parts, tuple(shape), axis=Axis.static(-axis))


@rule("RowRepeat")
def _row_repeat(b: Builder, x: Tensor) -> Tensor:
    repeats, shape = b.settings["repeats"], padded(x.shape, 1)
    b.require(repeats <= MAX_REPEATS, f"repeats {repeats} times, and the limit is {MAX_REPEATS}")
    ones = b.constant(np.broadcast_to(b.node.dtype.type(1), (repeats, 1)))
    return b.reshape(b.elementwise("ElementTimes", b.flatten(x), ones), (shape[0] * repeats, *shape[1:]))


@rule("Gather")
def _gather(b: Builder, indices: Tensor, table: Tensor) -> Tensor:
    return b.apply("Gather", [indices, table], indices.shape + table.shape[1:])


# Reductions and criteria


def _reduce(b: Builder, x: Tensor, operation: str, axes: Shape, keep: bool) -> Tensor:
    static_axes = [axis for axis in axes if axis not in _WHOLE_AXES]
    if static_axes or not axes:
        x = b.with_axes(x, *static_axes)
    reduced = range(1, x.rank + 1) if {0, -1} & set(axes) else static_axes
    sizes = [(size, x.rank - index in reduced) for index, size in enumerate(x.shape)]
    return b.apply(
        "ReduceElements",
        [x],
        tuple(1 if gone else size for size, gone in sizes if keep or not gone),
        static=bool({-1, -3} & set(axes)),
        axisVec=[_WHOLE_AXES.get(axis) or Axis.static(-axis) for axis in axes],
        reductionOpName=operation,
        reductionKeepDimensions=keep,
    )


@rule("ReduceElements")
def _reduce_elements(b: Builder, x: Tensor) -> Tensor:
    axes, operation, keep = b.settings["axes"], b.settings["operation"], b.settings["keep"]
    keep = not {0, -1} & set(axes) if keep is None else keep
    return _reduce(b, x, "Sum" if operation == "Plus" else operation, axes, keep)


@rule("SumColumnElements")
def _sum_column(b: Builder, x: Tensor) -> Tensor:
    return _reduce(b, b.flatten(x) if x.dynamic and not _is_column(x) else x, "Sum", (1,), keep=True)


@rule("SumElements")
def _sum_elements(b: Builder, x: Tensor) -> Tensor:
    return b.total(x)


@rule("MatrixL1Reg")
def _l1_norm(b: Builder, x: Tensor) -> Tensor:
    return b.total(b.elementwise("Abs", x))


@rule("MatrixL2Reg")
def _l2_norm(b: Builder, x: Tensor) -> Tensor:
    return b.elementwise("Sqrt", b.total(b.elementwise("ElementTimes", x, x)))


@rule("CrossEntropy")
def _cross_entropy(b: Builder, labels: Tensor, probabilities: Tensor) -> Tensor:
    terms = b.elementwise("ElementTimes", b.column_like(labels, probabilities), b.elementwise("Log", probabilities))
    return b.elementwise("Negate", b.total(terms))


@rule("CrossEntropyWithSoftmax", "ClassificationError", "Logistic", "LambdaRank", "NDCG1Eval")
def _criterion(b: Builder, labels: Tensor, prediction: Tensor, extra: Tensor | None = None) -> Tensor:
    inputs = [prediction, b.column_like(labels, prediction), *([extra] if extra else [])]
    return b.apply(_v2_name(b), inputs, (), static=True)


@rule("SquareError", "EditDistanceError", "ForwardBackward")
def _comparison(b: Builder, left: Tensor, right: Tensor) -> Tensor:
    return b.apply(_v2_name(b), [b.column_like(left, right), right], (), static=True, **b.settings)


@rule("GMMLogLikelihood")
def _gaussian_mixture(b: Builder, scores: Tensor, means: Tensor, log_deviations: Tensor, x: Tensor) -> Tensor:
    """CNTK normalises each Gaussian as if it had as many dimensions as the mixture has components."""
    components = scores.size
    log_deviations = b.flatten(log_deviations)
    offsets = b.elementwise("Minus", b.flatten(x), b.reshape(means, (components, x.size)))
    distances = _reduce(b, b.elementwise("ElementTimes", offsets, offsets), "Sum", (1,), keep=False)
    precisions = b.elementwise("Exp", b.elementwise("ElementTimes", log_deviations, b.constant(-2)))
    exponents = b.elementwise("ElementTimes", distances, b.elementwise("ElementTimes", precisions, b.constant(0.5)))
    log_widths = b.elementwise("Plus", log_deviations, b.constant(math.log(math.tau) / 2))
    costs = b.elementwise("Plus", exponents, b.elementwise("ElementTimes", log_widths, b.constant(components)))
    log_priors = b.elementwise("LogSoftmax", b.flatten(scores))
    return _reduce(b, b.elementwise("Minus", log_priors, costs), "LogSum", (1,), keep=True)


@rule("RandomSample", "RandomSampleInclusionFrequency")
def _random_sample(b: Builder, weights: Tensor) -> Tensor:
    shape = (b.settings["numSamples"], weights.size) if b.node.type == "RandomSample" else weights.shape
    return b.apply(b.node.type, [weights], shape, **b.settings)


# Sequences


@rule("PastValue", "FutureValue")
def _delay(b: Builder, x: Tensor, initial: Tensor | None = None) -> Tensor:
    b.require(b.settings["offset"] > 0, f"has a delay of {b.settings['offset']}")
    return b.apply(b.node.type, [x, initial or b.constant(b.settings["initial"])], x.shape, offset=b.settings["offset"])


@rule("OptimizedRNNStack")
def _rnn_stack(b: Builder, weights: Tensor, x: Tensor) -> Tensor:
    if b.node.version < 14:
        weights, x = x, weights
    attributes = dict(b.settings)
    if attributes.pop("axis") != -1:  # It runs along a static axis.
        return b.unsupported(x, weights)
    width = attributes["hiddenSize"] * (1 + attributes["bidirectional"])
    return b.apply("OptimizedRNNStack", [x, weights], (width,), **attributes)


@rule("TimeReverse")
def _time_reverse(b: Builder, x: Tensor) -> Tensor:
    return b.elementwise("TimeReverse", x)


@rule("Where")
def _where(b: Builder, condition: Tensor) -> Tensor:
    return b.apply("Where", [condition], (), newDynamicAxes=list(reversed(_dynamic_axes(b.settings["axis"]))))


@rule("PackedIndex")
def _packed_index(b: Builder, source: Tensor, indices: Tensor) -> Tensor:
    return b.apply("PackedIndex", [source, indices], indices.shape)


@rule("GatherPacked")
def _gather_packed(b: Builder, indices: Tensor, source: Tensor) -> Tensor:
    if source.dynamic:
        return b.apply("GatherPacked", [source, indices], source.shape)
    columns = source if source.rank > 1 else b.reshape(source, (source.size, 1))
    return _gather(b, b.reshape(indices, ()), columns)


@rule("ScatterPacked")
def _scatter_packed(b: Builder, layout: Tensor, indices: Tensor, source: Tensor) -> Tensor:
    return b.apply("ScatterPacked", [source, indices, layout], source.shape)


@rule("ReconcileDynamicAxis")
def _reconcile(b: Builder, x: Tensor, layout: Tensor) -> Tensor:
    return b.apply("ReconcileDynamicAxis", [x, layout], x.shape)


# Criteria that only CNTK's trainer can compute


@rule("CRF", "ClassBasedCrossEntropyWithSoftmax", "DummyCriterion", "LatticeSequenceWithSoftmax")
@rule("NCEBasedCrossEntropyWithSoftmax", "SequenceWithSoftmax")
def _training_criterion(b: Builder, *inputs: Tensor) -> Tensor:
    return b.apply(b.node.type, inputs, (), static=True)
