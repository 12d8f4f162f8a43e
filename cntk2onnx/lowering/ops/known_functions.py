"""The user functions that Keras and cntk.contrib.netopt put into models. They need no plugin."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from cntk2onnx import core
from cntk2onnx.errors import GraphError
from cntk2onnx.lowering.ops.batch_axis import regroup, rows_per_sample, to_batch, unpack_batch
from cntk2onnx.lowering.ops.context import Call
from cntk2onnx.lowering.ops.elementwise import straight_through
from cntk2onnx.lowering.ops.operand import Operand

KERAS = "keras.backend.cntk_backend"
NETOPT = "cntk.contrib.netopt.custom_convolution_ops"
KERAS_RESHAPE = KERAS, "ReshapeBatch"
"""Not in the table below, because files lack its shape. `lowering/keras.py` works that out from its neighbours."""
MAX_BITS = 32


def _numpy_sign(call: Call, x: Operand) -> Operand:
    """Unlike the comparison in SignWithEstimation, NumPy's sign keeps NaN."""
    return x.with_value(core.where(core.equal(x.value, x.value), straight_through(x.value), x.value))


def _multibit(call: Call, x: Operand) -> Operand:
    """A sum of signs, one for each bit of a cell. Each is scaled by the mean error that the bits before it leave."""
    bits = call["state"].get("bit_map")
    if not isinstance(bits, np.ndarray) or bits.shape != x.shape or not bits.size:
        raise GraphError(f"its state must hold a bit_map of the operand's shape, {core.describe(x.shape)}")
    if not np.all((bits >= 0) & (bits <= MAX_BITS)):
        raise GraphError(f"its bit_map must hold numbers from 0 to {MAX_BITS}")
    bits, value = bits.astype(np.int64).reshape(1, -1), x.flatten().value
    error = core.stop_gradient(value)
    result = core.full(value.shape, 0, x.dtype)
    for bit in range(bits.max()):
        used = bits > bit
        sign = 2 * core.cast(core.greater(error, 0), x.dtype) - 1
        if not used.all():
            sign, error = (core.masked(each, core.constant(used)) for each in (sign, error))
        term = sign * (core.reduce_sum(core.absolute(error), 1) / float(used.sum()))
        result, error = result + term if bit else term, error - term
    bound = core.constant(bits.max() if bits.min() == bits.max() else bits, x.dtype)
    passed = core.masked(value, core.less_equal(core.absolute(value), bound))
    return x.with_value(result + (passed - core.stop_gradient(passed))).reshape(x.shape)


def reshape_batch(call: Call, x: Operand) -> Operand:
    """Its one attribute says what `lowering/keras.py` found out about the shape."""
    if "newShape" in call:
        return regroup(call, x, call["newShape"])
    if "unfold" in call:
        return regroup(call, x, (rows_per_sample(call, x), *x.shape))
    if "fold" in call and x.rank > 1 and x.shape[0] != 1:
        return regroup(call, x, x.shape[1:])
    if call.get("flatten") == core.size(x.shape):
        return x.flatten()
    raise GraphError("its neighbours do not tell its shape")


KNOWN_FUNCTIONS: dict[tuple[str, str], Callable[[Call, Operand], Operand]] = {
    (KERAS, "ConvertToBatch"): to_batch,
    (KERAS, "ConvertToStatic"): unpack_batch,
    (KERAS, "LambdaFunc"): lambda call, x: x,  # It only prints.
    (NETOPT, "SignWithEstimation"): lambda call, x: x.map(straight_through),
    (NETOPT, "pySign"): _numpy_sign,
    (NETOPT, "Multibit"): _multibit,
}
"""By module and class. Each has one input and one output."""
