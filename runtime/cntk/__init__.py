"""CNTK 2.7's Python library, on ONNX Runtime."""

# ruff: noqa: F403

import numpy as np

from cntk import axis as axis
from cntk import cntk_py as cntk_py
from cntk import debugging as debugging
from cntk import device as device
from cntk import eval as eval
from cntk import initializer as initializer
from cntk import internal as internal
from cntk import io as io
from cntk import layers as layers
from cntk import learners as learners
from cntk import logging as logging
from cntk import losses as losses
from cntk import metrics as metrics
from cntk import misc as misc
from cntk import ops as ops
from cntk import random as random
from cntk import train as train
from cntk import variables as variables
from cntk._methods import attach_methods as _attach_methods
from cntk._missing import install_samples as install_samples
from cntk._star_imports import widen_star_imports as _widen_star_imports
from cntk._user.function import user_function as user_function
from cntk._user.loading import register_udf_deserialize_callback as register_udf_deserialize_callback
from cntk._user.registration import register_equivalent as register_equivalent
from cntk._user.registration import register_user_function as register_user_function
from cntk.core import *
from cntk.core import MinibatchData as MinibatchData
from cntk.default_options import *
from cntk.device import *
from cntk.eval import *
from cntk.initializer import *
from cntk.internal import *
from cntk.internal.utils import get_data_type as get_data_type
from cntk.io import INFINITELY_REPEAT as INFINITELY_REPEAT
from cntk.learners import *
from cntk.losses import *
from cntk.metrics import *
from cntk.ops import *
from cntk.train import *
from cntk.variables import Constant as Constant
from cntk.variables import FreeDimension as FreeDimension
from cntk.variables import InferredDimension as InferredDimension
from cntk.variables import Parameter as Parameter

__version__ = "2.7"
"""The version of CNTK that this package stands in for, which scripts check."""
IS_CNTK2ONNX = True
"""Tells this package from Microsoft's, for scripts that record what real CNTK computes."""
DATATYPE = np.float32
_cntk_py = cntk_py
"""In CNTK this is the compiled module behind `cntk_py`, on which scripts set the seed."""

_attach_methods()
_widen_star_imports()
