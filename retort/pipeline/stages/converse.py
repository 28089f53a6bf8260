"""The stages in which each system holds whole conversations, with itself or with a partner.

A system is a way of replying, such as the model or a baseline. It speaks as the `assistant`. The other side
speaks as the `user`, and is the partner or, in self-chat, the system again.
"""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from conf.schema import MAX_CONVERSATION_TURNS
from datamodules.queries import Query
from datamodules.settings import Task
from evaluation.conversations.conversation import Conversation, read_conversations, write_conversations
from lightning_modules.training import ranks
from retort.config.values import Values
from retort.pipeline.stages.openings import Opening, Openings, openings_of
from retort.pipeline.stages.partner import partner_hashes, partner_identity, partner_of
from retort.pipeline.stages.test import SystemStage, answer_queries
from retort.run.folder import PEOPLE
from retort.run.publishing import Scores
from retort.run.run import Run
from retort.run.stage import Stage
from retort.run.system import System, uses_run_model
from retort_core.errors import UserError

log = logging.getLogger(__name__)

_OTHER_ROLE = {"user": "assistant", "assistant": "user"}


def conversation_stages(run: Run, systems: Iterable[System]) -> list[Stage]:
    """Return a stage for each system. Unless the openings come from a file, add `PeoplesConversations`."""
    stages: list[Stage] = [Converse(system) for system in systems]
    return stages if run.config.conversations.openings else [*stages, PeoplesConversations()]


class Converse(SystemStage):
    """Has one system continue every opening. All conversations advance together, one turn at a time.

    The file of conversations is rewritten after each turn, and a resumed stage continues from that file.
    """

    revision = 1
    is_resumable = True

    def __init__(self, system: System) -> None:
        super().__init__("converse", system)
        self.settings = [*(self.settings or ()), "conversations"]
        self.needs = [*self.needs, Openings.name]
        self.writes = (f"conversations/{system.name}.jsonl",)
        self.distributed = True  # even a baseline may have a model as its partner
        self.depends_on_rounding |= bool(system.run.config.conversations.partner.run)

    def file_hashes(self, run: Run) -> dict[str, str | None]:
        return super().file_hashes(run) | partner_hashes(run)

    def run(self, run: Run) -> Values:
        name, is_self_chat = self.system.name, run.config.conversations.name == "self"
        system = Speaker(run.system_factories[name](), run)
        other = system if is_self_chat else run.cached(_partner)
        log.info("Conversing: %s with %s.", name, "itself" if is_self_chat else "the partner")
        with system.base.in_conversation(), other.base.in_conversation():
            self._take_turns(run, {"assistant": system, "user": other})
        return {"partner": partner_identity(run)}

    def _take_turns(self, run: Run, speakers: Mapping[str, "Speaker"]) -> None:
        """Advance the saved conversations, or new ones, until all are finished. `speakers` is by role."""
        name, openings = self.system.name, openings_of(run)
        path = run.folder.conversations(name)
        conversations = ranks.on_first(lambda: _saved_or_begun(run, path, openings))
        while due := _due_next(conversations, run.config.conversations.turns):
            first = conversations[due[0]]
            role, title = _next_role(first), f"Conversing {name}, turn {len(first.replies) + 1}"
            queries = [_next_query(run, conversations[index], openings[index]) for index in due]
            try:
                replies = speakers[role].replies(title, queries)
            except UserError as error:
                speaker = name if speakers[role] is speakers["assistant"] else "The partner"
                message = f"{speaker} failed. {error}"
                if path.exists():
                    message += (
                        " The earlier turns are saved. To continue with the same settings, use resume=true "
                        f"run_dir={run.folder.path}."
                    )
                raise UserError(message) from error
            for index, reply in zip(due, replies, strict=True):
                messages = [*conversations[index].messages, {"role": role, "content": reply}]
                conversations[index] = replace(conversations[index], messages=messages)
            if ranks.rank() == 0:
                write_conversations(path, conversations)

    def publish(self, run: Run, scores: Scores) -> None:
        """Say how many turns are a fixed text, because a server refused to reply."""
        fallbacks = [
            ("user", "conversations.partner.fallback_reply", run.config.conversations.partner.fallback_reply)
        ]
        if run.uses_api and uses_run_model(self.system.name):
            fallbacks.append(("assistant", "model.fallback_reply", run.values["model"]["fallback_reply"]))
        for role, key, text in fallbacks:
            conversations = read_conversations(run.folder.conversations(self.system.name)) if text else []
            count = sum(
                message["content"] == text and (message["role"] == role or conversation.self_chat)
                for conversation in conversations
                for message in conversation.messages[conversation.opening :]
            )
            if count:
                warning = f"In conversations, {key} replaced {count:,} of the server's turns."
                scores.warn("fallback", self.system.name, warning)
                scores.stage_scores.notes.append(f"{self.system.name}: {warning}")


