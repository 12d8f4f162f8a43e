"""Criteria for ranking: each row is scored against other rows of its batch."""

from __future__ import annotations

from dataclasses import dataclass

from cntk2onnx import core
from cntk2onnx.core import Dim, Node
from cntk2onnx.core.primitives.surrogate import with_slope
from cntk2onnx.lowering.ops.context import Call
from cntk2onnx.lowering.ops.layout import SequenceLayout
from cntk2onnx.lowering.ops.linear import unit_length
from cntk2onnx.lowering.ops.losses import matrices
from cntk2onnx.lowering.ops.operand import Operand, align, full_rows
from cntk2onnx.lowering.ops.registry import cntk_op

_SAME_GAIN = 1e-7


@dataclass(frozen=True)
class _Queries:
    """A query is a run of rows with one id. Its documents are expected best first: that is the ideal order."""

    layout: SequenceLayout
    scores: Node
    gains: Node
    ranking: Node
    """The rows, by query and then by falling score. Of tied scores the lower gain comes first."""

    @staticmethod
    def of(call: Call, *operands: Operand) -> _Queries:
        layout, values = full_rows(*(x.flatten() for x in operands))
        call.context.mixes_batch |= layout is not None
        scores, gains, ids = (core.squeeze(core.narrow(x, 1, 0, 1), 1) for x in values)
        rows, ids = core.arange(scores.shape[0]), core.cast(ids, core.INT64)
        continues = core.logical_and(core.equal(ids, core.take(ids, core.maximum(rows - 1, 0))), core.greater(rows, 0))
        opens = 1 - core.cast(continues, core.INT64)
        owners, count = core.cumulative_sum(opens) - 1, core.sum_all(opens)
        lengths = core.scatter_add(core.full(rows.shape, 1, core.INT64), owners, count)
        ranking = rows
        for key in (-gains, scores, -owners):  # The sort is stable, so the last key counts most.
            ranking = core.take(ranking, core.top_indices(core.take(key, ranking), rows.shape[0]))
        return _Queries(SequenceLayout(count, "query", lengths, rows.shape[0]), scores, gains, ranking)

    def report(self, per_query: Node) -> Node:
        """The mean in percent, times the number of rows, because trainers divide by that."""
        rows, count = (core.cast(core.as_node(n), per_query.dtype) for n in (self.layout.frames, self.layout.batch))
        return core.sum_all(per_query) * core.guarded_reciprocal(count) * 100 * rows


@cntk_op("NDCG", along_sequence=True)
def ndcg_at_1(call: Call, scores: Operand, gains: Operand, ids: Operand) -> Operand:
    """The gain of each query's top document over that of its first, in percent, times the number of rows."""
    queries = _Queries.of(call, scores, gains, ids)
    firsts = queries.layout.starts
    top, ideal = (core.take(queries.gains, rows) for rows in (core.take(queries.ranking, firsts), firsts))
    return Operand.static(core.stop_gradient(queries.report(top * core.guarded_reciprocal(ideal))))


@cntk_op("LambdaRank", along_sequence=True)
def lambda_rank(call: Call, scores: Operand, gains: Operand, ids: Operand) -> Operand:
    """1 - NDCG in percent, times the number of rows. Its gradient is the lambdas, whatever gradient comes in."""
    queries = _Queries.of(call, scores, gains, ids)
    layout = queries.layout
    ideal_discounts = 1 / core.log(core.cast(layout.positions + 2, queries.gains.dtype))
    discounts = core.scatter_add(ideal_discounts, queries.ranking, layout.frames)
    ideal, reached = (core.sum_frames(queries.gains * x, layout.lengths) for x in (ideal_discounts, discounts))
    loss = core.stop_gradient(queries.report(1 - reached * core.guarded_reciprocal(ideal)))
    lambdas = _lambdas(queries, discounts * layout.spread(core.guarded_reciprocal(ideal)))
    return Operand.static(with_slope(loss, queries.scores, lambdas, scaled=False))


def _lambdas(queries: _Queries, worth: Node) -> Node:
    """`worth` is what a unit of gain adds to the NDCG at each document's rank."""
    layout, gains, scores = queries.layout, queries.gains, queries.scores
    # A document is paired with all that follow it in its query, unless it is no better than the last.
    lowest = layout.spread(core.Edge(last=True)(gains, layout.lengths))
    following = layout.spread(layout.lengths) - 1 - layout.positions
    pairs = SequenceLayout.of("pairs", core.masked(following, core.greater(gains, lowest)))
    better = pairs.owners
    worse = better + 1 + pairs.positions

    def lead(x: Node) -> Node:
        return core.take(x, better) - core.take(x, worse)

    change = core.masked(
        core.absolute(lead(gains) * lead(worth)), core.greater_equal(core.absolute(lead(gains)), _SAME_GAIN)
    )
    pull = change / (1 + core.exp(lead(scores)))
    return core.scatter_add(pull, worse, layout.frames) - core.scatter_add(pull, better, layout.frames)


@cntk_op("CosDistanceWithNegativeSamples", along_sequence=True)
def cosine_with_negative_samples(call: Call, a: Operand, b: Operand, shift: Operand, negatives: Operand) -> Operand:
    """The cosine of each row of `a` with the same row of `b`, and with some that follow it in the batch."""
    first, count = shift.count(), negatives.count()
    layout = align(a, b)[0].layout
    left, right = map(unit_length, matrices(call, a, b))
    places, size = core.arange(left.shape[0]), left.shape[0]
    if isinstance(layout, SequenceLayout):
        places, size = _places_in_minibatch(layout)
        right = core.scatter_add(right, places, size)
    distances = core.concat([core.constant([0], core.INT64), core.arange(count) + first], 0)
    partners = core.take(right, core.modulo(core.unsqueeze(places, 1) + distances, core.maximum(size, 1)))
    return Operand.of(core.squeeze(core.matmul(partners, core.unsqueeze(left, 2)), 2), layout)


def _places_in_minibatch(layout: SequenceLayout) -> tuple[Node, Dim]:
    """Where CNTK stores each frame, and the size of that store, gaps included.

    MBLayout has lanes as long as the longest sequence, puts each sequence in the first lane that has room for it,
    and stores the lanes interleaved.
    """
    count = core.identity(core.as_node(layout.batch))  # The loop must be able to tell its steps from the lanes.
    lengths = core.reshape(layout.lengths, (count, 1))
    filled = core.carry(core.INT64, (count, layout.batch))
    lane = core.argmax(core.cast(core.less_equal(filled + lengths, layout.longest), core.FLOAT32), 1)
    begin = core.take_along(filled, lane, 1)
    update = core.where(core.equal(lane, core.unsqueeze(core.arange(layout.batch), 0)), begin + lengths, filled)
    loop = core.Loop.close(core.reshape(count, (1,)), [filled], [core.as_node(0)], [update], reverse=False)
    lane, begin = (core.reshape(x, (layout.batch,)) for x in loop.values([lane, begin]))
    lanes = core.longest(lane + 1)
    return (layout.spread(begin) + layout.positions) * lanes + layout.spread(lane), lanes * layout.longest
