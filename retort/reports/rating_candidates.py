"""The items for rating sheets: sampled replies of runs, or whole conversations."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from evaluation.predictions import Prediction
from evaluation.ratings.collection import shown_messages
from evaluation.ratings.conversation_sheets import CONVERSATION_COLUMN, LIVE_LABELS, conversation_cell
from evaluation.ratings.live_folder import GradedConversation, LiveFolder
from evaluation.ratings.sheets import CONVERSATIONS, Candidate, reply_columns, usual_capitals
from retort.reports.entries import entries_by_setup
from retort.reports.replies import read_replies
from retort.reports.runs import find_entries, runs_by_table
from retort.reports.transcripts import Transcript, transcripts_by_opening
from retort.run.folder import PEOPLE
from retort.run.results import REFERENCE, Results
from retort_core.errors import UserError, require_choice
from retort_core.lines import read_lines


def sample_replies(
    runs: Sequence[Results],
    systems: Sequence[str],
    tasks: Sequence[str],
    subset: str,
    samples: int,
    seed: int,
) -> list[Candidate]:
    """Draw up to `samples` examples from each task, and return every chosen system's replies to them.

    Empty `tasks` means all tasks. Empty `systems` means the trained systems and the reference.
    """
    _require_choices(runs, systems, tasks, corpus_system=REFERENCE)
    systems = systems or [*(name for run in runs for name in run.trained_systems), REFERENCE]

    candidates = []
    for (corpus, task), members in runs_by_table(runs).items():
        if tasks and task not in tasks:
            continue
        examples, by_entry = read_replies(find_entries(members, task), members)
        replies = {
            entry.label: [row.prediction for row in rows]
            for entry, rows in by_entry.items()
            if entry.system in systems
        }
        if REFERENCE in systems:
            replies[REFERENCE] = [row.reference for row in examples]
        candidates += sample_task(f"{corpus} {task}", examples, replies, subset, samples, seed)
    if not candidates:
        raise UserError("No run has both a chosen --system and a chosen --task.")
    return candidates


def _require_choices(
    runs: Sequence[Results], systems: Sequence[str], tasks: Sequence[str], corpus_system: str
) -> None:
    """Check `--system` and `--task`. `corpus_system` is the name that selects the corpus's own text."""
    for task in tasks:
        require_choice("--task", task, dict.fromkeys(name for run in runs for name in run.tasks))
    known = [*dict.fromkeys(name for run in runs for name in run.systems), corpus_system]
    for system in systems:
        require_choice("--system", system, known)


def sample_task(
    title: str,
    examples: Sequence[Prediction],
    replies: Mapping[str, Sequence[str]],
    subset: str,
    samples: int,
    seed: int,
) -> list[Candidate]:
    """Sample one task's examples. `replies` maps a system's name to its reply to every example."""
    pool = [position for position, row in enumerate(examples) if row.is_in(subset)]
    if not pool:
        raise UserError(f"{title} has no {subset} test examples. Choose another --subset or --task.")
    capitals = _corpus_capitals(examples)
    # A group's name (from `data.group_column`) may be a user id, so only a number is saved for it.
    names = dict.fromkeys(row.group for row in examples if row.group is not None)
    groups: dict[str | None, int] = {name: number for number, name in enumerate(names)}
    return [
        Candidate(
            title,
            examples[position].id,
            label,
            reply_columns(examples[position].messages, texts[position], capitals),
            groups.get(examples[position].group),
        )
        for position in random.Random(seed).sample(pool, min(samples, len(pool)))
        for label, texts in replies.items()
    ]


def _corpus_capitals(examples: Sequence[Prediction]) -> dict[str, str]:
    return usual_capitals({text for row in examples for text in (*row.context, row.reference)})


