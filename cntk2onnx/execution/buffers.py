"""Stored values in ONNX Runtime's memory, and a session that reads and writes them where they are."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from cntk2onnx.core.node import Array
from cntk2onnx.graph.model import GraphVariable, Resident
from cntk2onnx_runtime.backend import OrtBackend, import_onnxruntime, parse_device
from cntk2onnx_runtime.errors import RunError
from cntk2onnx_runtime.values import is_resident

Content: TypeAlias = Array | Resident | None


class Buffer(Resident):
    """One tensor on one device.

    A training step reads a variable from one buffer and writes it into a second, and the next step swaps the two. So
    nothing is allocated or copied, and a step that fails changes nothing. A buffer that is `lent` is known to someone
    besides its variable, and is never written again.
    """

    __slots__ = ("_array", "device", "lent", "spare", "tensor")

    def __init__(self, array: Array, device: str, *, lent: bool) -> None:
        """On the CPU it shares the array's memory."""
        self.device, self.lent = device, lent
        self.spare: Buffer | None = None
        self.tensor = import_onnxruntime().OrtValue.ortvalue_from_numpy(array, *parse_device(device))
        self._array = array if lent or device == "cpu" else None

    def read(self) -> Array:
        self.lent = True
        return self.peek()

    def peek(self) -> Array:
        """The value for use right now. A later step may overwrite the array."""
        array = self.tensor.numpy() if self._array is None else self._array
        if self.lent:
            self._array = array
        return array

    def viewed_as(self, shape: Sequence[int]) -> Any:
        """The tensor, or on the CPU its memory under another shape."""
        if self.device != "cpu":
            return self.tensor
        return import_onnxruntime().OrtValue.ortvalue_from_numpy(self.peek().reshape(shape))

    def successor(self, variable: GraphVariable) -> Buffer:
        """Where to write the variable's next value."""
        if self.spare is None:
            self.spare = Buffer(np.zeros(self.tensor.shape(), variable.dtype), self.device, lent=False)
        return self.spare

    def hand_over(self, variable: GraphVariable, successor: Buffer) -> None:
        variable.content, self.spare = successor, None
        successor.spare = None if self.lent else self


def peek(content: Content) -> Any:
    return content.peek() if type(content) is Buffer else content


def read(content: Content) -> Any:
    return content.read() if type(content) is Buffer else content


def on_device(variable: GraphVariable, content: Content, device: str) -> Buffer:
    """A buffer with `content`. If that is the variable's, the buffer takes its place, so that it is sent only once."""
    if type(content) is Buffer and content.device == device:
        return content
    buffer = Buffer(np.asarray(read(content), order="C"), device, lent=True)
    if variable.content is content:
        variable.content = buffer
    return buffer


def write_rows(variable: GraphVariable, numbers: Array, rows: Array) -> None:
    """Changes some rows of a table on the CPU. The table is copied only if someone else can see it."""
    table = variable.content
    if type(table) is not Buffer or table.lent or table.device != "cpu":
        table = variable.content = Buffer(np.array(peek(table), order="C"), "cpu", lent=False)
    table.peek()[numbers] = rows


class BoundSession:
    """Runs a graph whose state inputs and outputs stay bound to buffers from one call to the next."""

    def __init__(self, backend: OrtBackend, state: Sequence[str], written: Sequence[str], results: Sequence[str]):
        """The arguments name tensors: the inputs and the outputs that are buffers, and the outputs for the caller."""
        self._session, self._results = backend.session, results
        self._inputs, self._names = len(state), [*state, *written]
        self._shapes = {output.name: output.shape for output in self._session.get_outputs()}
        # The buffers swap roles on every step, so two bindings take turns, and neither has to change.
        self._turns: list[tuple[Any, list[Buffer | None]]] = [
            (self._session.io_binding(), [None] * len(self._names)) for _ in range(2)
        ]

    def run(self, tensors: Mapping[str, Any], buffers: Sequence[Buffer]) -> dict[str, Array]:
        """`buffers` is a list with those of the state, and then those to write."""
        self._turns.reverse()
        binding, bound = self._turns[0]
        try:
            for name in self._results:  # Their sizes change, so they are bound anew. Bound first, they come first.
                binding.bind_output(name)
            if bound != buffers:
                for place, (name, buffer) in enumerate(zip(self._names, buffers, strict=True)):
                    if bound[place] is buffer:
                        continue
                    if place < self._inputs:
                        binding.bind_ortvalue_input(name, buffer.tensor)
                    else:
                        binding.bind_ortvalue_output(name, buffer.viewed_as(self._shapes[name]))
                    bound[place] = buffer
            for name, tensor in tensors.items():
                (binding.bind_ortvalue_input if is_resident(tensor) else binding.bind_cpu_input)(name, tensor)
            self._session.run_with_iobinding(binding)
        except Exception as error:  # ONNX Runtime's exceptions share no narrower base.
            raise RunError(f"ONNX Runtime failed on these inputs: {error}") from error
        outputs = binding.get_outputs_as_ortvaluevector()
        return {name: outputs[place].numpy().copy() for place, name in enumerate(self._results)}
