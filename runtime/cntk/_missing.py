"""Names of CNTK's that we cannot offer. They exist, so that imports work, and calling one says what to do instead."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from cntk2onnx.errors import UnsupportedError


def missing(name: str, why_and_instead: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(f"{name} is not available: {why_and_instead}")

    refuse.__name__, refuse.__doc__ = name, f"Not available: {why_and_instead}"
    return refuse


_COMPILED = "compiled ops need CNTK's C++ library. Write the op as a UserFunction, or build it from other ops"

register_native_user_function = missing("register_native_user_function", _COMPILED)
native_user_function = missing("native_user_function", _COMPILED)
custom_proxy_op = missing("custom_proxy_op", _COMPILED)
lattice_sequence_with_softmax = missing(
    "lattice_sequence_with_softmax",
    "it needs CNTK's speech lattices. Train with cross_entropy_with_softmax, or with forward_backward for CTC",
)
install_samples = missing("install_samples", "the samples are in the folders Examples and Tutorials of CNTK's sources")
debug_model = missing(
    "debug_model", "a graph runs as a whole. Evaluate its inner nodes with combine(logging.get_node_outputs(model))"
)
