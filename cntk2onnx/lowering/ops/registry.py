"""From the name of a CNTK op to the function that translates it."""

from __future__ import annotations

import functools
import importlib
import inspect
import math
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from cntk2onnx import core
from cntk2onnx.errors import GraphError
from cntk2onnx.lowering import ops
from cntk2onnx.lowering.ops.context import Call
from cntk2onnx.lowering.ops.operand import Operand, elementwise

Translator = Callable[..., Operand | tuple[Operand, ...]]
"""(call, *operands) to the op's outputs."""
T = TypeVar("T", bound=Translator)


@dataclass(frozen=True)
class Op:
    translate: Translator
    broadcasts: bool = False
    """Its output is at least as large as each operand, so one known operand suggests the shape of a recurrence."""
    guess: Callable[..., Operand | None] | None = None
    """(call, *operands), some of them None, to something of the output's shape: another way to size a recurrence."""
    assigns: tuple[int, ...] = ()
    """The inputs that it overwrites, through `Context.assigned`."""
    assigns_in_training: tuple[int, ...] = ()
    along_sequence: bool = False
    """It needs whole sequences, so it can neither sit in a loop nor stream."""
    arity: int | None = None
    """How many operands it takes, where the signature of `translate` does not tell."""

    @functools.cached_property
    def _operand_counts(self) -> tuple[int, float]:
        if self.arity is not None:
            return self.arity, self.arity
        operands = list(inspect.signature(self.translate).parameters.values())[1:]
        single = [x for x in operands if x.kind is x.POSITIONAL_OR_KEYWORD]
        has_more = any(x.kind is x.VAR_POSITIONAL for x in operands)
        return sum(x.default is x.empty for x in single), math.inf if has_more else len(single)

    def check_count(self, count: int) -> None:
        least, most = self._operand_counts
        if not least <= count <= most:
            wanted = least if least == most else f"at least {least}" if count < least else f"at most {most}"
            raise GraphError(f"the number of its inputs must be {wanted}, not {count}")

    def suggest(self, call: Call, operands: Sequence[Operand | None]) -> Operand | None:
        """Something of the output's likely shape, while some operands are unknown."""
        if self.broadcasts and (known := [x for x in operands if x is not None]):
            return elementwise(lambda *values: core.total(values), *known)
        return self.guess(call, *operands) if self.guess else None


_ops: dict[str, Op] = {}


def cntk_op(
    *names: str,
    broadcasts: bool = False,
    guess: Callable[..., Operand | None] | None = None,
    assigns: tuple[int, ...] = (),
    assigns_in_training: tuple[int, ...] = (),
    along_sequence: bool = False,
    arity: int | None = None,
) -> Callable[[T], T]:
    """Registers a translator. The first line of its docstring goes into the table of ops."""

    def register(translate: T) -> T:
        for name in names:
            _ops[name] = Op(translate, broadcasts, guess, assigns, assigns_in_training, along_sequence, arity)
        return translate

    return register


@functools.cache
def all_ops() -> Mapping[str, Op]:
    for module in pkgutil.iter_modules(ops.__path__):
        importlib.import_module(f"{ops.__name__}.{module.name}")
    return _ops
