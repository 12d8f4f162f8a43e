"""Writes v2 functions for legacy nodes, and follows their shapes.

Legacy nodes leave much to the shapes of their inputs (which axes Times contracts, what a kernel matrix stands for),
so shapes are worked out here. Whether they fit each other is left to the ops.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cntk2onnx.errors import FormatError
from cntk2onnx.formats.legacy.payloads import NodeRecord
from cntk2onnx.formats.legacy.stream import MAX_RANK
from cntk2onnx.graph.axis import GraphAxis
from cntk2onnx.graph.model import GraphFunction, GraphVariable, Kind

Shape = tuple[int, ...]

MAX_ELEMENTS = 2**36
"""The most numbers that one sample of any node may hold."""

_PACKED_NAME = re.compile(r"__v2libuid__.+?__v2libname__(.*)", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Tensor:
    variable: GraphVariable
    shape: Shape
    dynamic: bool
    """Whether it has a batch axis."""
    known: bool = True
    """False for a node that has no translation and for all that follow it. Their `shape` and `dynamic` are made up."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_column(self) -> bool:
        return self.shape[-1:] == (self.size,)


Rule = Callable[..., Tensor]
"""Takes a builder and a tensor for each input of its node."""
RULES: dict[str, Rule] = {}


def rule(*types: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(types, function))
        return function

    return register


def broadcast(*shapes: Shape) -> Shape:
    return tuple(map(max, itertools.zip_longest(*map(reversed, shapes), fillvalue=1)))[::-1]


def padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


class Builder:
    """Builds what stands for one node. The variables on the way get the uids `name/1`, `name/2` and so on."""

    def __init__(self, node: NodeRecord, taken_uids: Container[str]) -> None:
        self.node = node
        self.settings = node.settings
        self.functions: list[GraphFunction] = []
        self.views: list[GraphFunction] = []
        """The reshapes that `view` made of stored matrices, which are later folded into those matrices."""
        uids = (f"{node.name}/{number}" for number in itertools.count(1))
        self._uids = (uid for uid in uids if uid not in taken_uids)
        self._own: set[GraphVariable] = set()

    def require(self, condition: object, problem: str) -> None:
        if not condition:
            raise FormatError(f"damaged legacy model: {self.node.type} node {self.node.name!r} {problem}")

    def finish(self, result: Tensor) -> Tensor:
        """Gives `result` the node's name, uid and tags, so that users can select it as they did the node."""
        if result.variable not in self._own:
            result = self.elementwise("Pass", result)
        variable, packed = result.variable, _PACKED_NAME.match(self.node.name)
        variable.uid = self.node.name
        variable.name = packed[1] if packed else self.node.name
        variable.tags = frozenset(self.node.tags)
        if variable.owner:
            variable.owner.uid, variable.owner.name = variable.uid, variable.name
        return result

    def _tensor(self, variable: GraphVariable, shape: Shape, dynamic: bool) -> Tensor:
        plausible = len(shape) <= 2 * MAX_RANK and min(shape, default=1) > 0 and math.prod(shape) <= MAX_ELEMENTS
        self.require(plausible, f"would have the impossible shape {shape}")
        self._own.add(variable)
        return Tensor(variable, shape, dynamic)

    def leaf(self, kind: Kind, shape: Shape, axes: tuple[GraphAxis, ...] = (), **fields: Any) -> Tensor:
        variable = GraphVariable(
            kind, next(self._uids), shape=shape, dtype=self.node.dtype, dynamic_axes=axes, **fields
        )
        return self._tensor(variable, shape, bool(axes))

    def constant(self, value: ArrayLike) -> Tensor:
        array = np.asarray(value, self.node.dtype)
        return self.leaf(Kind.CONSTANT, array.shape, value=array)

    def apply(
        self, op: str, inputs: Sequence[Tensor], shape: Shape, *, static: bool = False, **attributes: Any
    ) -> Tensor:
        """A v2 op whose samples have `shape`. With `static`, it takes the dynamic axes away."""
        function = GraphFunction(op, next(self._uids), inputs=[x.variable for x in inputs], attributes=attributes)
        function.outputs = [GraphVariable(Kind.OUTPUT, function.uid, owner=function)]
        self.functions.append(function)
        return self._tensor(function.outputs[0], shape, not static and any(x.dynamic for x in inputs))

    def unsupported(self, *inputs: Tensor) -> Tensor:
        """Keeps the node's place under an op that nothing translates, so the rest of the model stays usable."""
        return replace(self.apply(f"legacy {self.node.type}", inputs, ()), known=False)

    def elementwise(self, op: str, *inputs: Tensor) -> Tensor:
        return self.apply(op, inputs, broadcast(*(x.shape for x in inputs)))

    def total(self, x: Tensor) -> Tensor:
        return self.apply("SumAll", [x], (), static=True)

    def reshape(self, x: Tensor, shape: Shape) -> Tensor:
        return x if x.shape == shape else self.apply("Reshape", [x], shape, newShape=shape)

    def flatten(self, x: Tensor) -> Tensor:
        return self.reshape(x, (x.size,))

    def with_axes(self, x: Tensor, *axes: int) -> Tensor:
        """`x` with as many axes of length 1 as it needs to have `axes`, which count from 1 at the innermost."""
        self.require(axes and all(0 < axis <= MAX_RANK for axis in axes), f"names the impossible axes {axes}")
        return self.reshape(x, padded(x.shape, max(axes)))

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor:
        axes = [GraphAxis.static(axis - x.rank) for axis in order]
        return self.apply("TransposeAxes", [x], tuple(x.shape[axis] for axis in order), axisVec=axes)

    def slice(self, x: Tensor, ranges: Sequence[tuple[int, int, int, int]]) -> Tensor:
        """Each range is an axis as in `with_axes`, a beginning, an end (0 for all) and a stride."""
        x = self.with_axes(x, *(axis for axis, *_ in ranges))
        shape = list(x.shape)
        for axis, begin, end, stride in ranges:
            self.require(stride, "has a stride of 0")
            shape[-axis] = len(range(shape[-axis])[begin : end or None : abs(stride)])
        keys = ("axis", "beginIndex", "endIndex", "sliceStrides")
        rows = [(GraphAxis.static(-axis), *rest) for axis, *rest in ranges]
        attributes: dict[str, Any] = dict(zip(keys, rows[0], strict=True))
        if len(rows) > 1:
            attributes = {key + "Vec": list(column) for key, *column in zip(keys, *rows, strict=True)}
        return self.apply("Slice", [x], tuple(shape), **attributes)

    def view(self, x: Tensor, shape: Shape) -> Tensor:
        """Reshapes `x`, which may be a weight that the file stores as a plain matrix.

        If all users of a weight ask for the same shape, the weight itself gets that shape, as it does in CNTK.
        """
        self.require(x.size == math.prod(shape), f"needs {x.variable.uid!r} of shape {x.shape} to hold {shape}")
        result = self.reshape(x, shape)
        if result is not x and x.variable.value is not None:
            self.views.append(self.functions[-1])
        return result

    def column_like(self, x: Tensor, other: Tensor) -> Tensor:
        """For nodes that see a sample as one column: `x` shaped so that its elements pair with those of `other`."""
        crossed = x.size == other.size < math.prod(broadcast(x.shape, other.shape))
        return self.view(x, other.shape) if crossed else x
