"""Arithmetic, comparisons and activations, on ordinary values and at the points where CNTK has its own ideas."""

import numpy as np

import cntk as C
from recipes.kit import among, case, cycling, joined, uniform

PRECISIONS = {"": {"dtype": np.float32}, "float64": {"dtype": np.float64}}
ONE_BATCH = ((3, 1),)


@case(PRECISIONS)
def activations(kit, dtype):
    kit.dtype = dtype
    x = kit.sequence(4, uniform(-3, 3))
    return joined(*[op(x) for op in (C.sigmoid, C.tanh, C.relu, C.elu, C.exp, C.abs, C.negate, C.square)])


@case(PRECISIONS)
def trigonometry(kit, dtype):
    kit.dtype = dtype
    x = kit.batch(4, uniform(-0.9, 0.9))
    ops = (C.sin, C.cos, C.asin, C.acos, C.atan, C.sinh, C.cosh, C.asinh, C.atanh)
    # The tangent stays out of the gradient: CNTK computes its slope as 1 / cos(tan(x))**2.
    return [*joined(*[op(x) for op in ops]), C.tan(x)]


@case(PRECISIONS, batches=ONE_BATCH)
def trigonometry_far_from_zero(kit, dtype):
    kit.dtype = dtype
    x = kit.batch(6, cycling(-20, -4, -1e-4, 0, 1.2, 30))
    return [*joined(C.sin(x), C.cos(x), C.atan(x), C.asinh(x), C.tanh(x)), C.tan(x)]


@case()
def composite_activations(kit):
    x = kit.batch(5, uniform(-3, 3))
    slope = kit.parameter(5)
    ops = C.softplus(x), C.softsign(x), C.selu(x), C.leaky_relu(x, 0.2), C.hard_sigmoid(x, 0.3, 0.4)
    return joined(C.param_relu(slope, x), C.elu(x, 0.5), *ops)


@case(PRECISIONS)
def positive_domain(kit, dtype):
    kit.dtype = dtype
    x, y = kit.sequence(3, uniform(0.3, 3)), kit.sequence(3, uniform(-2, 2))
    return joined(C.log(x), C.sqrt(x), C.reciprocal(x), C.pow(x, 1.5), y / x)


@case(PRECISIONS)
def power(kit, dtype):
    """On its own: CNTK's gradient of the exponent is right only where the power is an output."""
    kit.dtype = dtype
    return C.pow(kit.sequence(3, uniform(0.3, 3)), kit.sequence(3, uniform(-2, 2)))


@case()
def broadcasting(kit):
    frames, sample, weight = kit.sequence((2, 1, 3)), kit.batch((4, 1)), kit.parameter(3)
    return joined(frames + sample, weight - frames, frames * kit.parameter(), C.log_add_exp(frames, sample * weight))


@case()
def no_dynamic_axis(kit):
    return joined(C.tanh(kit.parameter(2, 3)) * kit.input([], (3,)), kit.parameter() + 1)


@case()
def scalar_samples(kit):
    x = kit.sequence(())
    return [C.exp(x) * kit.batch(()), x + kit.parameter(2)]


@case()
def comparisons(kit):
    x, y = kit.sequence(4, among(-1, 0, 1)), kit.batch(4, among(-1, 0, 1))
    ops = C.equal, C.not_equal, C.less, C.less_equal, C.greater, C.greater_equal
    return joined(x * y, *[op(x, y) for op in ops])


@case(batches=ONE_BATCH, gradients=False)
def logic_takes_only_positives(kit):
    x, y = kit.batch(9, cycling(-2, 0, 0.5)), kit.batch(9, cycling(-1, -1, -1, 0, 0, 0, 3, 3, 3))
    return [C.element_and(x, y), C.element_or(x, y), C.element_xor(x, y), C.element_not(x)]


@case()
def select_takes_any_non_zero(kit):
    flag = kit.sequence(4, among(-2, 0, 0.5), gradient=False)
    return C.element_select(flag, kit.sequence((2, 4)), kit.parameter(4))


@case(batches=ONE_BATCH)
def rounding(kit):
    x = kit.batch(8, cycling(-2.5, -1.5, -0.5, 0.49999997, 0.5, 1.5, 2, -0.2))
    return joined(C.round(x) * x, C.floor(x), C.ceil(x))


