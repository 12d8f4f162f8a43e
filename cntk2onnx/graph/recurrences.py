"""The one solver for the shapes of a recurrence.

Files store no shapes for outputs, and a cycle has no first node to start from. So the body is tried on the shapes
assumed for its delays, which gives better ones, until they stay the same. The legacy reader, type inference and the
translation differ only in how they try a body.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

Delay = TypeVar("Delay")
Shape = TypeVar("Shape")

DELAYS = ("PastValue", "FutureValue")
"""The ops that may close a cycle."""

_SPARE_ROUNDS = 8
_MAX_ROUNDS = 128
"""Real loops settle within three rounds. A state that grows with every step never does."""


def solve_shapes(
    delays: Collection[Delay],
    start: Mapping[Delay, Shape],
    try_body: Callable[[Mapping[Delay, Shape]], Mapping[Delay, Shape]],
    fill_in: Callable[[Mapping[Delay, Shape]], Mapping[Delay, Shape]] = dict,
    same: Callable[[Shape, Shape], bool] = operator.eq,
) -> tuple[dict[Delay, Shape], list[Delay]]:
    """The shape of each delay, and the delays whose shapes were still changing when the rounds ran out.

    Args:
        start: What is assumed at first. It may lack some delays, or all.
        try_body: From assumed shapes to those that the body then gives. It leaves out what it cannot tell.
        fill_in: Adds shapes for the delays about which the body tells nothing, such as those of their initial states.
    """
    shapes, changing = dict(start), list(delays)

    def changes(found: Mapping[Delay, Shape]) -> list[Delay]:
        return [x for x in found if x not in shapes or not same(found[x], shapes[x])]

    for _ in range(min(_SPARE_ROUNDS + 2 * len(delays), _MAX_ROUNDS)):
        found = try_body(shapes)
        if not changes(found):
            found = fill_in(shapes)
        if not (changing := changes(found)):
            break
        shapes.update(found)
    return shapes | dict(fill_in(shapes)), changing
