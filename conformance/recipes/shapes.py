"""Moving, picking and reducing values within a sample, and across the batch."""

import numpy as np

import cntk as C
from recipes.kit import among, case, cycling, joined, uniform

REDUCTIONS = C.reduce_sum, C.reduce_mean, C.reduce_max, C.reduce_min, C.reduce_prod, C.reduce_log_sum_exp


@case()
def reshape(kit):
    x = kit.sequence((2, 1, 6))
    part = C.reshape(x, (3, 2), begin_axis=2, end_axis=3)
    return joined(C.reshape(x, (-1, 4)), part, C.squeeze(x), C.squeeze(x, 1), C.expand_dims(x, 1), C.flatten(x, 2))


@case()
def transpose(kit):
    x = kit.batch((2, 3, 4))
    return joined(C.transpose(x, (1, 2, 0)), C.transpose(x, (2, 0, 1)), C.swapaxes(x, 0, 2), C.swapaxes(x, -1, -2))


@case()
def slices(kit):
    x = kit.sequence((3, 5))
    several = C.slice(x, [0, 1], [1, -4], [3, -1])
    return joined(x[1], x[:, -2:], several, C.slice(x, 1, 0, 5, 2), C.slice(x, 1, 1, 5, -2), C.slice(x, 0, 0, 3, -1))


@case()
def splice(kit):
    x, y = kit.sequence((2, 3)), kit.sequence((1, 3))
    return joined(C.splice(x, y, x, axis=0), C.splice(x, y, kit.parameter(2), axis=1), C.splice(x, x * x, axis=-3))


@case()
def pad(kit):
    x = kit.batch((3, 4))
    pattern = [(1, 2), (2, 0)]
    modes = C.CONSTANT_PAD, C.REFLECT_PAD, C.SYMMETRIC_PAD
    return joined(*[C.pad(x, pattern, mode, 0.5 if mode == C.CONSTANT_PAD else 0) for mode in modes])


@case()
def depth_and_space(kit):
    x = kit.batch((8, 2, 2))
    return joined(C.depth_to_space(x, 2), C.space_to_depth(x, 2))


@case()
def gather_repeats_and_truncates(kit):
    indices = kit.sequence(3, among(0, 1, 1.7, 3.2), gradient=False)
    return C.gather(kit.parameter(4, 2), indices)


@case()
def gather_along_an_axis(kit):
    return C.gather(kit.parameter(2, 4, 3), kit.constant([3, 0, 3]), axis=1) * kit.batch(3)


@case(gradients=False)
def one_hot(kit):
    x = kit.sequence(6, cycling(0, 2.9, -1, 4, 3, 1))
    return [C.one_hot(x, 4), C.one_hot(x, 4, axis=0)]


@case(gradients=False)
def eye_like(kit):
    x = kit.batch(4)
    return C.eye_like(x, sparse_output=False) + x


@case()
def top_k(kit):
    top = C.top_k(kit.sequence((2, 5)), 3)
    return list(top.outputs)


@case()
def top_k_of_a_leading_axis(kit):
    return list(C.top_k(kit.batch((4, 3)), 2, axis=0).outputs)


@case(
    {
        "last-axis": {"axis": -1},
        "two-axes-dropped": {"axis": (0, 2), "keepdims": False},
        "whole-sample": {"axis": C.Axis.all_static_axes()},
        "float64": {"axis": 1, "dtype": np.float64},
    }
)
def reductions(kit, axis, keepdims=True, dtype=np.float32):
    kit.dtype = dtype
    x = kit.sequence((2, 3, 2), uniform(0.5, 1.5))
    return joined(*[reduce(x, axis, keepdims) for reduce in REDUCTIONS])


@case()
def reductions_over_the_batch(kit):
    x = kit.batch((2, 3), uniform(0.5, 1.5))
    return joined(*[reduce(x, C.Axis.default_batch_axis()) for reduce in REDUCTIONS])


@case()
def reductions_over_all_axes(kit):
    x = kit.sequence(2, uniform(0.5, 1.5))
    return joined(*[reduce(x, C.Axis.all_axes()) for reduce in REDUCTIONS])


@case()
def norms(kit):
    x = kit.batch((2, 3))
    return joined(C.reduce_l1(x, 1), C.reduce_l2(x, 0), C.reduce_sum_square(x, [0, 1]))


@case()
def reduction_ties_and_zero_factors(kit):
    x = kit.batch((3, 4), among(0, 1, 2))
    return joined(C.reduce_max(x, 1), C.reduce_min(x, 0), C.reduce_prod(x, 1))


@case(gradients=False)
def first_of_tied_maxima(kit):
    x = kit.sequence((2, 4), among(0, 1))
    return [C.argmax(x, 1), C.argmin(x, 0), C.argmax(x), C.hardmax(x)]


@case()
def hardmax_passes_no_gradient(kit):
    x = kit.sequence(4)
    return C.hardmax(x) * x


@case({"": {"dtype": np.float32}, "float64": {"dtype": np.float64}})
def softmax(kit, dtype):
    kit.dtype = dtype
    x = kit.sequence((2, 3), uniform(-3, 3))
    return joined(C.softmax(x), C.softmax(x, 0), C.softmax(x, 1), C.log_softmax(x), C.log_softmax(x, 0))


@case()
def softmax_of_huge_logits(kit):
    x = kit.batch(4, cycling(500, -500, 499, 0))
    return joined(C.softmax(x), C.softmax(x, 0), C.log_softmax(x) / 1000)


@case()
def batch_axis_out_and_back(kit):
    x = kit.batch(3)
    rows = C.unpack_batch(x)
    return [C.to_batch(rows - C.reduce_mean(rows, 0)) * x, rows]


@case()
def parameter_as_a_batch(kit):
    return C.tanh(C.to_batch(kit.parameter(3, 2)))


@case()
def free_dimension(kit):
    x = kit.batch((C.FreeDimension, 3))
    return [C.times(C.splice(x, C.tanh(x), axis=0), kit.parameter(3, 2)), C.reduce_mean(x, 0), C.swapaxes(x)]
