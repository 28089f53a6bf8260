"""The stage that chooses the openings, which are the turns that every system's conversations start from.

A novel dialogue is one that neither copies nor paraphrases training data. Grounding is text that the model
reads before the turns, such as a persona.
"""

import logging
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from datamodules.audit.audited import LOST_DATA_NOTE, AuditedCorpus
from datamodules.contexts import read_contexts
from datamodules.dialogue import Corpus, Dialogue
from datamodules.examples import chat_roles, response_turns
from datamodules.queries import Query
from datamodules.settings import SPLIT_TITLES, Task
from retort.config.values import Values
from retort.pipeline.stages.partner import partner_hashes, partner_of
from retort.run.ancestry import with_ancestry
from retort.run.folder import PEOPLE
from retort.run.publishing import Scores
from retort.run.run import Run
from retort.run.stage import Stage
from retort_core.errors import UserError, errors_prefixed, require_choice

log = logging.getLogger(__name__)

_OPENING_TURNS = 2

Messages = list[dict[str, str]]


@dataclass(frozen=True)
class Opening:
    """The start of a conversation.

    Attributes:
        id: The index of the opening's dialogue in its split, or the opening's position in its file.
        task: The language that the evaluated system reads and the one that it writes, such as `zh-en`.
        messages: The opening as chat messages, in which the evaluated system is the `assistant`.
        translated: The texts of `messages` in the language that the partner reads, if the corpus has them.
        continuation: The rest of the dialogue, as people wrote it. An opening from a file has none.
    """

    id: int
    task: str
    messages: Messages
    translated: list[str] | None = None
    continuation: Messages | None = None


class Openings(Stage):
    """Chooses the openings. It runs before training, so that a mistake in the settings costs no time."""

    name = "conversation openings"
    settings = tuple(f"conversations.{key}" for key in ("count", "openings", "tasks", "partner.run"))
    splits = ("train", "test")
    needs = ("prepare",)

    def file_hashes(self, run: Run) -> dict[str, str | None]:
        return super().file_hashes(run) | partner_hashes(run)

    def check(self, run: Run) -> None:
        settings = run.config.conversations
        if not (run.has_model or run.uses_api):
            raise UserError("Imported replies cannot continue a conversation. Set conversations=none.")
        if run.config.data.turns == "reversed":
            raise UserError("With data.turns=reversed, a model writes backwards. Set conversations=none.")
        if PEOPLE in run.values["systems"]:
            raise UserError(f"Rename systems.{PEOPLE}. The corpus's own conversations have that name.")
        tasks = _tasks(run)
        for task in tasks:
            _require_other_speaker(run, task)
        if settings.openings:
            if len({task.context for task in tasks}) > 1:
                raise UserError(
                    "conversations.openings is in one language, but the run's tasks read several. Set "
                    "conversations.tasks to the tasks that read that language."
                )
            if self.name not in run.stages:  # a finished stage no longer needs the file
                _openings_in_file(Path(settings.openings), tasks[0])

    def run(self, run: Run) -> Values:
        settings, openings, notes = run.config.conversations, list[Opening](), list[str]()
        corpus = run.divided.corpus
        if settings.partner.run and not settings.openings:
            corpus, notes = _audited_against_partner(run, corpus)
        for task in _tasks(run):
            if settings.openings:
                available = _openings_in_file(Path(settings.openings), task)
            else:
                available = list(_novel_openings(corpus, task, run.config.data.turns))
            if not available:
                raise UserError(
                    f"No {SPLIT_TITLES[run.evaluated_split]} dialogue of {task} is novel, for both the run "
                    "and any partner. Give a file of openings in conversations.openings."
                )
            chosen = sorted(available[: settings.count], key=lambda opening: opening.id)
            log.info("Conversations on %s: %d, of %d available openings.", task, len(chosen), len(available))
            openings += chosen
        if settings.openings:
            notes.append("The conversations' openings come from a file, and were not checked for leaks.")
        return {"openings": list(map(asdict, openings)), "notes": notes}

    def publish(self, run: Run, scores: Scores) -> None:
        scores.stage_scores.notes += run.result(self.name)["notes"]


def openings_of(run: Run) -> list[Opening]:
    """Return the openings that the run's `Openings` stage chose."""
    return [Opening(**opening) for opening in run.result(Openings.name)["openings"]]


def _tasks(run: Run) -> list[Task]:
    """Return the tasks on which the run holds conversations, in the order of `data.tasks`."""
    data = run.config.data
    chosen = run.config.conversations.tasks or data.tasks
    for name in chosen:
        require_choice("Each of conversations.tasks", name, data.tasks)
    return [task for task in data.parsed_tasks if str(task) in chosen]


