"""The core graph: immutable, acyclic, typed nodes. Equal expressions are the same object."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from cntk2onnx.core.origin import current_origin, originating
from cntk2onnx.errors import GraphError, UnsupportedError

if TYPE_CHECKING:
    from cntk2onnx.core.emit import Emitted, Emitter

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Dim: TypeAlias = "int | Node"
"""A size: known now, or an int64 scalar computed at run time."""
Shape: TypeAlias = tuple[Dim, ...]
Type: TypeAlias = tuple[DType, Shape]
Gradients: TypeAlias = Sequence["Node | None"]

BOOL, INT64 = np.dtype(np.bool_), np.dtype(np.int64)
FLOAT16, FLOAT32, FLOAT64 = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)
MAX_RANK = 32
MAX_ELEMENTS = 2**40
_SMALL = 64
_ALWAYS_FOLDED = 4096
_MAX_GROWTH = 8


class Primitive:
    """An operation with its type rule, gradient and emission. Subclasses are frozen dataclasses of its parameters.

    Sizes are passed as inputs, never as parameters, so that rebuilding a node on new inputs updates its shape.
    """

    binds_carries: ClassVar[bool] = False

    def infer(self, *inputs: Any, **_: Any) -> Type:
        raise NotImplementedError

    def simplify(self, *inputs: Any, **_: Any) -> Node | None:
        """An exactly equal node to use instead, as when reshaping to the same shape."""
        return None

    def fold(self, *arrays: Any, **_: Any) -> ArrayLike | None:
        """The result on constant inputs, if numpy can tell."""
        return None

    def grad(self, *g_y_inputs: Any, **_: Any) -> Gradients:
        """(gradient of the result, result, *inputs) to a gradient for each of the leading inputs.

        The driver sums a gradient that is wider than its input, and never asks about integer results.
        """
        raise UnsupportedError(f"{type(self).__name__} has no gradient")

    def emit(self, op: Emitter, *y_inputs: Any, **_: Any) -> Emitted:
        """(emitter, result, *inputs) to an ONNX value, or to another node that computes the same."""
        raise NotImplementedError

    def __call__(self, *inputs: Node) -> Node:
        return apply(self, inputs)


ARITHMETIC: dict[str, Callable[..., Node]] = {}
"""What a node's operators call. `primitives/math.py` fills it in, because those primitives need this module first."""


