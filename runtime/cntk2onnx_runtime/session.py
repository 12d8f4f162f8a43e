"""Runs an exported model on values as CNTK's Python API takes them."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

from cntk2onnx_runtime.backend import Backend, Model, OrtBackend
from cntk2onnx_runtime.errors import InputError, SetupError, quoted
from cntk2onnx_runtime.grouping import GroupingBackend, needs_grouping
from cntk2onnx_runtime.inputs import Input
from cntk2onnx_runtime.signature import Entry
from cntk2onnx_runtime.sparse import Array
from cntk2onnx_runtime.values import BATCH_AXIS, DEFAULT_SEQUENCE_AXIS, PackedValue, shape_of, to_array

Lengths = dict[str | None, Array]
"""The sequence lengths on each axis of a call."""


class Session:
    """An exported model, loaded once and safe to call from many threads.

    `model` is the path of an ONNX file, its bytes or an onnx.ModelProto. `device` is "cpu", "cuda" or "cuda:N".
    `threads` limits the threads that one call uses.
    """

    def __init__(self, model: Model, device: str = "cpu", threads: int | None = None) -> None:
        self._attach(OrtBackend(model, device, threads), device)

    @classmethod
    def from_backend(cls, backend: Backend, device: str = "cpu") -> Self:
        """A session on something other than a single ONNX file."""
        session = cls.__new__(cls)
        session._attach(backend, device)
        return session

    def _attach(self, backend: Backend, device: str) -> None:
        self.signature = backend.signature
        self.device = device
        self._grouping = GroupingBackend(backend) if needs_grouping(backend, self.signature) else None
        self._backend = self._grouping or backend
        signature = self._grouping.signature if self._grouping else self.signature
        self._batch_size = signature.batch_size
        self._recurrent = signature.links(recurrent=True)
        self._inputs = {entry.name: Input(entry) for entry in signature.inputs if not entry.is_carried}
        self._has_nothing_to_match = len(self._inputs) == 1 and signature.batch_size is None
        self._reconciled = [(entry, axis) for entry in signature.inputs for axis in entry.reconciled_axes or ()]
        self._outputs = [entry for entry in signature.outputs if not entry.is_carried]
        self._result_tensors = tuple(entry.tensors["values"] for entry in self._outputs)
        self._state_inputs = {
            entry.name: Input(entry) for entry in signature.inputs if entry.is_carried and not entry.recurrent
        }
        self._carried = signature.links(recurrent=False)
        self._lock = threading.Lock()
        self._state: dict[str, Any] = {}
        self.restore_state({})

    def run(self, inputs: Mapping[str, Any], *, keep_on_device: bool = False) -> dict[str, Any]:
        """The outputs by name: an array each, or a PackedValue for sequences.

        With `keep_on_device` the arrays are OrtValues on the session's device, which any session takes as inputs.
        """
        tensors, lengths = self._encode(inputs, self._inputs.values())
        return self._decode(self._execute(tensors, self._result_tensors if keep_on_device else ()), lengths)

    def check(self, inputs: Mapping[str, Any]) -> None:
        """Raises the InputError that `run` would, without running."""
        tensors, _ = self._encode(inputs, self._inputs.values())
        if self._grouping:
            self._grouping.groups(tensors)

    def stream(self) -> Stream:
        """A new, independent stream of chunks."""
        if not self.signature.streaming:
            raise SetupError("the model does not expose its recurrent state: convert it with --streaming")
        return Stream(self)

    def save_state(self, *, copy: bool = True) -> dict[str, Array]:
        """A copy of the random and assigned state, by name. A variable that still has the file's value is left out.

        Without `copy`, here and in `restore_state`, the arrays are shared with the session and must not be changed.
        """
        with self._lock:
            names = {state.entry.tensors["values"]: name for name, state in self._state_inputs.items()}
            return {names[tensor]: _array(value, copy) for tensor, value in self._state.items()}

    def restore_state(self, state: Mapping[str, Any], *, copy: bool = True) -> None:
        """Sets the random and assigned state. Whatever `state` leaves out returns to the file's value."""
        if unknown := [name for name in state if name not in self._state_inputs]:
            raise InputError(f"the model has no state {quoted(unknown)}; its state is {quoted(self._state_inputs)}")
        arrays: dict[str, Any] = {}
        for name, variable in self._state_inputs.items():
            tensor = variable.entry.tensors["values"]
            if name not in state:
                if variable.entry.role == "rng":
                    arrays[tensor] = _saved_rng(variable.entry)
            elif not copy and tensor in self._state and state[name] is self._state.get(tensor):
                arrays[tensor] = state[name]  # A training loop hands back what it was given, on every step.
            else:
                variable.encode(state[name], arrays)
                arrays[tensor] = _array(arrays[tensor], copy)
        with self._lock:
            self._state = arrays

    def _encode(self, inputs: Mapping[str, Any], takers: Iterable[Input]) -> tuple[dict[str, Any], Lengths]:
        if type(inputs) is not dict or inputs.keys() != self._inputs.keys():
            inputs = self._by_name(inputs)
        tensors: dict[str, Any] = {}
        lengths: Lengths = {}
        sizes: dict[str | None, tuple[int, str]] = {}
        for model_input in takers:
            entry = model_input.entry
            rows, given = model_input.encode(inputs[entry.name], tensors)
            if self._has_nothing_to_match:
                return tensors, {} if given is None else {entry.axis: given}
            if entry.layout == "static":
                continue
            batch = rows if given is None or entry.layout == "frames" else len(given)
            if self._batch_size not in (None, batch):
                raise InputError(
                    f"input {entry.name!r} got a batch of {batch}, "
                    f"but the model was exported for a batch of {self._batch_size}"
                )
            if entry.layout != "frames" and sizes.setdefault(None, (batch, entry.name))[0] != batch:
                raise _disagreement(entry, batch, *sizes[None], "a batch of {}")
            axis = entry.axis or ""
            if given is not None and lengths.setdefault(entry.axis, given) is not given:
                _check_same_lengths(entry, given, lengths[entry.axis], sizes[axis][1], "shares its axis with")
            if entry.layout != "batch" and sizes.setdefault(axis, (rows, entry.name))[0] != rows:
                raise _disagreement(entry, rows, *sizes[axis], "{} frames")
        for entry, axis in self._reconciled:
            if entry.axis in lengths and axis in lengths and (lengths[entry.axis] != 1).any():
                _check_same_lengths(entry, lengths[entry.axis], lengths[axis], sizes[axis][1], "is combined with")
        return tensors, lengths

    def _by_name(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The less usual keys: an input's id, and its lengths tensor beside an array."""
        if not isinstance(inputs, Mapping):
            raise InputError(
                f"inputs are a dictionary with the keys {quoted(self._inputs)}, not {type(inputs).__name__}"
            )
        named, unused, missing = {}, dict.fromkeys(inputs), []
        for entry in (model_input.entry for model_input in self._inputs.values()):
            key = entry.name if entry.name in inputs else entry.id
            if key not in inputs:
                missing.append(entry.name)
                continue
            named[entry.name] = inputs[key]
            unused.pop(key, None)
            if (lengths := self._lengths_key(entry)) in inputs and isinstance(inputs[key], np.ndarray):
                pair = inputs[key], inputs[lengths]
                named[entry.name] = PackedValue(*pair) if inputs[key].ndim == 1 else pair
                unused.pop(lengths, None)
        faults = [
            f"{fault} {quoted(names)}"
            for fault, names in (("unknown input", unused), ("no value for input", missing))
            if names
        ]
        if faults:
            raise InputError(f"{' and '.join(faults)}; the model takes {quoted(self._inputs)}")
        return named

    def _lengths_key(self, entry: Entry) -> str:
        """The name of the input's lengths tensor. A portable file has none, but takes the name that others would."""
        if not (self._grouping and entry.keeps_sequences):
            return entry.tensors.get("lengths", "")
        key = next(f"{name}_lengths" for name, each in self._inputs.items() if each.entry.axis == entry.axis)
        return "" if key in self._inputs else key

    def _execute(self, tensors: dict[str, Any], resident: tuple[str, ...]) -> Mapping[str, Any]:
        if not self._state_inputs:
            return self._backend.run(tensors, resident)
        # On the CPU, arrays already share ONNX Runtime's memory in both directions.
        if self.device != "cpu":
            resident += tuple(self._carried.values())
        with self._lock:
            results = self._backend.run(self._state | tensors, resident)
            self._state.update((name, results[output]) for name, output in self._carried.items())
        return results

    def _decode(self, results: Mapping[str, Any], lengths: Lengths) -> dict[str, Any]:
        outputs = {}
        for entry in self._outputs:
            value = results[entry.tensors["values"]]
            axes = (BATCH_AXIS, entry.axis or DEFAULT_SEQUENCE_AXIS)
            if entry.layout == "packed":
                value = PackedValue._unchecked(value, None, results[entry.tensors["lengths"]], axes)
            elif entry.layout == "sequence":
                value = PackedValue._unchecked(None, value, results[entry.tensors["lengths"]], axes)
            elif entry.layout == "frames" and entry.axis in lengths:
                value = PackedValue._unchecked(value, None, lengths[entry.axis], axes)
            outputs[entry.name] = value
        return outputs


class Stream:
    """Feeds a batch of sequences chunk by chunk. The results are the whole sequences', cut at the same places."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._inputs = [Input(each.entry, chunks=True) for each in session._inputs.values()]
        self._carried = session._recurrent
        self._whole = [each.entry for each in self._inputs if each.entry.whole]
        self._lock = threading.Lock()
        self._state: dict[str, Any] = {}
        self._first_given: dict[str, Array] = {}

    def feed(self, chunks: Mapping[str, Any], *, keep_on_device: bool = False) -> dict[str, Any]:
        """Takes the next frames of every sequence, as `Session.run` takes whole ones. There may be none."""
        session = self._session
        tensors, lengths = session._encode(chunks, self._inputs)
        resident = session._result_tensors if keep_on_device else ()
        if session.device != "cpu":
            resident += tuple(self._carried.values())
        with self._lock:
            if self._state and lengths:
                before, now = shape_of(next(iter(self._state.values())))[0], len(next(iter(lengths.values())))
                if before != now:
                    raise InputError(f"the stream holds {before} sequences and got {now}; reset it to start others")
            given = self._unchanged_whole_inputs(tensors) if self._whole else {}
            results = session._execute(self._state | tensors, resident)
            self._first_given = given
            self._state = {name: results[output] for name, output in self._carried.items()}
        return session._decode(results, lengths)

    def _unchanged_whole_inputs(self, tensors: dict[str, Any]) -> dict[str, Array]:
        """The tensors of the inputs that cannot come in chunks. Those on a device are not fetched to be compared."""
        given = dict(self._first_given)
        for entry in self._whole:
            for name in entry.tensors.values():
                if not isinstance(tensor := tensors[name], np.ndarray):
                    continue
                if name not in given:
                    given[name] = tensor.copy()
                elif self._state and not np.array_equal(given[name], tensor, equal_nan=True):
                    raise InputError(
                        f"input {entry.name!r} cannot come in chunks: give all of it on each call, "
                        "or reset the stream to start other sequences"
                    )
        return given

    def reset(self) -> None:
        """The next chunk starts new sequences."""
        with self._lock:
            self._state, self._first_given = {}, {}


def _array(tensor: Any, copy: bool) -> Array:
    array = tensor if type(tensor) is np.ndarray else to_array(tensor)
    return array.copy() if copy else array


def _saved_rng(entry: Entry) -> Array:
    """CNTK's seeds are unsigned; the tensor holds the same bits."""
    return np.array([number % 2**64 for number in entry.initial or (0, 0)], np.uint64).view(np.int64)


def _disagreement(entry: Entry, size: int, wanted: int, other: str, unit: str) -> InputError:
    return InputError(f"input {entry.name!r} got {unit.format(size)}, but {other!r} got {unit.format(wanted)}")


def _check_same_lengths(entry: Entry, given: Array, wanted: Array, other: str, relation: str) -> None:
    if given.tobytes() != wanted.tobytes():
        raise InputError(
            f"input {entry.name!r} got sequences of lengths {np.array2string(given, threshold=16)}, but it "
            f"{relation} {other!r}, which got {np.array2string(wanted, threshold=16)}"
        )
