"""The builders of `cntk.ops`. Each makes the primitives and blocks that CNTK 2.7 makes, so CNTK loads the result."""

# ruff: noqa: F403, F405

from cntk._building.seeds import AUTOMATIC_SEED as _AUTOMATIC_SEED
from cntk._missing import custom_proxy_op as custom_proxy_op
from cntk._user.function import output_variable as output_variable
from cntk.axis import Axis as Axis
from cntk.ops import functions as functions
from cntk.ops import sequence as sequence
from cntk.ops.activations import *
from cntk.ops.elementwise import *
from cntk.ops.functions import *
from cntk.ops.normalization import *
from cntk.ops.products import *
from cntk.ops.reductions import *
from cntk.ops.shapes import *
from cntk.ops.structure import *
from cntk.ops.windows import *
from cntk.variables import constant as constant
from cntk.variables import input_variable as input_variable
from cntk.variables import parameter as parameter
from cntk.variables import placeholder as placeholder

input = input_variable
PoolingType_Max, PoolingType_Average = MAX_POOLING, AVG_POOLING
SentinelValueForAutoSelectRandomSeed = _AUTOMATIC_SEED
