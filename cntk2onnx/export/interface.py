"""The tensors that callers see: their names and layouts, and the signature that describes them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from cntk2onnx import core
from cntk2onnx.core import Dim, Node
from cntk2onnx.core.node import Port, substitute, topological
from cntk2onnx.core.primitives.sequences import CheckedLengths
from cntk2onnx.errors import GraphError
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

    def transform(self, stage: Callable[[list[Node]], list[Node]]) -> None:
        nodes = stage([port.node for port in self.outputs])
        self.outputs = [replace(port, node=node) for port, node in zip(self.outputs, nodes, strict=True)]

    def fix(self, sizes: dict[Node, Node]) -> None:
        ports = [*self.inputs, *self.outputs]
        nodes = substitute([port.node for port in ports], sizes)
        ports = [replace(port, node=node) for port, node in zip(ports, nodes, strict=True)]
        self.inputs, self.outputs = ports[: len(self.inputs)], ports[len(self.inputs) :]


def build_interface(boundary: Boundary, options: Options, *, mixes_batch: bool) -> Interface:
    return _Builder(boundary, options).build(mixes_batch)


class _Builder:
    def __init__(self, boundary: Boundary, options: Options) -> None:
        self.boundary, self.options = boundary, options
        self.taken: set[str] = set()
        self._numbers: dict[str, int] = {}
        """The last number that was put after each name."""
        self.names = self._choose_names()
        self.kinds = self._choose_layouts()
        self.inputs: list[Port] = []
        self.outputs: list[Port] = []
        self.lengths_names: dict[str, str] = {}
        self.times = {axis: core.symbol("time") for axis, kind in self.kinds.items() if kind == "sequence"}
        self.replaced: dict[Node, Node] = {}
        """What leaves become, above all the packed ones where callers feed padded tensors."""

    def _claim(self, *candidates: str) -> str:
        name = next((name for name in candidates if name and name not in self.taken), "")
        while not name or name in self.taken:
            number = self._numbers[candidates[-1]] = self._numbers.get(candidates[-1], 1) + 1
            name = f"{candidates[-1]}_{number}"
        self.taken.add(name)
        return name

    def _choose_names(self) -> dict[Source | Sink, str]:
        """New names come first, then those of data and values, so that nothing derived displaces them."""
        ends: list[Source | Sink] = [*self.boundary.sources, *self.boundary.sinks]
        ends.sort(key=lambda end: end.role not in ("data", "value"))

        def defaults() -> dict[Source | Sink, str]:
            chosen = {}
            for end in (end for end in ends if end not in renamed):
                suffix = "_next" if isinstance(end, Sink) and end.role in ("state", "rng") else ""
                chosen[end] = self._claim(end.name and end.name + suffix, end.id + suffix)
            return chosen

        renamed: dict[Source | Sink, str] = {}
        names = defaults()
        for old, new in self.options.rename.items():
            end = next((e for e in ends if names[e] == old), None) or next((e for e in ends if e.id == old), None)
            if end is None:
                raise GraphError(
                    f"cannot rename {old!r}: the inputs and outputs are {', '.join(map(repr, names.values()))}"
                )
            renamed[end] = new
        names |= renamed
        if "" in names.values() or len(set(names.values())) < len(names):
            raise GraphError("after renaming, the inputs and outputs must have names that differ and are not empty")
        self.taken = set(names.values())
        return names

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
        kept: signature.Layout = "packed" if options.sequences == "packed" else "sequence"
        return {axis: kept if keep_all or x.lengths in used else "frames" for axis, x in boundary.axes.items()}

    def _kind(self, layout: Layout | None) -> signature.Layout:
        if not isinstance(layout, SequenceLayout):
            return "static" if layout is None else "batch"
        if layout == self.boundary.axes.get(layout.axis):
            return self.kinds[layout.axis]
        return "packed" if self.options.sequences == "packed" else "sequence"

    def _entry(self, end: Source | Sink, tensors: dict[str, str], shape: tuple[Dim, ...], dtype: core.DType) -> Entry:
        return Entry(
            role=end.role,
            id=end.id,
            name=self.names[end],
            layout=self._kind(end.layout),
            encoding=end.encoding if isinstance(end, Source) else "dense",
            tensors=tensors,
            shape=tuple(n if isinstance(n, int) else None for n in shape),
            dtype=dtype.name,
            axis=end.layout.axis if isinstance(end.layout, SequenceLayout) else None,
            recurrent=end.recurrent,
            initial=end.initial if isinstance(end, Source) else None,
        )

    def _add_input(self, source: Source) -> Entry:
        name, layout, kind = self.names[source], source.layout, self._kind(source.layout)
        tensors: dict[str, str] = {}
        for key, leaf in source.leaves.items():
            tensors[key] = self._claim(f"{name}_{key}") if tensors else name
            fed = leaf
            if kind == "sequence" and isinstance(layout, SequenceLayout):
                fed = core.leaf(name, leaf.dtype, (layout.batch, self.times[layout.axis], *leaf.shape[1:]))
                frames = self.replaced[core.as_node(layout.frames)] = core.frame_count(layout.lengths)
                self.replaced[leaf] = core.pack(fed, layout.lengths, frames)
            self.inputs.append(Port(tensors[key], fed, source.default))
        if kind in ("sequence", "packed") and isinstance(layout, SequenceLayout):
            if layout.axis not in self.lengths_names:
                self.lengths_names[layout.axis] = self._claim(f"{name}_lengths")
                self.inputs.append(Port(self.lengths_names[layout.axis], layout.lengths))
                if kind == "packed":
                    self.replaced[layout.lengths] = CheckedLengths()(layout.lengths, core.as_node(layout.frames))
            tensors["lengths"] = self.lengths_names[layout.axis]
        return self._entry(source, tensors, source.shape, source.dtype)

    def _add_output(self, sink: Sink) -> Entry:
        name, kind, value = self.names[sink], self._kind(sink.layout), sink.value
        tensors = {"values": name}
        if kind == "sequence" and isinstance(sink.layout, SequenceLayout) and sink.lengths is not None:
            fed = sink.layout == self.boundary.axes.get(sink.layout.axis)
            value = core.unpack(
                value, sink.lengths, self.times[sink.layout.axis] if fed else core.longest(sink.lengths)
            )
        self.outputs.append(Port(name, value))
        if kind in ("sequence", "packed") and sink.lengths is not None:
            tensors["lengths"] = self._claim(f"{name}_lengths")
            self.outputs.append(Port(tensors["lengths"], sink.lengths))
        return self._entry(sink, tensors, sink.value.shape[1:] if sink.layout else sink.value.shape, sink.value.dtype)

    def _sizes(self) -> dict[Node, int | str]:
        """Runtimes may take equal names for equal sizes, so only the first of each kind has the plain name."""
        sizes: dict[Node, int | str] = {}
        dropped = {core.as_node(self.boundary.axes[a].frames): a for a, kind in self.kinds.items() if kind == "frames"}
        packed = {core.as_node(self.boundary.axes[a].frames): a for a, kind in self.kinds.items() if kind == "packed"}
        fed = {dim for port in self.inputs for dim in port.node.shape}
        batches = ({self.boundary.batch: ""} if self.boundary.batch in fed else {}) | dropped
        for stem, dims in (("batch", batches), ("frames", packed), ("time", {t: a for a, t in self.times.items()})):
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
        interface = Interface(self.inputs, self.outputs, self._sizes(), described)
        if self.replaced:
            interface.transform(lambda roots: substitute(roots, self.replaced))
        if self.options.batch_size:
            interface.fix({self.boundary.batch: core.as_node(self.options.batch_size)})
        return interface
