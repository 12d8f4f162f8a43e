"""CNTK used these to give the results of its C++ code their Python classes. Ours have them from the start."""

from typing import TypeVar

Wrapped = TypeVar("Wrapped")


def typemap(f: Wrapped) -> Wrapped:
    return f


def map_if_possible(obj: object) -> None:
    return None
