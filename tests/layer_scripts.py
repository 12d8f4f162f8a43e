"""Models that real CNTK and our `cntk` build from the same layers.

Run under CNTK 2.7 as `python -m tests.layer_scripts`, this file records for each model the file that CNTK saves, a
description of its parts, and its values.
"""

import json
import os
import sys
import tempfile

import numpy as np

import cntk as C
from cntk import layers as L
from cntk.layers.typing import Sequence, SequenceOver, Tensor
from tests.cntk_scripts import evaluate, wave

RECORDED = os.path.join(os.path.dirname(__file__), "library", "layers", "recorded.npz")


def batch(*shape):
    return C.input_variable(shape, name="x")


def sequences(*shape):
    return C.sequence.input_variable(shape, name="s")


def queries():
    return C.sequence.input_variable(2, sequence_axis=C.Axis("queries"), name="q")


def under(options, build):
    def built():
        with C.default_options(**options):
            return build()

    return built


def signed(layer, *types):
    layer.update_signature(*types)
    return layer


def tagger():
    both_ways = (L.Recurrence(L.LSTM(2)), L.Recurrence(L.GRU(2), go_backwards=True))
    return L.Sequential([L.Embedding(3, name="embed"), both_ways, C.splice, L.Label("h"), L.Dense(2, name="classify")])


def criterion():
    model = L.Dense(4)

    @C.Function
    def losses(x: Tensor[3], y: Tensor[4]):
        z = model(x)
        return C.squared_error(y, z), C.classification_error(z, C.hardmax(y))

    return losses


def decoder():
    """Its step uses an argument of the function around it, as CNTK's translation example does."""
    encode, attend, cell = L.Recurrence(L.GRU(3)), L.AttentionModel(2, name="attention"), L.LSTM(2)

    @C.Function
    def decode(history, source):
        memory = encode(source)

        @C.Function
        def step(dh, dc, x):
            return cell(dh, dc, C.splice(x, attend(memory.outputs[0], dh)))

        return L.Recurrence(step)(history)

    return decode(queries(), sequences(4))


def windowed_decoder():
    """Attention over a window adds two axes of size 1 to the state, which the weights of the last layer do not get."""
    attend, cells, project = L.AttentionModel(2, 3, -3), (L.LSTM(2), L.LSTM(3)), L.Dense(4)

    @C.Function
    def decode(history, source):
        @C.Function
        def step(dh, dc, x):
            return cells[0](dh, dc, C.splice(x, attend(source, dh)))

        return project(L.Recurrence(cells[1])(L.Recurrence(step)(history)))

    return decode(queries(), sequences(4))


def thought_vector():
    h, c = L.Fold(L.LSTM(3), return_full_state=True)(sequences(4)).outputs
    return L.RecurrenceFrom(L.LSTM(3))(h, c, queries())


def running_sum():
    total = L.ForwardDeclaration()
    result = sequences(4) + L.Dense(4)(C.sequence.past_value(total))
    total.resolve_to(result)
    return result


def unpooled():
    image = batch(2, 4, 4)
    return L.MaxUnpooling((2, 2), 2)(L.MaxPooling((2, 2), 2)(image), image)


def shared():
    layer, x = L.Dense(4, C.tanh), batch(4)
    return layer(layer(x)) + layer.clone("clone")(x)


def substituted(method):
    """The substitute reads from a node that the rest of the model needs too."""
    early = L.Dense(4)(batch(4))
    late = C.relu(early)
    return (late + early).clone(method, {late: C.tanh(early)})


def converted():
    model = L.Sequential([L.Dense(3, C.relu), C.relu, L.Dense(2)])(batch(4))
    return C.misc.convert(model, lambda f: getattr(f, "op_name", "") == "ReLU", lambda f: C.tanh(f.inputs[0]))


def unrolled(cell, bidirectional):
    weights = C.parameter((C.InferredDimension, 1), C.glorot_uniform())
    stack = C.optimized_rnnstack(sequences(4), weights, 2, 2, bidirectional, cell, name="stack")
    weights.value = wave(weights.shape)
    return C.misc.convert_optimized_rnnstack(stack)


