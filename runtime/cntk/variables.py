"""Inputs, placeholders, parameters, constants and outputs, as scripts see them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from cntk._building.operators import Operators
from cntk.axis import Axis, plain_dynamic_axes
from cntk.default_options import default_override_or, overridden
from cntk.initializer import RandomInitializer
from cntk2onnx.errors import GraphError
from cntk2onnx.formats.v2.schema import UNKNOWN_SHAPE
from cntk2onnx.graph import model
from cntk2onnx.graph.edit import label, new_leaf
from cntk2onnx.graph.model import FREE, INFERRED, Kind
from cntk2onnx.lowering.infer import infer_types, note_edit, shown_shape

if TYPE_CHECKING:
    from cntk._building.function import Function

InferredDimension = INFERRED
FreeDimension = FREE

ShapeLike: TypeAlias = int | Sequence[int]
Initializer: TypeAlias = Callable[[tuple[int, ...]], NDArray[Any]]

DATA_TYPES = (None, np.float32, np.float64, np.uint8, np.float16)
"""In the order of the numbers that CNTK gives them. The first is a type that is not known yet."""
DEFAULT_DTYPE: Any = default_override_or(np.float32)
_BATCH = (Axis.default_batch_axis(),)
_SEQUENCES = Axis.default_input_variable_dynamic_axes()
_SYMBOLS = dict(zip(_SEQUENCES, "#*", strict=True))


def as_ints(values: ShapeLike) -> tuple[int, ...]:
    """As in CNTK, a float counts if it is whole, since scripts compute sizes with `/`."""
    items = np.atleast_1d(np.asarray(values, object))
    return tuple(int(n) if isinstance(n, float | np.floating) and n.is_integer() else operator.index(n) for n in items)


def as_shape(shape: ShapeLike, smallest: int = 1) -> tuple[int, ...]:
    sizes = as_ints(shape)
    if any(n < smallest and n not in (INFERRED, FREE) for n in sizes):
        raise GraphError(f"a size is positive, InferredDimension or FreeDimension, but the shape is {sizes}")
    return sizes


def as_dtype(dtype: DTypeLike | None) -> np.dtype[Any]:
    """CNTK computes in floating point only, so integers become float32. Its name for that type is "float"."""
    named: Any = DATA_TYPES[dtype] if isinstance(dtype, int) and 0 <= dtype < len(DATA_TYPES) else dtype
    result = np.dtype(np.float32 if named is None or (isinstance(named, str) and named == "float") else named)
    if result.kind not in "biuf":
        raise TypeError(f"values must be numbers, not {result}")
    return result if result.kind == "f" else np.dtype(np.float32)


def as_array(value: ArrayLike, dtype: DTypeLike | None) -> NDArray[Any]:
    """Always a copy. A graph's arrays are replaced and never written into, which is how `eval` notices a change."""
    array = np.asarray(value)
    if array.dtype.kind not in "biuf" or not array.size:
        raise TypeError(f"expected a variable, a function or numbers, not {value!r:.80}")
    return array.astype(as_dtype(dtype), order="C")


class Record(dict[str, Any]):
    """A dictionary whose items are also read-only attributes."""

    def __init__(self, **items: Any) -> None:
        super().__init__(items)
        vars(self).update(items)  # An item such as `values` hides the method of that name.

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the record has no attribute {name!r}")
        return self[name]

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("a record cannot be changed; updated_with returns a changed copy")

    def updated_with(self, **items: Any) -> Record:
        return Record(**self | items)


