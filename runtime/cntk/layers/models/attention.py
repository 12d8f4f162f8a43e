"""Additive attention, as in Bahdanau, Cho and Bengio's translation model."""

from __future__ import annotations

from typing import Any

from cntk import ops
from cntk._building.function import Function
from cntk.axis import AxisLike
from cntk.layers._options import GLOROT, NO, YES, layer, named
from cntk.layers.blocks import Stabilizer
from cntk.layers.layers import Dense
from cntk.layers.sequence import PastValueWindow
from cntk.ops.sequence import broadcast_as
from cntk.variables import Variable
from cntk2onnx.errors import GraphError

__all__ = ["AttentionModel"]


@layer
def AttentionModel(
    attention_dim: int,
    attention_span: int | None = None,
    attention_axis: AxisLike = None,
    init: Any = GLOROT,
    go_backwards: bool = NO,
    enable_self_stabilization: bool = YES,
    name: str = "",
) -> Function:
    """`(encoder states, decoder states)` to a weighted mean of the encoder's states for each of the decoder's.

    The weights are the node `attention_weights`. With an `attention_span`, only that many of the encoder's last
    states count, and they are laid out along the static `attention_axis`.
    """
    if (attention_span is None) != (attention_axis is None) or (attention_span is not None and attention_span < 1):
        raise GraphError("AttentionModel takes a positive attention_span together with an attention_axis, or neither")
    of_encoder, of_decoder, score = (
        Stabilizer(4, enable_self_stabilization) >> Dense(size, init=init, input_rank=1, bias=False)
        for size in (attention_dim, attention_dim, 1)
    )
    stabilize = Stabilizer(4, enable_self_stabilization)

    def scores(memory: Variable, queries: Variable) -> Any:
        return score(ops.tanh(of_decoder(queries) + broadcast_as(of_encoder(memory), queries)))

    def over_all(encoder_hidden_state: Variable, decoder_hidden_state: Variable) -> Any:
        memory, exists = ops.sequence.unpack(encoder_hidden_state, 0).outputs
        mask = broadcast_as(ops.reshape(exists, 1, 1), decoder_hidden_state)
        masked = ops.element_select(mask, scores(memory, decoder_hidden_state), ops.constant(-1e30))
        weights = ops.alias(ops.softmax(masked, 0), "attention_weights")
        return stabilize(ops.reshape(ops.reduce_sum(weights * broadcast_as(memory, weights), 0), (), 0, 1))

    def over_window(h_enc: Variable, h_dec: Variable) -> Any:
        assert attention_span is not None
        memory, exists = PastValueWindow(attention_span, attention_axis, go_backwards)(h_enc).outputs
        masked = scores(memory, h_dec) + (broadcast_as(exists, h_dec) - 1) * 50
        weights = ops.alias(ops.softmax(masked, attention_axis), "attention_weights")
        return stabilize(ops.reduce_sum(broadcast_as(memory, h_dec) * weights, attention_axis))

    return named(Function(over_all if attention_span is None else over_window), name)
