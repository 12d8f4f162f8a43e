"""A user function's `forward` and `backward` as core nodes, and the checks on what they return."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from cntk2onnx import core
from cntk2onnx.core import DType, Node
from cntk2onnx.core.node import Array, computed_as
from cntk2onnx.core.primitives.foreign import PythonCall, no_gradient, result
from cntk2onnx.errors import GraphError
from cntk2onnx.lowering.ops.context import Call
from cntk2onnx.lowering.ops.layout import Layout, SequenceLayout
from cntk2onnx.lowering.ops.operand import Level, Operand, level_of
from cntk2onnx_runtime.values import to_array

_PARTS = 3
"""Each output comes back as its rows, its lengths and its shape. The state follows the last."""
_LEADING = {Level.STATIC: (), Level.SAMPLE: ("batch",), Level.FRAME: ("time",)}


@dataclass(frozen=True)
class Declaration:
    """What `infer_outputs` said about one output."""

    name: str
    shape: tuple[int, ...]
    dtype: DType
    level: Level
    axis: str
    like: int | None
    """The input whose dynamic axes it shares."""
    needs_gradient: bool


class Code(Protocol):
    """A user function on values as CNTK's Python API has them: an array, or a list of arrays for sequences."""

    label: str
    op_name: str
    outputs: Sequence[Declaration]

    def forward(self, arguments: Sequence[Any], retain: bool) -> tuple[Any, Sequence[Any]]: ...

    def backward(self, state: Any, gradients: Sequence[Any], wanted: Sequence[int]) -> Mapping[int, Any]: ...


@dataclass(frozen=True)
class _Rows:
    rows: Array
    """Without an axis of rows if the value is static."""
    lengths: Array | None
    dtype: DType

    def for_user(self) -> Any:
        """A copy, because later stages still read the original."""
        rows = self.rows.astype(self.dtype)
        return rows if self.lengths is None else np.split(rows, self.lengths.cumsum()[:-1])

    @property
    def batch(self) -> int:
        return len(self.rows if self.lengths is None else self.lengths)


def call_python(call: Call, code: Code, operands: Sequence[Operand]) -> tuple[Operand, ...]:
    call.context.mixes_batch = True
    return _Crossing(code, operands, call.context.training).outputs(operands)


