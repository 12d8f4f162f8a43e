"""Graphs that real CNTK and cntk2onnx build from the same code.

Run under CNTK 2.7, whose Python is 3.6, this file records their values for the tests.
"""

import os
import sys

import numpy as np

RECORDED = os.path.join(os.path.dirname(__file__), "library", "building", "recorded.npz")


def wave(shape, phase=0.0):
    return 0.9 * np.sin(phase + 1.7 * np.arange(np.prod(shape, dtype=int))).reshape(shape).astype(np.float32)


def recurrent_layer(C, x, size):
    """Blocks three deep, with a loop in the outermost and weights whose input size is inferred."""

    def linear(operand):
        inner = C.placeholder()
        weight = C.parameter((C.InferredDimension, size), C.glorot_uniform(seed=1), name="timesParam")
        bias = C.parameter(size, 0, name="plusParam")
        return C.as_block(C.plus(bias, C.times(inner, weight, name="times")), [(inner, operand)], "LinearLayer")

    output, frames, state, frame = C.placeholder(size), C.placeholder(), C.placeholder(), C.placeholder()
    bindings = [(state, C.sequence.past_value(output)), (frame, frames)]
    cell = C.as_block(linear(state) + linear(frame), bindings, "SimpleRecurrentBlock")
    return C.as_block(cell.replace_placeholders({output: cell.output}), [(frames, x)], "SimpleRecurrentLayer")


def shared_and_cloned(C, x):
    """The sum of the last frames of a layer, of a copy that shares its parameters, and of one that does not."""
    layer = recurrent_layer(C, C.placeholder(), 5)
    layers = [layer, layer.clone("share"), layer.clone("clone")]
    network = C.sequence.last(layers[0]) + C.sequence.last(layers[1]) + C.sequence.last(layers[2])
    network.replace_placeholders({each.arguments[0]: x for each in layers})
    for phase, parameter in enumerate(network.parameters):
        parameter.value = wave(parameter.shape, phase) / 3
    return network, layers


def token_sequences():
    return [[(3 * step + length) % 7 for step in range(length)] for length in (17, 1, 4, 9, 12)]


