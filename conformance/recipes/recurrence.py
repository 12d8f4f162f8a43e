"""Loops: the cells that ONNX has, cells that only resemble them, attention and decoding."""

import functools

import numpy as np

import cntk as C
from cntk import layers, sequence
from recipes.kit import RAGGED_THEN_SINGLE, case, cycling, uniform

DIRECTIONS = {"forward": {"backward": False}, "backward": {"backward": True}}


def loop(step, states, backward=False, start=0, delay=1, axes=None):
    """Builds a loop with no blocks. `step` maps the previous states to the next; `states` are their shapes."""
    axes = axes or C.Axis.default_input_variable_dynamic_axes()
    pending = [C.placeholder(shape, axes) for shape in states]
    shift = sequence.future_value if backward else sequence.past_value
    results = step(*[shift(state, start, delay) for state in pending])
    C.combine(results).replace_placeholders({state: result.output for state, result in zip(pending, results)})
    return results


def affine(kit, x, h):
    size = h.shape[0]
    return C.times(x, kit.parameter(x.shape[0], size)) + C.times(h, kit.parameter(size, size)) + kit.parameter(size)


@case(DIRECTIONS, batches=RAGGED_THEN_SINGLE)
def lstm(kit, backward):
    return kit.scramble(layers.Recurrence(layers.LSTM(2), go_backwards=backward)(kit.sequence(3)))


@case(
    {
        "peepholes": {"use_peepholes": True},
        "projection": {"cell_shape": 3},
        "stabilized": {"enable_self_stabilization": True},
        "softsign": {"activation": C.softsign},
    }
)
def lstm_with(kit, **options):
    return kit.scramble(layers.Recurrence(layers.LSTM(2, **options))(kit.sequence(3)))


@case()
def lstm_float64(kit):
    kit.dtype = np.float64
    with C.default_options(dtype=np.float64):
        return lstm(kit, backward=False)


@case()
def lstm_with_both_states_in_and_out(kit):
    run = layers.RecurrenceFrom(layers.LSTM(2), return_full_state=True)
    return list(kit.scramble(run(kit.batch(2), kit.batch(2), kit.sequence(3))).outputs)


@case(DIRECTIONS, batches=RAGGED_THEN_SINGLE)
def gru(kit, backward):
    return kit.scramble(layers.Recurrence(layers.GRU(2), backward, initial_state=0.1)(kit.sequence(3)))


@case({"tanh": {"activation": C.tanh}, "relu": {"activation": C.relu}, "sine": {"activation": C.sin}})
def rnn(kit, activation):
    return kit.scramble(layers.Recurrence(layers.RNNStep(2, activation=activation))(kit.sequence(3)))


@case(nodes=True)
def bidirectional_tagger(kit):
    words = layers.Embedding(3, name="embedded")(kit.sequence(6, sparse=True, name="words"))
    both = [layers.Recurrence(layers.LSTM(2), go_backwards=backward)(words) for backward in (False, True)]
    return kit.scramble(layers.Dense(3, name="tags")(C.splice(*both)))


@case()
def stacked_and_folded(kit):
    lower = layers.Recurrence(layers.RNNStep(2, activation=C.tanh))(kit.sequence(3))
    return kit.scramble(layers.Fold(layers.GRU(2), go_backwards=True)(lower))


@case(
    {
        "plain": {},
        "coupled-gates": {"twist": "coupled"},
        "gate-sees-new-cell": {"twist": "late gate"},
        "unsquashed-output": {"twist": "unsquashed"},
        "clipped-cell": {"twist": "clipped"},
        "two-steps-back": {"delay": 2},
    }
)
def handwritten_lstm(kit, twist=None, delay=1):
    x = kit.sequence(3)

    def step(h, c):
        write = C.sigmoid(affine(kit, x, h))
        keep = 1 - write if twist == "coupled" else C.sigmoid(affine(kit, x, h))
        c = keep * c + write * C.tanh(affine(kit, x, h))
        if twist == "clipped":
            c = C.clip(c, -0.3, 0.3)
        show = C.sigmoid(affine(kit, x, c if twist == "late gate" else h))
        return [show * (c if twist == "unsquashed" else C.tanh(c)), c]

    return loop(step, [2, 2], start=0.1, delay=delay)[0]


@case(
    {
        "reset-first": {"reset_first": True},
        "reset-last": {"reset_first": False},
        "swapped-update": {"reset_first": True, "swapped": True},
    }
)
def handwritten_gru(kit, reset_first, swapped=False):
    x = kit.sequence(3)

    def step(h):
        update, reset = C.sigmoid(affine(kit, x, h)), C.sigmoid(affine(kit, x, h))
        if reset_first:
            fresh = C.tanh(affine(kit, x, reset * h))
        else:
            fresh = C.tanh(C.times(x, kit.parameter(3, 2)) + reset * (C.times(h, kit.parameter(2, 2)) + 0.2))
        return [update * fresh + (1 - update) * h if swapped else (1 - update) * fresh + update * h]

    return loop(step, [2])[0]


@case(DIRECTIONS, nodes=True)
def named_steps(kit, backward):
    x = kit.sequence(3, name="x")

    def step(h):
        # Two products of the state, so that a fault in either shows in both from the next frame on.
        gate = C.times(h, kit.parameter(2, 2, name="G"), name="gate")
        memory = C.times(h, kit.parameter(2, 2, name="H"), name="memory")
        return [C.tanh(C.times(x, kit.parameter(3, 2, name="W"), name="drive") + memory * C.sigmoid(gate))]

    return C.times(loop(step, [2], backward, start=0.5)[0], kit.parameter(2, 2, name="V"), name="readout")


