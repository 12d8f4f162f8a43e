"""The steps that random graphs are composed of. Each takes a `Graph` and one of its values, and returns a new value.

They stay clear of what CNTK gets wrong: computed exponents, even grouped kernels, batch statistics over padding,
windows wholly outside an image, ties in top-k, and the gradients of unpooling, crop and tan.
"""

import numpy as np

import cntk as C
from cntk import layers, sequence
from recipes import linear, recurrence
from recipes.kit import cycling, one_hot

MOVES = []


def move(weight=1, ranks=range(1, 5), axes=(1, 2)):
    """`ranks` and `axes` are the numbers of static and of dynamic axes that the value may have."""

    def register(apply):
        MOVES.append((apply, weight, lambda x: len(x.shape) in ranks and len(x.dynamic_axes) in axes))
        return apply

    return register


def positive(x):
    return C.square(x) + 0.5


@move(4)
def unary(g, x):
    smooth = [C.sigmoid, C.tanh, C.softplus, C.softsign, C.sin, C.cos, C.atan, C.asinh, C.negate, C.square]
    kinked = [C.relu, C.elu, C.selu, C.abs, C.leaky_relu, lambda v: C.clip(v, -0.4, 0.6)]
    return g.pick(smooth + kinked)(x)


@move(2)
def unary_within_its_domain(g, x):
    if g.coin():
        return g.pick([C.exp, C.asin, C.acos, C.atanh, C.sinh, C.cosh])(0.8 * C.tanh(x))
    return g.pick([C.log, C.sqrt, C.reciprocal, lambda v: C.pow(v, g.pick([-1.5, 0.5, 2]))])(positive(x))


@move(4)
def binary(g, x):
    operands = g.shuffled([x, g.partner(x)])
    ops = [C.plus, C.minus, C.element_times, C.log_add_exp, C.element_max, C.element_min, lambda a, b: a / positive(b)]
    return g.pick(ops)(*operands)


@move()
def select(g, x):
    flag = g.pick([C.less, C.greater, C.less_equal, C.greater_equal])(x, g.parameter(*x.shape))
    return C.element_select(flag, x, g.partner(x))