def sample_run_conversations(
    runs: Sequence[Results], systems: Sequence[str], tasks: Sequence[str], samples: int, seed: int
) -> list[Candidate]:
    """Draw up to `samples` openings from each task, and return every chosen system's conversations.

    Empty `tasks` means all tasks. Empty `systems` means the trained systems.
    """
    _require_choices(runs, systems, tasks, corpus_system=PEOPLE)
    for run in runs:
        if not any(results.conversations for results in run.records["model"].tasks.values()):
            raise UserError(
                f"{run.folder.path} holds no conversations. To get some, use "
                "`retort eval RUN conversations=self`."
            )
    systems = systems or [name for run in runs for name in run.trained_systems]
    candidates = []
    for (corpus, task), members in runs_by_table(runs).items():
        if tasks and task not in tasks:
            continue
        by_setup = entries_by_setup(find_entries(members, task))
        require_one_setup(f"{corpus} {task}", len(by_setup))
        for entries in by_setup.values():
            if chosen := [entry for entry in entries if entry.system in systems]:
                openings = transcripts_by_opening(chosen, with_people=PEOPLE in systems)
                examples = [row for row in members[0].predictions("model") if row.task == task]
                candidates += sample_openings(f"{corpus} {task}", openings, examples, samples, seed)
    if not candidates:
        raise UserError("No run holds conversations of a chosen --system on a chosen --task.")
    return candidates


def require_one_setup(title: str, setups: int) -> None:
    if setups > 1:
        raise UserError(
            f"The {title} conversations differ in their openings, their number of turns or their partner. "
            "That would show raters which runs they come from, so rate each kind on its own sheets."
        )


def sample_openings(
    title: str,
    openings: Sequence[Sequence[Transcript]],
    examples: Sequence[Prediction],
    samples: int,
    seed: int,
) -> list[Candidate]:
    """Sample from the openings that all systems continued. `examples` show how the corpus spells names."""
    systems = max(map(len, openings))
    pool = [transcripts for transcripts in openings if len(transcripts) == systems]
    capitals, candidates = _corpus_capitals(examples), []
    for transcripts in random.Random(seed).sample(pool, min(samples, len(pool))):
        # The corpus's own dialogues are often shorter, which would reveal them. So all are cut to one length.
        length = min(len(transcript.conversation.messages) for transcript in transcripts)
        for transcript in transcripts:
            cut = replace(transcript.conversation, messages=transcript.conversation.messages[:length])
            shown = {CONVERSATION_COLUMN: conversation_cell(cut, capitals)}
            candidates.append(Candidate(title, cut.id, transcript.label, shown))
    return candidates


def sample_chats(folders: Sequence[Path], samples: int, seed: int) -> list[Candidate]:
    """Sample people's chats from a `retort serve --rate` folder, or from one folder of texts per system."""
    if len(folders) == 1 and (live := LiveFolder(folders[0])).setup_file.is_file():
        return _sample_live_conversations(live, samples, seed)
    systems = {folder.resolve().name: folder for folder in folders}
    if len(systems) < len(folders):
        raise UserError(
            "Each folder of conversations needs a different name, because that name identifies its system."
        )
    candidates = []
    for system, folder in systems.items():
        files = sorted(path for path in folder.glob("*") if path.suffix.lower() == ".txt")
        if not files:
            raise UserError(
                f"{folder} has no .txt files. Give only runs, or only folders with one file per conversation."
            )
        for path in random.Random(seed).sample(files, min(samples, len(files))):
            turns = [line.strip() for line in read_lines(path) if line.strip()]
            if not turns:
                raise UserError(f"{path} is empty.")
            candidates.append(
                Candidate(CONVERSATIONS, path.name, system, {CONVERSATION_COLUMN: "\n".join(turns)})
            )
    return candidates


def _sample_live_conversations(folder: LiveFolder, samples: int, seed: int) -> list[Candidate]:
    setup = folder.read_setup()
    graded = [answer for answer in folder.read_answers(setup) if isinstance(answer, GradedConversation)]
    if not graded:
        raise UserError(f"{folder.path} holds no graded conversations.")
    title, candidates = f"{CONVERSATIONS} {setup.task}", []
    for system in setup.systems:
        pool = [answer for answer in graded if answer.system == system]
        for answer in random.Random(seed).sample(pool, min(samples, len(pool))):
            turns = [
                f"{LIVE_LABELS[message.role]}: {' '.join(message.content.split())}"
                for message in shown_messages(answer.messages, setup.task)
            ]
            candidates.append(
                Candidate(title, answer.conversation_id, system, {CONVERSATION_COLUMN: "\n".join(turns)})
            )
    return candidates
