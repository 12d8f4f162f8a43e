"""The name of CNTK's compiled module, from which its examples import functions such as `set_fixed_random_seed`."""

from typing import Any

from cntk import cntk_py


def __getattr__(name: str) -> Any:
    if name.startswith("__") and name != "__all__":
        raise AttributeError(name)
    return getattr(cntk_py, name)
