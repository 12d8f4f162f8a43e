"""Runs each loop over its whole batch as one segment, with no branch and no choice at run time.

That is the plainest graph, and the fastest on a GPU. On a CPU it is used where the sequences are equally long.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cntk2onnx.backend.loops.grids import EvenGrid, Grid, PaddedGrid
from cntk2onnx.backend.loops.jobs import Job, find_jobs
from cntk2onnx.backend.loops.kernels import CellStepper, run_cells
from cntk2onnx.backend.loops.missing import carried_on, frame_marks, state_marks, swallows_nan
from cntk2onnx.backend.loops.plans import fuse_cell, suits_batches
from cntk2onnx.backend.loops.steppers import ScanStepper, Segment
from cntk2onnx.backend.loops.uniform import Simplifier, may_be_zero
from cntk2onnx.core.node import Node
from cntk2onnx.core.opsets import InexpressibleError
from cntk2onnx.core.origin import originating
from cntk2onnx.core.primitives.math import total
from cntk2onnx.core.primitives.move import is_full_of, move_axis, narrow, reshape, squeeze
from cntk2onnx.core.primitives.reduce import reduce_sum
from cntk2onnx.core.target import Target
from cntk2onnx.errors import UnsupportedError

MAX_UNROLLED = 100_000
"""The most ops that writing out all the steps of a model's loops may make."""


def run_whole_batches(roots: Sequence[Node], target: Target, *, fuse: bool, fixed: bool) -> list[Node]:
    """Replaces every loop but those over a ragged batch on a CPU, which `schedule_loops` takes.

    Args:
        fixed: Whether some sequences are known to be equally long, or the batch size is known. No batch is then empty.
    """
    if target.cpu_kernels and not fixed:
        return list(roots)
    simplifier, builder = Simplifier(target, fixed), _Builder(target, fuse)
    for jobs in find_jobs(roots):
        loop = jobs[0].loop
        grid: Grid = PaddedGrid(loop.lengths, loop.frames)
        if (length := simplifier.common_length(loop.lengths)) is not None:
            grid = EvenGrid(loop.lengths.shape[0], length, loop.frames, may_be_zero(length))
        elif target.cpu_kernels:
            continue
        for reader, result in builder.run(jobs, grid).items():
            simplifier.replace(reader, result)
    return simplifier.simplified(roots)


