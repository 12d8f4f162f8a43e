"""Reductions over static axes and the batch. Without an axis they reduce a whole sample to a scalar."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from cntk._building.function import Function
from cntk._building.naming import name_functions
from cntk._building.primitives import Tensor, block, primitive
from cntk.axis import AxesLike, AxisLike, plain_axes, plain_axis
from cntk.ops.elementwise import sqrt
from cntk.variables import Variable
from cntk2onnx.errors import GraphError
from cntk2onnx.graph.axis import AxisKind, GraphAxis

__all__ = [
    "argmax", "argmin", "reduce_l1", "reduce_l2", "reduce_log_sum_exp", "reduce_max", "reduce_mean", "reduce_min",
    "reduce_prod", "reduce_sum", "reduce_sum_square",
]  # fmt: skip

_WHOLE = (AxisKind.ALL_STATIC, AxisKind.ALL)


class Reducer(Protocol):
    def __call__(self, x: Tensor, axis: AxesLike = None, keepdims: bool = True, name: str = "") -> Function: ...


def reduce_axis(operation: str, x: Tensor, axis: AxisLike, name: str = "", keepdims: bool = True) -> Function:
    """The bare primitive, over one axis."""
    along = plain_axis(axis)
    return _reduce(operation, x, {"axis": along}, keepdims and along.kind not in _WHOLE, name)


def _reduce(operation: str, x: Tensor, axes: dict[str, object], keepdims: bool, name: str = "") -> Function:
    attributes = {**axes, "reductionOpName": operation, "reductionKeepDimensions": keepdims}
    return primitive("ReduceElements", x, name=name, attributes=attributes)


def _over(operation: str, x: Tensor, axes: list[GraphAxis], keepdims: bool) -> Function:
    if not axes or any(axis.kind == AxisKind.SEQUENCE for axis in axes):
        raise GraphError("a reduction needs static axes or the batch axis; sequence.reduce_sum works along sequences")
    if any(axis.kind in _WHOLE for axis in axes):
        return _reduce(operation, x, {"axisVec": axes}, keepdims=False)

    def inside(result: Tensor) -> Tensor:
        # CNTK cannot reduce static axes and the batch in one op.
        for is_batch in (False, True):
            if group := [axis for axis in axes if (axis.kind == AxisKind.BATCH) == is_batch]:
                result = _reduce(operation, result, {"axisVec": group}, keepdims=True)
        return result

    reduced, static = block("MultiAxisReduce", inside, x), [axis for axis in axes if axis.kind != AxisKind.BATCH]
    # CNTK's own op can drop only leading axes.
    return reduced if keepdims or not static else primitive("Squeeze", reduced, attributes={"axisVec": static})


def _reduction(
    op_name: str, inside: Callable[[Variable, list[GraphAxis], bool], Function], summary: str, **more: str
) -> Reducer:
    def build(x: Tensor, axis: AxesLike = None, keepdims: bool = True, name: str = "") -> Function:
        axes, keep = plain_axes(axis), bool(keepdims)
        attributes = {"axisVec": axes, "reductionKeepDimensions": keep, **more}
        return block(op_name, lambda a: inside(a, axes, keep), x, name=name, attributes=attributes)

    build.__doc__ = f"{summary} over one axis, several, or by default the whole sample."
    return build


def _plain(operation: str, summary: str) -> Reducer:
    return _reduction("ReduceElements", lambda *args: _over(operation, *args), summary, reductionOpName=operation)


def _sum_of_squares(x: Variable, axes: list[GraphAxis], keepdims: bool) -> Function:
    return _over("Sum", x * x, axes, keepdims)


reduce_sum = _plain("Sum", "The sum")
reduce_mean = _plain("Mean", "The mean")
reduce_max = _plain("Max", "The maximum")
reduce_min = _plain("Min", "The minimum")
reduce_prod = _plain("Prod", "The product")
reduce_log_sum_exp = _plain("LogSum", "log(sum(exp(x)))")
reduce_sum_square = _reduction("ReduceSumSquare", _sum_of_squares, "The sum of squares")
reduce_l1 = _reduction("ReduceL1", lambda x, axes, keep: _over("Sum", abs(x), axes, keep), "The sum of magnitudes")
reduce_l2 = _reduction("ReduceL2", lambda *args: sqrt(_sum_of_squares(*args)), "The Euclidean norm")


def argmax(x: Tensor, axis: AxisLike = None, name: str = "") -> Function:
    """The index of the first maximum along an axis, or in the flattened sample."""
    return reduce_axis("Argmax", x, axis, name)


def argmin(x: Tensor, axis: AxisLike = None, name: str = "") -> Function:
    """The index of the first minimum along an axis, or in the flattened sample."""
    return reduce_axis("Argmin", x, axis, name)


name_functions(globals())
