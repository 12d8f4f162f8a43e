"""Which CNTK node is being worked on. The core nodes and ONNX nodes that are made meanwhile are named after it."""

from __future__ import annotations

from contextvars import ContextVar

_current: ContextVar[str] = ContextVar("origin", default="")
current_origin = _current.get


class originating:
    """Within the `with` block, new nodes have this origin. Without one, that of the enclosing block goes on."""

    __slots__ = ("_origin", "_token")

    def __init__(self, origin: str | None) -> None:
        self._origin = origin

    def __enter__(self) -> None:
        self._token = _current.set(self._origin or _current.get())

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)
