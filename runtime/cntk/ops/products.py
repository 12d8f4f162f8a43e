"""Tensor products, recurrent stacks, sampling and CTC."""

from __future__ import annotations

from cntk._building.function import Function
from cntk._building.primitives import Tensor, alike, binary, primitive, random_state
from cntk2onnx.errors import GraphError

__all__ = [
    "TIMES_NO_INFERRED_INPUT_RANK", "TIMES_REDUCE_SEQUENCE_AXIS_WITHOUT_INFERRED_INPUT_RANK", "forward_backward",
    "labels_to_graph", "optimized_rnnstack", "random_sample", "random_sample_inclusion_frequency", "times",
    "times_transpose",
]  # fmt: skip

TIMES_NO_INFERRED_INPUT_RANK = -1
TIMES_REDUCE_SEQUENCE_AXIS_WITHOUT_INFERRED_INPUT_RANK = -2

_CELLS = ("lstm", "gru", "rnnTanh", "rnnReLU")


def times(
    left: Tensor,
    right: Tensor,
    output_rank: int = 1,
    infer_input_rank_to_map: int = TIMES_NO_INFERRED_INPUT_RANK,
    name: str = "",
) -> Function:
    """Sums over the leading axes of `right`, all but its last `output_rank`, and the trailing axes of `left`.

    If `right` has an inferred size, `infer_input_rank_to_map` is how many axes of `left` are to be kept.
    """
    attributes = {"outputRank": output_rank, "inferInputRankToMap": infer_input_rank_to_map}
    return binary("Times", right, left, name, attributes)


def times_transpose(left: Tensor, right: Tensor, name: str = "") -> Function:
    """The product with the transpose of a matrix or vector."""
    return binary("TransposeTimes", right, left, name, {"outputRank": 1})


def optimized_rnnstack(
    operand: Tensor,
    weights: Tensor,
    hidden_size: int,
    num_layers: int,
    bidirectional: bool = False,
    recurrent_op: str = "lstm",
    name: str = "",
) -> Function:
    """Recurrent layers whose weights are one parameter in cuDNN's layout."""
    if recurrent_op not in _CELLS:
        raise GraphError(f"OptimizedRNNStack: the cell is one of {', '.join(_CELLS)}, not {recurrent_op!r}")
    sizes = {"hiddenSize": hidden_size, "numLayers": num_layers}
    attributes = {**sizes, "bidirectional": bool(bidirectional), "recurrentOp": recurrent_op}
    return primitive("OptimizedRNNStack", operand, weights, name=name, attributes=attributes)


def _sampling(op: str, weights: Tensor, count: int, duplicates: bool, seed: int | None, name: str) -> Function:
    attributes = {"numSamples": count, "allowDuplicates": bool(duplicates), **random_state(seed)}
    return primitive(op, weights, name=name, attributes=attributes)


def random_sample(
    weights: Tensor, num_samples: int, allow_duplicates: bool, seed: int | None = None, name: str = ""
) -> Function:
    """A one-hot row for each of `num_samples` classes, drawn in proportion to the weights."""
    return _sampling("RandomSample", weights, num_samples, allow_duplicates, seed, name)


def random_sample_inclusion_frequency(
    weights: Tensor, num_samples: int, allow_duplicates: bool, seed: int | None = None, name: str = ""
) -> Function:
    """How often each class is expected among the rows of `random_sample`."""
    return _sampling("RandomSampleInclusionFrequency", weights, num_samples, allow_duplicates, seed, name)


def labels_to_graph(labels: Tensor, name: str = "") -> Function:
    """Prepares frame labels for `forward_backward`."""
    return primitive("LabelsToGraph", *alike(labels), name=name)


def forward_backward(
    graph: Tensor, features: Tensor, blankTokenId: int, delayConstraint: int = -1, name: str = ""
) -> Function:
    """The CTC loss of the batch."""
    attributes = {"BlankTokenId": blankTokenId, "DelayConstraint": delayConstraint}
    return primitive("ForwardBackward", *alike(graph, features), name=name, attributes=attributes)
