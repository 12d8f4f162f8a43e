"""Axes as scripts name them."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import TypeAlias

from cntk2onnx.errors import GraphError
from cntk2onnx.graph import axis as plain
from cntk2onnx.graph.axis import AxisKind

_SPECIAL_NAMES = {AxisKind.UNKNOWN: "UnknownAxes", AxisKind.ALL: "AllAxes", AxisKind.ALL_STATIC: "AllStaticAxes"}
_numbers = itertools.count(1)
_dynamic_names = {plain.BATCH_AXIS.name, plain.DEFAULT_SEQUENCE_AXIS.name}


class Axis:
    """A static axis, given by its position in a sample, or a sequence axis, given by its name."""

    def __init__(self, index_or_name: int | str | plain.GraphAxis) -> None:
        if isinstance(index_or_name, plain.GraphAxis):
            self.node = index_or_name
        elif isinstance(index_or_name, str):
            is_batch = index_or_name == plain.BATCH_AXIS.name
            self.node = plain.BATCH_AXIS if is_batch else plain.GraphAxis.sequence(index_or_name)
        else:
            self.node = plain.GraphAxis.static(operator.index(index_or_name))
        _dynamic_names.add(self.node.name)

    @property
    def name(self) -> str:
        if self.node.kind == AxisKind.STATIC:
            return f"staticAxisIdx={self.node.index}"
        return _SPECIAL_NAMES.get(self.node.kind) or self.node.name or self.node.kind.value

    @property
    def is_static_axis(self) -> bool:
        return self.node.kind in (AxisKind.STATIC, AxisKind.NEW_LEADING)

    @property
    def is_batch_axis(self) -> bool:
        return self.node.kind == AxisKind.BATCH

    @property
    def is_sequence_axis(self) -> bool:
        return self.node.kind == AxisKind.SEQUENCE

    def is_dynamic_axis(self) -> bool:
        """A method, as in CNTK, unlike the properties around it."""
        return self.is_batch_axis or self.is_sequence_axis

    @property
    def is_ordered(self) -> bool:
        return not self.is_batch_axis

    def static_axis_index(self, checked: bool = True) -> int:
        if checked and not self.is_static_axis:
            raise GraphError(f"{self!r} is not a static axis")
        return self.node.index

    @staticmethod
    def default_batch_axis() -> Axis:
        return Axis(plain.BATCH_AXIS)

    @staticmethod
    def default_dynamic_axis() -> Axis:
        """The sequence axis that inputs share unless they are given another."""
        return Axis(plain.DEFAULT_SEQUENCE_AXIS)

    @staticmethod
    def default_input_variable_dynamic_axes() -> tuple[Axis, ...]:
        return Axis.default_batch_axis(), Axis.default_dynamic_axis()

    @staticmethod
    def unknown_dynamic_axes() -> tuple[Axis, ...]:
        return (Axis(plain.GraphAxis(AxisKind.UNKNOWN)),)

    @staticmethod
    def new_unique_dynamic_axis(name: str) -> Axis:
        """A sequence axis unlike any so far. A number is added to the name if it is taken."""
        unique = name
        while unique in _dynamic_names:
            unique = f"{name}{next(_numbers)}"
        return Axis(unique)

    @staticmethod
    def all_static_axes() -> Axis:
        return Axis(plain.GraphAxis(AxisKind.ALL_STATIC))

    @staticmethod
    def all_axes() -> Axis:
        """The static axes and the dynamic ones."""
        return Axis(plain.GraphAxis(AxisKind.ALL))

    @staticmethod
    def new_leading_axis() -> Axis:
        """An axis to be added before the first static one."""
        return Axis(plain.GraphAxis(AxisKind.NEW_LEADING))

    end_static_axis = new_leading_axis

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Axis) and self.node == other.node

    def __hash__(self) -> int:
        return hash(self.node)

    def __repr__(self) -> str:
        return f"Axis({self.name!r})"


AxisLike: TypeAlias = int | Axis | None
AxesLike: TypeAlias = AxisLike | Sequence[AxisLike]


def plain_axis(axis: AxisLike) -> plain.GraphAxis:
    """None stands for all static axes."""
    return (Axis.all_static_axes() if axis is None else axis if isinstance(axis, Axis) else Axis(axis)).node


def plain_axes(axes: AxesLike) -> list[plain.GraphAxis]:
    return [plain_axis(axis) for axis in (axes if isinstance(axes, Sequence) else [axes])]


def plain_dynamic_axes(axes: Axis | Sequence[Axis] | None) -> tuple[plain.GraphAxis, ...] | None:
    """The batch axis comes first, whichever order they are given in."""
    given = plain_axes(Axis.unknown_dynamic_axes() if axes is None else axes)
    kinds = [axis.kind for axis in given]
    if kinds == [AxisKind.UNKNOWN]:
        return None
    if kinds == [AxisKind.SEQUENCE, AxisKind.BATCH]:
        return tuple(reversed(given))
    if kinds != [AxisKind.BATCH, AxisKind.SEQUENCE][: len(kinds)]:
        raise GraphError(f"dynamic axes are none, the batch axis, or the batch axis and a sequence axis, not {axes}")
    return tuple(given)
