"""Answering concurrent requests in batches.

Requests wait in a queue on the server's event loop. One worker thread answers a batch at a time, through the
same systems that `retort generate` uses. Each reply is sent as soon as it ends, but a new request must wait
for the next batch.
"""

import asyncio
import logging
import traceback
from collections.abc import AsyncIterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from fastapi import HTTPException

from datamodules.queries import Query
from datamodules.tokens.tokenizer import DialogueTokenizer
from lightning_modules.inference.reranker import Candidate
from retort.serving.models import ServedModel
from retort.serving.streaming import before_possible_stop, before_stop, settled_text
from retort_core.errors import UserError

log = logging.getLogger(__name__)

MAX_WAITING_REQUESTS = 256
MAX_BATCH_REQUESTS = 64
_GATHERING_SECONDS = 0.01  # a batch starts once no request has arrived for this long
# The cause of a failure may name the system or quote its training text, which a blind rater must not see.
_FAILURE = "The model could not reply. The server's log says why."


@dataclass(frozen=True)
class Reply:
    """A finished reply. The token counts are 0 for a system without a local language model."""

    text: str
    finish_reason: Literal["stop", "length"]
    prompt_tokens: int
    completion_tokens: int
    evidence: Mapping[str, Any]  # how the reply was chosen; empty unless the query set `explain`


class PendingReply:
    """A request's reply, from its arrival until it is sent.

    The event loop calls `updates` and `cancel`. The worker thread calls the other methods.

    Args:
        model: The model that should reply.
        query: The context to reply to.
        stops: Texts at which the reply ends. They are not part of the reply.
        is_streamed: Whether the client wants the text while it is being decoded.
    """

    def __init__(self, model: ServedModel, query: Query, stops: Sequence[str], is_streamed: bool) -> None:
        self.model, self.query, self.stops, self.is_streamed = model, query, stops, is_streamed
        self.prompt_tokens = 0
        self.is_over = False  # the reply has finished or failed, or its client has left
        self._loop = asyncio.get_running_loop()
        self._progress = asyncio.Queue[str | Reply | HTTPException]()  # a str is the reply's text so far

    async def updates(self) -> AsyncIterator[str | Reply]:
        """Yield each new piece of the reply's text, and then the whole Reply."""
        sent = ""
        while True:
            update = await self._progress.get()
            if isinstance(update, HTTPException):
                raise update
            text = update if isinstance(update, str) else update.text
            if len(text) > len(sent) and text.startswith(sent):
                yield text[len(sent) :]
                sent = text
            if isinstance(update, Reply):
                if text != sent:
                    raise HTTPException(500, "The reply changed after it was streamed. Set stream to false.")
                yield update
                return

    async def finished(self) -> Reply:
        """Wait for the whole reply."""
        (reply,) = [update async for update in self.updates() if isinstance(update, Reply)]
        return reply

    def cancel(self) -> None:
        """Give up on the reply, which frees its place in the queue or in its batch."""
        self.is_over = True
        self._progress.put_nowait(HTTPException(499, "The client closed the connection."))

    def listening_query(self) -> Query:
        """Return the query, with a listener for its tokens if the system can stream them."""
        if not (self.model.system.streams_tokens and self.model.generator_system):
            return self.query
        return replace(
            self.query, listener=partial(self._on_token, self.model.generator_system.tokenizer, [])
        )

    def _on_token(self, tokenizer: DialogueTokenizer, ids: list[int], token: int) -> bool:
        """Add a token to `ids`, the reply so far, and return whether decoding should continue."""
        if self.is_over:
            return False
        is_eos = token == tokenizer.layout.eos
        if not is_eos:
            ids.append(token)
        text = settled_text(tokenizer, ids) if self.is_streamed or self.stops else ""
        has_ended = is_eos or any(stop in text for stop in self.stops)
        # Without evidence, the tokens are the whole reply, so it need not wait for the rest of its batch.
        if has_ended and not self.query.explain:
            self.finish(Candidate(tokenizer.decode([ids])[0], ids=tuple(ids)))
        elif self.is_streamed:
            self._send(before_possible_stop(text, self.stops))
        return not self.is_over

    def finish(self, candidate: Candidate) -> None:
        evidence = dict(candidate.evidence)
        text = before_stop(candidate.text, self.stops)
        is_cut = evidence.pop("cut", False) and text == candidate.text  # the reply reached `max_tokens`
        reply = Reply(
            text,
            "length" if is_cut else "stop",
            self.prompt_tokens,
            len(candidate.ids),
            evidence if self.query.explain else {},
        )
        self._send(reply)
        self.is_over = True

    def fail(self) -> None:
        self._send(HTTPException(500, _FAILURE))
        self.is_over = True

    def _send(self, update: str | Reply | HTTPException) -> None:
        if not self.is_over:
            self._loop.call_soon_threadsafe(self._progress.put_nowait, update)


class Engine:
    """The queue of requests for all of a server's models.

    There is only one worker thread, because torch's random state and the cores are shared by every model.
    """

    def __init__(self, models: Sequence[ServedModel]) -> None:
        self.models = {model.name: model for model in models}
        self._waiting: list[PendingReply] = []
        self._worker = ThreadPoolExecutor(1)
        self._answering: asyncio.Task[None] | None = None

    def submit(
        self, name: str, query: Query, stops: Sequence[str] = (), is_streamed: bool = False
    ) -> PendingReply:
        """Queue a query for the named model. If the queue is full, raise an HTTP error at once."""
        self._drop_cancelled()
        if len(self._waiting) >= MAX_WAITING_REQUESTS:
            message = f"{MAX_WAITING_REQUESTS} requests are already waiting. Try again shortly."
            raise HTTPException(429, message, headers={"Retry-After": "1"})
        pending = PendingReply(self.models[name], query, stops, is_streamed)
        self._waiting.append(pending)
        if self._answering is None or self._answering.done():
            self._answering = asyncio.create_task(self._answer_waiting())
        return pending

    async def reply(self, name: str, query: Query) -> Reply:
        """Return the named model's whole reply to a query."""
        return await self.submit(name, query).finished()

    def _drop_cancelled(self) -> None:
        self._waiting = [pending for pending in self._waiting if not pending.is_over]

    async def _answer_waiting(self) -> None:
        while self._waiting:
            await self._gather_requests()
            if batch := self._take_batch():
                await asyncio.get_running_loop().run_in_executor(self._worker, _answer, batch)

    async def _gather_requests(self) -> None:
        """Wait while requests keep arriving, so that a burst of them is answered as one batch."""
        count = 0
        while count < len(self._waiting) < MAX_BATCH_REQUESTS:
            count = len(self._waiting)
            await asyncio.sleep(_GATHERING_SECONDS)

    def _take_batch(self) -> list[PendingReply]:
        """Remove and return the oldest request, with the later requests that can share its batch."""
        self._drop_cancelled()
        if not self._waiting:
            return []
        oldest = self._waiting[0]
        batch = [pending for pending in self._waiting if _batch_key(pending) == _batch_key(oldest)]
        batch = batch[: MAX_BATCH_REQUESTS if oldest.model.takes_batches else 1]
        self._waiting = [pending for pending in self._waiting if pending not in batch]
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
