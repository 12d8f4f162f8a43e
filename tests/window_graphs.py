"""Convolution and pooling nodes with the attributes that CNTK saves."""

import numpy as np

from cntk2onnx import Session, convert
from tests.plain_graphs import node, stored

MAX, AVERAGE = range(2)


def _placement(strides, padding):
    return {"strides": strides, "autoPadding": list(padding), "lowerPad": (0,), "upperPad": (0,)}


def convolution(kernels, x, strides=(1,), padding=(False,), op="Convolution", **attributes):
    defaults = {"sharing": [True], "transpose": False, **_placement(strides, padding)}
    return node(op, stored(kernels), x, **defaults | attributes)


def pooling(x, kind, window, strides=(1,), padding=(False,), **attributes):
    return node("Pooling", x, poolingType=kind, poolingWindowShape=window, **_placement(strides, padding) | attributes)


def unpooling(pooled, x, window, strides=(1,)):
    return node("Unpooling", pooled, x, poolingType=MAX, unpoolingWindowShape=window, **_placement(strides, [False]))


def evaluate(y, **inputs):
    (result,) = Session(convert(y.owner, outputs=[y])).run(inputs).values()
    return result


def counting(*shape):
    return np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)