class _Crossing:
    """One use of a user function. The graph passes it the rows of each input, and then the lengths of sequences."""

    def __init__(self, code: Code, operands: Sequence[Operand], training: bool) -> None:
        self._code, self._training = code, training
        self._inputs = [(level_of(x.layout), x.dtype) for x in operands]

    def outputs(self, operands: Sequence[Operand]) -> tuple[Operand, ...]:
        code = self._code
        primitive = PythonCall(_PARTS * len(code.outputs) + 1, self._gradients, self._forward, code.op_name, code.label)
        node = primitive(
            *(x.all_rows() if x.layout else x.only_row() for x in operands),
            *(x.layout.lengths for x in operands if isinstance(x.layout, SequenceLayout)),
        )
        batch = next((x.layout.batch for x in operands if x.layout), None)
        new_axes: dict[str, Layout] = {}
        outputs = []
        for i, declared in enumerate(code.outputs):
            rank = len(declared.shape)
            sizes = result(node, _PARTS * i + 2, core.INT64, (rank + 1,))
            rows, *found = (core.take(sizes, core.as_node(axis)) for axis in range(rank + 1))
            shape = [n if n >= 0 else size for n, size in zip(declared.shape, found, strict=True)]
            if declared.level == Level.STATIC:
                outputs.append(Operand.static(result(node, _PARTS * i, declared.dtype, shape)))
                continue
            layout = Layout(batch := batch or rows)
            if declared.like is not None:
                layout = operands[declared.like].layout or layout
            elif declared.level == Level.FRAME:
                lengths = result(node, _PARTS * i + 1, core.INT64, (batch,))
                layout = new_axes.setdefault(declared.axis, SequenceLayout.of(declared.axis, lengths))
            outputs.append(Operand.of(result(node, _PARTS * i, declared.dtype, (layout.rows, *shape)), layout))
        return tuple(outputs)

    def _forward(self, *tensors: Array) -> list[Any]:
        lengths = iter(tensors[len(self._inputs) :])
        inputs = [
            _Rows(rows, next(lengths) if level == Level.FRAME else None, dtype)
            for rows, (level, dtype) in zip(tensors, self._inputs, strict=False)
        ]
        state, returned = self._code.forward([x.for_user() for x in inputs], self._training)

        batch = next((x.batch for x, (level, _) in zip(inputs, self._inputs, strict=True) if level), None)
        new_axes: dict[str, Array | None] = {}
        outputs, results = [], list[Any]()
        for declared, value in zip(self._code.outputs, returned, strict=True):
            what = f"{self._code.label} returned, for its output {declared.name!r},"
            output = _checked(what, value, declared.level, declared.shape, declared.dtype)
            if declared.like is not None:
                like = inputs[declared.like]
                _check_layout(what, output, like.batch, like.lengths)
            elif declared.level:
                batch = batch or output.batch
                _check_layout(what, output, batch, new_axes.setdefault(declared.axis, output.lengths))
            outputs.append(output)
            sizes = output.rows.shape if declared.level else (1, *output.rows.shape)
            results += [output.rows, output.lengths, np.array(sizes, np.int64)]
        return [*results, (state, inputs, outputs)]

    def _gradients(self, call: Node, given: Mapping[int, Node], active: Container[Node]) -> Iterator[tuple[Node, Node]]:
        code = self._code
        arrived = {index // _PARTS: g for index, g in given.items() if code.outputs[index // _PARTS].needs_gradient}
        wanted = [i for i in range(len(self._inputs)) if call.inputs[i] in active]
        if not arrived:
            return

        def backward(kept: tuple[Any, list[_Rows], list[_Rows]], *tensors: Array) -> list[Array]:
            return self._backward(*kept, dict(zip(arrived, tensors, strict=True)), wanted)

        kept = result(call, _PARTS * len(code.outputs), core.BOOL, ())
        node = PythonCall(len(wanted), no_gradient, backward, code.op_name, code.label)(kept, *arrived.values())
        for position, x in enumerate(call.inputs[i] for i in wanted):
            yield x, result(node, position, x.dtype, x.shape)

    def _backward(
        self, state: Any, inputs: list[_Rows], outputs: list[_Rows], arrived: Mapping[int, Array], wanted: list[int]
    ) -> list[Array]:
        gradients = [
            _Rows(arrived[i] if i in arrived else np.zeros_like(y.rows), y.lengths, y.dtype).for_user()
            for i, y in enumerate(outputs)
        ]
        returned = self._code.backward(state, gradients, wanted)
        results = []
        for i in wanted:
            x, level = inputs[i], self._inputs[i][0]
            if returned.get(i) is None:
                results.append(np.zeros_like(x.rows))
                continue
            what = f"{self._code.label} returned, for the gradient of its input {i},"
            gradient = _checked(what, returned[i], level, x.rows.shape[bool(level) :], x.dtype)
            if level:
                _check_layout(what, gradient, x.batch, x.lengths)
            results.append(gradient.rows)
        return results


def _checked(what: str, value: Any, level: Level, shape: tuple[int, ...], dtype: DType) -> _Rows:
    """As in CNTK, a result is read like data for an input: it takes the declared type, and may lack outer axes."""
    if value is None:
        raise GraphError(f"{what} nothing")
    if level == Level.FRAME and isinstance(value, np.ndarray) and value.dtype != object and value.ndim < len(shape) + 2:
        value = [value]
    if level == Level.FRAME and not (np.iterable(value) and len(value := list(value))):
        raise GraphError(f"{what} no sequences, but the variable has a sequence axis")
    parts = []
    for part in value if level == Level.FRAME else [value]:
        try:
            array = _with_row_axis(to_array(part), level, shape)
        except ValueError as error:
            raise GraphError(f"{what} a ragged list, where one array of samples of shape {shape} belongs") from error
        if array.dtype.kind not in "biuf":
            raise GraphError(f"{what} {array.dtype} values, but the declared type is {dtype}")
        sample = array.shape[bool(level) :]
        if array.ndim != len(shape) + bool(level) or any(0 <= n != m for n, m in zip(shape, sample, strict=True)):
            wanted = ", ".join([*_LEADING[level], *(str(n) if n >= 0 else "any" for n in shape)])
            kind = "a sequence" if level == Level.FRAME else "an array"
            raise GraphError(f"{what} {kind} of shape {np.shape(part)}, but the declared shape is ({wanted})")
        parts.append(np.array(array, computed_as(dtype), order="C"))
    if level != Level.FRAME:
        return _Rows(parts[0], None, dtype)
    if not all(map(len, parts)):
        raise GraphError(f"{what} an empty sequence")
    if len({part.shape[1:] for part in parts}) > 1:
        raise GraphError(f"{what} sequences whose samples differ in shape")
    return _Rows(np.concatenate(parts), np.array([len(part) for part in parts], np.int64), dtype)


def _with_row_axis(array: Array, level: Level, shape: tuple[int, ...]) -> Array:
    """A lone sample is one row. A sample, or a static value, may also come wrapped in an axis of size 1."""
    if level == Level.FRAME and shape == (1,) and array.ndim == 1:
        return array[:, None]
    if level == Level.STATIC and array.ndim == len(shape) + 1 and len(array) == 1:
        return array.squeeze(0)
    if level and array.ndim == len(shape):
        return array[None]
    if level == Level.SAMPLE and array.ndim == len(shape) + 2 and array.shape[1] == 1:
        return array[:, 0]
    return array


def _check_layout(what: str, value: _Rows, batch: int, lengths: Array | None) -> None:
    if value.batch != batch:
        raise GraphError(f"{what} a batch of {value.batch}, but it was given a batch of {batch}")
    if value.lengths is not None and lengths is not None and not np.array_equal(value.lengths, lengths):
        got, expected = (np.array2string(x, threshold=16) for x in (value.lengths, lengths))
        raise GraphError(f"{what} sequences of lengths {got}, but those on its declared axis have {expected}")
