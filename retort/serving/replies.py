"""A reply on its way from the thread that decodes it to the client that asked for it."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from fastapi import HTTPException

from datamodules.queries import Query
from datamodules.tokens.tokenizer import DialogueTokenizer
from lightning_modules.inference.reranker import Candidate
from retort.serving.models import ServedModel
from retort.serving.streaming import before_possible_stop, before_stop, settled_text

# The real error may name the model or quote its training text, which a rater in a blind test must not see.
_FAILURE = "The model could not reply. The server's log says why."


@dataclass(frozen=True)
class Reply:
    """A finished reply. The token counts are 0 if no local language model wrote the reply."""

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
        self._call_from_thread = asyncio.get_running_loop().call_soon_threadsafe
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
        """Return the query, with a callback for each new token if the model can stream tokens."""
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
        # Send the reply now, without waiting for the rest of its batch. With `explain` it must wait, because
        # the evidence of how it was chosen comes only with the batch's result.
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
            self._call_from_thread(self._progress.put_nowait, update)