def graphs(C):
    """Functions that each build one graph, by name."""
    u, v, m = C.input_variable(4, name="u"), C.input_variable(4, name="v"), C.input_variable((4, 4), name="m")
    x, image = C.input_variable((2, 3, 4), name="x"), C.input_variable((4, 4, 4), name="image")
    s, clips = C.sequence.input_variable(4, name="s"), C.sequence.input_variable((2, 4), name="clips")
    seq, batch, same = C.sequence, C.Axis.default_batch_axis(), [False, True, True]

    def weights(*shape):
        return C.parameter(init=wave(shape))

    def loop(step, delay=seq.past_value):
        later = C.placeholder()
        state = step(delay(later))
        return state.replace_placeholders({later: state.output})

    def each(module, names, *operands):
        return lambda: C.combine([getattr(module, name)(*operands) for name in names.split()])

    def scattered():
        flags = seq.is_last(s)
        return seq.scatter(seq.gather(s, flags), flags)

    def normalized():
        statistics = C.parameter(-1, 2), C.parameter(-1, 1), C.constant(0.5, -1), C.constant(2, -1)
        return C.batch_normalization(image, *statistics, spatial=True, running_count=C.constant(0))

    def unpooled():
        return C.unpooling(C.pooling(image, C.MAX_POOLING, (2, 2), (2, 2)), image, C.MAX_UNPOOLING, (2, 2), (2, 2))

    reductions = "reduce_sum reduce_mean reduce_max reduce_min reduce_prod reduce_log_sum_exp reduce_l1 reduce_l2"
    return {
        "trigonometry": each(C, "sin cos tan asin acos atan sinh cosh tanh asinh atanh", v),
        "unary": each(C, "negate abs reciprocal sqrt exp log square floor ceil round element_not ones_like", v),
        "activations": each(C, "relu elu selu leaky_relu sigmoid softplus softsign softmax log_softmax hardmax", x),
        "arithmetic": each(C, "plus minus element_times element_divide element_max element_min log_add_exp", u, v),
        "comparisons": each(C, "equal not_equal less less_equal greater greater_equal", u, v),
        "logic": each(C, "element_and element_or element_xor sum mean param_relu", u, v),
        "reductions of samples": each(C, reductions + " reduce_sum_square argmax argmin", x),
        "reductions of axes": each(C, reductions, x, (0, 2), False),
        "reduction of the batch": lambda: C.reduce_mean(x, [batch, 1]),
        "operators": lambda: 2 / v - abs(-u) * C.times(v, weights(4, 4)) + C.plus(u, v, 1, "named"),
        "slopes": lambda: C.softplus(v, 3) + C.hard_sigmoid(v, 2, 0.5) + C.elu(v, 0.5) + C.clip(v, -0.2, u),
        "softmax along an axis": lambda: C.softmax(x, 1) + C.log_softmax(x, 0),
        "indexing": lambda: C.combine(x[1, 1:], x[..., :-1], x[:, [0, 2]], x[-1], C.slice(x, [0, 2], [0, 1], [1, 0])),
        "reshaping": lambda: C.combine(C.reshape(x, -1, 1), C.reshape(x, 6, 0, -1), C.flatten(x, 1), C.flatten(x, -1)),
        "axes": lambda: C.combine(C.expand_dims(x, 0), C.squeeze(x[0]), C.transpose(x, (1, 2, 0)), C.swapaxes(x)),
        "splice": lambda: C.splice(u, v, axis=C.Axis.new_leading_axis()),
        "pad": lambda: C.pad(x, [(0, 1), (1, 2), (2, 0)], C.REFLECT_PAD),
        "lookups": lambda: C.combine(C.gather(weights(3, 4), abs(v) * 4, 1), C.one_hot(abs(v) * 4, 4, axis=0)),
        "top k": lambda: C.top_k(x, 2, 1),
        "depth and space": each(C, "depth_to_space space_to_depth", image, 2),
        "products": lambda: C.combine(C.times(x, weights(4, 2, 2), 2), C.times_transpose(v, weights(3, 4))),
        "inferred product": lambda: C.times(x, C.parameter((-1, 2), 0.5), 1, 0) + C.parameter(-1, 2),
        "inferred kernel": lambda: C.convolution(C.parameter((3, -1, 3, 3), 0.1), image, strides=(2, 1)),
        "grouped convolution": lambda: C.convolution(weights(2, 2, 3, 3), image, auto_padding=same, groups=2),
        "convolution without channels": lambda: C.convolution(weights(2, 3, 3), m, reduction_rank=0),
        "sequential convolution": lambda: C.convolution(weights(3, 2, 3, 3), clips, (1, 2, 1), [True], same, True),
        "transposed convolution": lambda: C.convolution_transpose(weights(4, 2, 3, 3), image, (2, 2)),
        "bilinear": lambda: C.convolution_transpose(C.parameter((4, 4, 4, 4), C.bilinear(4, 4)), image, (2, 2)),
        "pooling": lambda: C.pooling(image, C.AVG_POOLING, (3, 3), 2, same, include_pad=True),
        "unpooling": unpooled,
        "crop": lambda: C.crop_manual(image, image[:, :2, :3], 1, 2),
        "batch normalization": normalized,
        "local response": lambda: C.local_response_normalization(image, 1, 1.0, 0.5, 0.75),
        "mean and variance": lambda: C.mean_variance_normalization(C.image_scaler(image, 2, [1, 2, 3, 4])),
        "sequence ops": each(seq, "first last is_first is_last reduce_sum reduce_max softmax past_value", s),
        "sequence slices": lambda: seq.slice(s, 1, 0) + seq.slice(s, 0, -1),
        "scatter": scattered,
        "unpack": lambda: seq.unpack(s, 2),
        "value for each sequence": lambda: seq.delay(s, v, -2) * v + seq.broadcast_as(u, s),
        "placeholder beside a sequence": lambda: (C.placeholder() + s).replace_placeholder(v),
        "losses": each(C, "cross_entropy_with_softmax binary_cross_entropy squared_error cosine_distance", abs(u), v),
        "metrics": lambda: C.combine(C.classification_error(u, C.hardmax(v)), C.classification_error(m, m, 0)),
        "nce": lambda: C.nce_loss(weights(4, 4), weights(4, 1), v, C.hardmax(u), np.float32([1e-9, 1, 1e-9, 1e-9])),
        "double precision": lambda: seq.last(C.cast(s, np.float64)) / 3 + 0.1,
        "loop with inferred weights": lambda: loop(lambda h: C.tanh(s @ weights(4, 3) + h @ C.parameter((-1, 3), 0.2))),
        "backward loop": lambda: loop(lambda h: C.element_max(h, s), seq.future_value),
        "scalar loop": lambda: loop(lambda h: h + C.reduce_sum(s)),
        "clone of a loop": lambda: loop(lambda h: C.softplus(h + s)).clone("clone", {s: s * 2}),
        "decorator": lambda: (C.Function(lambda a, b: b - 2 * a) >> C.softmax)(u, v),
        "block decorator": lambda: C.BlockFunction("Pair", "pair")(lambda a, b: (b - a, a * b))(u, v),
    }


def evaluate(graph):
    """Each output as one array, with its sequences end to end."""
    data = {}
    for x in graph.arguments:
        batches = [wave((n, *x.shape), ord(x.name[0]) + n).astype(x.dtype) for n in (3, 2, 4)]
        data[x] = batches if len(x.dynamic_axes) == 2 else batches[0]
    results = graph.forward(data, graph.outputs)[1]
    return [np.concatenate(results[y]) if len(y.dynamic_axes) == 2 else results[y] for y in graph.outputs]


def record(C):
    if getattr(C, "IS_CNTK2ONNX", False):
        sys.exit("expected values come from Microsoft's CNTK, and this is cntk2onnx's own cntk package")
    values = {}
    for name, build in graphs(C).items():
        values.update((f"{name} {i}", value) for i, value in enumerate(evaluate(build())))
    x = C.sequence.input_variable(7, is_sparse=True)
    network, _ = shared_and_cloned(C, x)
    data = {x: C.Value.one_hot(token_sequences(), 7)}
    values["shared and cloned"] = network.eval(data)
    x = C.sequence.input_variable(7)
    network, _ = shared_and_cloned(C, x)
    gradients = network.grad([np.eye(7, dtype=np.float32)[ids] for ids in token_sequences()], network.parameters)
    values.update((f"shared and cloned gradient {i}", gradients[p]) for i, p in enumerate(network.parameters))
    np.savez_compressed(RECORDED, **values)


if __name__ == "__main__":
    import cntk

    record(cntk)
