"""Layers: functions with placeholders for arguments and parameters of their own, which are applied by calling them."""

# ruff: noqa: F401, F403, I001

from cntk.layers.blocks import *
from cntk.layers.higher_order_layers import *
from cntk.layers.layers import *
from cntk.layers.models import *
from cntk.layers.sequence import *
from cntk.layers.typing import *

# Scripts rely on `from cntk.layers import *` bringing these along. As in CNTK, `sequence` is then the module of ops.
import numpy as np
from cntk._building.function import Function
from cntk.default_options import default_options, default_override_or, get_default_override, is_default_override
from cntk.initializer import SentinelValueForAutoSelectRandomSeed, glorot_uniform
from cntk.ops import (
    alias, batch_normalization, combine, convolution, convolution_transpose, dropout, placeholder, pooling,
    reconcile_dynamic_axes, reduce_mean, reshape, sequence, sigmoid, slice, softplus, splice, sqrt, tanh, times,
    unpooling,
)  # fmt: skip
from cntk.variables import Constant, InferredDimension, Parameter, Record, Variable