@case()
def running_sum_and_maximum(kit):
    x = kit.sequence((2, 2))
    return layers.Recurrence(C.plus)(x) * layers.Recurrence(C.element_max, True, initial_state=-5)(x)


@case()
def state_that_would_overflow_in_padding(kit):
    x = kit.sequence(2, uniform(0.1, 0.3))
    return loop(lambda h: [C.exp(h * 3) * x], [2], start=-0.5)[0]


@case()
def two_delays_in_one_loop(kit):
    x = kit.sequence(2)
    return loop(lambda h: [C.tanh(affine(kit, x, h) + sequence.past_value(h, 0.3))], [2])[0]


@case()
def context_inside_the_loop(kit):
    x, context = kit.sequence(2), kit.batch(2)
    return loop(lambda h: [C.softmax(affine(kit, x, h) * sequence.broadcast_as(context, x))], [2])[0]


@case()
def convolution_inside_the_loop(kit):
    x = kit.sequence((1, 3, 3))
    kernel = kit.parameter(1, 1, 3, 3)
    return loop(lambda h: [C.tanh(C.convolution(kernel, h + x, auto_padding=[False, True, True]))], [(1, 3, 3)])[0]


@case()
def frames_picked_after_the_loop(kit):
    x, keep = kit.sequence(2), kit.sequence((), cycling(1, 0, 1, 1), gradient=False)
    return sequence.gather(loop(lambda h: [C.tanh(affine(kit, x, h))], [2])[0], keep)


@case()
def encoder_and_decoder(kit):
    thought = layers.Fold(layers.RNNStep(2, activation=C.tanh))(kit.sequence(3, axis="source"))
    return kit.scramble(layers.RecurrenceFrom(layers.GRU(2))(thought, kit.sequence(3, axis="target")))


@case()
def attention_decoder(kit):
    source, target = kit.sequence(2, axis="source"), kit.sequence(2, axis="target")
    attend, cell = layers.AttentionModel(2, enable_self_stabilization=False), layers.RNNStep(2, activation=C.tanh)

    return kit.scramble(
        loop(lambda h: [cell(h, C.splice(target, attend(source, h)))], [2], axes=target.dynamic_axes)[0]
    )


@case(gradients=False, batches=((4, 1, 3, 2), (2,)))
def greedy_decoder(kit):
    source = kit.sequence(3, uniform(-2, 2))
    encode, table = kit.parameter(3, 4), kit.constant(3 * np.roll(np.eye(4), 1, axis=1))

    # As UnfoldFrom builds it: an axis half as long again, a loop over it, and a cut behind the first end symbol.
    steps = sequence.where(sequence.broadcast_as(kit.constant(1.5), source))
    thought = sequence.broadcast_as(C.times(sequence.last(source), encode), steps)
    axes, start = steps.dynamic_axes, kit.constant([1, 0, 0, 0])
    (words,) = loop(lambda word: [C.hardmax(C.times(word, table) + thought)], [4], start=start, axes=axes)
    running = layers.Recurrence(lambda on, end: (1 - sequence.past_value(end)) * on, initial_state=1)(words[3])
    return sequence.gather(words, running)


def cudnn_in_plain_ops(saved):
    """CNTK runs OptimizedRNNStack only on a GPU. This spells out cuDNN's equations over the same packed weights."""
    options, (x,), (weights,) = saved.root_function.attributes, saved.arguments, saved.parameters
    size, kind = options["hiddenSize"], options["recurrentOp"]
    gates, directions = {"lstm": 4, "gru": 3}.get(kind, 1), [False, True][: 1 + options["bidirectional"]]
    flat, taken = C.reshape(weights, (-1,)), [0]

    def take(*shape):
        taken.append(taken[-1] + int(np.prod(shape)))
        return C.reshape(flat[taken[-2] : taken[-1]], shape)

    def step(x, w, r, w_bias, r_bias, h, c=None):
        outer, inner = C.times_transpose(x, w) + w_bias, C.times_transpose(h, r) + r_bias
        outer, inner = ([part[i * size : (i + 1) * size] for i in range(gates)] for part in (outer, inner))
        total = [a + b for a, b in zip(outer, inner)]
        if kind == "lstm":
            c = C.sigmoid(total[1]) * c + C.sigmoid(total[0]) * C.tanh(total[2])
            return [C.sigmoid(total[3]) * C.tanh(c), c]
        if kind == "gru":
            update = C.sigmoid(total[1])
            return [(1 - update) * C.tanh(outer[2] + C.sigmoid(total[0]) * inner[2]) + update * h]
        return [C.relu(total[0]) if kind == "rnnReLU" else C.tanh(total[0])]

    widths = [x.shape[0]] + [size * len(directions)] * (options["numLayers"] - 1)
    matrices = [[(take(gates * size, n), take(gates * size, size)) for _ in directions] for n in widths]
    for layer in matrices:
        steps = [functools.partial(step, x, w, r, take(gates * size), take(gates * size)) for w, r in layer]
        states = [size] * (2 if kind == "lstm" else 1)
        x = C.splice(*[loop(one, states, backward)[0] for one, backward in zip(steps, directions)])
    return x


@case(
    {
        "lstm": {"recurrent_op": "lstm", "num_layers": 2, "bidirectional": True},
        "gru": {"recurrent_op": "gru", "num_layers": 2, "bidirectional": True},
        "tanh": {"recurrent_op": "rnnTanh", "num_layers": 2},
        "relu": {"recurrent_op": "rnnReLU", "num_layers": 1, "bidirectional": True},
    },
    substitute=cudnn_in_plain_ops,
)
def cudnn(kit, **options):
    weights = C.parameter((C.InferredDimension, C.InferredDimension), init=C.glorot_uniform())
    return kit.scramble(C.optimized_rnnstack(kit.sequence(3), weights, 2, **options))
