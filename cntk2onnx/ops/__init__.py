"""The builders of `cntk.ops`. Each makes the primitives and blocks that CNTK 2.7 makes, so CNTK loads the result."""

# ruff: noqa: F403

from cntk2onnx.building.variables import constant as constant
from cntk2onnx.building.variables import input_variable as input_variable
from cntk2onnx.building.variables import parameter as parameter
from cntk2onnx.building.variables import placeholder as placeholder
from cntk2onnx.ops import sequence as sequence
from cntk2onnx.ops.activations import *
from cntk2onnx.ops.elementwise import *
from cntk2onnx.ops.normalization import *
from cntk2onnx.ops.products import *
from cntk2onnx.ops.reductions import *
from cntk2onnx.ops.shapes import *
from cntk2onnx.ops.structure import *
from cntk2onnx.ops.windows import *

input = input_variable
