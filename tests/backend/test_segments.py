"""The plan of a ragged batch gives every frame a cell of its own, in few segments and with little padding."""

import functools
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cntk2onnx import core
from cntk2onnx.backend.loops.segments import Segments
from cntk2onnx.core.node import Primitive
from tests.core_runs import compile_graph, runner


@dataclass(frozen=True)
class Part(Primitive):
    spare: int
    name: str

    def infer(self, lengths):
        return core.INT64, (core.symbol(self.name),)

    def emit(self, op, y, lengths):
        segments = Segments.of(op, lengths, self.spare)
        if self.name == "cells":
            return segments.cell_of_frame(core.frame_count(lengths), reverse=False)
        return getattr(segments, self.name)


@functools.cache
def planner(spare):
    lengths = core.leaf("lengths", np.int64, [core.symbol("batch")])
    return runner(
        compile_graph([lengths], [Part(spare, name)(lengths) for name in ("order", "rows", "steps", "cells")])
    )


@pytest.mark.parametrize("spare", [0, 3, 1000])
@given(st.lists(st.integers(0, 8) | st.integers(0, 200), max_size=60))
def test_each_frame_has_the_cell_of_its_sequence_and_time(spare, lengths):
    order, rows, steps, cells = planner(spare)(np.int64(lengths))
    grid = [(order[row], time) for time, count in enumerate(np.repeat(rows, steps)) for row in range(count)]
    assert [grid[cell] for cell in cells] == [(i, time) for i, n in enumerate(lengths) for time in range(n)]
    assert len(grid) - sum(lengths) <= len(rows) * 4 * min(spare, 32) ** 2


def test_close_lengths_share_a_block_and_an_outlier_does_not():
    lengths = np.int64([*range(10, 42), 5000])
    assert len(planner(0)(lengths)[1]) == 33
    _, rows, steps, _ = planner(8)(lengths)
    assert len(rows) <= 10 and rows[-1] == 1 and rows @ steps < lengths.sum() + 8 * len(rows)
