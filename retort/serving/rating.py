"""The endpoints of `retort serve --rate`, at which raters chat with hidden systems and judge their replies.

A system is a way of replying, such as a model or a baseline. These endpoints replace the chat API. Each
answers with a `RaterView`, which names no system, or with an error whose text is the same for every system.
"""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from glob import glob
from pathlib import Path
from typing import Annotated, Literal

from fastapi import APIRouter, HTTPException
from pydantic import BaseModel, Field, StringConstraints

from evaluation.ratings.collection import MAX_MESSAGE_CHARACTERS, Collection, Position, RaterView, Refused
from evaluation.ratings.live_folder import Grade, LiveFolder, Message, Setup
from retort.launch.locking import acquire_lock
from retort.pipeline.stages.test import SystemStage
from retort.run.fingerprint import Fingerprint
from retort.serving.engine import Engine
from retort.serving.models import ServedModel
from retort_core.errors import UserError
from retort_core.files import file_hash

log = logging.getLogger(__name__)


class RaterRequest(BaseModel):
    rater: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=100)]


class ActionRequest(RaterRequest):
    conversation_id: str
    turn: int = Field(ge=0)

    @property
    def position(self) -> Position:
        return Position(self.rater, self.conversation_id, self.turn)


class MessageRequest(ActionRequest):
    text: Annotated[
        str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_MESSAGE_CHARACTERS)
    ]


class GradesRequest(ActionRequest):
    grades: dict[str, Grade]


class PickRequest(ActionRequest):
    choice: Literal[0, 1] | None


def rating_router(engine: Engine, collection: Collection) -> APIRouter:
    """Return the rating endpoints. They are coroutines, so that only one thread ever uses `collection`."""
    router = APIRouter(prefix="/rating")

    @router.post("/view")
    async def view(request: RaterRequest) -> RaterView:
        with _hiding_error_details():
            return collection.view(request.rater)

    @router.post("/message")
    async def message(request: MessageRequest) -> RaterView:
        with _hiding_error_details():
            if context := collection.context_for(request.position, request.text):
                replies = await _every_reply(engine, context)
                collection.add_message(request.position, request.text, replies)
            return collection.view(request.rater)

    @router.post("/grades")
    async def grades(request: GradesRequest) -> RaterView:
        with _hiding_error_details():
            collection.grade(request.position, request.grades)
            return collection.view(request.rater)

    @router.post("/pick")
    async def pick(request: PickRequest) -> RaterView:
        with _hiding_error_details():
            collection.pick(request.position, request.choice)
            return collection.view(request.rater)

    @router.post("/new")
    async def new(request: ActionRequest) -> RaterView:
        with _hiding_error_details():
            collection.start_again(request.position)
            return collection.view(request.rater)

    return router


async def _every_reply(engine: Engine, context: list[Message]) -> dict[str, str]:
    """Return every system's reply, although the rater will see only one or two.

    The time that a rater waits, and any failure, then do not reveal whose reply the rater is shown.
    """
    messages = [message.model_dump() for message in context]
    queries = {name: model.query(messages) for name, model in engine.models.items()}
    replies = await asyncio.gather(*(engine.reply(name, query) for name, query in queries.items()))
    return {name: reply.text for name, reply in zip(queries, replies, strict=True)}


@contextmanager
def _hiding_error_details() -> Iterator[None]:
    """Log any unexpected error and hide its text, which may name a system or a path."""
    try:
        yield
    except Refused as error:
        raise HTTPException(409, str(error)) from error
    except Exception as error:
        log.error(
            "A rater's request failed: %s", error, exc_info=not isinstance(error, UserError | HTTPException)
        )
        raise HTTPException(
            503, "That did not work. Try again, or tell the person who runs the rating."
        ) from error


def rating_setup(models: Sequence[ServedModel], criteria: str | None) -> Setup:
    """Return the setup for rating these models. `criteria` is None if raters compare pairs of replies."""
    tasks = sorted({str(model.defaults["task"]) for model in models})
    if len(tasks) > 1:
        raise UserError(f"These runs would reply in {' and '.join(tasks)}. Choose one task with --task.")
    systems = {model.name: _fingerprint(model).to_json() for model in models}
    return Setup(task=tasks[0], criteria=criteria, systems=systems)


def _fingerprint(model: ServedModel) -> Fingerprint:
    """Return what a model's replies depend on: its training, its settings and the command's options."""
    run, stage = model.system.run, SystemStage("serve", model.system)
    options = {f"--{name}": value for name, value in model.defaults.items() if name != "task"}
    files = stage.file_hashes(run)
    if model.generator_system:
        files["the weights"] = file_hash(model.generator_system.model.weights_file)
    return Fingerprint.merged(
        [
            Fingerprint.recorded(run.record, *stage.needs),
            Fingerprint.of(run.values, stage.reads(run.values), files),
            Fingerprint.of(options, options),
        ]
    )


@contextmanager
def opened_collection(path: Path, setup: Setup, min_replies: int) -> Iterator[Collection]:
    """Start a rating in a new folder or continue the one in it, and lock the folder against other servers."""
    folder = LiveFolder(path)
    names = glob("*", root_dir=path)  # noqa: PTH207 (`Path.glob` raises an OSError for an invalid path)
    if names and folder.setup_file.name not in names:
        raise UserError(f"{path} holds other files. Choose a new folder for --rate.")
    with acquire_lock(folder.lock, holder="server"):
        if not folder.setup_file.exists():
            folder.write_setup(setup)
        elif changes := list(_changes(folder.read_setup(), setup)):
            raise UserError(
                f"The ratings in {path} were collected with {'; '.join(changes)}. Use the earlier command, "
                "or a new folder for --rate."
            )
        yield Collection(folder, min_replies)


def _changes(earlier: Setup, setup: Setup) -> Iterator[str]:
    """Describe how the earlier setup differs. Ratings from different setups must not be pooled."""
    if earlier.criteria != setup.criteria:
        yield f"--criteria {earlier.criteria}" if earlier.criteria else "--pairwise"
    if earlier.task != setup.task:
        yield f"--task {earlier.task}"
    if earlier.systems.keys() != setup.systems.keys():
        yield f"the systems {', '.join(earlier.systems)}"
        return
    for name, fingerprint in setup.systems.items():
        if inputs := Fingerprint.from_json(fingerprint).differences(
            Fingerprint.from_json(earlier.systems[name])
        ):
            yield f"a system {name} that differs in {', '.join(inputs)}"
