"""The tensors that callers see: their layouts and sizes, and the signature that describes them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from cntk2onnx import core
from cntk2onnx.backend.loops.jobs import find_jobs
from cntk2onnx.backend.loops.uniform import repeated
from cntk2onnx.backend.loops.whole_batch import run_whole_batches
from cntk2onnx.core import Dim, Node
from cntk2onnx.core.node import Port, substitute, topological
from cntk2onnx.core.primitives.sequences import LENGTHS_ADD_UP, CheckedLengths
from cntk2onnx.core.target import Target
from cntk2onnx.errors import GraphError
from cntk2onnx.export.names import Names
from cntk2onnx.export.options import Options
from cntk2onnx.lowering.boundary import Boundary, Sink, Source
from cntk2onnx.lowering.ops.layout import Layout, SequenceLayout
from cntk2onnx_runtime import signature
from cntk2onnx_runtime.signature import Entry, Signature


@dataclass
class Interface:
    inputs: list[Port]
    outputs: list[Port]
    sizes: dict[Node, int | str]
    signature: Signature
    target: Target
    """As asked for, but without Scan if the file is portable and its lengths are fixed."""
    fixed: bool
    """Whether the batch size or a sequence length is known, or all sequences are equally long."""

    def gradient_seeds(self) -> set[Node]:
        names = {entry.tensors["values"] for entry in self.signature.inputs if entry.role == "output_gradient"}
        return {port.node for port in self.inputs if port.name in names}

    def transform(self, stage: Callable[[list[Node]], list[Node]]) -> None:
        nodes = stage([port.node for port in self.outputs])
        self.outputs = [replace(port, node=node) for port, node in zip(self.outputs, nodes, strict=True)]

    def fix(self, sizes: dict[Node, Node]) -> None:
        ports = [*self.inputs, *self.outputs]
        nodes = substitute([port.node for port in ports], sizes)
        ports = [replace(port, node=node) for port, node in zip(ports, nodes, strict=True)]
        self.inputs, self.outputs = ports[: len(self.inputs)], ports[len(self.inputs) :]


def build_interface(boundary: Boundary, options: Options, *, mixes_batch: bool) -> Interface:
    builder = _InterfaceBuilder(boundary, options)
    interface = builder.build(mixes_batch)
    if options.batch_size == 1:
        return interface
    outputs = builder.hidden_lengths
    if options.batch_size:
        for name, lengths in outputs.items():
            if not builder.are_equal([lengths], interface.target):
                raise GraphError(
                    f"the length of the output {name!r} depends on the data, so a portable file can take only one"
                    f" sequence at a time, not {options.batch_size}"
                )
        return interface
    # A loop can only be written out if its length is a number. That of a slice of a sequence is one for a known batch.
    unrolled = [] if interface.target.control_flow or mixes_batch else find_jobs(boundary.roots())
    if builder.are_equal([*outputs.values(), *(jobs[0].loop.lengths for jobs in unrolled)], builder.target):
        return interface
    return _InterfaceBuilder(boundary, replace(options, batch_size=1, keep_sequence_axis=True)).build(mixes_batch)


class _InterfaceBuilder:
    def __init__(self, boundary: Boundary, options: Options) -> None:
        self.boundary, self.options, self.target = boundary, options, options.resolved_target()
        self.names = Names(boundary, options.rename)
        self.fixed_lengths = self._fixed_lengths()
        self.kinds = self._choose_layouts()
        self.inputs: list[Port] = []
        self.outputs: list[Port] = []
        self.lengths_names: dict[str, str] = {}
        self.times: dict[str, Dim] = {
            axis: self.fixed_lengths.get(axis) or core.symbol("time")
            for axis, kind in self.kinds.items()
            if kind in ("sequence", "uniform") or axis in self.fixed_lengths
        }
        self.hidden_lengths: dict[str, Node] = {}
        """Those of the outputs in the uniform layout, by name."""
        self.replaced: dict[Node, Node] = {}
        """What leaves become, above all the packed ones where callers feed padded tensors."""

    def _fixed_lengths(self) -> dict[str, int]:
        """By sequence axis."""
        wanted = self.options.sequence_length
        data = [source for source in self.boundary.sources if source.role == "data"]
        axes = {source: source.layout.axis for source in data if isinstance(source.layout, SequenceLayout)}
        if not isinstance(wanted, Mapping):
            return dict.fromkeys(axes.values(), int(wanted)) if wanted else {}
        lengths: dict[str, int] = {}
        for key, length in wanted.items():
            named = [x for x in axes if key == self.names[x]] or [x for x in axes if key in (x.id, x.name)]
            if not named:
                choices = ", ".join(repr(self.names[x]) for x in axes) or "none"
                raise GraphError(f"cannot fix the length of {key!r}: the inputs with a sequence axis are {choices}")
            if lengths.setdefault(axes[named[0]], int(length)) != length:
                raise GraphError(f"{key!r} shares its sequence axis with another input, so their lengths must be equal")
        return lengths

    @property
    def _kept_layout(self) -> signature.Layout:
        if not self.target.ragged:
            return "uniform"
        return "packed" if self.options.sequences == "packed" else "sequence"

    def _choose_layouts(self) -> dict[str, signature.Layout]:
        """A sequence axis is dropped when no result depends on its lengths."""
        boundary, options = self.boundary, self.options
        given = {layout.lengths for layout in boundary.axes.values()}
        roots = [node for node in boundary.roots() if node not in given] + [sink.value for sink in boundary.sinks]
        used = set(topological(roots))
        batch_is_fed = any(type(source.layout) is Layout and not source.recurrent for source in boundary.sources)
        keep_all = (
            options.keep_sequence_axis
            or options.streaming
            or (boundary.batch in used and not batch_is_fed and not used & given)
        )
        kept = {axis for axis, x in boundary.axes.items() if keep_all or x.lengths in used} | set(self.fixed_lengths)
        return {axis: self._kept_layout if axis in kept else "frames" for axis in boundary.axes}

    def _kind(self, layout: Layout | None) -> signature.Layout:
        if not isinstance(layout, SequenceLayout):
            return "static" if layout is None else "batch"
        if layout == self.boundary.axes.get(layout.axis):
            return self.kinds[layout.axis]
        return self._kept_layout

    def _entry(self, end: Source | Sink, tensors: dict[str, str], shape: tuple[Dim, ...], dtype: core.DType) -> Entry:
        axis = end.layout.axis if isinstance(end.layout, SequenceLayout) else None
        fed_axis = axis if isinstance(end, Source) else None
        return Entry(
            role=end.role,
            id=end.id,
            name=self.names[end],
            layout=self._kind(end.layout),
            encoding=end.encoding if isinstance(end, Source) else "dense",
            tensors=tensors,
            shape=tuple(n if isinstance(n, int) else None for n in shape),
            dtype=dtype.name,
            axis=axis,
            recurrent=end.recurrent,
            initial=end.initial if isinstance(end, Source) else None,
            sequence_length=self.fixed_lengths.get(fed_axis) if fed_axis else None,
            reconciled_axes=self._reconciled.get(fed_axis) if fed_axis else None,
            whole=(isinstance(end, Source) and end.whole) or None,
        )

    @cached_property
    def _reconciled(self) -> dict[str, tuple[str, ...]]:
        """The axes that each is compared with. A file without assertions leaves that check to its caller."""
        axes = {layout.lengths: axis for axis, layout in self.boundary.axes.items()}
        if self.target.assertions or len(axes) < 2:
            return {}
        found: dict[str, tuple[str, ...]] = {}
        for node in topological(self.boundary.roots()):
            if node.primitive is core.equal and all(x in axes for x in node.inputs):
                ours, theirs = (axes[x] for x in node.inputs)
                found[ours] = (*found.get(ours, ()), theirs)
        return found

    def _add_input(self, source: Source) -> Entry:
        name, layout, kind = self.names[source], source.layout, self._kind(source.layout)
        tensors: dict[str, str] = {}
        for key, leaf in source.leaves.items():
            tensors[key] = self.names.claim(f"{name}_{key}") if tensors else name
            fed = leaf
            if isinstance(layout, SequenceLayout) and layout.axis in self.times:
                fed = self._fed_sequences(leaf, layout)
            elif isinstance(layout, SequenceLayout) and kind == "packed" and self.options.batch_size == 1:
                # The graph may have no use for the length of a single sequence, and its check would go with it.
                adds_up = core.equal(core.sum_all(layout.lengths), layout.frames)
                self.replaced[leaf] = core.require(leaf, adds_up, LENGTHS_ADD_UP)
            self.inputs.append(Port(tensors[key], fed, source.default))
        if kind in ("sequence", "packed") and isinstance(layout, SequenceLayout):
            if layout.axis not in self.lengths_names:
                self.lengths_names[layout.axis] = self.names.claim(f"{name}_lengths")
                self.inputs.append(Port(self.lengths_names[layout.axis], layout.lengths))
                if layout.axis not in self.times:
                    self.replaced[layout.lengths] = CheckedLengths()(layout.lengths, core.as_node(layout.frames))
            tensors["lengths"] = self.lengths_names[layout.axis]
        return self._entry(source, tensors, source.shape, source.dtype)

    def _fed_sequences(self, leaf: Node, layout: SequenceLayout) -> Node:
        """The tensor that callers feed for the packed `leaf`, on an axis that is padded or has one length."""
        kind, time, lengths = self.kinds[layout.axis], self.times[layout.axis], layout.lengths
        shape = (layout.batch, time, *leaf.shape[1:])
        fed = padded = leaf if kind == "packed" else core.leaf("sequences", leaf.dtype, shape)
        if kind == "uniform" or isinstance(time, int):
            lengths = self.replaced[layout.lengths] = core.broadcast(core.as_node(time), [layout.batch])
        if kind != "uniform" and isinstance(time, int):
            fed_frames = layout.frames if kind == "packed" else layout.batch * time
            fits = core.logical_and(core.equal(core.sum_all(layout.lengths), fed_frames), core.greater(fed_frames, 0))
            holds = core.logical_and(core.all_true(core.equal(layout.lengths, time)), fits)
            message = f"there must be at least one sequence, and each must have {time} frames"
            padded = core.reshape(core.require(fed, holds, message), shape)
        frames = self.replaced[core.as_node(layout.frames)] = core.frame_count(lengths)
        self.replaced[leaf] = core.pack(padded, lengths, frames)
        return fed

    def _add_output(self, sink: Sink) -> Entry:
        name, kind, value = self.names[sink], self._kind(sink.layout), sink.value
        tensors = {"values": name}
        if kind in ("sequence", "uniform") and isinstance(sink.layout, SequenceLayout) and sink.lengths is not None:
            fed = sink.layout == self.boundary.axes.get(sink.layout.axis)
            value = core.unpack(
                value, sink.lengths, self.times[sink.layout.axis] if fed else core.longest(sink.lengths)
            )
            if kind == "uniform" and not fed:
                self.hidden_lengths[name] = sink.lengths
        self.outputs.append(Port(name, value))
        if kind in ("sequence", "packed") and sink.lengths is not None:
            tensors["lengths"] = self.names.claim(f"{name}_lengths")
            self.outputs.append(Port(tensors["lengths"], sink.lengths))
        return self._entry(sink, tensors, sink.value.shape[1:] if sink.layout else sink.value.shape, sink.value.dtype)

    def _sizes(self) -> dict[Node, int | str]:
        """Runtimes may take equal names for equal sizes, so only the first of each kind has the plain name."""
        sizes: dict[Node, int | str] = {}
        dropped = {core.as_node(self.boundary.axes[a].frames): a for a, kind in self.kinds.items() if kind == "frames"}
        packed = {core.as_node(self.boundary.axes[a].frames): a for a, kind in self.kinds.items() if kind == "packed"}
        fed = {dim for port in self.inputs for dim in port.node.shape}
        batches = ({self.boundary.batch: ""} if self.boundary.batch in fed else {}) | dropped
        times = {time: axis for axis, time in self.times.items() if isinstance(time, Node)}
        for stem, dims in (("batch", batches), ("frames", packed), ("time", times)):
            for i, (dim, axis) in enumerate(dims.items()):
                sizes[dim] = (stem == "batch" and self.options.batch_size) or (f"{stem}_{axis}" if i else stem)
        for source in self.boundary.sources:
            if source.encoding == "sparse":
                sizes[core.as_node(source.leaves["indices"].shape[-1])] = f"{self.names[source]}_slots"
        for port in self.inputs:
            for position, size in enumerate(port.node.shape):
                if isinstance(size, Node):
                    sizes.setdefault(size, f"{port.name}_size_{position}")
        return sizes

    def build(self, mixes_batch: bool) -> Interface:
        sources = sorted(self.boundary.sources, key=lambda source: source.role != "data")
        sinks = sorted(self.boundary.sinks, key=lambda sink: sink.role in ("state", "rng"))
        inputs, outputs = tuple(map(self._add_input, sources)), tuple(map(self._add_output, sinks))
        described = Signature(inputs, outputs, mixes_batch, self.options.batch_size, self.options.streaming)
        target, sizes = self.target, self._sizes()
        free_data = any(x.role == "data" and x.keeps_sequences and not x.sequence_length for x in inputs)
        if not target.ragged and self.options.sequence_length and not free_data:
            target = replace(target, control_flow=frozenset())
        fixed = bool(self.options.batch_size or self.fixed_lengths) or not target.ragged
        interface = Interface(self.inputs, self.outputs, sizes, described, target, fixed)
        if self.replaced:
            interface.transform(lambda roots: substitute(roots, self.replaced))
        if self.options.batch_size:
            batches = [self.boundary.batch, *(dim for dim, size in sizes.items() if isinstance(size, int))]
            interface.fix(dict.fromkeys(batches, core.as_node(self.options.batch_size)))
        return interface

    def are_equal(self, lengths: list[Node], target: Target) -> bool:
        """Whether each of these is known to hold one number for the whole batch."""
        lengths = substitute(lengths, self.replaced)
        if self.options.batch_size:
            lengths = substitute(lengths, {self.boundary.batch: core.as_node(self.options.batch_size)})
        return all(map(repeated, run_whole_batches(lengths, target, fuse=False, fixed=True)))
