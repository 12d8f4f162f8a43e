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
    return _finished(root, edit.Cloner(CloneMethod.share, operands).clone(root))


def cloned(root: GraphFunction, method: CloneMethod, substitutions: Substitutions) -> GraphFunction:
    """A substitute may be built on parts of the graph that are being copied. It then ends up on their copies."""
    below_substitutes = GraphIndex(edit.combine(list(substitutions.values()))).variables if substitutions else {}
    common = [x for x in _copied(root.outputs, substitutions) if x in below_substitutes]
    inputs = {x: x for x in common if x.kind in (Kind.INPUT, Kind.PLACEHOLDER)}
    cloner = edit.Cloner(method, {**inputs, **substitutions})
    copy = cloner.clone(root)
    for unused in substitutions.keys() - cloner.substituted:
        warnings.warn(f"{edit.label(unused)} is not part of the clone, so it was not replaced", stacklevel=3)
    copies = {x: y for x in common if (y := cloner.copy_of(x)) is not x}
    if copies:
        users = [
            f for f in GraphIndex(copy).enclosing if not any(x.owner is f and x in below_substitutes for x in f.outputs)
        ]
        own_inputs = {x: x for x in _copied(substitutions.values(), copies) if x.kind in (Kind.INPUT, Kind.PLACEHOLDER)}
        mover = edit.Cloner(method, own_inputs | copies)
        substitutes = edit.combine(list(substitutions.values()))
        moved = dict(zip(substitutes.outputs, mover.clone(substitutes).outputs, strict=True))
        edit.set_inputs({f: [moved.get(x, x) for x in f.inputs] for f in users})
    return _finished(root, copy) if substitutions else copy


def _copied(outputs: Iterable[GraphVariable], substitutions: Substitutions) -> list[GraphVariable]:
    """What a clone reaches before it meets a substitution, without the placeholders that blocks have bound."""
    found = list(dict.fromkeys(x for x in outputs if x not in substitutions))
    seen = {*found, *substitutions}
    for x in found:
        if x.owner is not None:
            block = x.owner.block
            seen.update(block.placeholders if block else ())
            for source in [*x.owner.inputs, *(block.root.outputs if block else ())]:
                if source not in seen:
                    seen.add(source)
                    found.append(source)
    return found


def _finished(original: GraphFunction, copy: GraphFunction) -> GraphFunction:
    """With its types inferred. If the last op itself was substituted, the substitute becomes the last op."""
    infer_types(copy.outputs)
    owner = copy.outputs[0].owner
    return owner if original.op != "Combine" and owner is not None and owner.outputs == copy.outputs else copy