class PeoplesConversations(Stage):
    """Writes how the corpus's speakers continued the same openings, as a reference for the systems."""

    name = f"converse {PEOPLE}"
    settings = ("conversations",)
    splits = ()
    needs = (Openings.name,)
    writes = (f"conversations/{PEOPLE}.jsonl",)

    def file_hashes(self, run: Run) -> dict[str, str | None]:
        return super().file_hashes(run) | partner_hashes(run)

    def run(self, run: Run) -> Values:
        conversations = []
        for opening in openings_of(run):
            messages = [*opening.messages, *(opening.continuation or ())]
            whole = replace(_begun(run, opening), messages=messages)
            last = whole.scored_positions[: run.config.conversations.turns][-1]
            conversations.append(replace(whole, messages=messages[: last + 1]))
        write_conversations(run.folder.conversations(PEOPLE), conversations)
        return {"partner": partner_identity(run)}


class Speaker:
    """One side of the conversations. Its system is loaded on first use, in the processes that run it."""

    def __init__(self, system: System, run: Run) -> None:
        self.system, self.run = system, run
        self.base = next(system.layers())  # the system without its wrappers, such as kNN or a reranker

    @cached_property
    def _loaded(self) -> System:
        return self.system.loaded()

    def replies(self, title: str, queries: Sequence[Query]) -> list[str]:
        """Return the reply to each query, on every process. `title` labels the progress bar."""

        def answer() -> list[str]:
            system = self._loaded
            replies = answer_queries(system, title, system.reply, queries, host=self.run)
            return [reply.text for reply in replies]

        # The processes divide a model's batches. Other systems run on rank 0, so no server is called twice.
        return answer() if self.base.uses_model else ranks.on_first(answer)


def _partner(run: Run) -> Speaker:
    return Speaker(partner_of(run), run)


def _begun(run: Run, opening: Opening) -> Conversation:
    """Return a conversation that holds only its opening."""
    return Conversation(
        id=str(opening.id),
        task=opening.task,
        messages=opening.messages,
        opening=len(opening.messages),
        self_chat=run.config.conversations.name == "self",
        dialogue=None if opening.continuation is None else str(opening.id),
    )


def _saved_or_begun(run: Run, path: Path, openings: Sequence[Opening]) -> list[Conversation]:
    """Return each opening's conversation, as far as the file has it."""
    lines = read_conversations(path) if path.exists() else []
    saved = {(conversation.task, conversation.id): conversation for conversation in lines}
    return [saved.get((opening.task, str(opening.id))) or _begun(run, opening) for opening in openings]


def _next_role(conversation: Conversation) -> str:
    return "user" if conversation.messages[-1]["role"] == "assistant" else "assistant"


def _due_next(conversations: Sequence[Conversation], turns: int) -> list[int]:
    """Return the indices of the unfinished conversations that advance next, which all await the same speaker.

    An opening from a file may end with either speaker. The conversations that await the `user` go first, and
    then all await the `assistant`.
    """
    unfinished = [
        index for index, conversation in enumerate(conversations) if len(conversation.replies) < turns
    ]
    return [index for index in unfinished if _next_role(conversations[index]) == "user"] or unfinished


def _next_query(run: Run, conversation: Conversation, opening: Opening) -> Query:
    """Return the conversation as its next speaker sees it. It has no labels, since there is no reference."""
    task, messages = Task.parse(conversation.task), conversation.messages
    roles, texts = [message["role"] for message in messages], [message["content"] for message in messages]
    grounding = texts[0] if roles[0] == "system" else None
    # `number` seeds sampling. It is unique to this conversation and turn, and does not depend on the batch.
    tasks = run.config.data.tasks
    conversation_number = opening.id * len(tasks) + tasks.index(conversation.task)
    number = conversation_number * 2 * MAX_CONVERSATION_TURNS + len(messages) - conversation.opening
    if _next_role(conversation) == "assistant":
        first_turn = 0 if grounding is None else 1
        turns = list(zip(roles, texts, strict=True))[first_turn:]
    else:
        # A model is trained to reply as the assistant, so the other side sees the roles swapped, and the
        # languages too. A tool's output and system messages were addressed to the assistant alone.
        task = Task(task.response, task.context)
        if opening.translated:
            texts[: conversation.opening] = opening.translated
        pairs = zip(roles, texts, strict=True)
        turns = [(_OTHER_ROLE[role], text) for role, text in pairs if role in _OTHER_ROLE]
        if not conversation.self_chat:  # a partner would take the system's persona or instructions as its own
            grounding = None
    seen_roles, context = zip(*turns, strict=True)
    return Query(str(task), context, grounding, number=number, roles=seen_roles)
