"""The shape, data type and dynamic axes of outputs, found by running each op on symbolic operands.

A graph under construction has open placeholders, so types may be partly unknown, and a shape may be only a guess.
What depends on no placeholder is settled and is never looked at again. The rest holds until the next edit.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from cntk2onnx import core
from cntk2onnx.core import DType
from cntk2onnx.core.node import Array, topological
from cntk2onnx.errors import Error, UnsupportedError
from cntk2onnx.graph.attributes import hashable
from cntk2onnx.graph.axis import BATCH_AXIS, AxisKind, GraphAxis
from cntk2onnx.graph.edit import STORED
from cntk2onnx.graph.index import GraphIndex
from cntk2onnx.graph.model import FREE, INFERRED, GraphFunction, GraphVariable, Kind
from cntk2onnx.graph.recurrences import DELAYS, solve_shapes
from cntk2onnx.lowering.boundary import Boundary
from cntk2onnx.lowering.ops import sizes
from cntk2onnx.lowering.ops.context import Context
from cntk2onnx.lowering.ops.operand import Operand
from cntk2onnx.lowering.ops.registry import Op
from cntk2onnx.lowering.ops.user import USER_FUNCTION
from cntk2onnx.lowering.steps import Step, Steps, components
from cntk2onnx.lowering.translation import type_of
from cntk2onnx.lowering.walk import Walk, find_op

Axes = tuple[GraphAxis, ...]
Type = tuple[tuple[int, ...] | None, DType | None, Axes | None]

_UNKNOWN: Type = (None, None, None)
_OPEN_AXIS = GraphAxis.sequence("<the axis of a placeholder>")


@dataclass(slots=True)
class _Finding:
    valid_until: float
    """The count of edits at which it was made, or infinity once it is settled."""
    guessed: bool = False
    origin: weakref.ref[GraphVariable] | None = None
    """For a block's output or placeholder, the variable that it stands for."""
    shown: tuple[int, ...] | None = None
    """The shape as CNTK reports it, if some sizes follow from inferred ones. To us those are free or unknown."""


_findings: weakref.WeakKeyDictionary[GraphVariable, _Finding] = weakref.WeakKeyDictionary()
_edits = 0
_recalled: dict[object, list[Type]] = {}
_MAX_RECALLED = 4096


def infer_types(variables: Iterable[GraphVariable]) -> None:
    """Brings the types of the variables, and of all that they depend on, up to date. Raises on a mismatch."""
    if stale := [x for x in variables if not _is_current(x) and x.owner is not None]:
        _Inference().run(stale)


def note_edit() -> None:
    """Marks every type that is not settled as out of date."""
    global _edits
    _edits += 1


def forget_types(root: GraphFunction, settled: bool = False) -> None:
    """Like `note_edit`, for one graph. Its settled types must go too if an edit was undone."""
    for variable in GraphIndex(root).variables:
        if settled or _valid_until(variable) < math.inf:
            _findings.pop(variable, None)


def is_bound(placeholder: GraphVariable) -> bool:
    """Whether a block has given it a type."""
    return placeholder in _findings


def shown_shape(variable: GraphVariable) -> tuple[int, ...] | None:
    """Its shape, with INFERRED for each size that follows from an inferred one."""
    finding = _findings.get(_origin(variable))
    return (finding and finding.shown) or variable.shape


def _is_current(variable: GraphVariable) -> bool:
    finding = _findings.get(variable)
    return finding is not None and finding.valid_until >= _edits


def _valid_until(variable: GraphVariable) -> float:
    if variable in _findings:
        return max(_findings[variable].valid_until, _edits)
    return math.inf if variable.kind in (Kind.INPUT, *STORED) and _has_shape(variable) else _edits


def _is_guessed(variable: GraphVariable) -> bool:
    return variable in _findings and _findings[variable].guessed


def _origin(variable: GraphVariable) -> GraphVariable:
    finding = _findings.get(variable)
    return (finding and finding.origin and finding.origin()) or variable


def _has_shape(variable: GraphVariable) -> bool:
    """An inferred dimension of an input is decided by the data, like a free one."""
    return variable.shape is not None and (INFERRED not in variable.shape or variable.kind == Kind.INPUT)


