"""CNTK's ops, each one plain function over core primitives. Shapes, gradients and use inside loops follow from that.

Scripts know `cntk.ops` as the home of the builders, so the attributes of this package are the public names of
`cntk2onnx`. Where a module here has such a name too, import from it: `from cntk2onnx.ops.pooling import ...`.
"""

import importlib.util
import sys
from types import ModuleType
from typing import Any

import cntk2onnx

_ALSO_PUBLIC = frozenset({"convolution", "pooling", "sequence"})


class _Package(ModuleType):
    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _ALSO_PUBLIC:  # Importing a module binds it to its package.
            super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        if name not in _ALSO_PUBLIC and name.isidentifier() and importlib.util.find_spec(f"{__name__}.{name}"):
            return importlib.import_module(f"{__name__}.{name}")
        return getattr(cntk2onnx, name)


sys.modules[__name__].__class__ = _Package
