"""Finds the heads of a model: the predictions that its losses score, whether they were saved as outputs or not."""

from __future__ import annotations

from collections.abc import Iterator

from cntk2onnx.export.comparisons import Comparison, Dataflow
from cntk2onnx.graph.model import GraphVariable

_ACTIVATIONS = ("ELU", "ReLU", "SELU", "Sigmoid", "Softmax", "StableSigmoid", "Tanh")
# What a loss does to a probability before it weighs the result by the label, as in y * (1 - p) ** 2 * log(p).
_LOSS_ARITHMETIC = ("Clip", "ElementTimes", "Exp", "Log", "LogSoftmax", "Minus", "Negate", "Plus", "Pow", "Reciprocal")


def find_heads(
    flow: Dataflow, comparisons: list[Comparison], losses: list[GraphVariable], saved: list[GraphVariable]
) -> list[GraphVariable]:
    """The heads that `losses` score, without those that the `saved` predictions already stand for."""
    in_losses = flow.steps.upstream(losses)
    comparisons = [each for each in comparisons if in_losses.intersection(each.results)]
    scored = flow.steps.downstream(x for each in comparisons for x in each.results)
    # The t / p of t * log(t / p) is no head, because it needs the label t.
    labels = {x for each in comparisons for x in each.targets}.intersection(flow.inputs) - flow.features
    no_heads = scored | flow.steps.downstream(labels)
    compared = [x for each in comparisons if each.targets or not saved for x in each.predictions if x not in no_heads]
    heads = _without_repeats(flow, [*compared, *_meeting_labels(flow, in_losses, compared, scored)])
    if saved:
        # A head with no weights of its own is a saved prediction in another form: its logits, a slice, a clone.
        own = flow.steps.downstream(flow.layer_weights - flow.steps.upstream(saved))
        heads = [x for x in heads if x in own]
    targets = [x for each in comparisons for x in each.targets]
    return heads + _unscored_layers(flow, in_losses, saved, heads, targets)


def _meeting_labels(
    flow: Dataflow, in_losses: set[GraphVariable], compared: list[GraphVariable], scored: set[GraphVariable]
) -> Iterator[GraphVariable]:
    """For losses of unknown form: the last values that the model computes before they are combined with a label."""
    modelling = flow.features | flow.steps.upstream(compared)
    labelled = flow.steps.downstream(x for x in flow.inputs if x not in modelling)
    computed = flow.steps.downstream(flow.modelled([x for x in flow.fed if x not in labelled]))
    for step in flow.steps.values():
        labels = [x for x in step.inputs if x in labelled and x not in computed]
        if labels and in_losses.intersection(step.function.outputs) and step.function not in flow.criterion_of:
            for x in step.inputs:
                if x in computed and x not in labelled and x not in scored:
                    weighs = step.op == "ElementTimes"
                    yield _before_loss_arithmetic(flow, x) if weighs else flow.before_shared_ops(x, labels[0])


def _before_loss_arithmetic(flow: Dataflow, value: GraphVariable) -> GraphVariable:
    """The head behind a value that a loss multiplies by a label.

    Arithmetic on a probability or on its logarithm belongs to the loss, and so does the sign in exp(-z * y).
    Any other arithmetic is taken to be the model's.
    """
    chain = [value, *flow.tail(value, _LOSS_ARITHMETIC)]
    is_probability = flow.made_by(chain[-1], *_ACTIVATIONS) or any(flow.made_by(x, "Log", "LogSoftmax") for x in chain)
    if not is_probability:
        chain = [value, *flow.tail(value, ("Negate",))]
    return next((x for x in chain if x.name), chain[-1])


def _without_repeats(flow: Dataflow, heads: list[GraphVariable]) -> list[GraphVariable]:
    """Of z and softmax(z), both scored, z is the head."""
    distinct = dict.fromkeys(heads)
    return [x for x in distinct if not any(source in distinct for source in flow.tail(x))]


def _unscored_layers(
    flow: Dataflow,
    in_losses: set[GraphVariable],
    saved: list[GraphVariable],
    heads: list[GraphVariable],
    targets: list[GraphVariable],
) -> list[GraphVariable]:
    """Last layers that a loss trains without comparing them with a label, such as a predicted variance."""
    known = flow.steps.upstream([*saved, *heads])
    own = flow.steps.downstream(flow.layer_weights - known)
    # A layer on top of a saved prediction is a GAN's discriminator, and one on another input embeds a label.
    others = [x for x in flow.inputs if x not in known] if known else []
    excluded = flow.features | flow.steps.upstream(targets) | flow.steps.downstream([*saved, *others])
    outputs = (step.function.outputs[0] for step in flow.layers)
    last = [x for x in outputs if x in in_losses and x in own and x in flow.fed and x not in excluded]
    return list(dict.fromkeys(_end_of_layer(flow, x) for x in last))


def _end_of_layer(flow: Dataflow, value: GraphVariable) -> GraphVariable:
    """Follows a product through its bias and its activation."""
    for _ in ("bias", "activation"):
        readers = flow.readers.get(value, [])
        if len(readers) == 1 and (readers[0].op in _ACTIVATIONS or flow.adds_bias(readers[0])):
            value = readers[0].function.outputs[0]
    return value
