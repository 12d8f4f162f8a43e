"""Modules that a star import of CNTK's brings along by accident.

Scripts came to rely on them: some of CNTK's own examples use `sys` and never import it.
"""

import importlib
import sys

_BROUGHT_ALONG = {
    "cntk": "C os sys warnings",
    "cntk.debugging": "sys",
    "cntk.io": "cntk np warnings",
    "cntk.layers": "C",
    "cntk.learners": "np warnings",
    "cntk.logging": "os sys time",
    "cntk.losses": "C np",
    "cntk.ops": "np",
    "cntk.ops.functions": "cntk sys warnings",
    "cntk.train": "sys",
    "cntk.train.training_session": "sys",
}
_ALIASES = {"C": "cntk", "np": "numpy"}


def widen_star_imports() -> None:
    for owner, names in _BROUGHT_ALONG.items():
        members = vars(sys.modules[owner])
        members.update({name: importlib.import_module(_ALIASES.get(name, name)) for name in names.split()})
        if "__all__" in members:
            members["__all__"] = [*members["__all__"], *names.split()]
