"""The queue in front of the model."""

from __future__ import annotations

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from cntk2onnx_runtime.errors import InputError, RunError
from cntk2onnx_runtime.server.limits import RefusalError
from cntk2onnx_runtime.server.metrics import Metrics
from cntk2onnx_runtime.server.model import PreparedRequest, ServedModel, Tensors

_PATIENCE = 0.25
"""How long to wait for the clients that were just answered, as a share of the time that their call took."""
_MAX_PATIENCE_SECONDS = 0.025


class _Queued(NamedTuple):
    job: PreparedRequest
    result: asyncio.Future[Tensors]


class Batcher:
    """Runs one call at a time. Whatever arrives during a call shares the next. A lone client never waits.

    Everything but the call itself happens on the event loop.
    """

    def __init__(self, model: ServedModel, max_queue: int, metrics: Metrics) -> None:
        self._model, self._max_queue, self._metrics = model, max_queue, metrics
        self._waiting: list[_Queued] = []
        self._depth = 0
        self._draining: asyncio.Task[None] | None = None
        self._thread = ThreadPoolExecutor(1, "model")
        metrics.queue_depth.set_function(lambda: self._depth)

    def check_room(self) -> None:
        if self._depth >= self._max_queue:
            raise RefusalError(f"the queue is at its limit of {self._max_queue} requests; try again later", 429)

    async def submit(self, job: PreparedRequest) -> Tensors:
        self.check_room()
        waiting = _Queued(job, asyncio.get_running_loop().create_future())
        self._waiting.append(waiting)
        if self._draining is None or self._draining.done():
            self._draining = asyncio.create_task(self._drain())
        self._depth += 1
        try:
            return await asyncio.shield(waiting.result)  # A cancelled request must not upset its batch.
        finally:
            self._depth -= 1

    async def _drain(self) -> None:
        while self._waiting:
            batch, started = self._take(), time.monotonic()
            await self._run(batch)
            if len(batch) > 1:
                await self._regroup(len(self._waiting) + len(batch), time.monotonic() - started)

    async def _regroup(self, expected: int, call_seconds: float) -> None:
        """Clients that were just answered often ask again. Unless it waits for them, every call is half as full."""
        deadline = time.monotonic() + min(call_seconds * _PATIENCE, _MAX_PATIENCE_SECONDS)
        while len(self._waiting) < min(expected, self._model.max_batch_size) and time.monotonic() < deadline:
            await asyncio.sleep(0.001)

    def _take(self) -> list[_Queued]:
        """The oldest request, so that none starves, and those that can share its call."""
        first = self._waiting.pop(0)
        batch, extent, position = [first], first.job.extent, 0
        while position < len(self._waiting) and extent.count < self._model.max_batch_size:
            job = self._waiting[position].job
            if job.kind == first.job.kind and self._model.fits_one_call(extent + job.extent):
                batch.append(self._waiting.pop(position))
                extent += job.extent
            else:
                position += 1
        return batch

    async def _run(self, batch: list[_Queued]) -> None:
        """A failed call is halved until only the requests that fail alone are left."""
        jobs = [waiting.job for waiting in batch]
        try:
            answers = await asyncio.get_running_loop().run_in_executor(self._thread, self._call, jobs)
        except Exception as error:
            if len(batch) > 1:
                await self._run(batch[: len(batch) // 2])
                await self._run(batch[len(batch) // 2 :])
            else:
                refused = isinstance(error, InputError | RunError)
                batch[0].result.set_exception(RefusalError(str(error), 422) if refused else error)
        else:
            for waiting, answer in zip(batch, answers, strict=True):
                waiting.result.set_result(answer)

    def _call(self, jobs: list[PreparedRequest]) -> list[Tensors]:
        self._metrics.call_requests.observe(len(jobs))
        with self._metrics.call_seconds.time():
            return self._model.run(jobs)
