"""The user functions of cntk.contrib.netopt."""

import numpy as np
from cntk.contrib.netopt import custom_convolution_ops

import cntk as C
from recipes.kit import case, uniform


@case({"one": {"bits": 1}, "mixed": {"bits": np.array([[1, 3, 2], [2, 1, 3]])}})
def multibit(kit, bits):
    return C.tanh(custom_convolution_ops.CustomMultibit(kit.batch((2, 3), uniform(-3, 3)), bits))
