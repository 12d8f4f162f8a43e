"""The ways in which one loop can run, and the branches that choose among them on each call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce

from cntk2onnx.backend.loops.batching import Batching
from cntk2onnx.backend.loops.cells import CellStepper, fuse_cell
from cntk2onnx.backend.loops.steppers import ScanStepper, Stepper
from cntk2onnx.backend.loops.tables import TABLE_BRANCH, TableStepper, tabulate
from cntk2onnx.core.costs import Costs
from cntk2onnx.core.emit import Branch, Emitter
from cntk2onnx.core.loop import Loop
from cntk2onnx.core.node import INT64, Node, as_node
from cntk2onnx.core.primitives.math import equal, greater, less, logical_and, minimum
from cntk2onnx.core.primitives.move import reshape
from cntk2onnx.core.primitives.reduce import reduce_min
from cntk2onnx.core.primitives.sequences import longest


def _lead(cell: CellStepper, costs: Costs) -> int:
    """What the kernel saves over a Scan on each row."""
    return (costs.lstm_lead * cell.size if cell.op_type == "LSTM" else 0) - cell.wasted


@dataclass(frozen=True)
class Plan:
    loop: Loop
    finals: Sequence[int]
    costs: Costs
    single: Stepper
    several: Stepper
    table: TableStepper | None
    table_rows: int
    """The rows that an average step must exceed for the table to pay."""

    @staticmethod
    def of(
        loop: Loop, wanted: Sequence[Node], finals: Sequence[int], costs: Costs, *, fuse: bool, tables: bool
    ) -> Plan:
        cell, scan = fuse_cell(loop, wanted, costs) if fuse else None, ScanStepper(loop, wanted, costs)
        table = tabulate(scan, costs) if tables else None
        if cell is None or (lead := _lead(cell, costs)) < -costs.scan_step:
            return Plan(loop, finals, costs, scan, scan, table, 1)
        # The RNN kernel's activation is not vectorised, which costs a batch more than the steps of a Scan do.
        if cell.op_type == "RNN" or lead * costs.typical_rows < -costs.scan_step:
            return Plan(loop, finals, costs, cell, scan, table, 1)
        if table and table.saved > lead:
            return Plan(loop, finals, costs, cell, cell, table, costs.scan_step // (table.saved - lead) + 1)
        return Plan(loop, finals, costs, cell, cell, None, 1)

    def batching(self, stepper: Stepper) -> Batching:
        return Batching(self.loop, stepper, self.finals, self.costs)


def run_loops(op: Emitter, plans: Sequence[Plan]) -> Sequence[Node]:
    """The loops are independent, and over the same sequences. For each, the final states and then the values."""
    for stepper in (stepper for plan in plans for stepper in (plan.single, plan.several, plan.table) if stepper):
        for node in (*stepper.scanned, *stepper.per_sequence, *stepper.shared):
            op.name(node)
    several = partial(_padded_or_ragged, [plan.batching(plan.several) for plan in plans])
    if any(plan.table and not isinstance(plan.single, CellStepper) for plan in plans):
        # Any other Scan reads what a table stands for, which must not be computed before the choice.
        return _tables_or(plans, partial(_single_or, plans, several), op)
    return _single_or(plans, partial(_tables_or, plans, several), op)


def _each(way: Callable[[Batching, Emitter], list[Node]], batchings: Sequence[Batching]) -> Branch:
    return lambda op: [result for batching in batchings for result in way(batching, op)]


def _single_or(plans: Sequence[Plan], otherwise: Branch, op: Emitter) -> Sequence[Node]:
    loop = plans[0].loop
    batch = as_node(loop.lengths.shape[0])
    # Counting the lengths, which one sequence has no other use for, keeps their check in every branch.
    count = batch if batch.array is not None else op.wrap(op.Size(loop.lengths), INT64, ())
    single = logical_and(equal(count, 1), greater(as_node(loop.frames), 0))
    return op.choose(single, _each(Batching.one_sequence, [plan.batching(plan.single) for plan in plans]), otherwise)


def _tables_or(plans: Sequence[Plan], otherwise: Branch, op: Emitter) -> Sequence[Node]:
    loop, conditions = plans[0].loop, [plan.table.applies for plan in plans if plan.table]
    if not conditions:
        return otherwise(op)
    busy = greater(as_node(loop.frames), longest(loop.lengths) * max(plan.table_rows for plan in plans))
    looking_up = _each(Batching.ragged, [plan.batching(plan.table or plan.several) for plan in plans])
    return op.choose(reduce(logical_and, conditions, busy), looking_up, otherwise, name=TABLE_BRANCH)


def _padded_or_ragged(batchings: Sequence[Batching], op: Emitter) -> Sequence[Node]:
    lengths, frames = batchings[0].loop.lengths, as_node(batchings[0].loop.frames)
    batch = lengths.shape[0]
    spare_frames = min(each.spare_frames for each in batchings)
    if not spare_frames:
        return _each(Batching.ragged, batchings)(op)
    # On an empty sequence, the kernels give zeros instead of the initial state.
    none_empty = greater(reshape(reduce_min(lengths), ()), 0)
    cheap = less(longest(lengths) * batch - frames, spare_frames * minimum(batch, op.target.costs.sorting_segments))
    padded, ragged = (_each(way, batchings) for way in (Batching.padded, Batching.ragged))
    return op.choose(logical_and(cheap, none_empty), padded, ragged)
