"""Axes, as variables and op attributes name them."""

from __future__ import annotations

import enum
from dataclasses import dataclass

INFERRED = -1
"""The size of an axis that the first op to use the variable decides."""


class AxisKind(enum.Enum):
    STATIC = "static"
    BATCH = "batch"
    SEQUENCE = "sequence"
    OPERAND_SEQUENCE = "operand sequence"
    """Whichever sequence axis the operand has."""
    ALL_STATIC = "all static"
    ALL = "all"
    NEW_LEADING = "new leading"
    """One place before the first static axis: CNTK's EndStaticAxis."""
    UNKNOWN = "unknown"


@dataclass(frozen=True, slots=True)
class GraphAxis:
    kind: AxisKind
    index: int = 0
    """For a static axis, its position as Python counts: CNTK stores axis a as -a - 1."""
    name: str = ""
    """For a sequence axis. Inputs with equal names have equal lengths."""

    @staticmethod
    def static(index: int) -> GraphAxis:
        return GraphAxis(AxisKind.STATIC, index)

    @staticmethod
    def sequence(name: str) -> GraphAxis:
        return GraphAxis(AxisKind.SEQUENCE, name=name)


BATCH_AXIS = GraphAxis(AxisKind.BATCH, name="defaultBatchAxis")
DEFAULT_SEQUENCE_AXIS = GraphAxis.sequence("defaultDynamicAxis")
