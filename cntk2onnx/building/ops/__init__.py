"""The builders of `cntk.ops`. Each makes the primitives and blocks that CNTK 2.7 makes, so CNTK loads the result."""

# ruff: noqa: F403

from cntk2onnx.building.ops.activations import *
from cntk2onnx.building.ops.elementwise import *
from cntk2onnx.building.ops.normalization import *
from cntk2onnx.building.ops.products import *
from cntk2onnx.building.ops.reductions import *
from cntk2onnx.building.ops.shapes import *
from cntk2onnx.building.ops.structure import *
from cntk2onnx.building.ops.windows import *
from cntk2onnx.building.variables import constant as constant
from cntk2onnx.building.variables import input_variable as input_variable
from cntk2onnx.building.variables import parameter as parameter
from cntk2onnx.building.variables import placeholder as placeholder

input = input_variable
