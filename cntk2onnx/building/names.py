"""The names that `import cntk2onnx as C` offers in place of CNTK's."""

# ruff: noqa: F403

from cntk2onnx import device as device
from cntk2onnx import initializer as initializer
from cntk2onnx import logging as logging
from cntk2onnx import losses as losses
from cntk2onnx import metrics as metrics
from cntk2onnx import ops as ops
from cntk2onnx import random as random
from cntk2onnx.building import axis as axis
from cntk2onnx.building import variables as variables
from cntk2onnx.building.axis import Axis as Axis
from cntk2onnx.building.function import BlockFunction as BlockFunction
from cntk2onnx.building.function import Function as Function
from cntk2onnx.building.function import ModelFormat as ModelFormat
from cntk2onnx.building.function import load_model as load_model
from cntk2onnx.building.value import Value as Value
from cntk2onnx.building.variables import Constant as Constant
from cntk2onnx.building.variables import FreeDimension as FreeDimension
from cntk2onnx.building.variables import InferredDimension as InferredDimension
from cntk2onnx.building.variables import Parameter as Parameter
from cntk2onnx.building.variables import Variable as Variable
from cntk2onnx.device import *
from cntk2onnx.graph.edit import CloneMethod as CloneMethod
from cntk2onnx.initializer import *
from cntk2onnx.losses import *
from cntk2onnx.metrics import *
from cntk2onnx.ops import *
from cntk2onnx.ops import sequence as sequence