def _type(variable: GraphVariable) -> Type:
    return variable.shape, variable.dtype, variable.dynamic_axes


def _has_more_ones(shape: tuple[int, ...] | None, other: tuple[int, ...] | None) -> bool:
    """Whether `shape` is `other` with axes of size 1 in front."""
    if shape is None or other is None or len(shape) <= len(other):
        return False
    return shape == (1,) * (len(shape) - len(other)) + other


def _is_delay(variable: GraphVariable) -> bool:
    owner = variable.owner
    return owner is not None and owner.op in DELAYS and len(owner.inputs) == 2


class _Inference:
    def __init__(self) -> None:
        self._bound: dict[GraphVariable, GraphVariable] = {}
        index = GraphIndex(GraphFunction("Combine", ""))  # An empty walk, for its `apply` and `blame` alone.
        self._walk = Walk(index, Steps(index, []), Context())
        self._is_draft = False

    def run(self, variables: Sequence[GraphVariable]) -> None:
        """CNTK sizes parameters in its first pass over a graph, when a recurrence may not have its full rank yet.

        A Dense layer behind attention over a window thus gets weights for (n,), although it reads (1, 1, n). Where
        that happens, our first pass is a draft that sizes the parameters likewise, and a second one finds the types.
        """
        parts = list(components(variables, self._stale_sources))
        try:
            self._pass(parts, first=True)
        except Error:
            if not self._is_draft:
                raise
        if self._is_draft:
            for variable in itertools.chain(*parts):
                _findings.pop(variable, None)
            self._pass(parts, first=False)

    def _pass(self, parts: Sequence[list[GraphVariable]], first: bool) -> None:
        for part in parts:
            if len(part) > 1 or part[0] in self._sources(part[0]):
                self._cycle(part, first)
            elif not _is_current(part[0]):
                self._update(part[0])

    def _sources(self, variable: GraphVariable) -> Sequence[GraphVariable]:
        owner = variable.owner
        if owner is None:
            return [self._bound[variable]] if variable in self._bound else []
        if owner.block is None:
            return owner.inputs
        self._bound.update(zip(owner.block.placeholders, owner.inputs, strict=True))
        return [owner.block.root.outputs[owner.outputs.index(variable)]]

    def _stale_sources(self, variable: GraphVariable) -> list[GraphVariable]:
        return [x for x in self._sources(variable) if (x.owner or x in self._bound) and not _is_current(x)]

    def _update(self, variable: GraphVariable) -> None:
        if variable.owner is not None and variable.owner.block is None:
            self._apply(variable.owner)
            return
        source = _origin(self._sources(variable)[0])
        variable.shape, variable.dtype, variable.dynamic_axes = _type(source)
        variable.is_sparse, variable.needs_gradient = source.is_sparse, source.needs_gradient
        _findings[variable] = _Finding(_valid_until(source), _is_guessed(source), weakref.ref(source))

    def _cycle(self, members: list[GraphVariable], first_pass: bool) -> None:
        """Guesses the shapes of the delays from what the body gives without them, then checks the body."""
        delays = [x for x in members if _is_delay(x)]
        inside, body = set(members), dict.fromkeys(x for x in members if not _is_delay(x))
        parts = components(body, lambda x: [y for y in self._sources(x) if y in body])
        order = [x for part in parts for x in part] + delays
        outside = {_origin(y) for x in members for y in self._sources(x) if y not in inside}
        for variable in members:
            variable.shape, variable.dtype, variable.dynamic_axes = _UNKNOWN
            _findings[variable] = _Finding(_edits, guessed=True)
        is_open = any(_is_guessed(x) or not (_has_shape(x) or x.kind in STORED) for x in outside)

        def try_body(assumed: Mapping[GraphVariable, Type]) -> dict[GraphVariable, Type]:
            for delay, each in assumed.items():
                delay.shape, delay.dtype, delay.dynamic_axes = each
            for variable in order:
                self._update(variable)
            for delay in delays:
                delay.shape = assumed[delay][0] if delay.shape is None else delay.shape
            return {delay: _type(delay) for delay in delays}

        def from_initial_states(assumed: Mapping[GraphVariable, Type]) -> dict[GraphVariable, Type]:
            unsized = [x for x in delays if assumed[x][0] is None and not is_open]
            return {x: (_origin(self._sources(x)[1]).shape, *assumed[x][1:]) for x in unsized}

        solve_shapes(delays, dict.fromkeys(delays, _UNKNOWN), try_body, from_initial_states)
        if is_open:
            return
        guesses = {x: x.shape for x in members}
        try:
            _findings.update((x, _Finding(_edits)) for x in delays)
            for variable in order:
                self._update(variable)
        except Error:
            for variable in members:
                del _findings[variable]
            raise
        valid_until = min(map(_valid_until, outside), default=math.inf)
        for variable in members:
            _findings[variable].valid_until = valid_until
        grown = [x for x in members if _has_more_ones(x.shape, guesses[x])]
        if first_pass and any(map(_is_delay, grown)):
            self._is_draft = True
            for variable in grown:
                variable.shape = guesses[variable]

    def _apply(self, function: GraphFunction) -> None:
        # Where an automatic crop lies depends on the graph above it, but its size does not.
        attributes = {"offset": [0, 0], **function.attributes} if function.op == "Crop" else function.attributes
        step = Step(function, function.op, attributes, [_origin(x) for x in function.inputs])
        op, guessed = find_op(step), any(map(_is_guessed, step.inputs))
        types = [_type(x) for x in function.outputs]  # An op that we cannot run keeps what was declared for it.
        if op is not None:
            if not guessed or step.op in DELAYS:  # A cycle stays a guess until its initial states have a size.
                self._size_parameters(step, op)
            found = None
            if all(map(_has_shape, step.inputs)):
                with suppress(Error if guessed else UnsupportedError):
                    found = self._recall_or_run(step)
            guessed |= found is None
            dtype = attributes.get("newDataType") if step.op == "Cast" else _common_dtype(step.inputs)
            types = found or [(self._guess(step, op), dtype, None)] * len(types)
        # A user function that we cannot run may yet be registered.
        valid_until = min(map(_valid_until, step.inputs), default=math.inf) if op is not None else _edits
        for output, (shape, dtype, axes) in zip(function.outputs, types, strict=True):
            output.shape, output.dtype, output.dynamic_axes = shape, dtype, axes
            output.needs_gradient = function.op != "StopGradient" and any(x.needs_gradient for x in step.inputs)
            _findings[output] = _Finding(valid_until, guessed)
        if op is not None and any(shape is None or FREE in shape for shape, _, _ in types):
            self._note_inferred_sizes(step)

    def _note_inferred_sizes(self, step: Step) -> None:
        """Runs the op with a symbol for each inferred size, to see which sizes of its outputs depend on one."""
        shapes = {x: shown_shape(x) for x in step.inputs}
        if None in shapes.values() or not any(INFERRED in (shape or ()) for shape in shapes.values()):
            return
        with suppress(Error):
            operands = _operands(step.inputs, (BATCH_AXIS, _OPEN_AXIS))
            sizes = (pair for x, shape in shapes.items() for pair in zip(shape or (), operands[x].shape, strict=True))
            symbols = {symbol for size, symbol in sizes if size == INFERRED}
            for output, value in self._walk.apply(step, operands).items():
                _findings[output].shown = tuple(
                    n if isinstance(n, int) else FREE if symbols.isdisjoint(topological([n])) else INFERRED
                    for n in value.shape
                )

    def _size_parameters(self, step: Step, op: Op) -> None:
        sizer = sizes.broadcast if op.broadcasts else sizes.SIZERS.get(step.op)
        shapes = [x.shape for x in step.inputs if x.shape is not None]
        if sizer is None or len(shapes) < len(step.inputs) or all(map(_has_shape, step.inputs)):
            return
        with self._walk.blame(step):
            for variable, shape in zip(step.inputs, sizer(self._walk.call(step), *shapes), strict=True):
                if variable.initializer is not None and variable.value is None:
                    if INFERRED not in shape:
                        if variable.dtype is None:
                            dtype = _common_dtype(step.inputs)
                            variable.dtype = core.FLOAT32 if dtype is None else dtype
                        variable.value = variable.initializer(shape).astype(variable.dtype)
                    variable.shape = shape

    def _recall_or_run(self, step: Step) -> list[Type] | None:
        """Layers repeat the same few ops on the same types, and a cycle repeats them until its shapes settle."""
        if step.op == USER_FUNCTION:
            return self._run(step)
        inputs = ((step.inputs.index(x), x.kind, _type(x), hashable(_scalar(x))) for x in step.inputs)
        key = step.op, hashable(step.attributes), len(step.function.outputs), *inputs
        if (types := _recalled.get(key)) is None and (types := self._run(step)):
            given = {axis for x in step.inputs for axis in x.dynamic_axes or ()}
            if all(given.issuperset(axes or ()) for _, _, axes in types):  # A new axis is named after its own op.
                if len(_recalled) >= _MAX_RECALLED:
                    _recalled.clear()
                _recalled[key] = types
        return types

    def _run(self, step: Step) -> list[Type] | None:
        """An operand whose dynamic axes are open is tried with each kind, until the op accepts one."""
        open_count = len({x for x in step.inputs if x.dynamic_axes is None})
        sequences = [x.dynamic_axes for x in step.inputs if len(x.dynamic_axes or ()) > 1]
        trials = [(BATCH_AXIS, _OPEN_AXIS), *sequences[:1], (BATCH_AXIS,), ()] if open_count else [()]
        errors = []
        for assumed in trials:
            try:
                outputs = self._walk.apply(step, _operands(step.inputs, assumed or ())).values()
            except Error as error:
                errors.append(error)
                continue
            types: list[Type] = []
            for shape, dtype, axes in map(type_of, outputs):
                open_axes = open_count and (len(assumed or ()) < 2 or any(_OPEN_AXIS.name in a.name for a in axes))
                open_dtype = step.inputs and step.op != "Cast" and _common_dtype(step.inputs) is None
                types.append((shape, None if open_dtype else dtype, None if open_axes else axes))
            return types
        if open_count > 1 and step.op in sizes.SIZERS:
            return None  # The op needs to know which operand is the parameter, and that is still open.
        raise errors[0]

    def _guess(self, step: Step, op: Op) -> tuple[int, ...] | None:
        usable = [x for x in step.inputs if (_has_shape(x) if op.broadcasts else x.shape is not None)]
        with suppress(Error), self._walk.blame(step):
            operands = _operands(usable, None)
            guess = op.suggest(self._walk.call(step), [operands.get(x) for x in step.inputs])
            if guess is not None:
                shape = type_of(guess)[0]
                says_nothing = op.broadcasts and math.prod(shape) == 1
                return None if says_nothing or (FREE in shape and not all(map(_has_shape, usable))) else shape
        return None


