"""Answering concurrent requests in batches.

Requests wait in a queue on the server's event loop. The queue's worker thread answers a batch at a time,
with the same code that `retort generate` uses. Each reply is sent as soon as it ends, but a new request
must wait for the next batch.
"""

import asyncio
import logging
import time
import traceback
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import HTTPException

from datamodules.queries import Query
from retort.serving.models import ServedModel
from retort.serving.replies import PendingReply, Reply
from retort_core.errors import UserError

log = logging.getLogger(__name__)

MAX_WAITING_REQUESTS = 256
MAX_BATCH_REQUESTS = 64
# A batch starts after a pause in which no request arrives. A longer pause matters less with a slow model, so
# the pause is this share of the last batch's duration, within these bounds.
_PAUSE_SHARE, _MIN_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 0.02, 0.01, 0.1


class Engine:
    """A server's models, and the queues of requests for them.

    All local language models share one queue, because they share the device and torch's random state. Any
    other model has a queue to itself, so that a slow API, for example, delays only its own clients.
    """

    def __init__(self, models: Sequence[ServedModel]) -> None:
        self.models = {model.name: model for model in models}
        shared = RequestQueue()
        self.queues = {model.name: shared if model.generator_system else RequestQueue() for model in models}

    def submit(
        self, name: str, query: Query, stops: Sequence[str] = (), is_streamed: bool = False
    ) -> PendingReply:
        """Queue a query for the named model. `PendingReply` describes the other arguments."""
        pending = PendingReply(self.models[name], query, stops, is_streamed)
        self.queues[name].add(pending)
        return pending

    async def reply(self, name: str, query: Query) -> Reply:
        """Return the named model's whole reply to a query."""
        return await self.submit(name, query).finished()


class RequestQueue:
    """Waiting requests, and the one thread that answers them.

    Attributes:
        waiting: The requests that are not yet in a batch, oldest first.
        answering: The task that hands batches to the thread. It ends when no request is left.
    """

    def __init__(self) -> None:
        self.waiting: list[PendingReply] = []
        self.answering: asyncio.Task[None] | None = None
        self._worker = ThreadPoolExecutor(1)
        self._last_batch_seconds = 0.0

    def add(self, pending: PendingReply) -> None:
        """Queue a request. If the queue is full, raise an HTTP error at once."""
        self._drop_cancelled()
        if len(self.waiting) >= MAX_WAITING_REQUESTS:
            message = f"{MAX_WAITING_REQUESTS} requests are already waiting. Try again shortly."
            raise HTTPException(429, message, headers={"Retry-After": "1"})
        self.waiting.append(pending)
        if self.answering is None or self.answering.done():
            self.answering = asyncio.create_task(self._answer_waiting())

    def _drop_cancelled(self) -> None:
        self.waiting = [pending for pending in self.waiting if not pending.is_over]

    async def _answer_waiting(self) -> None:
        while self.waiting:
            await self._wait_for_pause()
            if batch := self._take_batch():
                start = time.monotonic()
                await asyncio.get_running_loop().run_in_executor(self._worker, _answer, batch)
                self._last_batch_seconds = time.monotonic() - start

    async def _wait_for_pause(self) -> None:
        """Wait while requests keep arriving, so that a burst of them is answered as one batch."""
        pause = min(max(_PAUSE_SHARE * self._last_batch_seconds, _MIN_PAUSE_SECONDS), _MAX_PAUSE_SECONDS)
        count = 0
        while count < len(self.waiting) < MAX_BATCH_REQUESTS:
            count = len(self.waiting)
            await asyncio.sleep(pause)

    def _take_batch(self) -> list[PendingReply]:
        """Remove and return the oldest request, with the later requests that can share its batch."""
        self._drop_cancelled()
        if not self.waiting:
            return []
        oldest = self.waiting[0]
        batch = [pending for pending in self.waiting if _batch_key(pending) == _batch_key(oldest)]
        batch = batch[: MAX_BATCH_REQUESTS if oldest.model.takes_batches else 1]
        self.waiting = [pending for pending in self.waiting if pending not in batch]
        return batch


def _batch_key(pending: PendingReply) -> tuple[str, str, Mapping[str, Any]]:
    """Return what the requests of one batch must have in common."""
    return pending.model.name, pending.query.task, pending.query.decoding


def _answer(batch: Sequence[PendingReply]) -> None:
    """Answer a batch. If that fails, answer each request alone, so that a bad request harms no other."""
    model, queries = batch[0].model, [pending.listening_query() for pending in batch]
    try:
        if model.generator_system:
            for pending, length in zip(batch, model.generator_system.prompt_lengths(queries), strict=True):
                pending.prompt_tokens = length
        for pending, candidate in zip(batch, model.system.reply(queries), strict=True):
            pending.finish(candidate)
        return
    except Exception as error:
        cause = str(error) if isinstance(error, UserError) else traceback.format_exc()
    # Retry outside the `except` block, whose traceback keeps the failed batch's tensors in memory.
    if len(batch) == 1:
        log.error("%s could not reply: %s", model.name, cause)
        batch[0].fail()
        return
    for pending in batch:
        if not pending.is_over:
            _answer([pending])
