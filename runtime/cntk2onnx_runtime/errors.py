"""What can go wrong in running a model. All derive from ValueError, which the command line prints as a message."""

from collections.abc import Iterable


def quoted(names: Iterable[object]) -> str:
    """A list of names for a message."""
    return ", ".join(map(repr, names)) or "none"


class SetupError(ValueError):
    """The model cannot be loaded, or ONNX Runtime or the requested device is missing."""


class InputError(ValueError):
    """The values do not fit the model's inputs. Nothing has run, and no state has changed."""


class RunError(ValueError):
    """ONNX Runtime failed on values that passed the checks."""


class DataError(ValueError):
    """A data file is malformed, or does not fit the model."""
