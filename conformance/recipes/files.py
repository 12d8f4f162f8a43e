"""Ways of saving a model: blocks, names, checkpoints and the legacy format."""

import functools
from pathlib import Path

import cntk as C
from cntk import layers, sequence
from recipes import convolution, linear, recurrence
from recipes.kit import among, case, joined, one_hot, uniform


@case()
def nested_and_shared_blocks(kit):
    dense = layers.Dense(3, activation=C.tanh)

    @C.BlockFunction("Residual", "twice")
    def residual(x):
        return x + dense(dense(x))

    x = kit.sequence(3)
    return kit.scramble(residual(residual(x)) * dense(x))


@case()
def block_with_two_outputs(kit):
    a, b = C.placeholder(), C.placeholder()
    block = C.as_block(C.combine([a * b, a - b]), [(b, kit.sequence(2)), (a, kit.sequence(2))], "Pair")
    return joined(*block.outputs)


@case()
def repeated_and_foreign_names(kit):
    x, y = kit.batch(2, name="größe"), kit.batch(2, name="größe")
    return [C.plus(x, y, name="結果"), C.minus(x, y, name="結果"), C.tanh(kit.batch(2, name=""), name="<b>a & b</b>")]


def save_checkpoint(function, path):
    scores, loss, metric = (output.owner for output in function.outputs)
    learner = C.sgd(function.parameters, C.learning_parameter_schedule(0.1))
    C.Trainer(C.as_composite(scores), (C.as_composite(loss), C.as_composite(metric)), [learner]).save_checkpoint(path)


@case()
def checkpoint(kit):
    kit.save = save_checkpoint
    scores = kit.scramble(layers.Dense(3, name="scores")(kit.batch(4, name="features")))
    labels = kit.batch(3, one_hot, gradient=False, name="labels")
    return [scores, C.cross_entropy_with_softmax(scores, labels), C.classification_error(scores, labels)]


def legacy(build):
    @functools.wraps(build)
    def build_legacy(kit):
        kit.save = C.debugging.save_as_legacy_model
        return build(kit)

    return build_legacy


@case(nodes=True)
@legacy
def legacy_dense(kit):
    return linear.dense_layers(kit, kit.dtype)


@case()
@legacy
def legacy_float64(kit):
    return linear.dense_layers(kit, "float64")


@case()
@legacy
def legacy_elementwise(kit):
    x = kit.sequence(3, uniform(0.2, 0.9)) * kit.parameter(3, low=0.5, high=1)
    ops = C.exp, C.log, C.sqrt, C.abs, C.negate, C.reciprocal, C.sin, C.cos, C.floor, C.sigmoid, C.hardmax
    return joined(C.clip(x, 0.3, 0.6), C.element_select(C.greater(x, 0.4), x, -x), *[op(x) for op in ops])[0]


@case()
@legacy
def legacy_shapes(kit):
    x = kit.sequence((2, 3)) * kit.parameter(3)
    return joined(C.swapaxes(x), x[:, 1:], C.reduce_max(x, 1), C.reduce_log_sum_exp(x, 0), C.splice(x, x, axis=0))[0]


@case(batches=convolution.TWO_IMAGES, gradients=False)
@legacy
def legacy_convolution(kit):
    features = C.convolution(kit.parameter(2, 1, 3, 3), kit.sequence((1, 5, 5)), auto_padding=[False, True, True])
    return C.pooling(C.relu(linear.normalized(kit, features, spatial=True)), C.MAX_POOLING, (2, 2), (2, 2))


@case()
@legacy
def legacy_lstm(kit):
    return recurrence.handwritten_lstm(kit)


@case()
@legacy
def legacy_sparse_and_last(kit):
    words = C.times(kit.sequence(5, sparse=True), kit.parameter(5, 2))
    return sequence.last(words + sequence.future_value(words))


def retyped(old, new):
    """Python cannot build some primitives that BrainScript and C# could. A legacy file names each node's type."""

    def save(function, path):
        C.debugging.save_as_legacy_model(function, path)
        before, after = ((name + "\0").encode("utf-16-le") for name in (old, new))
        Path(path).write_bytes(Path(path).read_bytes().replace(before, after))
        C.load_model(path).save(path)

    return save


@case({kind.lower(): {"kind": kind} for kind in ("LogSoftmax", "Sigmoid", "Pass", "SumElements")})
def old_unary(kit, kind):
    kit.save = retyped("Negate", kind)
    return C.negate(kit.sequence((2, 3), uniform(-5, 5)) * kit.parameter(3))


@case({"cross-entropy": {"kind": "CrossEntropyWithSoftmax"}, "squared": {"kind": "SquareError"}})
def old_loss(kit, kind, labels=None, width=3):
    kit.save = retyped("Minus", kind)
    targets = kit.sequence(width, labels or one_hot, gradient=False)
    return C.minus(targets, C.sigmoid(kit.sequence(width) * kit.parameter(width)))


@case()
def old_logistic_loss(kit):
    return old_loss(kit, "Logistic", among(0, 1), width=1)


@case(gradients=False)
def old_classification_error(kit):
    return old_loss(kit, "ClassificationError")