class Variable(Operators):
    """A value in a graph. Two objects for the same value are equal, so either is a key of the same dictionary."""

    node: model.GraphVariable
    owner: Function
    """The op that computes this output. `cntk._methods` fills it in."""

    def __init__(
        self,
        shape: ShapeLike,
        dtype: DTypeLike | None = None,
        needs_gradient: bool = False,
        is_sparse: bool = False,
        dynamic_axes: Axis | Sequence[Axis] = _SEQUENCES,
        name: str = "",
    ) -> None:
        self.node = new_leaf(Kind.INPUT, name, shape=as_shape(shape), dtype=as_dtype(dtype))
        self.node.dynamic_axes = plain_dynamic_axes(dynamic_axes)
        self.node.needs_gradient, self.node.is_sparse = bool(needs_gradient), bool(is_sparse)

    @staticmethod
    def of(node: model.GraphVariable) -> Variable:
        """The object for a variable of the plain graph."""
        variable = object.__new__({Kind.PARAMETER: Parameter, Kind.CONSTANT: Constant}.get(node.kind, Variable))
        variable.node = node
        return variable

    def _typed(self) -> model.GraphVariable:
        node = self.node
        infer_types([node])
        if node.owner is not None and (node.shape is None or INFERRED in node.shape):
            note_edit()  # A parameter may have been sized by another op since.
            infer_types([node])
        return node

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one sample. It is (-2,) while it is unknown."""
        shape = shown_shape(self._typed())
        return UNKNOWN_SHAPE if shape is None else shape

    @property
    def dtype(self) -> type[np.generic] | None:
        dtype = self._typed().dtype
        return None if dtype is None else dtype.type

    @property
    def dynamic_axes(self) -> tuple[Axis, ...]:
        axes = self._typed().dynamic_axes
        return Axis.unknown_dynamic_axes() if axes is None else tuple(map(Axis, axes))

    @property
    def is_sparse(self) -> bool:
        return self._typed().is_sparse

    @property
    def needs_gradient(self) -> bool:
        return self._typed().needs_gradient

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def uid(self) -> str:
        return self.node.uid

    @property
    def is_input(self) -> bool:
        return self.node.kind == Kind.INPUT

    @property
    def is_output(self) -> bool:
        return self.node.kind == Kind.OUTPUT

    @property
    def is_parameter(self) -> bool:
        return self.node.kind == Kind.PARAMETER

    @property
    def is_constant(self) -> bool:
        return self.node.kind == Kind.CONSTANT

    @property
    def is_placeholder(self) -> bool:
        return self.node.kind == Kind.PLACEHOLDER

    def has_batch_axis(self) -> bool:
        return bool(self._typed().dynamic_axes)

    def has_sequence_axis(self) -> bool:
        return len(self._typed().dynamic_axes or ()) > 1

    def get_data_type(self) -> int:
        """The number by which `cntk_py` knows the type, such as DataType_Float."""
        return DATA_TYPES.index(self.dtype)

    def as_parameter(self) -> Parameter:
        if not isinstance(self, Parameter):
            raise TypeError(f"{label(self.node)} is not a parameter")
        return self

    def as_constant(self) -> Constant:
        if not isinstance(self, Constant):
            raise TypeError(f"{label(self.node)} is not a constant")
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Variable) and self.node is other.node

    def __hash__(self) -> int:
        return hash(self.node)

    def __repr__(self) -> str:
        node = self._typed()
        axes = "???" if node.dynamic_axes is None else ", ".join(_SYMBOLS.get(x, x.name) for x in self.dynamic_axes)
        sizes = ["???"] if node.shape is None else [{INFERRED: "?", FREE: "*"}.get(n, str(n)) for n in node.shape]
        return f"{node.kind.value.capitalize()}({node.name or node.uid!r}, [{axes}], [{' x '.join(sizes)}])"

    as_string = __repr__


class Stored(Variable):
    """A variable whose value is part of the model."""

    def _store(self, kind: Kind, shape: ShapeLike | None, init: Any, dtype: DTypeLike | None, name: str) -> None:
        node = self.node = new_leaf(kind, name, dtype=as_dtype(dtype), dynamic_axes=())
        node.needs_gradient = kind == Kind.PARAMETER
        # As in CNTK, an array brings its own shape, and a size may be 0.
        array = None if callable(init) else as_array(init, dtype)
        node.shape = array.shape if array is not None and array.ndim else () if shape is None else as_shape(shape, 0)
        if FREE in node.shape:
            raise GraphError(f"{label(node)} cannot have a free dimension")
        if isinstance(init, RandomInitializer):
            node.initializer = functools.partial(init.seeded(), dtype=as_dtype(dtype))
        elif array is None:
            node.initializer = init
        elif array.ndim == 0:
            node.initializer = lambda sizes: np.full(sizes, array)
        else:
            node.value = array
        if node.initializer is not None and INFERRED not in node.shape:
            node.value = node.initializer(node.shape).astype(node.dtype)
        elif node.value is None and isinstance(dtype, int) and DATA_TYPES[dtype] is None:
            node.dtype = None  # The op that decides its shape decides its type too.

    @property
    def value(self) -> NDArray[Any]:
        """A copy of the value. Assign an array of the same shape to change it."""
        if self.node.value is None:
            raise GraphError(f"{label(self.node)} has no value until an op decides its shape {self.shape}")
        return self.node.value.copy()

    @value.setter
    def value(self, value: ArrayLike) -> None:
        node, array = self.node, as_array(value, self.node.dtype)
        if array.ndim != len(self.shape) or any(0 < n != m for n, m in zip(self.shape, array.shape, strict=True)):
            raise GraphError(f"{label(node)} has the shape {self.shape}, and the new value has {array.shape}")
        node.shape, node.value = array.shape, array

    def set_value(self, value: ArrayLike) -> None:
        self.value = value

    def asarray(self) -> NDArray[Any]:
        return self.value


class Parameter(Stored):
    """A stored value that has a gradient."""

    def __init__(
        self,
        shape: ShapeLike | None = None,
        init: ArrayLike | Initializer | None = None,
        dtype: DTypeLike | None = DEFAULT_DTYPE,
        device: object = None,
        name: str = "",
    ) -> None:
        if overridden(None, "pure", default_override_or(False)):
            raise TypeError("as in CNTK, a step function cannot create parameters; create its layers before it")
        dtype = overridden(Parameter, "dtype", dtype)
        self._store(Kind.PARAMETER, shape, 0 if init is None else init, _own_dtype(init, dtype), name)


class Constant(Stored):
    """A stored value that training leaves alone."""

    def __init__(
        self,
        value: ArrayLike | None = None,
        shape: ShapeLike | None = None,
        dtype: DTypeLike | None = DEFAULT_DTYPE,
        device: object = None,
        name: str = "",
    ) -> None:
        dtype = overridden(Constant, "dtype", dtype)
        self._store(Kind.CONSTANT, shape, 0 if value is None else value, _own_dtype(value, dtype), name)


def _own_dtype(value: object, dtype: DTypeLike | None) -> DTypeLike | None:
    return value.dtype if dtype is None and isinstance(value, np.ndarray) else dtype


def input_variable(
    shape: ShapeLike,
    dtype: DTypeLike | None = DEFAULT_DTYPE,
    needs_gradient: bool = False,
    is_sparse: bool = False,
    dynamic_axes: Axis | Sequence[Axis] = _BATCH,
    name: str = "",
) -> Variable:
    """A value that callers feed: by default a batch of samples of this shape."""
    return Variable(shape, overridden(input_variable, "dtype", dtype), needs_gradient, is_sparse, dynamic_axes, name)


def placeholder(
    shape: ShapeLike | str | None = None, dynamic_axes: Axis | Sequence[Axis] | None = None, name: str = ""
) -> Variable:
    """A stand-in that `replace_placeholders`, `as_block` or a call binds later."""
    if isinstance(shape, str):  # CNTK lets a name pass in this place.
        return placeholder(None, dynamic_axes, name or shape)
    sizes = None if shape is None or as_ints(shape) == UNKNOWN_SHAPE else as_shape(shape)
    return Variable.of(new_leaf(Kind.PLACEHOLDER, name, shape=sizes, dynamic_axes=plain_dynamic_axes(dynamic_axes)))


def parameter(
    shape: ShapeLike | None = None,
    init: ArrayLike | Initializer | None = None,
    dtype: DTypeLike | None = None,
    device: object = None,
    name: str = "",
) -> Parameter:
    """A learnable value, from a number, an array or an initializer. The first op to use it infers sizes of -1."""
    return Parameter(shape, init, dtype, device, name)


def constant(
    value: ArrayLike | None = None,
    shape: ShapeLike | None = None,
    dtype: DTypeLike | None = None,
    device: object = None,
    name: str = "",
) -> Constant:
    """A fixed value: an array, or a number that fills `shape`."""
    return Constant(value, shape, dtype, device, name)
