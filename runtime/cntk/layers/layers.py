"""Dense layers, embeddings, normalization and dropout. The convolution and pooling layers are offered here too."""

# ruff: noqa: F403

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from cntk import ops
from cntk._building.function import BlockFunction, Function
from cntk.default_options import default_override_or, is_default_override, overridden
from cntk.layers import _windows
from cntk.layers._options import GLOROT, IDENTITY, NO, YES, ZERO, layer
from cntk.layers._windows import *
from cntk.layers.blocks import _INFERRED, _initializer_for
from cntk.variables import DEFAULT_DTYPE, Constant, Parameter, ShapeLike, Variable, as_dtype, as_ints, as_shape
from cntk2onnx.errors import GraphError

__all__ = ["Activation", "BatchNormalization", "Dense", "Dropout", "Embedding", "Label", "LayerNormalization"]
__all__ += _windows.__all__

_NO_RANK: Any = default_override_or(None)
_TIME_CONSTANT: Any = default_override_or(5000)
_EPSILON: Any = default_override_or(0.00001)


@layer
def Dense(
    shape: ShapeLike,
    activation: Callable[..., Any] | None = IDENTITY,
    init: Any = GLOROT,
    input_rank: int | None = None,
    map_rank: int | None = None,
    bias: bool = YES,
    init_bias: Any = ZERO,
    name: str = "",
) -> Function:
    """`activation(x @ W + b)`, over all axes of x, over its last `input_rank`, or over all but its first `map_rank`."""
    if input_rank is not None and map_rank is not None:
        raise GraphError("Dense takes an input_rank or a map_rank, but not both")
    outputs, inputs = as_shape(shape), _INFERRED * (1 if input_rank is None else input_rank)
    kept_axes = (map_rank or 0) if input_rank is None else ops.TIMES_NO_INFERRED_INPUT_RANK
    W = Parameter(inputs + outputs, _initializer_for(init, {"output_rank": len(outputs)}), name="W")

    def dense(x: Variable) -> Any:
        y = ops.times(x, W, len(outputs), kept_axes)
        if bias:
            y += Parameter(outputs, init_bias, name="b")
        return y if activation is None else activation(y)

    return BlockFunction("Dense", name)(dense)


def Embedding(shape: ShapeLike | None = None, init: Any = GLOROT, weights: Any = None, name: str = "") -> Function:
    """`x @ E` for one-hot x. The table E is learned if a `shape` is given, and fixed if its `weights` are."""
    if (shape is None) == (weights is None) or not (weights is None or is_default_override(init)):
        raise GraphError("Embedding takes either a shape, perhaps with an init, or else weights")
    if shape is None:
        table: Variable = Constant(np.asarray(weights), name="E")
    else:
        table = Parameter(_INFERRED + as_ints(shape), overridden(Embedding, "init", init), name="E")
    return BlockFunction("Embedding", name)(lambda x: ops.times(x, table))


def Dropout(
    dropout_rate: float | None = None, keep_prob: float | None = None, seed: int | None = None, name: str = ""
) -> Function:
    """In training, zeroes values at `dropout_rate`, or keeps them at `keep_prob`, and scales up the rest."""
    if keep_prob is not None and dropout_rate is None and 0 < keep_prob < 1:
        dropout_rate = 1 - keep_prob
    elif keep_prob is not None or dropout_rate is None:
        raise GraphError("Dropout takes either a dropout_rate, or a keep_prob between 0 and 1")
    return BlockFunction("Dropout", name)(lambda x: ops.dropout(x, dropout_rate, seed))


@layer
def Activation(activation: Callable[..., Any] = IDENTITY, name: str = "") -> Function:
    """A function as a layer of its own."""
    return BlockFunction("Activation", name)(lambda x: activation(x))


@layer
def BatchNormalization(
    map_rank: int | None = _NO_RANK,
    init_scale: Any = 1,
    normalization_time_constant: float = _TIME_CONSTANT,
    blend_time_constant: float = 0,
    epsilon: float = _EPSILON,
    use_cntk_engine: bool = NO,
    disable_regularization: bool = NO,
    name: str = "",
) -> Function:
    """Normalises each cell over the batch or, with `map_rank=1`, each channel over the batch and the image."""
    if map_rank not in (None, 1):
        raise NotImplementedError(f"the map_rank of BatchNormalization is None or 1, not {map_rank}")
    # The statistics are float32 even in a float16 model.
    dtype = np.promote_types(as_dtype(overridden(None, "dtype", DEFAULT_DTYPE)), np.float32)
    stored = (
        Parameter(_INFERRED, init_scale, dtype, name="scale"),
        Parameter(_INFERRED, 0, dtype, name="bias"),
        Constant(0, _INFERRED, dtype, name="aggregate_mean"),
        Constant(0, _INFERRED, dtype, name="aggregate_variance"),
    )
    settings: dict[str, Any] = {
        "spatial": map_rank == 1,
        "normalization_time_constant": normalization_time_constant,
        "blend_time_constant": blend_time_constant,
        "epsilon": epsilon,
        "use_cudnn_engine": not use_cntk_engine,
        "disable_regularization": disable_regularization,
        "running_count": Constant(0, (), dtype, name="aggregate_count"),
    }
    return BlockFunction("BatchNormalization", name)(lambda x: ops.batch_normalization(x, *stored, **settings))


@layer
def LayerNormalization(
    initial_scale: Any = 1, initial_bias: Any = 0, epsilon: float = _EPSILON, name: str = ""
) -> Function:
    """Centres each sample and divides it by its deviation plus `epsilon`, then applies a learned scale and bias."""
    scale, bias = Parameter(_INFERRED, initial_scale, name="scale"), Parameter(_INFERRED, initial_bias, name="bias")

    def normalize(x: Variable) -> Function:
        centred = x - ops.reduce_mean(x)
        deviation = ops.sqrt(ops.reduce_mean(centred * centred))
        return centred / (deviation + Constant(epsilon) if epsilon else deviation) * scale + bias

    return BlockFunction("LayerNormalization", name)(normalize)


def Label(name: str) -> Function:
    """Passes its input on, under a name by which it can be found."""
    return Function(lambda x: ops.alias(x, name))
