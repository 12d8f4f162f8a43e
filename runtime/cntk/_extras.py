"""Libraries that only some scripts need."""

import importlib
from typing import Any


def extra(module: str, name: str) -> Any:
    """Imports a module that the extra `name` installs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(f'this needs {error.name}; install it with: pip install "cntk2onnx[{name}]"') from None
