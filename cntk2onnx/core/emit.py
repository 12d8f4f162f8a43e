"""Core nodes to ONNX nodes."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper

from cntk2onnx.core.functions import expand
from cntk2onnx.core.many_axes import with_few_axes
from cntk2onnx.core.node import (
    BOOL,
    INT64,
    Array,
    Dim,
    DType,
    KnownValue,
    Node,
    Primitive,
    Type,
    as_node,
    as_shape,
    computed_as,
    constant,
    is_identity,
    known_size,
    leaf,
    symbol,
    topological,
)
from cntk2onnx.core.opsets import InexpressibleError, Operation, adapt
from cntk2onnx.core.origin import current_origin, originating
from cntk2onnx.core.target import Target
from cntk2onnx.errors import GraphError

Emitted: TypeAlias = str | Node | tuple[str, ...]
"""The name of an ONNX value, a node to emit in its place, or the names of several results."""
Argument: TypeAlias = str | Node | None
Branch: TypeAlias = Callable[["Emitter"], Sequence[Node]]
_LONGEST_NAME = 80
_SAMPLED_CELLS, _MOST_COMPARED = 64, 8
"""Weights are compared whole only with the last few that agree with them in a sample of cells."""
_SMALL_IDENTITY = 16
"""An identity matrix with more rows than this is computed, not stored."""


@dataclass
class Instruction:
    op_type: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    domain: str = ""
    name: str = ""


@dataclass(eq=False)
class Graph:
    inputs: list[tuple[str, onnx.TypeProto]] = field(default_factory=list)
    instructions: list[Instruction] = field(default_factory=list)
    outputs: list[tuple[str, onnx.TypeProto]] = field(default_factory=list)


@dataclass
class Shared:
    """What a graph and its subgraphs have in common."""

    taken: set[str]
    define: Callable[[Iterable[tuple[str, str]]], list[onnx.FunctionProto]] = lambda calls: []
    """The definitions of ops of our own domains, and of those that they call."""
    counts: Counter[str] = field(default_factory=Counter)
    initializers: dict[str, Array] = field(default_factory=dict)
    constants: dict[Node, str] = field(default_factory=dict)
    functions: list[onnx.FunctionProto] = field(default_factory=list)
    """Model-local functions other than our own domains', which are looked up by name."""

    _alike: dict[tuple[DType, tuple[int, ...], bytes], list[str]] = field(default_factory=dict)

    def store(self, stem: str, array: Array) -> str:
        """The name of an initializer with this value. Equal values share one."""
        sample = array.flat[:: max(array.size // _SAMPLED_CELLS, 1)].tobytes()
        candidates = self._alike.setdefault((array.dtype, array.shape, sample), [])
        bits = f"u{array.itemsize}"
        for name in candidates[-_MOST_COMPARED:]:
            if name in self.initializers and np.array_equal(self.initializers[name].view(bits), array.view(bits)):
                return name
        candidates.append(name := self.fresh(stem))
        self.initializers[name] = array
        return name

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self.taken:
            self.counts[stem] += 1
            name = f"{stem}_{self.counts[stem] + 1}"
        self.taken.add(name)
        return name


def tensor_type(dtype: DType, shape: Iterable[Dim], names: Mapping[Dim, str] | None = None) -> onnx.TypeProto:
    dims = [n if isinstance(n, int) else (names or {}).get(n) for n in shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(computed_as(dtype)), dims)


def _origins_of_readers(order: Sequence[Node]) -> dict[Node, str]:
    """For the nodes that have no origin of their own, that of the first node which reads them."""
    found: dict[Node, str] = {}
    for node in reversed(order):
        if origin := node.origin or found.get(node):
            found.update((x, origin) for x in node.inputs if not x.origin)
    return found


class Emitter:
    """Fills one ONNX graph. `op.Add(a, b)` adds a node, and takes core nodes as well as the names of values."""

    def __init__(self, target: Target, shared: Shared, parent: Emitter | None = None) -> None:
        self.target, self.shared, self.graph = target, shared, Graph()
        self.is_subgraph = parent is not None
        self._made: set[str] = set()
        """The results of this graph's own nodes that are not among its outputs yet."""
        self._emitted: ChainMap[Node, str | tuple[str, ...]] = parent._emitted.new_child() if parent else ChainMap()
        self._vectors: ChainMap[Node, str] = parent._vectors.new_child() if parent else ChainMap()
        self._sizes: ChainMap[Node, tuple[str, int]] = parent._sizes.new_child() if parent else ChainMap()

    def __getattr__(self, op_type: str) -> Callable[..., str]:
        return lambda *inputs, **attributes: self.node(op_type, inputs, **attributes)[0]

    def node(
        self,
        op_type: str,
        inputs: Iterable[Argument],
        outputs: int = 1,
        domain: str = "",
        name: str = "",
        **attributes: Any,
    ) -> tuple[str, ...]:
        operation = Operation(op_type, list(inputs), attributes)
        if self.target.any_runtime and not domain and (replacement := adapt(self, operation)):
            return (self.name(replacement),)
        names = ["" if x is None else self.name(x) for x in operation.inputs]
        results = [self._fresh(op_type) for _ in range(outputs)]
        self._made.update(results)
        label = f"{name} ({results[0]})" if name else results[0]
        self.graph.instructions.append(Instruction(op_type, names, results, attributes, domain, label))
        return tuple(results)

    def _fresh(self, stem: str) -> str:
        return self.shared.fresh(self._labelled(stem))

    def _labelled(self, stem: str) -> str:
        origin = current_origin()
        return f"{origin}/{stem}" if origin else stem

    def custom(self, domain: str, op_type: str, *inputs: Argument, **attributes: Any) -> str:
        """Calls an op of one of our own domains."""
        domain = f"cntk2onnx.{domain}"
        if self.target.any_runtime:
            return expand(self, self.shared.define([(domain, op_type)]), (domain, op_type), inputs, attributes)[0]
        return self.node(op_type, inputs, domain=domain, **attributes)[0]

    def refusal(self, need: str) -> InexpressibleError:
        """The error for a node that needs something which the target lacks."""
        return InexpressibleError(need, current_origin())

    def known(self, value: Argument) -> Array | None:
        """The value, if it is a constant."""
        return value.array if isinstance(value, Node) else self.shared.initializers.get(value or "")

    def cast(self, x: Argument, dtype: DType) -> str:
        return self.Cast(x, to=helper.np_dtype_to_tensor_dtype(dtype))

    def name(self, value: str | Node) -> str:
        result = value if isinstance(value, str) else self.results(value)
        assert isinstance(result, str)
        return result

    def results(self, root: Node) -> str | tuple[str, ...]:
        """Emits `root`, and whatever it needs that this graph cannot see yet."""
        if isinstance(root.primitive, KnownValue):
            return self._initializer(root, root.primitive)
        order = topological([root], self._emitted)
        readers = _origins_of_readers(order)
        for node in order:
            if not (node.in_loop or node in self._emitted or isinstance(node.primitive, KnownValue)):
                with originating(node.origin or readers.get(node)):
                    result = with_few_axes(node) or node.primitive.emit(self, node, *node.inputs)
                    self._emitted[node] = self.results(result) if isinstance(result, Node) else result
        return self._emitted[root]

    def _initializer(self, node: Node, primitive: KnownValue) -> str:
        array, stem = primitive.array, primitive.name[-_LONGEST_NAME:] or "constant"
        if node in self.shared.constants:
            return self.shared.constants[node]
        if array.size > _SMALL_IDENTITY**2 and is_identity(array):
            return self._identity(node)
        if array.size > _SAMPLED_CELLS or not primitive.name:
            name = self.shared.store(self._labelled(stem), array)
        else:  # A small weight keeps its own name, even if another has the same values.
            name = self._fresh(stem)
            self.shared.initializers[name] = array
        self.shared.constants[node] = name
        return name

    def _identity(self, node: Node) -> str:
        if node not in self._emitted:
            places = np.arange(int(np.sqrt(known_size(node.shape))))
            column = places.reshape([*(1 for _ in node.shape[2:]), -1, 1])
            diagonal = self.Equal(constant(column), constant(column.swapaxes(-1, -2)))
            self._emitted[node] = self.cast(diagonal, computed_as(node.dtype))
        return str(self._emitted[node])

    def parameter(self, node: Node, name: str, array: Array) -> str:
        """An initializer of its own under the plain name, so that a caller can find it and replace it."""
        if node not in self.shared.constants:
            stored = self.shared.constants[node] = self.shared.fresh(name)
            self.shared.initializers[stored] = array
        return self.shared.constants[node]

    def vector(self, dims: Iterable[Dim]) -> str:
        """Sizes as the int64 vector that ONNX ops take."""
        shape = as_shape(dims)
        known = [n for n in shape if isinstance(n, int)]
        if len(known) == len(shape):
            return self.name(constant(known, INT64))
        parts = [self.vector([n]) if isinstance(n, int) else self._as_vector(n) for n in shape]
        return parts[0] if len(parts) == 1 else self.Concat(*parts, axis=0)

    def _as_vector(self, dim: Node) -> str:
        if dim not in self._vectors:
            if dim in self._sizes:
                tensor, axis = self._sizes[dim]
                self._vectors[dim] = self.Shape(tensor, start=axis, end=axis + 1)
            else:
                self._vectors[dim] = self.Unsqueeze(dim, self.vector([0]))
        return self._vectors[dim]

    def size_of_input(self, dim: Node) -> str:
        if dim not in self._sizes and dim not in self._vectors:
            raise GraphError("the graph needs a value that none of its inputs provides")
        return self.Squeeze(self._as_vector(dim), self.vector([0]))

    def bind(self, node: Node, name: str) -> None:
        """Declares that the ONNX value `name` holds `node`. Its free sizes can then be read from it."""
        self._emitted[node] = name
        for axis, dim in enumerate(node.shape):
            if isinstance(dim, Node):
                self._sizes.setdefault(dim, (name, axis))

    def wrap(self, name: str, dtype: DType, shape: Sequence[Dim]) -> Node:
        """A core node for an ONNX value, so that emission can go on in core terms."""
        node = leaf(name, dtype, shape)
        self.bind(node, name)
        return node

    def wrap_size(self, vector: str) -> Node:
        """A size from an ONNX vector of length 1, the form in which most ops take it."""
        dim = symbol(vector)
        self._vectors[dim] = vector
        return dim

    def local(self, weight: Node) -> Node:
        """`weight` behind a Reshape, which ONNX Runtime folds into a constant of this subgraph.

        The runtime packs weights for its matrix kernels as it loads a file, but only those that belong to the kernel's
        own graph or to the one around it. Initializers belong to the outermost graph, which may be further away.
        """
        return self.wrap(self.Reshape(weight, self.vector(weight.shape)), weight.dtype, weight.shape)

    def unfused(self, x: Argument, rank: int) -> str:
        """`x` behind a Reshape that changes nothing, which keeps ONNX Runtime from merging its op into the next."""
        return self.Reshape(x, self.vector([0] * rank))

    def subgraph(self) -> Emitter:
        """An emitter that sees what this one has emitted so far. Anything else is computed inside the subgraph."""
        return Emitter(self.target, self.shared, self)

    def choose(self, condition: Node, then: Branch, otherwise: Branch, name: str = "") -> Sequence[Node]:
        """An If. Each function is given the emitter of its branch and returns the results."""
        if condition.array is not None:
            return (then if condition.array else otherwise)(self)
        self.name(condition)
        first, second = self.subgraph(), self.subgraph()
        results = then(first)
        branches = first.finish(results), second.finish(otherwise(second))
        names = self.node("If", [condition], len(results), name=name, then_branch=branches[0], else_branch=branches[1])
        return [self.wrap(each, x.dtype, x.shape) for each, x in zip(names, results, strict=True)]

    def stacked(self, count: Dim, part: Callable[[Node], Node], shape: Sequence[Dim]) -> str:
        """A Loop that computes `part(i)` for each i below `count`. The parts are joined and reshaped to `shape`."""
        body = self.subgraph()
        turn, going = body.tensor_argument(INT64, ()), body.tensor_argument(BOOL, ())
        parts = self.Loop(as_node(count), None, body=body.finish([going, part(turn)]))
        return self.Reshape(parts, self.vector(shape), allowzero=1)

    def argument(self, kind: onnx.TypeProto) -> str:
        name = self._fresh("argument")
        self.graph.inputs.append((name, kind))
        return name

    def tensor_argument(self, dtype: DType, shape: Sequence[Dim], names: Mapping[Dim, str] | None = None) -> Node:
        """Sizes with equal names are known to be equal, which lets ONNX Runtime fuse more and reuse buffers."""
        return self.wrap(self.argument(tensor_type(dtype, shape, names)), dtype, shape)

    def finish(self, results: Iterable[Node | tuple[str, onnx.TypeProto]]) -> Graph:
        """The subgraph with these outputs. Each must be a value of its own, made inside it."""
        typed = [(self.name(x), tensor_type(x.dtype, x.shape)) if isinstance(x, Node) else x for x in results]
        for name, kind in typed:
            self.give_out(name, kind)
        return self.graph

    def give_out(self, name: str, kind: onnx.TypeProto) -> None:
        """Adds an output. ONNX wants each to be a different result of one of the graph's own nodes."""
        own = name if name in self._made else self.Identity(name)
        self._made.remove(own)
        self.graph.outputs.append((own, kind))


@dataclass(frozen=True)
class Pick(Primitive):
    """One result of a primitive that emits several. The other inputs are its sizes."""

    index: int
    dtype: DType

    def infer(self, several: Node, *dims: Node) -> Type:
        return self.dtype, as_shape(dims)

    def emit(self, op: Emitter, y: Node, several: Node, *dims: Node) -> Emitted:
        return op.results(several)[self.index]
