"""One export's way from CNTK variables to core nodes: which leaves are fed, stored or carried, and what comes out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from cntk2onnx import core
from cntk2onnx.collector import paused_collection
from cntk2onnx.core import DType, Node
from cntk2onnx.core.grad import gradients
from cntk2onnx.core.node import Weight, topological
from cntk2onnx.core.primitives.index import Hardmax
from cntk2onnx.errors import Error, GraphError, UnsupportedError
from cntk2onnx.graph.axis import BATCH_AXIS, DEFAULT_SEQUENCE_AXIS, AxisKind, GraphAxis
from cntk2onnx.graph.model import FREE, GraphVariable, Kind
from cntk2onnx.lowering.boundary import Boundary, Sink, Source
from cntk2onnx.lowering.implied_shapes import implied_shape
from cntk2onnx.lowering.keras import is_learning_phase
from cntk2onnx.lowering.ops.context import ORIGINS, Context
from cntk2onnx.lowering.ops.layout import SequenceLayout
from cntk2onnx.lowering.ops.operand import Operand
from cntk2onnx.lowering.padding import padding_shows
from cntk2onnx.lowering.selection import Selection
from cntk2onnx.lowering.streaming import whole_axes
from cntk2onnx.lowering.walk import Walk


class Translation:
    """Translates on construction."""

    @paused_collection()
    def __init__(self, selection: Selection) -> None:
        self.index, self.outputs, self.boundary = selection.index, selection.outputs, Boundary()
        self.context = Context(training=selection.training, streaming=selection.streaming, carrying=selection.carrying)
        if selection.continuing:
            origins = self.boundary.feed("state", ORIGINS, ORIGINS, self.boundary.layout(None), (), core.INT64)
            origins.recurrent, self.context.origins = True, origins.leaves["values"]
        self._cuts, self._shapes, self._encodings = selection.cuts, selection.shapes, selection.encodings
        self._open_axes, self._learning_phase = selection.open_axes, selection.learning_phase

        self.steps = selection.steps()
        walk = self.walk = Walk(self.index, self.steps, self.context)
        if isinstance(selection.differentiated, str):
            self.differentiated = [x for x in self.steps.leaves if x.kind == Kind.PARAMETER and x not in self._cuts]
        else:
            self.differentiated = list(selection.differentiated)
        self._differentiated = {self.index.resolve(x) for x in self.differentiated}
        self._carried = {*walk.assigned(), *selection.carried}
        self._leaves: dict[GraphVariable, tuple[Node, Operand]] = {}
        self._check_selections()
        self.values = walk.run(self.leaf)
        whole = whole_axes(walk) if selection.streaming else set()
        for source in self.boundary.sources:
            source.whole = source.layout in whole
        for variable in self.differentiated:
            if variable in self._carried:
                self.leaf(variable)  # It is state even if the outputs do not use it.
        self.boundary.sinks += [
            Sink.of("value", x.uid, x.name, self.values[self.index.resolve(x)]) for x in self.outputs
        ]

    @property
    def mixes_batch(self) -> bool:
        """Whether one sample's results can depend on the others in its batch."""
        outputs = [self.index.resolve(x) for x in self.outputs]
        layouts = (self.values[x].layout for x in outputs)
        has_other_rows = any(layout and layout.batch is not self.boundary.batch for layout in layouts)
        if self.context.mixes_batch or self.differentiated or has_other_rows:
            return True
        return padding_shows(self.walk, outputs)

    def batch_size(self, wanted: int | None) -> int | None:
        """The size to fix the batch at. A graph that joins the batch with rows of its own allows only their number."""
        for step in self.steps.values():
            batches = {layout.batch for x in step.inputs if (layout := self.values[x].layout)}
            for size in batches:
                if isinstance(size, int) and self.boundary.batch in batches:
                    if wanted not in (None, size):
                        node = self.index.describe(step.function)
                        raise GraphError(f"{node} was made for a batch of {size}, so the batch size cannot be {wanted}")
                    wanted = size
        return wanted

    def _is_fed(self, variable: GraphVariable) -> bool:
        return variable in self._cuts or variable.kind in (Kind.INPUT, Kind.PLACEHOLDER)

    def _check_selections(self) -> None:
        fed = dict.fromkeys(filter(self._is_fed, self.steps.leaves))
        for variable in (*self._cuts, *self._shapes, *self._encodings):
            if variable not in fed:
                shown, *inputs = (self._cuts.get(x, x) for x in (variable, *fed))
                names = ", ".join(repr(x.name or x.uid) for x in inputs) or "none"
                raise GraphError(f"{shown.name or shown.uid!r} is not an input of the outputs; theirs are {names}")
        for variable in self._differentiated:
            if variable.kind == Kind.OUTPUT and variable not in self._cuts:
                raise GraphError(
                    f"gradients are for parameters and inputs, and {variable.name or variable.uid!r} is neither"
                )

    def leaf(self, variable: GraphVariable) -> Operand:
        return self._leaf(variable)[1]

    def _leaf(self, variable: GraphVariable) -> tuple[Node, Operand]:
        """The node that the variable's gradient is taken for, and the variable as an operand."""
        if variable not in self._leaves:
            if self._is_fed(variable):
                operand = self._input(variable).operand()
            elif variable.value is None:
                raise GraphError(f"the {variable.kind.value} {variable.name or variable.uid!r} has no value yet")
            elif self._learning_phase is not None and is_learning_phase(variable):
                operand = Operand.static(core.constant(np.full_like(variable.value, self._learning_phase)))
            elif variable in self._carried:
                operand = self.boundary.carry_over(variable.uid, variable.name, variable.value).operand()
            elif variable in self._differentiated:
                operand = Operand.static(Weight(variable.value, variable.name or variable.uid, variable.value.dtype)())
            else:
                name = variable.name or (variable.uid if variable.value.size > 1 else "")
                operand = Operand.static(core.constant(variable.value, name=name))
            node = operand.value if operand.layout else operand.only_row()
            if variable in self._differentiated:
                node = core.identity(node)  # No rewrite looks through it, so all of the gradient arrives here.
                operand = operand.with_value(node) if operand.layout else Operand.static(node)
            self._leaves[variable] = node, operand
        return self._leaves[variable]

    def _input(self, variable: GraphVariable) -> Source:
        shown = self._cuts.get(variable, variable)
        typed = self._typed(variable) if variable.kind == Kind.OUTPUT else variable
        shape = self._shapes.get(variable, typed.shape)
        if shape is None and (shape := implied_shape(self.steps, variable)) is None:
            raise GraphError(
                f"the shape of {shown.name or shown.uid!r} is unknown; give it with --shape {shown.uid}=N,..."
            )
        # Other sizes than a real input was saved with are for `settle` to judge.
        if typed.shape is not None and (
            len(shape) != len(typed.shape)
            or (variable in self._cuts and any(0 < n != m for n, m in zip(typed.shape, shape, strict=True)))
        ):
            raise GraphError(f"the shape {shape} does not fit {shown.name or shown.uid!r}, which has {typed.shape}")
        if 0 in shape:
            raise GraphError(f"the input {shown.name or shown.uid!r} has the shape {shape}, which holds no values")
        if typed.dtype is not None and typed.dtype.kind != "f":
            raise UnsupportedError(
                f"the input {shown.name or shown.uid!r} is {typed.dtype}, a type that CNTK only stores"
            )
        open_axis = GraphAxis.sequence(self._open_axes.get(variable, DEFAULT_SEQUENCE_AXIS.name))
        axes = (BATCH_AXIS, open_axis) if typed.dynamic_axes is None else typed.dynamic_axes
        sequence = next((axis.name for axis in axes if axis.kind == AxisKind.SEQUENCE), None)
        layout = self.boundary.layout(sequence) if axes else None
        encoding = self._encodings.get(variable, "sparse" if typed.is_sparse and min(shape, default=0) > 0 else "dense")
        return self.boundary.feed("data", shown.uid, shown.name, layout, shape, typed.dtype or self._dtype(), encoding)

    def _dtype(self) -> DType:
        """For a placeholder that was saved as an input, without a type."""
        return next(
            (x.value.dtype for x in self.steps.leaves if x.kind == Kind.PARAMETER and x.value is not None), core.FLOAT32
        )

    def _typed(self, cut: GraphVariable) -> GraphVariable:
        """Files store no types for outputs. Where the op itself cannot be translated, its input tells the axes."""
        assert cut.owner is not None
        for variable in (cut, *cut.owner.inputs):
            try:
                upstream = Translation(Selection(self.index, [variable]))
            except Error:
                continue
            shape, dtype, axes = type_of(upstream.values[self.index.resolve(variable)])
            if variable is cut or axes:
                return replace(cut, shape=shape if variable is cut else cut.shape, dtype=dtype, dynamic_axes=axes)
        return cut

    def transform(self, stage: Callable[[list[Node]], Sequence[Node]]) -> None:
        """Rebuilds the graph, and keeps track of the leaves for their gradients. State must have been given out."""
        keys = list(self._leaves)
        nodes = self.boundary.transform(stage, [self._leaves[x][0] for x in keys])
        self._leaves = {x: (node, self._leaves[x][1]) for x, node in zip(keys, nodes, strict=True)}

    def give_out_state(self) -> None:
        """Adds the inputs and outputs for what the ops carry from one call to the next."""
        boundary, context = self.boundary, self.context
        for source in [source for source in boundary.sources if source.role == "state" and not source.recurrent]:
            value = core.cast(context.assigned.get(source.id, source.leaves["values"]), source.dtype)
            boundary.sinks.append(Sink("state", source.id, source.name, None, value))
        for uid, given in context.resumed.items():
            shape, layout = given.shape[1:], boundary.layout(None)
            empty = np.zeros([0, *(n for n in shape if isinstance(n, int))], given.dtype)
            boundary.sources.append(
                Source("state", uid, "", layout, shape, given.dtype, {"values": given}, default=empty, recurrent=True)
            )
            boundary.sinks.append(Sink("state", uid, "", layout, context.suspended[uid], recurrent=True))
        if context.saved_rng:
            saved = next(iter(context.saved_rng.values()))
            boundary.sources.append(
                Source("rng", "rng", "rng", None, (2,), core.INT64, {"values": context.rng}, initial=saved)
            )
            advance = core.constant([0, 1], core.INT64)  # Each offset names a stream of its own.
            boundary.sinks.append(Sink("rng", "rng", "rng", None, context.rng + advance))

    def gradients(self, of: Sink, seed: Node, *, allow_cut_off: bool = False) -> list[Sink]:
        """The gradient of an output, weighted by `seed`, for each differentiated variable."""
        output = of.value
        leaves = [self._leaf(self.index.resolve(x)) for x in self.differentiated]
        sources = [node for node, _ in leaves]
        found = gradients(output, seed, sources)
        if not any(found) and not allow_cut_off:
            cut = [node for node in topological([output]) if isinstance(node.primitive, Hardmax)]
            if set(sources) & set(topological(cut)):
                raise GraphError("Hardmax has no gradient, and it cuts off every variable whose gradient was asked for")
        sinks = []
        for variable, (node, operand), g in zip(self.differentiated, leaves, found, strict=True):
            sink = Sink.of("gradient", variable.uid, f"{variable.name or variable.uid}_gradient", operand)
            sinks.append(replace(sink, value=g or core.full(node.shape, 0, node.dtype)))
        return sinks

    def feed_gradient_of(self, output: Sink) -> Node:
        shape = output.value.shape[1:] if output.layout else output.value.shape
        layout = output.layout
        if isinstance(layout, SequenceLayout) and layout != self.boundary.axes.get(layout.axis):
            layout = self.boundary.layout(f"{layout.axis} of the output")
        elif layout is not None and not isinstance(layout, SequenceLayout) and layout.batch is not self.boundary.batch:
            layout = replace(layout, batch=core.symbol("rows"))
        free = [n if isinstance(n, int) else FREE for n in shape]
        source = self.boundary.feed(
            "output_gradient", output.id, f"{output.name or output.id}_gradient", layout, free, output.value.dtype
        )
        seed = source.leaves["values"]
        if isinstance(layout, SequenceLayout) and output.lengths is not None and layout != output.layout:
            seed = core.require(
                seed,
                core.all_true(core.equal(layout.lengths, output.lengths)),
                "the gradient must have the lengths of the output",
            )
        return core.reshape(seed, output.value.shape)


def type_of(x: Operand) -> tuple[tuple[int, ...], DType, tuple[GraphAxis, ...]]:
    """The shape, data type and dynamic axes of a variable with this value."""
    axes = () if x.layout is None else (BATCH_AXIS,)
    sequence = (GraphAxis.sequence(x.layout.axis),) if isinstance(x.layout, SequenceLayout) else ()
    return tuple(n if isinstance(n, int) else FREE for n in x.shape), x.dtype, axes + sequence