def _require_other_speaker(run: Run, task: Task) -> None:
    """Refuse a task unless the other speaker can do the reverse task, such as `en-zh` for `zh-en`."""
    settings, reverse = run.config.conversations, str(Task(task.response, task.context))
    advice = " To leave out this task, set conversations.tasks." if len(_tasks(run)) > 1 else ""
    if settings.name == "self":
        if task.context != task.response:
            raise UserError(
                f"A model cannot read its own replies in {task}, so it cannot talk to itself. Use "
                f"conversations=partner with a partner for {reverse}.{advice}"
            )
        return
    partner = partner_of(run)  # raises if the partner cannot reply
    if not settings.partner.run:  # a server is not limited to any tasks
        return
    if partner.run.config.data.turns == "reversed":
        raise UserError("conversations.partner was trained with data.turns=reversed, so it writes backwards.")
    if reverse not in (known := partner.run.config.data.tasks):
        raise UserError(
            f"The task {task} needs a partner for {reverse}, but conversations.partner was trained for "
            f"{', '.join(known)}.{advice}"
        )


def _audited_against_partner(run: Run, corpus: AuditedCorpus) -> tuple[AuditedCorpus, list[str]]:
    """Also flag the dialogues that the partner may have memorised. Return the corpus, and any caveat."""
    partner = partner_of(run).run
    ancestry = with_ancestry(Corpus({}), run.config.conversations.partner.run)
    # A partner can retrieve from its whole training split, even from the dialogues that it never trained on.
    retrievable = partner.corpus.splits["train"] if partner.has_corpus else []
    audited = corpus.with_earlier([*ancestry.earlier, *retrievable], run.config.data.leak_threshold)
    # If the partner's corpus is gone but had this run's training split, this run's audit has covered it.
    is_corpus_known = ancestry.lost_hash in (None, run.record["data"]["hashes"]["train"])
    if is_corpus_known and LOST_DATA_NOTE not in ancestry.notes:  # the note is about the partner's ancestors
        return audited, []
    return audited, ["The partner's training data is unknown, so it may have seen the openings' dialogues."]


def _openings_in_file(path: Path, task: Task) -> list[Opening]:
    with errors_prefixed("conversations.openings: "):
        contexts = read_contexts(path)
    queries = (Query(str(task), tuple(turns), persona, roles=roles) for turns, persona, roles in contexts)
    return [Opening(number, query.task, query.messages) for number, query in enumerate(queries)]


def _novel_openings(corpus: AuditedCorpus, task: Task, turns: str) -> Iterator[Opening]:
    """Yield an opening from each novel test dialogue, in a shuffled order that is the same in every run.

    Confidence intervals treat conversations as independent, so a group of related dialogues gives only one.
    `turns` is the setting `data.turns`.
    """
    dialogues, is_novel, used_groups = corpus.splits["test"], corpus.in_subset("test", "novel"), set[str]()
    for number in np.random.default_rng(0).permutation(len(dialogues)).tolist():
        dialogue = dialogues[number]
        if not is_novel[number] or dialogue.group in used_groups:
            continue
        # The system takes over at a turn that is a test example, so that it plays a role that it was trained
        # for. `lengths` has the number of utterances before each such turn.
        lengths = [turn - dialogue.grounded for turn in response_turns(dialogue, task, turns)]
        length = next((length for length in lengths if length >= _OPENING_TURNS), max(lengths, default=0))
        if length:
            if dialogue.group is not None:
                used_groups.add(dialogue.group)
            yield _opening(number, dialogue, task, dialogue.grounded + length)


def _opening(number: int, dialogue: Dialogue, task: Task, turn: int) -> Opening:
    """Split the dialogue before `dialogue.texts[turn]`, whose speaker becomes the `assistant`."""
    in_context_language, in_response_language = (dialogue.texts(language) for language in task)
    messages = [
        {"role": role, "content": in_context_language[place]}
        for place, role in enumerate(chat_roles(dialogue, turn))
    ]
    continuation = [
        {
            "role": role,
            "content": (in_response_language if role == "assistant" else in_context_language)[place],
        }
        for place, role in enumerate(_later_roles(dialogue, turn - dialogue.grounded), start=turn)
    ]
    return Opening(number, str(task), messages, list(in_response_language[:turn]), continuation)


def _later_roles(dialogue: Dialogue, first: int) -> list[str]:
    """Return the chat roles of the utterances from `first` on. The speaker of `first` is the `assistant`."""
    if dialogue.roles is None:
        return [("assistant", "user")[distance % 2] for distance in range(len(dialogue) - first)]
    role_of_speaker = {"tool": "tool", "system": "system", dialogue.roles[first]: "assistant"}
    return [role_of_speaker.get(speaker, "user") for speaker in dialogue.roles[first:]]
