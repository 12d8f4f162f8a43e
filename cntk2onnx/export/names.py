"""The names of a file's inputs and outputs: CNTK's where they are free, and the user's where given."""

from __future__ import annotations

from collections.abc import Mapping

from cntk2onnx.errors import GraphError
from cntk2onnx.lowering.boundary import Boundary, Sink, Source


class Names:
    def __init__(self, boundary: Boundary, rename: Mapping[str, str]) -> None:
        self._taken: set[str] = set()
        self._numbers: dict[str, int] = {}
        """The last number that was put after each name."""
        self._chosen = self._choose(boundary, rename)

    def __getitem__(self, end: Source | Sink) -> str:
        return self._chosen[end]

    def claim(self, *candidates: str) -> str:
        """The first candidate that is free, or else the last with a number."""
        name = next((name for name in candidates if name and name not in self._taken), "")
        while not name or name in self._taken:
            number = self._numbers[candidates[-1]] = self._numbers.get(candidates[-1], 1) + 1
            name = f"{candidates[-1]}_{number}"
        self._taken.add(name)
        return name

    def _choose(self, boundary: Boundary, rename: Mapping[str, str]) -> dict[Source | Sink, str]:
        """New names come first, then those of data and values, so that nothing derived displaces them."""
        ends: list[Source | Sink] = [*boundary.sources, *boundary.sinks]
        ends.sort(key=lambda end: end.role not in ("data", "value"))

        def defaults() -> dict[Source | Sink, str]:
            chosen = {}
            for end in (end for end in ends if end not in renamed):
                suffix = "_next" if isinstance(end, Sink) and end.role in ("state", "rng") else ""
                chosen[end] = self.claim(end.name and end.name + suffix, end.id + suffix)
            return chosen

        renamed: dict[Source | Sink, str] = {}
        names = defaults()
        for old, new in rename.items():
            end = next((e for e in ends if names[e] == old), None) or next((e for e in ends if e.id == old), None)
            if end is None:
                raise GraphError(
                    f"cannot rename {old!r}: the inputs and outputs are {', '.join(map(repr, names.values()))}"
                )
            renamed[end] = new
        names |= renamed
        if "" in names.values() or len(set(names.values())) < len(names):
            raise GraphError("after renaming, the inputs and outputs must have names that differ and are not empty")
        self._taken = set(names.values())
        return names
