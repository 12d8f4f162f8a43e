"""Normalization and dropout."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import numpy as np

from cntk._building.function import Function
from cntk._building.primitives import Tensor, alike, block, primitive, random_state
from cntk.ops.elementwise import exp, log, sqrt, square
from cntk.ops.reductions import reduce_mean
from cntk.ops.shapes import reshape
from cntk.ops.windows import convolution
from cntk.variables import Constant, Variable
from cntk2onnx.errors import GraphError
from cntk2onnx.formats.v2.dictionary_schema import Single

__all__ = [
    "batch_normalization", "dropout", "image_scaler", "local_response_normalization", "mean_variance_normalization",
    "per_dim_mean_variance_normalize",
]  # fmt: skip


def batch_normalization(
    operand: Tensor,
    scale: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_inv_std: Tensor,
    spatial: bool,
    normalization_time_constant: float = 5000,
    blend_time_constant: float = 0,
    epsilon: float = 0.00001,
    use_cudnn_engine: bool = False,
    disable_regularization: bool = False,
    name: str = "",
    running_count: Tensor | None = None,
) -> Function:
    """Normalises each channel, or each cell unless `spatial`. Despite its name, `running_inv_std` is a variance."""
    if running_count is None:
        warnings.warn("batch_normalization keeps a count of samples; pass running_count=constant(0)", stacklevel=2)
    attributes = {
        "spatial": bool(spatial),
        "normalizationTimeConstant": float(normalization_time_constant),
        "blendTimeConstant": float(blend_time_constant),
        "epsilon": float(epsilon),
        "useCuDNNEngine": use_cudnn_engine,
        "disableRegularization": disable_regularization,
    }
    inputs = operand, scale, bias, running_mean, running_inv_std, 0 if running_count is None else running_count
    return primitive("BatchNormalization", *inputs, name=name, attributes=attributes)


def local_response_normalization(
    operand: Tensor, depth_radius: int, bias: float, alpha: float, beta: float, name: str = ""
) -> Function:
    """Divides by (bias + alpha * the mean square of the neighbouring channels) ** beta."""
    width = 2 * depth_radius + 1

    def inside(x: Variable) -> Function:
        kernel = Constant(alpha / width, (1, width, 1, 1), x.node.dtype)
        energy = reshape(convolution(kernel, reshape(square(x), (1, -1), 0, 1)), -1, 0, 2)
        return x / exp(beta * log(bias + energy))

    attributes = {"depthRadius": depth_radius, "bias": float(bias), "alpha": float(alpha), "beta": float(beta)}
    return block("LocalResponseNormalization", inside, operand, name=name, attributes=attributes)


def mean_variance_normalization(
    operand: Tensor,
    epsilon: float = 0.00001,
    use_stats_across_channels: bool = False,
    do_variance_scaling: bool = True,
    name: str = "",
) -> Function:
    """Centres each channel of an image, or the whole image, and divides by its deviation plus epsilon."""
    if epsilon < 0:
        raise GraphError(f"MeanVarianceNormalization: epsilon cannot be negative, but is {epsilon}")
    (x,) = alike(operand)
    rank = 3 if x.node.shape is None else len(x.node.shape)
    axes = list(range(-1, -rank - 1 if use_stats_across_channels or rank < 2 else -rank, -1))

    def inside(a: Variable) -> Function:
        centred = a - reduce_mean(a, axes)
        return centred / (sqrt(reduce_mean(square(centred), axes)) + epsilon) if do_variance_scaling else centred

    attributes = {
        "epsilon": float(epsilon),
        "useStatsAcrossChannels": bool(use_stats_across_channels),
        "doVarianceScaling": bool(do_variance_scaling),
    }
    return block("MeanVarianceNormalization", inside, x, name=name, attributes=attributes)


def per_dim_mean_variance_normalize(operand: Tensor, mean: Tensor, inv_stddev: Tensor, name: str = "") -> Function:
    """(operand - mean) * inv_stddev."""
    return block("PerDimMeanVarianceNormalize", lambda x, m, s: (x - m) * s, operand, mean, inv_stddev, name=name)


def image_scaler(x: Tensor, scalar: float, biases: Sequence[float], name: str = "") -> Function:
    """Multiplies an image by a number and adds a bias for each channel."""
    attributes = {"Scaler": Single(scalar), "Biases": [Single(bias) for bias in biases]}
    offsets = np.array(biases, np.float32).reshape(-1, 1, 1)
    return block("ImageScaler", lambda a: a * scalar + offsets, x, name=name, attributes=attributes)


def dropout(x: Tensor, dropout_rate: float = 0.0, seed: int | None = None, name: str = "") -> Function:
    """In training, zeroes values at this rate and scales up the rest. Otherwise the identity."""
    if not 0 <= dropout_rate < 1:
        raise GraphError(f"Dropout: the rate must be at least 0 and less than 1, not {dropout_rate}")
    return primitive("Dropout", x, name=name, attributes={"dropoutRate": float(dropout_rate), **random_state(seed)})
