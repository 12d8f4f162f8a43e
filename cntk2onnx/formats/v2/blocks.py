"""Refuses blocks that would not unfold into a finite graph of reasonable size."""

from __future__ import annotations

from cntk2onnx.errors import FormatError
from cntk2onnx.graph.edit import same_level
from cntk2onnx.graph.model import GraphFunction

MAX_BLOCK_DEPTH = 1000
# Blocks may share functions, so a few stored ones could unfold into exponentially many.
_MAX_GROWTH = 10
_ALWAYS_ALLOWED_FUNCTIONS = 100_000


def check_nesting(root: GraphFunction, stored_count: int) -> None:
    limit = max(_MAX_GROWTH * stored_count, _ALWAYS_ALLOWED_FUNCTIONS)
    unfolded_count = 0
    enclosing: list[GraphFunction] = []
    pending: list[tuple[GraphFunction, GraphFunction | None, int]] = [(root, None, 0)]
    while pending:
        inner_root, owner, depth = pending.pop()
        if owner is not None:
            del enclosing[depth - 1 :]
            if owner in enclosing:
                raise FormatError(f"function {owner.uid!r}: the block contains itself")
            if depth > MAX_BLOCK_DEPTH:
                raise FormatError(f"function {owner.uid!r}: blocks are nested more than {MAX_BLOCK_DEPTH} deep")
            enclosing.append(owner)
        functions = same_level(inner_root)
        unfolded_count += len(functions)
        if unfolded_count > limit:
            raise FormatError(f"the blocks unfold {stored_count:,} stored functions into more than {limit:,}")
        pending += [(function.block.root, function, depth + 1) for function in functions if function.block]