@move(2)
def reshape(g, x):
    size = int(np.prod(x.shape))
    first = g.pick([n for n in range(1, size + 1) if size % n == 0])
    return C.reshape(x, g.pick([(size,), (first, -1), (1, first, size // first)]))


@move(2, ranks=(2, 3, 4))
def transpose(g, x):
    order = g.shuffled(range(len(x.shape)))
    return C.transpose(x, order) if g.coin() else C.swapaxes(x, order[0], order[1])


@move(2)
def cut(g, x):
    axis = g.axis(x)
    begin = g.between(0, x.shape[axis] // 2)
    end = g.between(begin + 1, x.shape[axis])
    return C.slice(x, axis, begin, end, g.pick([1, -1, min(2, end - begin)]))


@move(2)
def splice(g, x):
    return C.splice(*g.shuffled([x, g.pick([C.tanh(x), g.parameter(*x.shape), x])]), axis=g.axis(x))


@move(ranks=(1, 2, 3))
def pad(g, x):
    pattern = [(g.between(0, min(n - 1, 2)), g.between(0, min(n - 1, 1))) for n in x.shape]
    return C.pad(x, pattern, g.pick([C.CONSTANT_PAD, C.REFLECT_PAD, C.SYMMETRIC_PAD]))


@move(3)
def reduce(g, x):
    ops = [C.reduce_sum, C.reduce_mean, C.reduce_max, C.reduce_min, C.reduce_log_sum_exp]
    axes = g.shuffled(range(len(x.shape)))[: g.between(1, 2)]
    keep = len(axes) == len(x.shape) or g.coin()
    return g.pick([*ops, lambda v, *rest: C.reduce_prod(C.sigmoid(v) + 0.5, *rest)])(x, axes, keep)


@move(axes=(1,))
def centre_on_the_batch(g, x):
    return x - g.pick([C.reduce_mean, C.reduce_max])(x, C.Axis.default_batch_axis()) * 0.5


@move(4)
def times(g, x):
    inner = x.shape[-g.between(1, len(x.shape)) :]
    outer = [g.between(1, 4) for _ in range(g.pick([1, 1, 2]))]
    return C.times(x, g.parameter(*inner, *outer), output_rank=len(outer))


@move(ranks=(2,))
def times_of_values(g, x):
    return C.times(x, C.swapaxes(C.tanh(x))) if g.coin() else C.times(g.parameter(3, x.shape[0]), x)


@move(ranks=(1,))
def times_transpose(g, x):
    return C.times_transpose(x, g.parameter(g.between(1, 4), *x.shape))


def window(g, x):
    sizes = x.shape[1:]
    kernel = tuple(g.between(1, min(n, 4)) for n in sizes)
    return kernel, tuple(g.between(1, 3) for _ in sizes), [False] + [g.coin() for _ in sizes]


@move(6, ranks=(2, 3, 4))
def convolution(g, x):
    kernel, strides, padding = window(g, x)
    weights = g.parameter(g.between(1, 3), x.shape[0], *kernel)
    return C.convolution(weights, x, (x.shape[0], *strides), auto_padding=padding)


@move(2, ranks=(2, 3))
def transposed_convolution(g, x):
    kernel = tuple(g.between(2, 3) for _ in x.shape[1:])
    return g.layer(layers.ConvolutionTranspose(kernel, g.between(1, 2), pad=g.coin(), strides=g.between(1, 2)), x)


@move(5, ranks=(2, 3, 4))
def pooling(g, x):
    kernel, strides, padding = window(g, x)
    return C.pooling(x, g.pick([C.MAX_POOLING, C.AVG_POOLING]), kernel, strides, padding, include_pad=g.coin())


@move(2)
def normalise(g, x):
    if min(x.shape) > 2 and g.coin():
        return g.layer(layers.LayerNormalization(epsilon=0.01), x)
    return g.pick([C.softmax, C.log_softmax])(x, g.pick([None, g.axis(x)]))


@move(2, ranks=(1, 3), axes=(1,))
def batch_normalization(g, x):
    return linear.normalized(g, x, spatial=len(x.shape) == 3 and g.coin(), epsilon=0.01)


@move(3, axes=(2,))
def delay(g, x):
    start = g.pick([g.constant(0), g.constant(0.5), g.parameter(*x.shape)])
    return g.pick([sequence.past_value, sequence.future_value])(x, start, g.between(1, 3))


@move(2, axes=(2,))
def summarise(g, x):
    summary = g.pick([sequence.first, sequence.last, sequence.reduce_sum, sequence.reduce_max])(x)
    return x * sequence.broadcast_as(C.tanh(summary), x) if g.coin() else summary


@move(axes=(2,))
def drop_frames(g, x):
    keep = g.input(x.dynamic_axes, (), cycling(1, 0, 1, 1, 0), gradient=False)
    kept = sequence.gather(x, keep)
    return sequence.scatter(kept + sequence.past_value(kept), keep)


@move(axes=(2,))
def softmax_over_time(g, x):
    return sequence.softmax(x)


@move(6, ranks=(1,), axes=(2,))
def cell(g, x):
    size = g.between(1, 3)
    step = g.pick(
        [
            layers.LSTM(size, use_peepholes=g.coin()),
            layers.LSTM(size, activation=C.softsign),
            layers.GRU(size),
            layers.RNNStep(size, activation=g.pick([C.tanh, C.relu, C.sigmoid])),
        ]
    )
    start = g.constant(np.full(1, g.pick([0, 0.2])))
    run = g.pick([layers.Recurrence, layers.Recurrence, layers.Fold])
    return g.layer(run(step, go_backwards=g.coin(), initial_state=start), x)


@move(3, axes=(2,))
def loop(g, x):
    def step(state):
        for _ in range(g.between(1, 3)):
            state = g.pick([unary, binary])(g, state * g.parameter(*x.shape) + x)
        return [C.tanh(state)]

    start = g.pick([g.constant(0.1), g.parameter(*x.shape)])
    return recurrence.loop(step, [x.shape], g.coin(), start, g.between(1, 2), x.dynamic_axes)[0]


@move(3, ranks=(1,), axes=(2,))
def attention(g, x):
    memory = g.sequence(g.between(2, 3), axis="memory")
    keys, real = (sequence.broadcast_as(part, x) for part in sequence.unpack(memory, 0).outputs)
    query = C.times(x, g.parameter(*x.shape, *memory.shape))
    scores = C.element_select(C.expand_dims(real, -1), C.reduce_sum(keys * query, 1), -1e4)
    return C.reduce_sum(C.softmax(scores, 0) * keys, 0, keepdims=False)


@move(2, ranks=(1,))
def loss(g, x):
    labels = g.input(x.dynamic_axes, x.shape, one_hot, gradient=False)
    losses = [
        C.cross_entropy_with_softmax,
        C.squared_error,
        lambda z, y: C.binary_cross_entropy(C.sigmoid(z), y),
        lambda z, y: C.cosine_distance(positive(z), y + 0.5),
    ]
    return C.reshape(g.pick(losses)(x, labels), (-1,))
