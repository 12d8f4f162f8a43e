"""Ops that look along a sequence or change its length, outside loops."""

import cntk as C
from cntk import sequence
from recipes.kit import RAGGED_THEN_SINGLE, among, case, cycling, joined, uniform


@case(batches=RAGGED_THEN_SINGLE)
def delays(kit):
    x = kit.sequence(2)
    return joined(*[delay(x, 0.5, step) for delay in (sequence.past_value, sequence.future_value) for step in (1, 3)])


@case()
def delays_with_a_learned_start(kit):
    x = kit.sequence(2)
    return joined(sequence.past_value(x, kit.parameter(2), 2), sequence.future_value(x, kit.parameter(1)))


@case()
def delays_with_a_start_per_sequence(kit):
    x, start = kit.sequence(2), kit.batch(2)
    return joined(sequence.past_value(x, start), sequence.future_value(x, start))


@case(batches=RAGGED_THEN_SINGLE)
def first_and_last(kit):
    x = kit.sequence((2, 2))
    return joined(sequence.first(x), sequence.last(x))


@case()
def boundary_flags(kit):
    x = kit.sequence(2)
    return joined(sequence.is_first(x) * x, sequence.is_last(x) * x)


@case(
    {"head": {"begin": 0, "end": 2}, "tail": {"begin": -2, "end": 0}, "inside": {"begin": 1, "end": -1}},
    batches=((5, 3, 4), (3,)),
)
def time_slice(kit, begin, end):
    return sequence.slice(kit.sequence(2), begin, end)


@case(batches=RAGGED_THEN_SINGLE)
def reductions(kit):
    x = kit.sequence(3, uniform(-2, -1))
    return joined(sequence.reduce_sum(x), sequence.reduce_max(x))


@case()
def maximum_ties(kit):
    return sequence.reduce_max(kit.sequence(4, among(0, 1)))


@case()
def softmax_over_time(kit):
    return sequence.softmax(kit.sequence(2, uniform(-3, 3)))


@case()
def broadcast(kit):
    x = kit.sequence(2)
    return joined(sequence.broadcast_as(kit.batch(3), x), x - sequence.broadcast_as(sequence.last(x), x))


@case(batches=RAGGED_THEN_SINGLE)
def gather_and_scatter(kit):
    x, keep = kit.sequence(2), kit.sequence((), cycling(1, 0, 1, 1), gradient=False)
    kept = sequence.gather(x, keep)
    return [sequence.scatter(sequence.past_value(kept) + kept, keep), kept]


@case()
def gather_by_the_data(kit):
    x = kit.sequence(1)
    return sequence.gather(x, C.greater(x, 0) + sequence.is_first(x) * C.less_equal(x, 0))


@case(gradients=False)
def where_repeats_by_weight(kit):
    weights = kit.sequence((), cycling(1.5, 0, 0.25, 2.5))
    return [sequence.where(weights), sequence.where(weights * 0 + 0.5)]


@case()
def gather_repeats_by_weight(kit):
    return sequence.gather(kit.sequence(2), kit.sequence((), cycling(2, 0, 1.5), gradient=False))


@case(batches=RAGGED_THEN_SINGLE)
def unpack(kit):
    return list(sequence.unpack(kit.sequence(2), -3).outputs)


@case()
def unpack_and_back(kit):
    x = kit.sequence(2)
    rows = sequence.unpack(x, 0, no_mask_output=True)
    return C.to_sequence_like(rows * C.reduce_sum(rows, 0), x) + x


@case()
def to_sequence(kit):
    return sequence.past_value(C.to_sequence(kit.batch((3, 2))))


@case()
def to_sequence_with_lengths(kit):
    lengths = kit.batch((), cycling(3, 1, 2), gradient=False)
    return sequence.future_value(C.to_sequence(kit.batch((3, 2)), lengths))


@case()
def two_axes(kit):
    question, passage = kit.sequence(2, axis="question"), kit.sequence(2, axis="passage")
    summary = sequence.reduce_sum(question)
    return [passage * sequence.broadcast_as(summary, passage), summary, C.tanh(question)]


@case(batches=((3,), (1,)))
def reconciled_axes(kit):
    x = kit.sequence(2)
    return C.reconcile_dynamic_axes(sequence.gather(x, C.ones_like(x[0])), x) * x


@case()
def context_window(kit):
    x = kit.sequence(2)
    return C.times(C.splice(sequence.past_value(x), x, sequence.future_value(x)), kit.parameter(6, 2))


@case()
def past_value_window(kit):
    return list(C.layers.PastValueWindow(3, axis=-2)(kit.sequence(2)).outputs)


@case()
def attention_pooling(kit):
    x = kit.sequence(3)
    return sequence.reduce_sum(sequence.softmax(C.times(x, kit.parameter(3, 1))) * x)


@case(batches=RAGGED_THEN_SINGLE)
def self_attention(kit):
    x = kit.sequence(3)
    keys, real = sequence.unpack(x, 0).outputs
    keys, real = sequence.broadcast_as(keys, x), sequence.broadcast_as(real, x)
    scores = C.reduce_sum(keys * C.times(x, kit.parameter(3, 3)), 1)
    weights = C.softmax(C.element_select(C.expand_dims(real, -1), scores, -1e4), 0)
    return C.reduce_sum(weights * keys, 0)
