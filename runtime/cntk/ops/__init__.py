"""The builders of `cntk.ops`. Each makes the primitives and blocks that CNTK 2.7 makes, so CNTK loads the result."""

# ruff: noqa: F403

from cntk.ops import sequence as sequence
from cntk.ops.activations import *
from cntk.ops.elementwise import *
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
