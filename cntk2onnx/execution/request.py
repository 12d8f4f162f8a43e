"""What is asked of a live graph, and the parts of the graph that the answer depends on."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

from cntk2onnx import core
from cntk2onnx.core.target import CUDA
from cntk2onnx.errors import GraphError
from cntk2onnx.execution.processor import channel_block
from cntk2onnx.execution.tables import is_sparse
from cntk2onnx.export.options import Options
from cntk2onnx.export.pipeline import Export, export
from cntk2onnx.formats.v2.schema import RANDOM_OPS
from cntk2onnx.graph.attributes import hashable
from cntk2onnx.graph.edit import STORED, combine, label, make_uids_unique
from cntk2onnx.graph.index import GraphIndex
from cntk2onnx.graph.model import GraphFunction, GraphVariable, Kind
from cntk2onnx.lowering.infer import infer_types, note_edit
from cntk2onnx.lowering.ops.user import USER_FUNCTION
from cntk2onnx.lowering.steps import Steps
from cntk2onnx.lowering.translation import Translation

_LIVE = Options(sequences="packed", keep_sequence_axis=True, saved_phase=True)


@dataclass(frozen=True)
class Request:
    """Its results are the values of the outputs, and then the gradients."""

    outputs: tuple[GraphVariable, ...]
    training: bool = False
    wrt: tuple[GraphVariable, ...] = ()
    root: int | None = None
    """The place of the output to differentiate."""
    summed: bool = False
    """Whether the root's gradient is all ones, rather than fed."""
    split: bool = field(default=False, kw_only=True)
    """Whether the forward pass runs by itself, and keeps what a later backward pass needs."""
    continuing: bool = field(default=False, kw_only=True)
    """Whether sequences can go on from the previous call."""
    fed_sparse: tuple[GraphVariable, ...] = field(default=(), kw_only=True)
    """Inputs that are declared dense, but whose data is better left sparse."""

    @property
    def added_leaves(self) -> list[GraphVariable]:
        """Inputs and stored values that `derive` uses although they are no part of the graph."""
        return []

    def options(self, device: str) -> Options:
        chosen = replace(
            _LIVE, outputs=self.outputs, gradients=self.wrt, training=self.training, sparse=self.fed_sparse
        )
        return replace(chosen, continuing=self.continuing, target=None if device == "cpu" else CUDA.name)

    def derive(self, translation: Translation, device: str) -> None:
        """Adds what is computed from the forward pass."""
        if self.root is not None:
            output = translation.boundary.sinks[self.root]
            ones = core.full(output.value.shape, 1, output.value.dtype)
            seed = ones if self.summed else translation.feed_gradient_of(output)
            translation.boundary.sinks += translation.gradients(output, seed, allow_cut_off=True)

    def export(self, root: GraphFunction, changing: Collection[GraphVariable], device: str) -> Export:
        """The values that are `changing` become inputs. The others are built in."""

        def derive(translation: Translation) -> None:
            self.derive(translation, device)
            _trim_state(translation)

        make_uids_unique(root)
        carried = {*changing, *(x for x in self.wrt if x.kind in STORED)}
        options = self.options(device)
        if device == "cpu" and carried and any(function.op == "Convolution" for function in GraphIndex(root).enclosing):
            options = replace(options, channel_block=channel_block())
        return export(root, options, carried=carried, derive=derive, allow_python=True)


def _trim_state(translation: Translation) -> None:
    """A live graph feeds all state on every run, so it needs no defaults, nor outputs for what stays the same."""
    boundary, assigned = translation.boundary, translation.context.assigned
    idle = set()
    for source in boundary.sources:
        if source.role == "state":
            source.default = None
            if not source.recurrent and source.id not in assigned:
                idle.add(source.id)
    boundary.sinks = [sink for sink in boundary.sinks if sink.role != "state" or sink.id not in idle]


def prepare(root: GraphFunction) -> None:
    """Gives parameters the sizes that are still to be inferred, and nodes distinct ids."""
    if any(x.kind in STORED and x.content is None for x in GraphIndex(root).variables):
        note_edit()
        infer_types(root.outputs)
    make_uids_unique(root)


class Parts:
    """The leaves and ops that a request needs. Graphs of the same structure have theirs in the same order."""

    def __init__(self, request: Request, scope: GraphFunction | None) -> None:
        """The request's variables may lie inside the blocks under `scope`."""
        self.request, self.root = request, combine([*(scope.outputs if scope else ()), *request.outputs, *request.wrt])
        self._index = GraphIndex(self.root)
        if scope and not {*request.outputs} <= {*scope.outputs}:
            known = GraphIndex(scope).variables
            if strangers := [x for x in request.outputs if x not in known]:
                raise GraphError(
                    f"{label(strangers[0])} is not part of this function; combine the two to evaluate both"
                )
        self.steps = Steps(self._index, [*request.outputs, *request.wrt])
        if unbound := [x for x in self.steps.leaves if x.kind == Kind.PLACEHOLDER]:
            raise GraphError(f"{label(unbound[0])} is not bound; call the function on a variable, or replace it")
        leaves = dict.fromkeys([*self.steps.leaves, *request.added_leaves])
        self.inputs = [x for x in leaves if x.kind == Kind.INPUT]
        self.stored = [x for x in leaves if x.kind in STORED]
        self.random = [function for function in self.steps if function.op in RANDOM_OPS]
        self.delays = [function for function in self.steps if function.op == "PastValue"]
        self.differentiable = tuple(x for x in leaves if x.needs_gradient)
        self.sparse_outputs = [
            i for i, x in enumerate(request.outputs) if is_sparse(self.steps, self._index.resolve(x))
        ]
        self.assigned = [step.inputs[0] for step in self.steps.values() if step.op == "Assign"]
        ops = {function.op for function in self.steps}
        self.has_user_functions = USER_FUNCTION in ops
        self.has_effects = bool(ops & {"Assign", USER_FUNCTION, *RANDOM_OPS}) or request.training
        """Whether a second run with the same data might differ from the first, or change anything."""
        if any(x.content is None for x in self.stored):
            prepare(self.root)

    def random_settings(self) -> list[dict[str, Any]]:
        """What a conversion builds in of the random ops. It takes the first seed and the offset as an input."""
        first = self.random[0].attributes.get("rngSeed", 0) if self.random else 0
        return [
            {**f.attributes, "rngSeed": (f.attributes.get("rngSeed", 0) - first) % 2**64, "rngOffset": 0}
            for f in self.random
        ]

    def structure(self) -> Hashable | None:
        """Equal for requests that convert alike, given equal stored values. None if it is not to be shared."""
        request = self.request
        if type(request) is not Request or self.has_user_functions:
            return None
        variables = [*self.steps.leaves, *(x for function in self.steps for x in function.outputs)]
        places = {x: place for place, x in enumerate(variables)}
        random = dict(zip(self.random, self.random_settings(), strict=True))
        leaves = (
            (x.kind, x.name, x.shape, x.dtype, x.dynamic_axes, x.is_sparse, x.needs_gradient) for x in self.steps.leaves
        )
        ops = (
            (
                step.op,
                tuple(map(places.__getitem__, step.inputs)),
                len(function.outputs),
                hashable(random.get(function, step.attributes)),
                (outer := self._index.enclosing.get(function)) and outer.block and outer.block.op_name,
            )
            for function, step in self.steps.items()
        )
        groups = request.outputs, request.wrt, request.fed_sparse
        ends = (tuple(places[self._index.resolve(x)] for x in group) for group in groups)
        return tuple(leaves), tuple(ops), *ends, replace(request, outputs=(), wrt=(), fed_sparse=())