STABLE = {"enable_self_stabilization": True}
KEEP_WEIGHTS = ("unrolled lstm stack", "unrolled relu stack")
MODELS = {
    "dense": lambda: L.Dense(3, C.relu, name="d")(batch(2, 4)),
    "dense ranks": lambda: (L.Dense((2, 3), input_rank=1, bias=False) >> L.Dense(2, None, map_rank=1))(batch(2, 4)),
    "dense defaults": under({"activation": C.tanh, "bias": False}, lambda: L.Dense(3)(batch(4))),
    "dense in double": under({"dtype": np.float64}, lambda: L.Dense(3)(batch(4))),
    "embeddings": lambda: (L.Embedding(3) >> L.Embedding(weights=wave((3, 2))))(sequences(4)),
    "convolution": lambda: L.Convolution((3, 2), 4, activation=C.relu, pad=True, strides=2)(batch(2, 5, 6)),
    "convolution without channels": lambda: L.Convolution((2, 3), reduction_rank=0, pad=(True, False))(batch(4, 5)),
    "convolution in time": lambda: L.Convolution((3, 2), 2, sequential=True, pad=True)(sequences(3, 4)),
    "convolution in time, unpadded": lambda: L.Convolution(2, 3, sequential=True)(sequences(4)),
    "convolution 1d": lambda: L.Convolution1D(3, 2, strides=2)(batch(3, 7)),
    "convolution 2d": lambda: L.Convolution2D(2, 3, bias=False)(batch(2, 5, 5)),
    "convolution 3d": lambda: L.Convolution3D(2, 2, pad=True)(batch(2, 3, 3, 3)),
    "sequential convolution": lambda: L.SequentialConvolution((2, 3), 2, pad=True, strides=2)(sequences(3, 5)),
    "sequential convolution without channels": lambda: L.SequentialConvolution((2, 2), reduction_rank=0)(sequences(4)),
    "transposed": lambda: L.ConvolutionTranspose((3, 3), 2, pad=True, strides=2, output_shape=(6, 6))(batch(3, 3, 3)),
    "transposed 1d": lambda: L.ConvolutionTranspose1D(3, 2, strides=2)(batch(3, 4)),
    "transposed 2d": lambda: L.ConvolutionTranspose2D(2, 3, reduction_rank=0)(batch(3, 4)),
    "transposed 3d": lambda: L.ConvolutionTranspose3D(2, 2, activation=C.tanh)(batch(2, 2, 2, 2)),
    "pooling": lambda: (L.MaxPooling((3, 3), 2, True) >> L.AveragePooling((2, 2), pad=True))(batch(2, 5, 6)),
    "global pooling": lambda: L.Sequential([(L.GlobalMaxPooling(), L.GlobalAveragePooling())])(batch(2, 3, 4)),
    "unpooling": unpooled,
    "dropout and activation": lambda: (L.Dropout(0.5, seed=1) >> L.Activation(C.softplus, "a"))(batch(4)),
    "batch normalization": lambda: (L.BatchNormalization(1) >> L.BatchNormalization())(batch(2, 3, 2)),
    "layer normalization": lambda: L.LayerNormalization(2, 1)(sequences(4)),
    "layer normalization of a matrix": lambda: L.LayerNormalization(epsilon=0)(batch(2, 4)),
    "stabilizer": lambda: L.Stabilizer(name="s")(batch(4)),
    "lstm": lambda: L.Recurrence(L.LSTM(3), initial_state=0.1, name="r")(sequences(4)),
    "lstm with everything": under(STABLE, lambda: L.Recurrence(L.LSTM(2, 3, use_peepholes=True))(sequences(4))),
    "lstm states": lambda: L.Recurrence(L.LSTM(3), True, (0.5, -1), return_full_state=True)(sequences(4)),
    "gru": under(STABLE, lambda: L.Recurrence(L.GRU(3, 3), go_backwards=True)(sequences(4))),
    "rnn": lambda: L.Recurrence(L.RNNStep(3, 2), initial_state=C.parameter(3, name="h0"))(sequences(4)),
    "python step": lambda: L.Recurrence(lambda h, x: x - C.tanh(h))(sequences(4)),
    "fold": lambda: L.Fold(C.element_max, go_backwards=True, initial_state=-5)(sequences(4)),
    "thought vector": thought_vector,
    "forward declaration": running_sum,
    "delays": lambda: L.Sequential([(L.Delay(2, 0.5), L.identity, L.Delay(-1)), C.splice])(sequences(4)),
    "window": lambda: L.PastValueWindow(3, -2)(sequences(4)),
    "window from the start": lambda: L.PastValueWindow(3, -2, go_backwards=True)(sequences(4)),
    "unfold": lambda: L.UnfoldFrom(L.Dense(3, C.tanh), length_increase=1.5)(batch(3), sequences(4)),
    "unfold until": lambda: L.UnfoldFrom(lambda h: (-h, 2 * h), lambda y: C.less(y, -1))(C.constant(1), sequences(4)),
    "attention": lambda: L.AttentionModel(3)(sequences(4), queries()),
    "attention over a window": lambda: L.AttentionModel(3, 3, -3, name="a")(sequences(4), queries()),
    "decoder": decoder,
    "decoder with a window": windowed_decoder,
    "tagger": lambda: tagger()(sequences(4)),
    "tagger with a signature": lambda: signed(tagger(), SequenceOver[C.Axis("words")][Tensor[4]]),
    "for": lambda: L.For(range(2), lambda i: [L.Dense(3 + i), C.relu], name="stack")(batch(4)),
    "clique": lambda: L.SequentialClique([L.Dense(4), L.Dense(4), L.Dense(4)], "clique")(batch(4)),
    "residual": lambda: signed(L.Sequential([L.ResNetBlock(L.Dense(4))]), Sequence[Tensor[4]]),
    "criterion": criterion,
    "shared and cloned": shared,
    "substitute in a clone": lambda: substituted("clone"),
    "substitute in a frozen clone": lambda: substituted("freeze"),
    "converted": converted,
    "unrolled lstm stack": lambda: unrolled("lstm", True),
    "unrolled relu stack": lambda: unrolled("rnnReLU", False),
}


