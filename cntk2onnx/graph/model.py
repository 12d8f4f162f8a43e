"""Plain data for a CNTK graph. Shapes and axes are row-major, as CNTK's Python API shows them."""

from __future__ import annotations

import abc
import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cntk2onnx.graph.axis import INFERRED as INFERRED
from cntk2onnx.graph.axis import GraphAxis

FREE = -3
"""A dimension that the fed value decides."""


class Kind(enum.Enum):
    INPUT = "input"
    OUTPUT = "output"
    PARAMETER = "parameter"
    CONSTANT = "constant"
    PLACEHOLDER = "placeholder"


class Tag(enum.Enum):
    """The root lists of a legacy file. v2 files have none."""

    FEATURE = "feature"
    LABEL = "label"
    CRITERION = "criterion"
    EVALUATION = "evaluation"
    OUTPUT = "output"


class Resident(abc.ABC):
    """A stored value that training keeps in ONNX Runtime's memory, which may be a GPU's."""

    __slots__ = ()

    @abc.abstractmethod
    def read(self) -> NDArray[Any]:
        """The value as an array that will never change."""


class _Value:
    """The field `value`. It makes an array of a resident value only when someone asks for it."""

    def __get__(self, variable: GraphVariable | None, owner: object = None) -> NDArray[Any] | None:
        content = None if variable is None else variable.content
        return content.read() if isinstance(content, Resident) else content

    def __set__(self, variable: GraphVariable, value: NDArray[Any] | None) -> None:
        variable.content = value


@dataclass(eq=False, repr=False)
class GraphVariable:
    """A leaf, or one output of `owner`. Files store no types for outputs, so those start as None (unknown)."""

    kind: Kind
    uid: str
    """What users select it by: the uid in a v2 file, the node name in a legacy file."""
    name: str = ""
    shape: tuple[int, ...] | None = None
    dtype: np.dtype[Any] | None = None
    dynamic_axes: tuple[GraphAxis, ...] | None = None
    """Empty, the batch axis, or the batch axis and then a sequence axis."""
    is_sparse: bool = False
    needs_gradient: bool = False
    value: _Value = _Value()
    content: NDArray[Any] | Resident | None = field(init=False)
    """What `value` is read from."""
    owner: GraphFunction | None = None
    tags: frozenset[Tag] = frozenset()
    initializer: Callable[[tuple[int, ...]], NDArray[Any]] | None = None
    """Gives a stored variable its value once its inferred dimensions are known."""

    def __repr__(self) -> str:
        return f"Variable({self.kind.value} {self.uid} {self.name!r})"


@dataclass(eq=False, repr=False, slots=True)
class Block:
    """The inside of a block. Its parameters and constants are reached through `root`, not through the inputs."""

    op_name: str
    root: GraphFunction
    """Output i of the block is output i of `root`."""
    placeholders: list[GraphVariable]
    """What stands for each of the block's inputs inside it."""


@dataclass(eq=False, repr=False, slots=True, weakref_slot=True)
class GraphFunction:
    """One op applied to variables. A model is its root function.

    `op` is the member name of CNTK's PrimitiveOpType ("Plus", "UnpackSequence", "Block"), "UserFunction", or a
    legacy node type with no counterpart there. The outputs of "Combine" are its inputs, the same objects.

    `inputs` are in the order that CNTK stores them, so Python's `times(x, W)` is Times with inputs [W, x].

    `attributes` keep CNTK's v2 keys, made row-major by the readers: a shape is a reversed tuple, an axis is an
    `Axis`, any other vector is a list. The lists with one item per axis (`sharing`, `autoPadding`, `paddingHead`,
    `paddingFoot`, and the `axisVec` of TransposeAxes) are reversed too.
    """

    op: str
    uid: str
    name: str = ""
    inputs: list[GraphVariable] = field(default_factory=list)
    attributes: dict[str, Any] = field(default_factory=dict)
    outputs: list[GraphVariable] = field(default_factory=list)
    block: Block | None = None

    def __repr__(self) -> str:
        return f"Function({self.op} {self.uid} {self.name!r})"
