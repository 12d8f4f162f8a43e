"""Small models that are large enough to quantize, and ways to compare their results."""

import numpy as np

import cntk2onnx as C
from cntk2onnx.core.subgraphs import graphs_in
from cntk2onnx_runtime import PackedValue, Session

WIDTH = 64


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def layer(x, outputs=WIDTH, seed=0):
    return C.times(x, C.parameter(init=noise(x.shape[0], outputs, seed=seed) / 8))


def recurrence(kind):
    x = C.sequence.input_variable(WIDTH, name="x")
    h, c = C.placeholder(WIDTH), C.placeholder(WIDTH)
    before = C.sequence.past_value(h)
    i, f, o, g = (layer(x, seed=k) + layer(before, seed=4 + k) for k in range(4))
    cell = C.sigmoid(f) * C.sequence.past_value(c) + C.sigmoid(i) * C.tanh(g)
    hidden = C.sigmoid(o) * C.tanh(cell)
    if kind == "projected":
        hidden = layer(hidden, seed=9)
    return hidden.replace_placeholders({h: hidden.output, c: cell.output})


def residual_network(x):
    def block(x, seed):
        y = C.convolution(
            C.parameter(init=noise(16, x.shape[0], 3, 3, seed=seed) / 8), x, auto_padding=[False, True, True]
        )
        y = y + C.parameter(init=noise(16, 1, 1, seed=seed))
        gain, bias, mean = (C.parameter(init=noise(16, seed=seed + k)) for k in range(3))
        return C.batch_normalization(
            y, gain, bias, mean, C.constant(1 + noise(16) ** 2), True, running_count=C.constant(1)
        )

    first = C.relu(block(x, 0))
    return block(C.relu(block(first, 3) + first), 6)


def op_types(model):
    return {each.op_type for graph in graphs_in(model.graph) for each in graph.node}


def frames(model, x):
    (y,) = Session(model).run({"x": x}).values()
    return y.frames_of(0, len(y)) if isinstance(y, PackedValue) else y


def error(found, wanted):
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


def weight_bytes(model):
    return sum(len(tensor.raw_data) for tensor in model.graph.initializer)
