"""The ways in which one loop can run, and the branches that choose among them on each call."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import TypeGuard

from cntk2onnx.backend.loops.batching import Batching
from cntk2onnx.backend.loops.cells import recognise_cell
from cntk2onnx.backend.loops.kernels import CellStepper
from cntk2onnx.backend.loops.missing import all_finite, mark_packed, one_if_usable, swallows_nan
from cntk2onnx.backend.loops.steppers import ScanStepper, Stepper
from cntk2onnx.backend.loops.tables import TABLE_BRANCH, TableStepper, tabulate
from cntk2onnx.core.costs import Costs
from cntk2onnx.core.emit import Branch, Emitter
from cntk2onnx.core.loop import Loop
from cntk2onnx.core.node import INT64, Node, as_node
from cntk2onnx.core.primitives.math import cast, equal, greater, less, logical_and, minimum
from cntk2onnx.core.primitives.move import reshape
from cntk2onnx.core.primitives.reduce import reduce_min
from cntk2onnx.core.primitives.sequences import longest
from cntk2onnx.core.target import Target

_MOST_WASTED = 2**26
"""The most cells of identity and zeros that a kernel's weights may hold once they are loaded."""


def _lead(cell: CellStepper, costs: Costs) -> int:
    """What the kernel saves over a Scan on each row."""
    return (costs.lstm_lead * cell.size if cell.kernel.op_type == "LSTM" else 0) - cell.wasted


def fuse_cell(loop: Loop, wanted: Sequence[Node], target: Target) -> CellStepper | None:
    """The loop on a kernel, if the target has a good one for it."""
    equations = recognise_cell(loop, wanted)
    if equations is None:
        return None
    cell, costs = CellStepper(loop, equations, wanted, target.costs), target.costs
    if cell.needs_identity and (target.any_runtime or target.precision != "full"):
        return None  # These take only weights that are stored as they are used.
    if target.precision == "int8" and cell.recurrent_weights >= 2 * costs.int8_product:
        return None  # Integer products then gain more than the steps of a Scan cost.
    if target.cpu_kernels:
        return cell if _lead(cell, costs) >= -costs.scan_step else None
    # Other runtimes ignore peepholes or activations, and the CUDA provider leaves such cells to the CPU.
    plain = cell.kernel.is_usual and not cell.has_peepholes and cell.wasted <= _MOST_WASTED
    in_cudnn = cell.kernel.op_type != "GRU" or cell.kernel.resets_last
    return cell if plain and (target.any_runtime or in_cudnn) else None


def suits_batches(cell: CellStepper, target: Target) -> bool:
    """Whether the kernel also beats a Scan on several sequences at once."""
    if not target.cpu_kernels:
        return True
    # The RNN kernel's activation is not vectorised, which costs a batch more than the steps of a Scan do.
    costs = target.costs
    return cell.kernel.op_type != "RNN" and _lead(cell, costs) * costs.typical_rows >= -costs.scan_step


def _may_run_two_ways(cell: CellStepper, target: Target) -> bool:
    """A kernel and a Scan must round alike, or results would depend on the batch.

    In int8 they do if they read the same stored weights, and the Scan's products are too small for integer kernels.
    """
    if target.precision == "int8":
        return cell.shares_matrices and cell.largest_matrix < target.costs.int8_product
    return target.precision == "full"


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
        loop: Loop, wanted: Sequence[Node], finals: Sequence[int], target: Target, *, fuse: bool, tables: bool
    ) -> Plan:
        costs = target.costs
        cell, scan = fuse_cell(loop, wanted, target) if fuse else None, ScanStepper(loop, wanted, costs)
        table = tabulate(scan, costs) if tables else None
        if table and target.precision == "int8" and table.saved >= costs.int8_product:
            table = None  # Its product would be in integers for frames, but perhaps not for the slices of a table.
        exact = cell is not None and _may_run_two_ways(cell, target)
        if cell is None or not (exact or suits_batches(cell, target)):
            return Plan(loop, finals, costs, scan, scan, table, 1)
        if not suits_batches(cell, target):
            cell.beside_scan = True
            return Plan(loop, finals, costs, cell, scan, table, 1)
        if exact and table and table.saved > (lead := _lead(cell, costs)):
            cell.beside_scan = True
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
        # A Scan without tables reads the products that tables spare. If two branches of the outer If needed them,
        # they would be computed before it, for the tables too. So the tables are chosen first.
        return _tables_or(plans, partial(_single_or, plans, several), op)
    return _single_or(plans, partial(_tables_or, plans, several), op)


