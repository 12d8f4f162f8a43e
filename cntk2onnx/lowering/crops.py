"""The offsets of an automatic Crop, which follow from the windows between its operands and their common ancestor."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from cntk2onnx import core
from cntk2onnx.core import Dim, Node
from cntk2onnx.errors import GraphError, UnsupportedError
from cntk2onnx.graph.model import GraphVariable
from cntk2onnx.lowering.ops.convolution import kernel_axes
from cntk2onnx.lowering.ops.pooling import is_global, pool_axes
from cntk2onnx.lowering.steps import Step

if TYPE_CHECKING:
    from cntk2onnx.lowering.walk import Walk


@dataclass(frozen=True)
class _Mapping:
    """A coordinate times `scale`, plus `shift`, which may depend on the fed sizes."""

    scale: float
    shift: Node

    @staticmethod
    def of(scale: float, shift: Dim) -> _Mapping:
        return _Mapping(scale, core.cast(core.as_node(shift), core.FLOAT64))

    def after(self, first: _Mapping) -> _Mapping:
        return _Mapping(self.scale * first.scale, self.scale * first.shift + self.shift)

    def inverse(self) -> _Mapping:
        return _Mapping(1 / self.scale, -self.shift / self.scale)


_SAME = _Mapping.of(1, 0)


class Crops:
    def __init__(self, walk: Walk) -> None:
        self._walk = walk
        self._offsets: dict[Step, list[Dim]] = {}

    def attributes(self, step: Step) -> Mapping[str, Any]:
        """Those of a Crop, with the offsets that an automatic one lacks."""
        if "offset" in step.attributes:
            return step.attributes
        if step not in self._offsets:
            self._offsets[step] = [self._offset(step, axis) for axis in (-1, -2)]
        return {**step.attributes, "offset": self._offsets[step]}

    def _offset(self, step: Step, axis: int) -> Dim:
        x, like, *equivalent = step.inputs
        if len(equivalent) not in (0, 2):
            raise GraphError(f"the number of its inputs must be 2 or 4, not {len(step.inputs)}")
        if any(each not in self._walk.values for each in step.inputs):
            raise UnsupportedError("inside a recurrence, a crop must have its offsets")
        if min(self._walk.values[each].rank for each in (x, like)) < 2:
            raise GraphError("both operands must have at least two axes")
        to_x = dict(self._ancestors(x, axis))
        if equivalent and equivalent[0] in to_x:
            to_x.setdefault(equivalent[1], to_x[equivalent[0]])
        for ancestor, to_like in self._ancestors(like, axis):
            if ancestor in to_x:
                between = to_like.after(to_x[ancestor].inverse())
                if abs(between.scale - 1) > 1e-9:
                    raise GraphError("its operands are on different scales")
                return core.as_dim(core.cast(-between.shift, core.INT64))
        raise GraphError("no path of convolutions, pools and elementwise ops joins its operands, so it has no offsets")

    def _ancestors(self, start: GraphVariable, axis: int) -> Iterator[tuple[GraphVariable, _Mapping]]:
        """Each with the mapping from its coordinates to those of `start`."""
        pending, seen = [(start, _SAME)], {start}
        while pending:
            variable, onwards = pending.pop()
            yield variable, onwards
            step = self._walk.steps.producer(variable)
            if step is None or self._walk.values[variable].rank < 2:
                continue
            for source, mapping in self._sources(step, axis):
                if source not in seen:
                    seen.add(source)
                    pending.append((source, onwards.after(mapping)))

    def _sources(self, step: Step, axis: int) -> list[tuple[GraphVariable, _Mapping]]:
        values, call = self._walk.values, self._walk.call(step)
        result = values[step.function.outputs[0]]
        if step.op == "Crop":
            return [(step.inputs[0], _Mapping.of(1, -call["offset"][-1 - axis]))]
        if step.op in ("BatchNormalization", "Dropout"):
            return [(step.inputs[0], _SAME)]
        if step.op == "Convolution":
            source, enlarges = step.inputs[1], call["transpose"]
            sliding = kernel_axes(call, values[step.inputs[0]].shape, result.rank)[axis]
        elif step.op == "Unpooling" or (step.op == "Pooling" and not is_global(call)):
            source, enlarges = step.inputs[0], step.op == "Unpooling"
            sliding = pool_axes(call, result.rank)[axis]
        else:
            varying = [x for x in step.inputs if (values[x].layout is None) == (result.layout is None)]
            return [(x, _SAME) for x in varying] if self._walk.op(step).broadcasts else []
        length = (result if enlarges else values[source]).shape[axis]
        to_centres = _Mapping.of(sliding.stride, (sliding.size - 1) // 2 - sliding.before(length))
        return [(source, to_centres if enlarges else to_centres.inverse())]