def _common_dtype(variables: Sequence[GraphVariable]) -> DType | None:
    """Constants take the type of the other operands, so they count only if there are none."""
    deciding = [x for x in variables if x.kind != Kind.CONSTANT] or variables
    return next((x.dtype for x in deciding if x.dtype is not None), None)


def _scalar(x: GraphVariable) -> Array | None:
    """The value of a constant that is one number. Some ops take a count that way, so it can decide a shape."""
    return x.value if x.kind == Kind.CONSTANT and x.value is not None and x.value.size == 1 else None


def _operands(variables: Sequence[GraphVariable], open_axes: Axes | None) -> dict[GraphVariable, Operand]:
    """Symbolic values of the variables' types. Without `open_axes` they are all static, for their shapes alone."""
    boundary, fallback = Boundary(), _common_dtype(variables)
    fallback = core.FLOAT32 if fallback is None else fallback
    operands = {}
    for x in variables:
        if (scalar := _scalar(x)) is not None:
            operands[x] = Operand.static(core.constant(scalar))
            continue
        axes = open_axes if x.dynamic_axes is None or open_axes is None else x.dynamic_axes
        sequence = next((axis.name for axis in axes or () if axis.kind == AxisKind.SEQUENCE), None)
        layout, dtype = boundary.layout(sequence) if axes else None, fallback if x.dtype is None else x.dtype
        operands[x] = boundary.feed("data", x.uid, x.name, layout, x.shape or (), dtype).operand()
    return operands
