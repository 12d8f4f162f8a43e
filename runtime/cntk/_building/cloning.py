"""Copies a graph with substitutions."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping

from cntk2onnx.graph import edit
from cntk2onnx.graph.edit import CloneMethod
from cntk2onnx.graph.index import GraphIndex
from cntk2onnx.graph.model import GraphFunction, GraphVariable, Kind
from cntk2onnx.lowering.infer import infer_types

Substitutions = Mapping[GraphVariable, GraphVariable]


def applied(root: GraphFunction, operands: Substitutions) -> GraphFunction:
    """A copy that shares the parameters and reads from `operands`. The graph below those is not visited."""
    return _finished(root, edit.Cloner(CloneMethod.share, operands).clone(root), operands)


def cloned(root: GraphFunction, method: CloneMethod, substitutions: Substitutions) -> GraphFunction:
    """A substitute may be built on parts of the graph that are being copied. It then ends up on their copies.

    Inputs that both need are not copied at all, so that the result does not have each of them twice.
    """
    if not substitutions:
        return edit.Cloner(method, {}).clone(root)
    substitutes = edit.combine(list(substitutions.values()))
    below = GraphIndex(substitutes)
    common = [x for x in _reached(root.outputs, substitutions) if x in below.variables]
    cloner = edit.Cloner(method, {**_kept_inputs(common), **substitutions})
    copy = cloner.clone(root)
    for unused in substitutions.keys() - cloner.substituted:
        warnings.warn(f"{edit.label(unused)} is not part of the clone, so it was not replaced", stacklevel=3)
    if copies := {x: y for x in common if (y := cloner.copy_of(x)) is not x}:
        mover = edit.Cloner(method, _kept_inputs(_reached(substitutes.outputs, copies)) | copies)
        moved = dict(zip(substitutes.outputs, mover.clone(substitutes).outputs, strict=True))
        new_functions = GraphIndex(copy).enclosing.keys() - below.enclosing.keys()
        edit.set_inputs({function: [moved.get(x, x) for x in function.inputs] for function in new_functions})
    return _finished(root, copy, substitutions)


def _kept_inputs(variables: Iterable[GraphVariable]) -> dict[GraphVariable, GraphVariable]:
    return {x: x for x in variables if x.kind in (Kind.INPUT, Kind.PLACEHOLDER)}


def _reached(outputs: Iterable[GraphVariable], substitutions: Substitutions) -> list[GraphVariable]:
    """What a clone copies before it meets a substitution, without the placeholders that blocks have bound."""
    found = list(dict.fromkeys(x for x in outputs if x not in substitutions))
    seen = {*found, *substitutions}
    for x in found:
        if x.owner is None:
            continue
        sources = list(x.owner.inputs)
        if (block := x.owner.block) is not None:
            seen.update(block.placeholders)
            sources += block.root.outputs
        new = [source for source in dict.fromkeys(sources) if source not in seen]
        seen.update(new)
        found += new
    return found


def _finished(original: GraphFunction, copy: GraphFunction, substitutions: Substitutions) -> GraphFunction:
    """With its types inferred. If the outputs themselves were substituted by those of one op, that op is the result."""
    infer_types(copy.outputs)
    owner, all_substituted = copy.outputs[0].owner, all(x in substitutions for x in original.outputs)
    return owner if all_substituted and owner is not None and owner.outputs == copy.outputs else copy
