"""Updates a large parameter one slice at a time, so that the dozen passes of a learner's rule stay in the cache."""

from __future__ import annotations

from collections.abc import Sequence

from cntk2onnx import core
from cntk2onnx.backend.loops.scan import Scan
from cntk2onnx.core import Node
from cntk2onnx.core.costs import Costs
from cntk2onnx.core.emit import Pick
from cntk2onnx.core.node import as_nodes, known_size, rebuild, topological
from cntk2onnx.core.primitives.math import Elementwise


def by_slices(results: Sequence[Node], costs: Costs) -> dict[Node, Node]:
    """The results have one shape. Those that gain by it get a replacement of the shape [slices, cells of a slice]."""
    cells = known_size(results[0].shape)
    counts = range(cells // (2 * costs.cached_cells), 2 * cells // costs.cached_cells)
    count = next((n for n in counts if n and cells % n == 0), 0) if cells >= costs.uncached_cells else 0
    body = _cell_by_cell(results) if count else []
    sliced = [x for x in dict.fromkeys(results) if x in body]
    if len(body) < 2 or not sliced:
        return {}

    outside = dict.fromkeys(x for node in body for x in node.inputs if x not in body)
    scanned = [x for x in outside if x.shape == results[0].shape]
    bound = {x: core.carry(x.dtype, [cells // count]) for x in scanned}
    copies = rebuild(body, {x: bound.get(x) or core.reshape(x, ()) for x in outside})
    given = (core.reshape(x, (count, cells // count)) for x in scanned)
    scan = Scan(0, len(scanned), reverse=False)(*given, *bound.values(), *map(copies.__getitem__, sliced))
    return {x: Pick(i, x.dtype)(scan, *as_nodes((count, cells // count))) for i, x in enumerate(sliced)}


def _cell_by_cell(results: Sequence[Node]) -> list[Node]:
    """The last nodes before the results that work on each cell alone, and that nothing else needs. Inputs first."""
    shape, order = results[0].shape, topological(results)
    needed_whole = set[Node]()
    for node in reversed(order):
        fits = all(x.shape == shape or core.size(x.shape) == 1 for x in node.inputs)
        if node in needed_whole or not (isinstance(node.primitive, Elementwise) and node.shape == shape and fits):
            needed_whole.update((node, *node.inputs))
    return [node for node in order if node not in needed_whole]
