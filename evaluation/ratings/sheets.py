"""Blind, shuffled rating sheets, and the key that says which system wrote what."""

import hashlib
import json
import random
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evaluation.ratings.capitals import with_capitals
from evaluation.ratings.criteria import CRITERIA, instructions
from evaluation.spreadsheets import csv_text
from retort_core.errors import UserError
from retort_core.files import atomic_path, write_json, write_text

KEY_FORMAT = 1
KEY_FILE = "key.json"
SHEETS_FOLDER = "sheets"
CONVERSATIONS = "conversations"  # what a key names in place of a corpus, for transcripts
EMPTY_REPLY = "(empty reply)"
ROLE_LABELS = {"user": "A", "assistant": "B", "system": "Background (not spoken)", "tool": "Tool output"}

_LOOSE_MARK = re.compile(r" (?=[.,!?;:]+(?: |$))")
_LOOSE_APOSTROPHE = re.compile(r"(?<=\w) ?’ (?=\w)")
_LOOSE_HAN = re.compile("(?<=[\u3000-\u9fff\uff00-\uffef]) (?=[\u3000-\u9fff\uff00-\uffef])")


@dataclass(frozen=True)
class Candidate:
    """One thing to be rated."""

    task: str
    example: str
    system: str
    shown: dict[str, str]  # by column; all that a rater sees
    group: int | None = None  # the number of the dialogue's group, which is resampled as a whole


def reply_columns(
    context: Sequence[Mapping[str, str]], reply: str, capitals: Mapping[str, str]
) -> dict[str, str]:
    """Lay out a reply and its context's messages for a rater. The speaker who replies is B."""
    turns = [f"{ROLE_LABELS[message['role']]}: {tidy_spacing(message['content'])}" for message in context]
    return {"context": "\n".join(turns), "reply": with_capitals(tidy_spacing(reply), capitals) or EMPTY_REPLY}


def context_messages(column: str) -> list[dict[str, str]]:
    """Read back the context that `reply_columns` laid out."""
    roles = {label: role for role, label in ROLE_LABELS.items()}
    turns = (line.partition(": ") for line in column.split("\n") if line)
    return [{"role": roles[label], "content": text} for label, _, text in turns]


def tidy_spacing(text: str) -> str:
    """Spacing left by a corpus's or a model's tokenizer would give the system away."""
    text = _LOOSE_MARK.sub("", " ".join(text.split()))
    return _LOOSE_HAN.sub("", _LOOSE_APOSTROPHE.sub("’", text))


def write_sheets(folder: Path, candidates: Iterable[Candidate], criteria: str, raters: int, seed: int) -> int:
    """Writes every rater's sheet and the key, and returns the number of rows in a sheet.

    Where several systems gave the same reply to an example, it is rated once and counts for each.
    """
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} exists already and may hold ratings. Choose a new folder.")
    items: dict[str, dict[str, Any]] = {}
    shown: dict[str, dict[str, str]] = {}
    for candidate in candidates:
        item = item_id(seed, candidate.task, candidate.example, candidate.shown)
        items.setdefault(item, {"task": candidate.task, "example": candidate.example, "systems": []})
        if candidate.group is not None:
            items[item]["group"] = candidate.group
        items[item]["systems"].append(candidate.system)
        shown[item] = candidate.shown

    names = [criterion.name for criterion in CRITERIA[criteria]]
    header = ["item", *next(iter(shown.values())), *names]
    shuffler = random.Random(seed)
    with atomic_path(folder.resolve()) as temporary:
        for rater in range(1, raters + 1):
            order = shuffler.sample(sorted(items), len(items))
            rows = [[item, *shown[item].values(), *[""] * len(names)] for item in order]
            # Without the byte order mark, Excel misreads UTF-8.
            write_text(temporary / SHEETS_FOLDER / f"rater-{rater}.csv", "\ufeff" + csv_text([header, *rows]))
        write_text(temporary / SHEETS_FOLDER / "instructions.txt", instructions(criteria))
        write_json(
            temporary / KEY_FILE, {"format": KEY_FORMAT, "criteria": names, "seed": seed, "items": items}
        )
    return len(items)


def item_id(seed: int, task: str, example: str, shown: dict[str, str]) -> str:
    """Says nothing of the system, matches no other export's item by accident, and is no number or date."""
    content = json.dumps([seed, task, example, shown])
    return "x" + hashlib.sha256(content.encode()).hexdigest()[:11]
