"""The label of each CNTK node, after which its ONNX nodes and weights are named."""

from __future__ import annotations

from collections import Counter

from cntk2onnx.graph.index import GraphIndex
from cntk2onnx.graph.model import GraphFunction

_LONGEST = 160
"""Each ONNX node repeats its label, so a longer one keeps only its end."""


class Origins:
    """A label is the path of blocks and then the node's name or id, as in `encoder/Dense_2/Times41`."""

    def __init__(self, index: GraphIndex) -> None:
        self._index = index
        self._paths: dict[GraphFunction | None, str] = {None: ""}
        self._uses: Counter[str] = Counter()

    def label(self, function: GraphFunction) -> str:
        return (self._path(self._index.enclosing.get(function)) + (function.name or function.uid))[-_LONGEST:]

    def _path(self, block: GraphFunction | None) -> str:
        """Blocks of one name are numbered in the order in which they are first asked for, which is that of the run."""
        unlabelled, outer = [], block
        while outer is not None and outer not in self._paths:
            unlabelled.append(outer)
            outer = self._index.enclosing[outer]
        for each in reversed(unlabelled):
            path = (self._paths[outer] + (each.name or (each.block.op_name if each.block else each.uid)))[-_LONGEST:]
            self._uses[path] += 1
            self._paths[each] = f"{path}/" if self._uses[path] == 1 else f"{path}_{self._uses[path]}/"
            outer = each
        return self._paths[block]
