"""OpenAI's chat protocol: `GET /v1/models` and `POST /v1/chat/completions`."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.encoders import jsonable_encoder
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel, BeforeValidator, Field

from datamodules.queries import Query
from retort.serving.engine import Engine
from retort.serving.errors import error_body
from retort.serving.models import ServedModel
from retort.serving.replies import PendingReply, Reply
from retort_core.errors import UserError

MAX_MESSAGES = 1000
MAX_STOPS, MAX_STOP_CHARACTERS = 4, 100

# The options of the protocol that Retort lacks, each with its value that has no effect. Any other value is
# refused, since ignoring it would give the client a different reply from the one that it asked for.
_UNSUPPORTED = {
    "n": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "logprobs": False,
    "tools": [],
    "response_format": {"type": "text"},
}


def _as_text_parts(content: Any) -> Any:
    return [{"type": "text", "text": content or ""}] if isinstance(content, str | None) else content


def _as_list(stop: Any) -> Any:
    return [stop] if isinstance(stop, str) else stop or []


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[TextPart], BeforeValidator(_as_text_parts)]

    def as_dict(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": "".join(part.text for part in self.content)}


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(BaseModel, extra="allow"):
    """The body of a request. An option that is left out keeps the run's setting."""

    model: str
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    seed: int | None = None
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]],
        Field(max_length=MAX_STOPS),
        BeforeValidator(_as_list),
    ] = []
    # The fields below are not part of OpenAI's protocol.
    top_k: int | None = Field(None, ge=1)
    task: str | None = None
    topic: str | None = None
    act: str | None = None
    emotion: str | None = None
    evidence: bool = False  # whether to return the kNN neighbours and exemplars behind the reply

    def query(self, model: ServedModel) -> Query:
        for option, value in (self.model_extra or {}).items():
            if option in _UNSUPPORTED and value not in (None, _UNSUPPORTED[option]):
                raise UserError(f"{option} is not supported. Leave it out.")
        return model.query(
            [message.as_dict() for message in self.messages],
            max_tokens=self.max_completion_tokens or self.max_tokens,
            explain=self.evidence,
            **self.model_dump(
                include={"seed", "temperature", "top_p", "top_k", "task", "topic", "act", "emotion"}
            ),
        )


def openai_router(engine: Engine) -> APIRouter:
    """Return the routes of the protocol, which answer with the engine's models."""
    router, start_time = APIRouter(prefix="/v1"), int(time.time())
    watchers = set[asyncio.Task[None]]()  # the event loop itself keeps only weak references to its tasks

    def find_model(name: str) -> ServedModel:
        if name not in engine.models:
            raise HTTPException(404, f"There is no model {name}. The models are {', '.join(engine.models)}.")
        return engine.models[name]

    def described(model: ServedModel) -> dict[str, Any]:
        standard = {"id": model.name, "object": "model", "created": start_time, "owned_by": "retort"}
        return standard | {"tasks": model.tasks, "default_task": model.defaults["task"]}

    @router.get("/models")
    async def list_models() -> Response:
        return JSONResponse({"object": "list", "data": list(map(described, engine.models.values()))})

    @router.get("/models/{name:path}")
    async def describe_model(name: str) -> Response:
        return JSONResponse(described(find_model(name)))

    @router.post("/chat/completions")
    async def complete_chat(chat: ChatRequest, request: Request) -> Response:
        pending = engine.submit(chat.model, chat.query(find_model(chat.model)), chat.stop, bool(chat.stream))
        watcher = asyncio.create_task(_cancel_on_disconnect(request, pending))
        watchers.add(watcher)
        watcher.add_done_callback(watchers.discard)
        header = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": chat.model}
        if chat.stream:
            return StreamingResponse(_events(chat, pending, header), media_type="text/event-stream")
        reply = await pending.finished()
        choice = _finished_choice(chat, reply) | {"message": {"role": "assistant", "content": reply.text}}
        return JSONResponse(
            header | {"object": "chat.completion", "choices": [choice], "usage": _usage(reply)}
        )

    return router


async def _cancel_on_disconnect(request: Request, pending: PendingReply) -> None:
    """Cancel the reply on `http.disconnect`, which arrives when the client leaves or the response is done."""
    try:
        while (await request.receive())["type"] != "http.disconnect":
            pass
    finally:  # also when the server shuts down
        pending.cancel()


async def _events(chat: ChatRequest, pending: PendingReply, header: dict[str, Any]) -> AsyncIterator[str]:
    """Yield a streamed reply as server-sent events."""

    def chunk(*choices: dict[str, Any], **fields: Any) -> str:
        return _event(header | {"object": "chat.completion.chunk", "choices": choices, **fields})

    yield chunk({"index": 0, "delta": {"role": "assistant", "content": ""}, "finish_reason": None})
    try:
        async for update in pending.updates():
            if isinstance(update, str):
                yield chunk({"index": 0, "delta": {"content": update}, "finish_reason": None})
                continue
            yield chunk(_finished_choice(chat, update) | {"delta": {}})
            if chat.stream_options and chat.stream_options.include_usage:
                yield chunk(usage=_usage(update))
    except HTTPException as error:  # the response's status has already been sent
        yield _event(error_body(error.status_code, error.detail))
    yield "data: [DONE]\n\n"


def _event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data)}\n\n"


def _finished_choice(chat: ChatRequest, reply: Reply) -> dict[str, Any]:
    """Return the fields of a choice that are known only when its reply has finished."""
    choice = {"index": 0, "finish_reason": reply.finish_reason, "logprobs": None}
    return choice | {"evidence": jsonable_encoder(reply.evidence)} if chat.evidence else choice


def _usage(reply: Reply) -> dict[str, int]:
    return {
        "prompt_tokens": reply.prompt_tokens,
        "completion_tokens": reply.completion_tokens,
        "total_tokens": reply.prompt_tokens + reply.completion_tokens,
    }