def described(model):
    """What a script can see of a model's parts. The sizes of batch normalization's statistics are among them."""
    return {
        "arguments": [[x.name, list(x.shape), x.is_sparse, len(x.dynamic_axes)] for x in model.arguments],
        "parameters": [[x.name, list(x.shape), np.dtype(x.dtype).name] for x in model.parameters],
        "named constants": [[x.name, list(x.shape)] for x in model.constants if x.name],
        "outputs": [[x.name, list(x.shape), len(x.dynamic_axes)] for x in model.outputs],
    }


def record():
    if getattr(C, "IS_CNTK2ONNX", False):
        sys.exit("expected values come from Microsoft's CNTK, and this is cntk2onnx's own cntk package")
    arrays, descriptions, files = {}, {}, []
    for name, build in MODELS.items():
        model = build()
        statistics = [x for x in model.constants if x.name in ("aggregate_mean", "aggregate_variance")]
        for phase, x in enumerate(() if name in KEEP_WEIGHTS else model.parameters):
            x.value = np.asarray(wave(x.shape, phase + 1))
        for phase, x in enumerate(statistics):
            x.value = 1 + wave(x.shape, phase)
        arrays.update((f"{name} {i}", value) for i, value in enumerate(evaluate(model)))
        with tempfile.NamedTemporaryFile() as file:
            model.save(file.name)
            saved = open(file.name, "rb").read()  # noqa: SIM115
        start = sum(map(len, files))
        descriptions[name] = {"parts": described(model), "file": [start, start + len(saved)]}
        files.append(saved)
    # The files are much alike, so they compress best as one array.
    arrays["files"] = np.frombuffer(b"".join(files), np.uint8)
    np.savez_compressed(RECORDED, descriptions=np.array(json.dumps(descriptions).encode()), **arrays)


if __name__ == "__main__":
    record()
