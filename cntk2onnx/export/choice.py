"""Turns the names in the options into variables, and chooses the outputs where none are named."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from cntk2onnx.errors import GraphError
from cntk2onnx.export.options import Options, Selector
from cntk2onnx.export.roles import Roles, find_roles
from cntk2onnx.graph.index import GraphIndex
from cntk2onnx.graph.model import GraphFunction, GraphVariable
from cntk2onnx.lowering.selection import ALL_PARAMETERS, Selection
from cntk2onnx.lowering.settle import settle
from cntk2onnx_runtime.signature import Encoding


def choose(
    root: GraphFunction, options: Options, carried: Collection[GraphVariable] = ()
) -> tuple[Selection, Roles | None]:
    index = GraphIndex(root)

    def select(selectors: Sequence[Selector]) -> list[GraphVariable]:
        return [x if isinstance(x, GraphVariable) else index.select(x) for x in selectors]

    roles = find_roles(root, index) if options.outputs is None else None
    outputs = roles.predictions if roles else select(options.outputs or ())
    if options.gradients and roles and root.outputs[0] in roles.criteria:
        roles, outputs = None, list(root.outputs)  # A loss that comes first is what to differentiate.

    encodings: dict[GraphVariable, Encoding] = {index.resolve(x): "dense" for x in select(options.dense)}
    encodings |= {index.resolve(x): "sparse" for x in select(options.sparse)}
    for x in select(options.ids):
        if encodings.setdefault(index.resolve(x), "ids") != "ids":
            raise GraphError(f"the input {x.name or x.uid!r} cannot be both dense and token ids")

    training = options.training or bool(options.gradients)
    selection = Selection(
        index,
        outputs,
        cuts={index.resolve(x): x for x in select(options.inputs)},
        shapes={index.resolve(index.select(key)): tuple(shape) for key, shape in options.shapes.items()},
        encodings=encodings,
        differentiated=ALL_PARAMETERS if options.gradients == ALL_PARAMETERS else select(options.gradients or ()),
        carried=carried,
        training=training,
        learning_phase=None if options.saved_phase else int(training),
        streaming=options.streaming,
        continuing=options.continuing,
    )
    return settle(selection), roles
