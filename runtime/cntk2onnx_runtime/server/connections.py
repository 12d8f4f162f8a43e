"""Closes connections whose clients have fallen silent. uvicorn does so only between an answer and the next byte."""

from __future__ import annotations

import asyncio
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from cntk2onnx_runtime.server.limits import Limits


class WatchedConnection(H11Protocol):
    """Looks at its connection about once a second, which costs the requests themselves nothing."""

    def __init__(self, *arguments: Any, limits: Limits, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._limits = limits
        self._interval = min(1, limits.header_timeout / 4, limits.body_timeout / 4)
        self._awaited: object = None
        self._deadline = 0.0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._look()

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_look.cancel()
        super().connection_lost(exc)

    def _look(self) -> None:
        self._next_look = self.loop.call_later(self._interval, self._look)
        awaited, seconds = self._waits_for()
        if awaited is None or awaited != self._awaited:
            self._awaited, self._deadline = awaited, self.loop.time() + seconds
        elif self.loop.time() >= self._deadline:
            self.transport.abort()  # `close` would wait for the client to read what is left.

    def _waits_for(self) -> tuple[object, float]:
        """What the client has to do next, if anything, and how many seconds it has for that."""
        if unsent := self.transport.get_write_buffer_size():
            return ("read", self.cycle, unsent), self._limits.body_timeout
        if self.conn.their_state is h11.IDLE:
            return ("headers", self.cycle), self._limits.header_timeout
        if self.conn.their_state is h11.SEND_BODY:
            # A route that reads the body gets the time to answer with 408 first.
            return ("body", self.cycle), self._limits.body_timeout + max(self._interval, 0.5)
        return None, 0
