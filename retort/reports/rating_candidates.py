"""The items for rating sheets: sampled replies of runs, or whole conversations."""

import random
from collections.abc import Mapping, Sequence
from pathlib import Path

from evaluation.predictions import Prediction
from evaluation.ratings.collection import shown_messages
from evaluation.ratings.conversation_sheets import CONVERSATION_COLUMN, LIVE_LABELS
from evaluation.ratings.live_folder import GradedConversation, LiveFolder
from evaluation.ratings.sheets import CONVERSATIONS, Candidate, reply_columns, usual_capitals
from retort.reports.replies import read_replies
from retort.reports.runs import find_entries, runs_by_table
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
    for task in tasks:
        require_choice("--task", task, dict.fromkeys(name for run in runs for name in run.tasks))
    for system in systems:
        require_choice(
            "--system", system, [*dict.fromkeys(name for run in runs for name in run.systems), REFERENCE]
        )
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
    capitals = usual_capitals({text for row in examples for text in (*row.context, row.reference)})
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


def sample_conversations(folders: Sequence[Path], samples: int, seed: int) -> list[Candidate]:
    """Sample conversations from a `retort serve --rate` folder, or from one folder of texts per system."""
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
            raise UserError(f"{folder} has no .txt files. Give a folder with one file per conversation.")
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
