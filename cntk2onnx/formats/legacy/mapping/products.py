"""Matrix products, table lookups and cosines."""

from __future__ import annotations

import itertools
import math
import operator

from cntk2onnx.formats.legacy.mapping.builder import Builder, Tensor, padded, rule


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
    # The v2 Times keeps at least one axis, so an inner product gets one of length 1 and then loses it.
    if output_rank == 0:
        product = _times(b, b.reshape(left, (*left.shape, 1)), right)
        return b.reshape(product, product.shape[:-1])
    # A plain matrix contracts as many inner axes of the right operand as multiply to its own input size.
    if left.rank == 2 and output_rank == 1:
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
    # The table is reshaped to fit the words, so that a sparse input goes straight into the product.
    if count == 1:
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
