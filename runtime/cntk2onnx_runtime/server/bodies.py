"""Reads request bodies within the limits on size and time."""

from __future__ import annotations

import asyncio
import zlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.requests import ClientDisconnect, Request

from cntk2onnx_runtime.server.limits import Limits, RefusalError

_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}


class Bodies:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._held = 0

    @asynccontextmanager
    async def hold(self, request: Request) -> AsyncIterator[bytearray]:
        """Yields the decompressed body, which counts as held until the block ends."""
        body = bytearray()
        try:
            try:
                async with asyncio.timeout(self._limits.body_timeout):
                    await self._read(request, body)
            except TimeoutError:
                raise RefusalError(f"the body did not arrive in {self._limits.body_timeout:g} seconds", 408) from None
            except ClientDisconnect:
                raise RefusalError("the client left before its body was complete") from None
            except zlib.error as error:
                raise RefusalError(f"the body does not decompress: {error}") from None
            yield body
        finally:
            self._held -= len(body)

    async def _read(self, request: Request, body: bytearray) -> None:
        self._check_size(int(request.headers.get("content-length", 0)))
        encoding = request.headers.get("content-encoding", "identity").lower()
        if encoding != "identity" and encoding not in _WINDOW_BITS:
            raise RefusalError(f"the Content-Encoding {encoding!r} is neither gzip nor deflate", 415)
        inflater = zlib.decompressobj(_WINDOW_BITS[encoding]) if encoding in _WINDOW_BITS else None
        received = 0
        async for chunk in request.stream():
            received += len(chunk)
            if inflater:
                chunk = inflater.decompress(chunk, self._limits.max_body_bytes - len(body) + 1)
                if inflater.unused_data:
                    raise RefusalError("the body goes on after the end of its compressed data")
            self._check_size(max(received, len(body) + len(chunk)))
            if self._held + len(chunk) > self._limits.max_held_bytes:
                raise RefusalError("the server holds as much request data as it may; try again later", 429)
            self._held += len(chunk)
            body += chunk
        if inflater and not inflater.eof:
            raise RefusalError("the body ends inside its compressed data")

    def _check_size(self, size: int) -> None:
        if size > self._limits.max_body_bytes:
            raise RefusalError(f"the body is over the limit of {self._limits.max_body_bytes} bytes", 413)
