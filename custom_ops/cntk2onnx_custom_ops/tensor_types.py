"""Type variables for the ops' signatures."""

from typing import TypeVar, Union

from onnxscript import DOUBLE, FLOAT, FLOAT16, INT64

# onnxscript does not understand the `|` form of a union.
Real = TypeVar("Real", bound=Union[FLOAT16, FLOAT, DOUBLE])  # noqa: UP007
Number = TypeVar("Number", bound=Union[FLOAT16, FLOAT, DOUBLE, INT64])  # noqa: UP007
