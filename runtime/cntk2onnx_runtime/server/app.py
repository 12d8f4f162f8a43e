"""The routes, and the process that answers them."""

from __future__ import annotations

import asyncio
import logging
import signal
import socket
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from importlib.metadata import version
from typing import Any, TypeVar, cast

import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from cntk2onnx_runtime.errors import SetupError
from cntk2onnx_runtime.server.batcher import Batcher
from cntk2onnx_runtime.server.bodies import Bodies
from cntk2onnx_runtime.server.connections import WatchedConnection
from cntk2onnx_runtime.server.limits import Limits, RefusalError
from cntk2onnx_runtime.server.metrics import Metrics
from cntk2onnx_runtime.server.model import PreparedRequest, ServedModel
from cntk2onnx_runtime.server.protocol import JSON_LENGTH_HEADER, InferenceRequest, decode_request, encode_response
from cntk2onnx_runtime.session import Session

T = TypeVar("T")
MODEL_VERSION = "1"
_SMALL_BYTES = 2**16
_MAX_MESSAGE = 2000
_BACKLOG = 16_384
_STOP_SECONDS = 120


def create_app(session: Session, name: str = "model", limits: Limits | None = None) -> FastAPI:
    """An ASGI application that serves `session` as the model `name`."""
    if name in ("", ".", "..") or "/" in name:
        raise SetupError(f"{name!r} cannot be a model's name, which is one part of a URL's path")
    limits = limits or Limits()
    service = _Service(session, name, limits)
    # The documentation pages would load scripts from the internet.
    app = FastAPI(openapi_url=None, exception_handlers={RefusalError: _on_error, HTTPException: _on_error})
    app.state.limits = limits
    server = {"name": "cntk2onnx", "version": version("cntk2onnx"), "extensions": ["binary_tensor_data"]}
    metadata = {
        "name": name,
        "versions": [MODEL_VERSION],
        "platform": "onnx_onnxv1",
        "inputs": [spec.metadata() for spec in service.model.inputs.values()],
        "outputs": [spec.metadata() for spec in service.model.outputs.values()],
    }

    def constant(path: str, answer: Mapping[str, Any]) -> None:
        async def endpoint() -> Response:
            return JSONResponse(answer)

        app.add_api_route(path, endpoint, dependencies=[Depends(service.check_model)])

    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        app.add_route(f"{model}/infer", service.infer, methods=["POST"])
        constant(model, metadata)
        constant(f"{model}/ready", {"name": name, "ready": True})
    constant("/v2", server)
    constant("/v2/health/live", {"live": True})
    constant("/v2/health/ready", {"ready": True})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


def listen(host: str = "127.0.0.1", port: int = 8000) -> socket.socket:
    """A listening socket. Port 0 takes any free one."""
    if not host or not 0 <= port < 2**16:  # To the operating system, an empty host means every interface.
        raise SetupError(f"cannot listen on host {host!r}, port {port}: give an address, and a port below 65536")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise SetupError(f"cannot listen on host {host!r}, port {port}: {error.strerror}") from error
    # Connections inherit this. Without it, each answer's body waits for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def create_server(app: FastAPI) -> uvicorn.Server:
    """A server that holds its connections to the application's limits, or else to the default ones."""
    connection = partial(WatchedConnection, limits=getattr(app.state, "limits", Limits()))
    config = uvicorn.Config(
        app,
        http=cast("type[asyncio.Protocol]", connection),  # Built on h11, which limits the size of headers.
        ws="none",
        backlog=_BACKLOG,
        log_level="warning",
        timeout_graceful_shutdown=_STOP_SECONDS,
    )
    return uvicorn.Server(config)


def serve(app: FastAPI, listener: socket.socket, on_ready: Callable[[], object] = lambda: None) -> None:
    """Answers until SIGINT or SIGTERM, lets the accepted requests finish, and returns."""
    server = create_server(app)
    with ExitStack() as stack:
        # uvicorn passes a signal on once it has stopped, which would make an orderly stop look like a failure.
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                previous = signal.signal(number, lambda *_: setattr(server, "should_exit", True))
                stack.callback(signal.signal, number, previous)
        on_ready()
        server.run([listener])


class _Service:
    def __init__(self, session: Session, name: str, limits: Limits) -> None:
        self._name = name
        self.model = ServedModel(session, limits)
        self.metrics = Metrics()
        self._bodies = Bodies(limits)
        self._batcher = Batcher(self.model, limits.max_queue, self.metrics)

    async def check_model(self, request: Request) -> None:
        wanted = {"name": self._name, "version": MODEL_VERSION}
        for key, given in request.path_params.items():
            if given != wanted[key]:
                raise RefusalError(f"there is no model with the {key} {given!r}, only {wanted[key]!r}", 404)

    async def infer(self, request: Request) -> Response:
        with self.metrics.request_seconds.time():
            try:
                response = await self._infer(request)
            except RefusalError as error:
                response = _error(error.status, str(error))
            except Exception:
                logging.getLogger(__name__).exception("a request failed")
                response = _error(500, "the server failed on this request; its log has the cause")
        self.metrics.requests.labels(response.status_code).inc()
        return response

    async def _infer(self, request: Request) -> Response:
        # Any page that the user opens could otherwise reach a server on 127.0.0.1.
        if "origin" in request.headers:
            raise RefusalError("requests from web pages, which carry an Origin header, are not accepted", 403)
        await self.check_model(request)
        self._batcher.check_room()
        async with self._bodies.hold(request) as body:
            json_length = request.headers.get(JSON_LENGTH_HEADER)
            message, job = await _work(len(body), lambda: self._prepare(body, json_length))
            tensors = await self._batcher.submit(job)
        size = sum(tensors[name].nbytes for name in message.outputs)
        content, json_end = await _work(size, lambda: encode_response(self._name, message, tensors))
        if json_end is None:
            return Response(content, media_type="application/json")
        return Response(content, media_type="application/octet-stream", headers={JSON_LENGTH_HEADER: str(json_end)})

    def _prepare(self, body: bytearray, json_length: str | None) -> tuple[InferenceRequest, PreparedRequest]:
        message = decode_request(body, json_length, self.model.inputs, self.model.outputs)
        return message, self.model.prepare(message.tensors)


async def _work(size: int, task: Callable[[], T]) -> T:
    """Work on much data leaves the event loop. For little, the change of thread would cost more than the work."""
    return task() if size < _SMALL_BYTES else await asyncio.to_thread(task)


async def _on_error(_: Request, error: RefusalError | HTTPException) -> Response:
    if isinstance(error, RefusalError):
        return _error(error.status, str(error))
    return _error(error.status_code, error.detail, error.headers)


def _error(status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    special = {408: {"Connection": "close"}, 429: {"Retry-After": "1"}}
    return JSONResponse({"error": message[:_MAX_MESSAGE]}, status, headers or special.get(status))