class Node:
    __slots__ = ("__weakref__", "array", "dtype", "in_loop", "inputs", "origin", "primitive", "shape")
    __array_ufunc__ = None  # Makes `array * node` reach __rmul__.

    def __init__(self, primitive: Primitive, inputs: tuple[Node, ...], dtype: DType, shape: Shape) -> None:
        self.primitive, self.inputs, self.dtype, self.shape = primitive, inputs, dtype, shape
        self.array: Array | None = primitive.array if isinstance(primitive, KnownValue) else None
        """The value, if this is a constant."""
        self.in_loop: bool = isinstance(primitive, Carry) or (
            not primitive.binds_carries and any(x.in_loop for x in inputs)
        )
        """Whether it depends on a carry that no loop has bound yet."""
        self.origin = _origin(primitive, inputs)
        """The label of the CNTK node that it was first made for, or "". It is None for a node made of constants
        alone, which all conversions share, so that a label would leak from one file into the next."""

    @property
    def rank(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        return f"{type(self.primitive).__name__}:{self.dtype}{describe(self.shape)}"

    def __add__(self, other: Node | float) -> Node:
        return ARITHMETIC["add"](self, other)

    def __radd__(self, other: float) -> Node:
        return ARITHMETIC["add"](other, self)

    def __sub__(self, other: Node | float) -> Node:
        return ARITHMETIC["subtract"](self, other)

    def __rsub__(self, other: float) -> Node:
        return ARITHMETIC["subtract"](other, self)

    def __mul__(self, other: Node | float) -> Node:
        return ARITHMETIC["multiply"](self, other)

    def __rmul__(self, other: float) -> Node:
        return ARITHMETIC["multiply"](other, self)

    def __truediv__(self, other: Node | float) -> Node:
        return ARITHMETIC["divide"](self, other)

    def __rtruediv__(self, other: float) -> Node:
        return ARITHMETIC["divide"](other, self)

    def __floordiv__(self, other: Node | int) -> Node:
        """For integers that are not negative: ONNX rounds towards zero."""
        return ARITHMETIC["divide"](self, other)

    def __rfloordiv__(self, other: int) -> Node:
        return ARITHMETIC["divide"](other, self)

    def __neg__(self) -> Node:
        return ARITHMETIC["negate"](self)


def _origin(primitive: Primitive, inputs: tuple[Node, ...]) -> str | None:
    inherited = "" if isinstance(primitive, Leaf | Weight) else None
    for x in inputs:
        if x.origin or inherited is None:
            inherited = x.origin
    return None if inherited is None else current_origin() or inherited


@dataclass(frozen=True, eq=False)
class KnownValue(Primitive):
    array: Array
    name: str = ""
    origin_size: int = 0
    """The size of the largest given constant that it was computed from, or its own if it was given. It bounds how far
    folding may grow a value."""
    recipe: Node | None = None
    """For a large value, the same value unfolded: ops on the `Given` weights that it comes from."""


@dataclass(frozen=True, eq=False)
class Leaf(Primitive):
    """A value from outside: a graph input, a size, or an argument of a subgraph. Its inputs are its sizes."""

    name: str
    dtype: DType

    def infer(self, *dims: Node) -> Type:
        return self.dtype, as_shape(dims)

    def grad(self, *_: Node) -> Gradients:
        return ()

    def emit(self, op: Emitter, y: Node, *dims: Node) -> Emitted:
        return op.size_of_input(y)


@dataclass(frozen=True, eq=False)
class Carry(Leaf):
    """What a loop's previous step left for each frame."""


@dataclass(frozen=True, eq=False)
class Weight(Primitive):
    """An initializer that is never folded into other values, so that it can have a gradient."""

    array: Array
    name: str
    dtype: DType

    def infer(self) -> Type:
        return self.dtype, self.array.shape

    def emit(self, op: Emitter, y: Node) -> Emitted:
        return op.parameter(y, self.name, np.asarray(self.array, computed_as(self.dtype)))


@dataclass(frozen=True, eq=False)
class Given(Weight):
    """A large constant as it was given, before anything was folded into it."""

    def emit(self, op: Emitter, y: Node) -> Emitted:
        return constant(self.array, self.dtype, self.name)


@dataclass(frozen=True)
class Port:
    """An input or an output of the ONNX graph."""

    name: str
    node: Node
    default: Array | None = None


_interned: weakref.WeakValueDictionary[Any, Node] = weakref.WeakValueDictionary()


def apply(primitive: Primitive, inputs: Sequence[Node]) -> Node:
    inputs = tuple(inputs)
    node = _interned.get((primitive, inputs))
    if node is not None:
        return node
    dtype, shape = primitive.infer(*inputs)
    known = [n for n in shape if isinstance(n, int)]
    if len(shape) > MAX_RANK or math.prod(known) > MAX_ELEMENTS or min(known, default=0) < 0:
        raise GraphError(f"a value would have the impossible shape {describe(shape)}")
    node = primitive.simplify(*inputs) or _folded(primitive, inputs, dtype, math.prod(known))
    if node is None:
        node = _interned[primitive, inputs] = Node(primitive, inputs, dtype, shape)
    return node


def _folded(primitive: Primitive, inputs: tuple[Node, ...], dtype: DType, size: int) -> Node | None:
    constants = [x.primitive for x in inputs if isinstance(x.primitive, KnownValue)]
    if len(constants) < len(inputs):
        return None
    # A result larger than its sources would only grow the file, and repeated splices would double it each time.
    if size > _ALWAYS_FOLDED + sum(min(c.array.size, _MAX_GROWTH * c.origin_size) for c in set(constants)):
        return None
    with np.errstate(all="ignore"):
        result = primitive.fold(*(c.array for c in constants))
    if result is None:
        return None
    name = max(constants, key=lambda c: c.array.size).name
    recipe = None
    if size > _SMALL and any(c.recipe for c in constants):
        unfolded = tuple(c.recipe or x for c, x in zip(constants, inputs, strict=True))
        recipe = Node(primitive, unfolded, dtype, np.shape(result))
    node = constant(result, dtype, name, max(c.origin_size for c in constants), recipe)
    if size > _SMALL:
        _interned[primitive, inputs] = node  # Layers that share a weight then share what is made of it.
    return node


def computed_as(dtype: DType) -> DType:
    """float16 is a storage type: its arithmetic is float32, as on CNTK's and ONNX Runtime's CPU kernels."""
    return FLOAT32 if dtype == FLOAT16 else dtype


def constant(
    value: ArrayLike, dtype: DTypeLike | None = None, name: str = "", origin_size: int = 0, recipe: Node | None = None
) -> Node:
    declared = np.asarray(value).dtype if dtype is None else np.dtype(dtype)
    with np.errstate(all="ignore"):  # A double in the file may be beyond float32, and is then infinite.
        array = np.asarray(value, computed_as(declared))
    if array.size > _SMALL:
        if not origin_size:
            recipe = Node(Given(array, name, declared), (), declared, array.shape)
        return Node(KnownValue(array, name, origin_size or array.size, recipe), (), declared, array.shape)
    key = declared, array.shape, array.tobytes(), name
    node = _interned.get(key)
    if node is None:
        node = _interned[key] = Node(KnownValue(array.copy(), name, array.size), (), declared, array.shape)
    return node


def leaf(name: str, dtype: DTypeLike, shape: Sequence[Dim]) -> Node:
    return Leaf(name, np.dtype(dtype))(*as_nodes(shape))


def symbol(name: str) -> Node:
    """A size that is read from whichever graph input has it in its shape."""
    return leaf(name, INT64, ())


def as_node(dim: Dim) -> Node:
    return dim if isinstance(dim, Node) else _known_size(dim)


@functools.lru_cache(maxsize=1024)
def _known_size(n: int) -> Node:
    """The same few sizes are inputs of nearly every node."""
    return constant(n, INT64)


def as_nodes(dims: Iterable[Dim]) -> tuple[Node, ...]:
    return tuple(map(as_node, dims))


def as_dim(dim: Dim) -> Dim:
    return int(dim.array) if isinstance(dim, Node) and dim.array is not None else dim


def as_shape(dims: Iterable[Dim]) -> Shape:
    return tuple(map(as_dim, dims))


def size(shape: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for n in sorted(shape, key=lambda n: isinstance(n, Node)):
        total = total * n
    return as_dim(total)


def known_size(shape: Iterable[Dim]) -> int:
    """The cells over the axes of fixed size."""
    return math.prod(n for n in shape if isinstance(n, int))


def is_identity(array: Array) -> bool:
    """Whether it is an identity matrix, perhaps behind axes of size 1."""
    if array.ndim < 2 or array.shape[-1] != array.shape[-2] or array.size != array.shape[-1] ** 2:
        return False
    return bool((array.diagonal(0, -2, -1) == 1).all()) and np.count_nonzero(array) == array.shape[-1]


def may_equal(a: Dim, b: Dim) -> bool:
    """False only if the sizes are known to differ."""
    return not (isinstance(a, int) and isinstance(b, int) and a != b)


def describe(shape: Iterable[Dim]) -> str:
    return str(tuple(n if isinstance(n, int) else "*" for n in shape)).replace("'", "")


def topological(roots: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """The roots and their ancestors, inputs first, not going into `known` nodes."""
    return _post_order(roots, known.__contains__, _inputs)


def depths_of(order: Iterable[Node], counts: Callable[[Node], bool] = lambda _: True) -> dict[Node, int]:
    """For each node of a topological order, the most nodes that count on any path to it, itself included."""
    depths: dict[Node, int] = {}
    for node in order:
        depths[node] = max(map(depths.__getitem__, node.inputs), default=0) + counts(node)
    return depths


def loop_body(roots: Iterable[Node]) -> list[Node]:
    """The ancestors of `roots` that depend on a carry, inputs first."""
    return _post_order(roots, lambda node: not node.in_loop, _inputs)


def _inputs(node: Node) -> Sequence[Node]:
    return node.inputs


def _post_order(
    roots: Iterable[Node], skip: Callable[[Node], bool], inputs: Callable[[Node], Sequence[Node]]
) -> list[Node]:
    order: list[Node] = []
    seen: set[Node] = set()
    stack: list[tuple[Node | None, Iterable[Node]]] = [(None, iter(roots))]
    while stack:
        for child in stack[-1][1]:
            if child not in seen and not skip(child):
                seen.add(child)
                stack.append((child, iter(inputs(child))))
                break
        else:
            done = stack.pop()[0]
            if done is not None:
                order.append(done)
    return order


def rebuild(
    order: Iterable[Node], replaced: Mapping[Node, Node], rule: Callable[[Node, Node], Node] = lambda old, new: new
) -> dict[Node, Node]:
    """Maps each node of `order` to its copy over the replacements, passed through `rule`."""
    copies = dict(replaced)
    for node in order:
        if node not in replaced:
            inputs = tuple(copies.get(x, x) for x in node.inputs)
            with originating(node.origin):
                copies[node] = rule(node, node if inputs == node.inputs else apply(node.primitive, inputs))
    return copies


def substitute(roots: Sequence[Node], replaced: Mapping[Node, Node]) -> list[Node]:
    copies = rebuild(topological(roots, replaced), replaced)
    return [copies[root] for root in roots]


def redirect(roots: Sequence[Node], replaced: Mapping[Node, Node]) -> list[Node]:
    """Like `substitute`, for replacements that have replaced nodes among their own ancestors."""
    if not replaced:
        return list(roots)
    copies: dict[Node, Node] = {}
    for node in _post_order(roots, lambda _: False, lambda node: replaced.get(node, node).inputs):
        source = replaced.get(node, node)
        inputs = tuple(copies[x] for x in source.inputs)
        with originating(node.origin):
            copies[node] = source if inputs == source.inputs else apply(source.primitive, inputs)
    return [copies[root] for root in roots]
