"""Emission of loops. The file chooses at run time how to batch them, so that it is fast for any lengths."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import ClassVar

from cntk2onnx.core.batching import Batching
from cntk2onnx.core.cells import fuse_cell
from cntk2onnx.core.emit import Branch, Emitted, Emitter, Pick
from cntk2onnx.core.loop import EveryStep, FinalState, Loop, Recur
from cntk2onnx.core.math import equal, greater, less, logical_and
from cntk2onnx.core.move import reshape
from cntk2onnx.core.node import BOOL, INT64, Node, Primitive, Type, as_node, as_nodes, redirect, topological
from cntk2onnx.core.reduce import reduce_min
from cntk2onnx.core.sequences import longest
from cntk2onnx.core.steps import ScanStepper, Stepper

_BLOCK_OVERHEAD = 2_000_000
"""The multiply-adds that take as long as starting one more block of steps."""


def schedule_loops(roots: Sequence[Node], *, fuse: bool = True) -> list[Node]:
    """Gathers all that is read from each loop, so that it runs once and keeps nothing else.

    Loops that lie equally many loops deep are independent. Over the same sequences, they share their index maps.
    """
    readers: defaultdict[Node, list[Node]] = defaultdict(list)
    depths: dict[Node, int] = {}
    for node in topological(roots):
        depths[node] = max(map(depths.__getitem__, node.inputs), default=0) + isinstance(node.primitive, Recur)
        if isinstance(node.primitive, EveryStep | FinalState):
            readers[node.inputs[0]].append(node)
    groups: defaultdict[tuple[Node, int], list[Node]] = defaultdict(list)
    for loop, nodes in readers.items():
        groups[Loop(loop).lengths, max(depths[node] for node in nodes)].append(loop)

    replaced: dict[Node, Node] = {}
    for group in groups.values():
        parts: list[_Part] = []
        inputs: list[Node] = []
        results: list[Node] = []
        for loop in group:
            finals = {node: node.primitive.index for node in readers[loop] if isinstance(node.primitive, FinalState)}
            every = [node for node in readers[loop] if node not in finals]
            parts.append(_Part(Loop(loop).reverse, len(loop.inputs), len(every), tuple(finals.values())))
            inputs += [*loop.inputs, *(node.inputs[1] for node in every)]
            results += [*finals, *every]
        several = Run(tuple(parts), fuse)(*inputs)
        replaced |= {node: Pick(i, node.dtype)(several, *as_nodes(node.shape)) for i, node in enumerate(results)}
    return redirect(roots, replaced)


@dataclass(frozen=True)
class _Part:
    """One loop's share of the inputs of a `Run`: those of its `Recur`, and then the nodes wanted at every step."""

    reverse: bool
    inputs: int
    wanted: int
    finals: tuple[int, ...]


@dataclass(frozen=True)
class Run(Primitive):
    """For each loop in turn, it emits the final states and then the wanted values."""

    parts: tuple[_Part, ...]
    fuse: bool
    binds_carries: ClassVar[bool] = True

    def infer(self, *inputs: Node) -> Type:
        return BOOL, ()

    def _plans(self, inputs: Iterator[Node]) -> Iterator[tuple[Batching, Batching]]:
        """For each loop, how one sequence runs and how several do."""
        for part in self.parts:
            loop = Loop(Recur(part.reverse)(*islice(inputs, part.inputs)))
            wanted = list(islice(inputs, part.wanted))
            cell = fuse_cell(loop, wanted) if self.fuse else None
            one: Stepper = cell or ScanStepper(loop, wanted)
            # The RNN kernel's activation is not vectorised, which costs a batch more than the steps of a Scan do.
            many = ScanStepper(loop, wanted) if cell and cell.op_type == "RNN" else one
            yield Batching(loop, one, part.finals), Batching(loop, many, part.finals)

    def emit(self, op: Emitter, y: Node, *inputs: Node) -> Emitted:
        singles, batches = zip(*self._plans(iter(inputs)), strict=True)
        for stepper in (plan.stepper for plan in (*singles, *batches)):
            for node in (*stepper.scanned, *stepper.per_sequence, *stepper.shared):
                op.name(node)
        lengths, frames = singles[0].loop.lengths, as_node(singles[0].loop.frames)
        batch = as_node(lengths.shape[0])

        def each(way: Callable[[Batching, Emitter], list[Node]], plans: Sequence[Batching] = batches) -> Branch:
            return lambda branch: [result for plan in plans for result in way(plan, branch)]

        def several(branch: Emitter) -> Sequence[Node]:
            spare_frames = min(_BLOCK_OVERHEAD // cost if (cost := plan.padded_frame_cost) else 0 for plan in batches)
            if not spare_frames:
                return each(Batching.ragged)(branch)
            # On an empty sequence, the kernels give zeros instead of the initial state.
            none_empty = greater(reshape(reduce_min(lengths), ()), 0)
            cheap = logical_and(less((longest(lengths) - spare_frames) * batch, frames), none_empty)
            return branch.choose(cheap, each(Batching.padded), each(Batching.ragged))

        # Counting the lengths, which one sequence has no other use for, keeps their check in every branch.
        count = batch if batch.array is not None else op.wrap(op.Size(lengths), INT64, ())
        single = logical_and(equal(count, 1), greater(frames, 0))
        return tuple(map(op.name, op.choose(single, each(Batching.one_sequence, singles), several)))