def _swallowing(stepper: Stepper) -> TypeGuard[CellStepper]:
    return isinstance(stepper, CellStepper) and swallows_nan(stepper)


def _and_clean(condition: Node, steppers: Iterable[Stepper]) -> Node:
    """Whether, in addition, no kernel would meet a NaN. The quick ways need that, because they add no marks."""
    if condition.array is not None and not condition.array:
        return condition
    return logical_and(condition, all_finite([stepper for stepper in steppers if _swallowing(stepper)]))


def _ragged(batchings: Sequence[Batching], op: Emitter) -> Sequence[Node]:
    """The way that takes any data."""
    results = [batching.ragged(op) for batching in batchings]
    plain = [x for part in results for x in part]
    for x in plain:
        op.name(x)

    def marked(_: Emitter) -> Iterator[Node]:
        for batching, part in zip(batchings, results, strict=True):
            stepper, count = batching.stepper, len(batching.finals)
            yield from mark_packed(stepper, part[:count], part[count:], op.target) if _swallowing(stepper) else part

    clean = all_finite([each.stepper for each in batchings if _swallowing(each.stepper)])
    return op.choose(clean, lambda _: plain, lambda branch: list(marked(branch)))


def _each(way: Callable[[Batching, Emitter], list[Node]], batchings: Sequence[Batching]) -> Branch:
    return lambda op: [result for batching in batchings for result in way(batching, op)]


def _single_or(plans: Sequence[Plan], otherwise: Branch, op: Emitter) -> Sequence[Node]:
    loop = plans[0].loop
    batch = as_node(loop.lengths.shape[0])
    # A single sequence has no use for its length. Counting the checked lengths keeps that check in the graph.
    count = batch if batch.array is not None else op.wrap(op.Size(loop.lengths), INT64, ())
    cells = [plan.single for plan in plans if _swallowing(plan.single)]
    if batch.array is None and (one := one_if_usable(cells)):
        single = equal(cast(count, one.dtype), one)
    else:
        single = _and_clean(logical_and(equal(count, 1), greater(as_node(loop.frames), 0)), cells)
    return op.choose(single, _each(Batching.one_sequence, [plan.batching(plan.single) for plan in plans]), otherwise)


def _tables_or(plans: Sequence[Plan], otherwise: Branch, op: Emitter) -> Sequence[Node]:
    loop, conditions = plans[0].loop, [plan.table.applies for plan in plans if plan.table]
    if not conditions:
        return otherwise(op)
    busy = greater(as_node(loop.frames), longest(loop.lengths) * max(plan.table_rows for plan in plans))
    looking_up = partial(_ragged, [plan.batching(plan.table or plan.several) for plan in plans])
    return op.choose(reduce(logical_and, conditions, busy), looking_up, otherwise, name=TABLE_BRANCH)


def _padded_or_ragged(batchings: Sequence[Batching], op: Emitter) -> Sequence[Node]:
    lengths, frames = batchings[0].loop.lengths, as_node(batchings[0].loop.frames)
    batch = lengths.shape[0]
    spare_frames = min(each.spare_frames for each in batchings)
    if not spare_frames:
        return _ragged(batchings, op)
    # On an empty sequence, the kernels give zeros instead of the initial state.
    none_empty = greater(reshape(reduce_min(lengths), ()), 0)
    cheap = less(longest(lengths) * batch - frames, spare_frames * minimum(batch, op.target.costs.sorting_segments))
    usable = _and_clean(logical_and(cheap, none_empty), (each.stepper for each in batchings))
    return op.choose(usable, _each(Batching.padded, batchings), partial(_ragged, batchings))