@dataclass
class _Builder:
    target: Target
    fuse: bool
    unrolled: int = 0

    def run(self, jobs: Sequence[Job], grid: Grid) -> dict[Node, Node]:
        """What each reader of the loops becomes."""
        results: dict[Node, Node] = {}
        layers: list[list[tuple[Job, CellStepper]]] = []
        for job in jobs:
            cell = self._cell(job, grid)
            if cell is None:
                with originating(_label(job)):
                    results |= zip(job.readers, self._steps(job, grid), strict=True)
            elif layer := next((x for x in layers if len(x) == 1 and x[0][1].pairs_with(cell)), None):
                layer.insert(job.loop.reverse, (job, cell))  # The forward direction comes first.
            else:
                layers.append([(job, cell)])
        for layer in layers:
            with originating(_label(layer[0][0])):
                results |= self._kernel(layer, grid)
        return results

    def _unrolls(self, grid: Grid) -> bool:
        all_fixed = isinstance(grid.steps, int) and isinstance(grid.rows, int)  # OpenVINO can get such a Scan wrong.
        return "Scan" not in self.target.control_flow or (all_fixed and self.target.any_runtime)

    def _cell(self, job: Job, grid: Grid) -> CellStepper | None:
        cell = fuse_cell(job.loop, job.wanted, self.target) if self.fuse else None
        if cell is None or not (grid.rows == 1 or suits_batches(cell, self.target)):
            return None
        if self.target.any_runtime and isinstance(grid, PaddedGrid):
            return None  # It would need `sequence_lens`, which some runtimes get wrong.
        if self._unrolls(grid) and isinstance(grid.steps, int):
            # The runtimes that have no Scan also lack GRU or RNN, so those are a last resort.
            ops = grid.steps * len(ScanStepper(job.loop, job.wanted, self.target.costs).body)
            if grid.steps == 1 or (cell.kernel.op_type != "LSTM" and self.unrolled + ops <= MAX_UNROLLED):
                return None
        return cell

    def _steps(self, job: Job, grid: Grid) -> list[Node]:
        """The final states and the values of a loop that has no kernel."""
        loop, count = job.loop, len(job.wanted)
        # Rows that end early leave their final states among the values of their last real step.
        ends = [loop.updates[i] for i in job.finals] if isinstance(grid, PaddedGrid) else []
        stepper = ScanStepper(loop, [*job.wanted, *ends], self.target.costs)
        scans_backwards = loop.reverse and isinstance(grid, EvenGrid) and not self.target.any_runtime
        grid = replace(grid, backwards=loop.reverse and not scans_backwards)
        per_row, initials = ([grid.per_row(x) for x in xs] for xs in (stepper.per_sequence, loop.initials))
        scanned = [grid.by_step(x) for x in stepper.scanned]
        segment = Segment(grid.steps, grid.rows, scanned, per_row, initials, scans_backwards)
        if isinstance(grid, PaddedGrid) and stepper.frame_cost is None:
            # A state that ran on could make the body fail, as an index might. Repeating a real step cannot.
            segment = replace(segment, moving=grid.moving)

        if self._unrolls(grid):
            self._count_unrolled(job, segment, len(stepper.body))
            states, values = stepper.unroll(segment)
        else:
            states, values = stepper.run(segment)
        if isinstance(grid, PaddedGrid):
            finals = [grid.last_step(x) for x in values[count:]]
        else:
            finals = [states[i] for i in job.finals]
        finals = [grid.final(x, loop.initials[i]) for x, i in zip(finals, job.finals, strict=True)]
        return [*finals, *map(grid.packed, values[:count])]

    def _count_unrolled(self, job: Job, segment: Segment, ops: int) -> None:
        if not isinstance(segment.steps, int):
            need = "ONNX's Scan, since only a run can tell its number of steps; leave out --sequence-length"
            raise InexpressibleError(need, _label(job))
        self.unrolled += segment.steps * max(ops, 1)
        if self.unrolled > MAX_UNROLLED:
            raise UnsupportedError(
                f"writing out {segment.steps:,} steps of the recurrence {_label(job)!r} would take the file past"
                f" {MAX_UNROLLED:,} ops; give a shorter --sequence-length with --streaming, or leave it out"
            )

    def _kernel(self, layer: Sequence[tuple[Job, CellStepper]], grid: Grid) -> dict[Node, Node]:
        """One node for a cell, or for the two directions of a layer."""
        cells, target = [cell for _, cell in layer], self.target
        first = cells[0]
        direction = "bidirectional" if len(cells) == 2 else "reverse" if first.loop.reverse else "forward"
        if direction == "reverse" and target.any_runtime:
            grid, direction = replace(grid, backwards=True), "forward"  # tract runs a lone reverse cell forward.
        if isinstance(grid, EvenGrid) and target.cpu_kernels:
            grid = replace(grid, needs_a_step=first.kernel.op_type == "GRU")  # It ends the process on no steps.
        x, states = grid.by_step(first.scanned[0]), [[grid.per_row(x) for x in cell.loop.initials] for cell in cells]
        lengths = grid.row_steps if isinstance(grid, PaddedGrid) else None
        hidden, finals = run_cells(cells, direction, x, states, lengths)
        terms = [hidden]
        if swallows_nan(first):
            # The directions read the same frames, so one's marks serve for both.
            marks, at_start = frame_marks(first, x, target), state_marks(states, target)
            terms += [carried_on(marks, direction, target), *at_start]
            finals = [total([state, reduce_sum(marks, 0), *at_start]) for state in finals]

        # The directions come to lie side by side, as the layer that follows most often wants them.
        by_step = total([squeeze(term, -3) for term in terms]) if len(cells) == 1 else move_axis(total(terms), 1, 2)
        size, packed = first.size, grid.packed(by_step)
        values = reshape(packed, (packed.shape[0], len(cells) * size))
        finals = [reshape(move_axis(state, 0, 1), (grid.rows, len(cells) * size)) for state in finals]
        results = {}
        for side, (job, cell) in enumerate(layer):
            for i, reader in zip(job.finals, job.readers, strict=False):
                state, initial = narrow(finals[cell.order.index(i)], 1, side * size, size), job.loop.initials[i]
                state = reshape(state, (grid.rows, *initial.shape[1:]))
                # After no steps, a kernel's states are zeros.
                is_right = isinstance(grid, EvenGrid) and not grid.needs_a_step and is_full_of(initial, 0)
                results[reader] = state if is_right else grid.final(state, initial)
            for reader in job.readers[len(job.finals) :]:
                results[reader] = reshape(narrow(values, 1, side * size, size), reader.shape)
        return results


def _label(job: Job) -> str:
    return job.loop.updates[0].origin or ""
