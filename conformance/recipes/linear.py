"""Matrix products, dense and sparse, and normalisation."""

import numpy as np

import cntk as C
from recipes.kit import case, joined, uniform


def several_hot(rng, shape):
    return rng.uniform(-2, 2, shape) * (rng.uniform(size=shape) < 0.4)


@case({"": {"dtype": np.float32}, "float64": {"dtype": np.float64}})
def dense_layers(kit, dtype):
    kit.dtype = dtype
    hidden = C.relu(C.times(kit.sequence(4), kit.parameter(4, 5)) + kit.parameter(5))
    return C.softmax(C.times(hidden, kit.parameter(5, 3)) + kit.parameter(3))


@case(gradients=False)
def dense_layer_float16(kit):
    kit.dtype = np.float16
    return C.tanh(C.times(kit.batch(4), kit.parameter(4, 3)) + kit.parameter(3))


@case()
def times_ranks(kit):
    x = kit.sequence((2, 3))
    whole, last, wide = kit.parameter(2, 3, 2), kit.parameter(3, 4), kit.parameter(3, 2, 2)
    return joined(C.times(x, whole), C.times(x, last), C.times(x, wide, output_rank=2))


@case()
def times_with_the_weight_first(kit):
    return joined(C.times(kit.parameter(2, 3), kit.batch((3, 4))), C.times(kit.parameter(3), kit.batch((3, 2))))


@case()
def times_of_two_inputs(kit):
    x, y, z = kit.sequence((2, 3)), kit.sequence((3, 2)), kit.batch((3, 1))
    return joined(C.times(x, y), C.times(x, z))


@case()
def times_transpose(kit):
    x, y = kit.sequence(3), kit.sequence(3)
    return joined(C.times_transpose(x, kit.parameter(4, 3)), C.times_transpose(x, y))


@case()
def times_of_parameters(kit):
    return C.times(kit.batch(2), C.times(kit.parameter(2, 3), kit.parameter(3, 4)))


@case()
def embedding(kit):
    return kit.scramble(C.layers.Embedding(3)(kit.sequence(7, sparse=True)))


@case()
def sparse_with_several_values(kit):
    return C.tanh(C.times(kit.batch(8, several_hot, sparse=True), kit.parameter(8, 3)))


@case()
def sparse_matrix_samples(kit):
    return C.times(kit.sequence((2, 5), sparse=True), kit.parameter(5, 3))


@case(gradients=False)
def sparse_one_hot_into_times(kit):
    ids = kit.sequence((), lambda rng, shape: rng.randint(6, size=shape))
    return C.times(C.one_hot(ids, 6, sparse_output=True), kit.parameter(6, 2))


@case()
def sparse_through_sequence_ops(kit):
    words, table = kit.sequence(5, sparse=True), kit.parameter(5, 2)
    return C.times(C.sequence.last(words), table) + C.sequence.reduce_sum(C.times(words, table))


@case()
def cosine_distance(kit):
    return C.cosine_distance(kit.sequence(4), kit.sequence(4))


@case(gradients=False)
def cosine_distance_to_zero(kit):
    return C.cosine_distance(kit.batch(3), kit.batch(3, uniform(0, 0)))


@case(batches=((1, 1, 1, 1),))
def cosine_distance_with_negative_samples(kit):
    return C.cosine_distance_with_negative_samples(kit.batch(3), kit.batch(3), 1, 2)


def normalized(kit, x, spatial, count=20, **options):
    shape = x.shape[:1] if spatial else x.shape
    mean, variance = kit.constant(kit.rng.uniform(-1, 1, shape)), kit.constant(kit.rng.uniform(0.5, 2, shape))
    scale, bias = kit.parameter(*shape, low=0.5, high=1.5), kit.parameter(*shape)
    return C.batch_normalization(x, scale, bias, mean, variance, spatial, running_count=kit.constant(count), **options)


@case(
    {
        "per-value": {"shape": (3,), "spatial": False},
        "spatial": {"shape": (2, 2, 3), "spatial": True},
        "never-trained": {"shape": (2, 3), "spatial": False, "count": 0},
        "tiny-epsilon": {"shape": (2, 3), "spatial": True, "epsilon": 1e-9},
        "float64": {"shape": (2, 2, 2), "spatial": True, "dtype": np.float64},
    },
    batches=((1, 1, 1, 1, 1),),
)
def batch_normalization(kit, shape, dtype=np.float32, **options):
    kit.dtype = dtype
    return normalized(kit, kit.batch(shape), **options)


@case(gradients=False)  # In training CNTK would count the padding of these sequences.
def batch_normalization_of_sequences(kit):
    return normalized(kit, kit.sequence(3), spatial=False)


@case()
def layer_normalization(kit):
    return kit.scramble(C.layers.LayerNormalization()(kit.sequence(5)))


@case()
def image_normalizations(kit):
    x = kit.batch((3, 2, 2))
    fixed = C.per_dim_mean_variance_normalize(x, *[kit.constant(kit.rng.uniform(0.5, 2, x.shape)) for _ in range(2)])
    return joined(fixed, C.mean_variance_normalization(x), C.image_scaler(x, 2, [0.1, 0.2, 0.3]))


@case()
def local_response_normalization(kit):
    return C.local_response_normalization(kit.batch((4, 2, 2)), 1, 1.0, 0.5, 0.75)