@case(PRECISIONS, batches=ONE_BATCH)
def log_at_and_below_zero(kit, dtype):
    kit.dtype = dtype
    return [C.log(kit.batch(4, cycling(0, -3, 1e-38, 1e-30)))]


@case(batches=ONE_BATCH)
def sqrt_at_and_below_zero(kit):
    return [C.sqrt(kit.batch(3, cycling(0, -4, 9)))]


@case(batches=ONE_BATCH)
def relu_stops_an_infinite_gradient(kit):
    return C.sqrt(C.relu(kit.batch(3, cycling(-1, 0, 4))))


@case(batches=ONE_BATCH)
def division_by_zero(kit):
    x, y = kit.batch(4, cycling(0, 2, 0, -4)), kit.batch(4, cycling(3, 1, 0, 0))
    return joined(C.reciprocal(x), y / x)


@case(batches=ONE_BATCH)
def power_of_zero_and_negatives(kit):
    return C.pow(kit.batch(6, cycling(0, 0, 0, -2, -2, -3)), kit.batch(6, cycling(0, -1, 2, 3, -2, 0)))


@case(batches=ONE_BATCH, gradients=False)
def fractional_power_of_a_negative(kit):
    return C.pow(kit.batch(2, cycling(-4, 4)), 0.5)


@case(batches=ONE_BATCH)
def slopes_at_zero(kit):
    x = kit.batch(3, cycling(0, -1, 1))
    return joined(C.relu(x), C.abs(x), C.elu(x), C.leaky_relu(x, 0.3), C.param_relu(kit.parameter(3), x))


@case(batches=ONE_BATCH)
def clip_at_and_between_crossed_bounds(kit):
    x = kit.batch(6, cycling(-1, 1, 0.3, -2, 2, 0))
    low, high = kit.batch(6, cycling(1, 1, 1, -3, 0, 0)), kit.batch(6, cycling(0, 0, 0, -2.5, 1, 0))
    return joined(C.clip(x, -1, 1), C.clip(x, low, high))


@case()
def element_max_and_min_ties(kit):
    x, y = kit.batch(6, among(0, 1)), kit.batch(6, among(0, 1))
    return joined(C.element_max(x, y), C.element_min(x, y))


@case(batches=ONE_BATCH)
def saturation(kit):
    x = kit.batch(6, cycling(-200, -90, -17, 17, 90, 200))
    return joined(C.sigmoid(x), C.tanh(x), C.softplus(x) / 200, C.log_add_exp(x, -x) / 200, C.elu(x) / 200)


@case(batches=ONE_BATCH)
def log_of_a_small_sigmoid(kit):
    return C.log(C.sigmoid(kit.batch(4, cycling(-60, -25, -17, -3))))


@case()
def gradient_barriers(kit):
    x = kit.sequence(4, uniform(-2, 2))
    return joined(C.stop_gradient(x) * x, C.straight_through_impl(x), C.alias(x), C.zeros_like(x) + C.ones_like(x))


@case(gradients=False)
def dropout_at_inference(kit):
    return C.dropout(kit.sequence(3), 0.5) * 2


@case()
def casts(kit):
    wide = C.cast(kit.sequence(3), np.float64)
    return [C.cast(C.exp(wide), np.float32), wide]


@case(batches=ONE_BATCH, gradients=False)
def cast_to_float16_rounds_and_overflows(kit):
    half = C.cast(kit.batch(4, cycling(0.3, 4099, 7e4, -1e-9)), np.float16)
    return [C.cast(half, np.float32), half]


@case(gradients=False)
def float16(kit):
    kit.dtype = np.float16
    x, y = kit.batch(4), kit.batch(4, uniform(0.5, 2))
    return [C.tanh(x) * y, C.sigmoid(x) - y, C.relu(x), C.log(y), C.sqrt(y), C.exp(x), C.reduce_sum(x)]


@case(gradients=False)
def assign(kit):
    total = kit.parameter(3)
    return C.assign(total, total * 2 + 1)


@case(gradients=False)
def inclusion_frequency_with_duplicates(kit):
    return C.random_sample_inclusion_frequency(kit.constant([2, 0, 5, 1]), 7, True)


@case(gradients=False)
def random_nodes_beside_an_exact_output(kit):
    x = kit.sequence(3)
    draws = C.random_sample(kit.constant([1, 2, 3]), 2, True)
    return [C.tanh(x), x + C.random.normal_like(x), C.times(draws, kit.parameter(3, 2))]
