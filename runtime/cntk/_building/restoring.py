"""Copies what training changes from a saved graph into one of the same structure."""

from __future__ import annotations

import itertools

from cntk._building import search
from cntk2onnx.errors import GraphError
from cntk2onnx.formats.v2.schema import RANDOM_OPS
from cntk2onnx.graph.edit import STORED, label
from cntk2onnx.graph.model import INFERRED, GraphFunction, GraphVariable


def restore(root: GraphFunction, saved: GraphFunction) -> None:
    """Values are matched by their order, as in CNTK. If one does not fit, nothing is changed."""
    pairs = []
    for kind in STORED:
        ours, theirs = (
            [x for x in search.leaves(each, python_order=False) if x.kind == kind] for each in (root, saved)
        )
        for variable, source in itertools.zip_longest(ours, theirs):
            if variable is None or source is None or not _fits(variable, source):
                raise GraphError(
                    "the file does not have the parameters and constants of this function: "
                    f"it has {_described(source)} where the function has {_described(variable)}"
                )
            pairs.append((variable, source))
    for variable, source in pairs:
        variable.shape, variable.value = source.shape, source.value
    for op, saved_op in zip(_random_ops(root), _random_ops(saved), strict=False):
        op.attributes |= {
            key: saved_op.attributes[key] for key in ("rngSeed", "rngOffset") if key in saved_op.attributes
        }


def _fits(variable: GraphVariable, source: GraphVariable) -> bool:
    ours, theirs = variable.shape or (), source.shape or ()
    same_shape = len(ours) == len(theirs) and all(n in (m, INFERRED) for n, m in zip(ours, theirs, strict=True))
    return same_shape and variable.dtype == source.dtype


def _described(variable: GraphVariable | None) -> str:
    return "nothing" if variable is None else f"{label(variable)} ({variable.dtype}, shape {variable.shape})"


def _random_ops(root: GraphFunction) -> list[GraphFunction]:
    return [x for x in search.nodes(root, -1) if isinstance(x, GraphFunction) and x.op in RANDOM_OPS]
