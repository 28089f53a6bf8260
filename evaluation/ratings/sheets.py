"""Blind, shuffled rating sheets, and the answer key that records which system wrote each reply.

A system is a way of replying, such as a model or a baseline. An item is one row of a sheet.
"""

import hashlib
import json
import random
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evaluation.ratings.criteria import CRITERIA, DIALOGUE_LEVEL, instructions
from evaluation.spreadsheets import csv_text
from retort_core.errors import UserError
from retort_core.files import atomic_path, read_versioned_json, write_json, write_text

KEY_FORMAT = 1
KEY_FILE = "key.json"
SHEETS_FOLDER = "sheets"
CONVERSATIONS = "conversations"  # stands for the corpus in `Candidate.task` if a conversation is not a run's
EMPTY_REPLY = "(empty reply)"
# The label that a rater sees for each chat role.
ROLE_LABELS = {"user": "A", "assistant": "B", "system": "Background (not spoken)", "tool": "Tool output"}

_SPACE_BEFORE_PUNCTUATION = re.compile(r" (?=[.,!?;:]+(?: |$))")
_SPACED_APOSTROPHE = re.compile(r"(?<=\w) ?’ (?=\w)")
_SPACE_WITHIN_CJK = re.compile("(?<=[\u3000-\u9fff\uff00-\uffef]) (?=[\u3000-\u9fff\uff00-\uffef])")
_WORD = re.compile(r"[^\W\d_]+")
_SENTENCE_START = re.compile(r"(?:^|[.!?]\s)\W*(?=\w)")


@dataclass(frozen=True)
class Candidate:
    """A reply or a conversation to be rated."""

    task: str  # the corpus and the language pair, such as "dailydialog en-en"
    example: str
    system: str
    shown: dict[str, str]  # everything that a rater sees, by column
    group: int | None = (
        None  # related dialogues share a number, and significance tests resample them together
    )


@dataclass(frozen=True)
class Key:
    """The answer key, which records which system wrote each item on a folder's sheets."""

    path: Path
    criteria: list[str]
    sources: dict[str, list[tuple[str, str]]]  # by item, each task and system that gave this reply
    examples: dict[str, str]  # by item, the id of the test example
    seed: int
    groups: dict[str, int]  # by item, its `Candidate.group`, if it has one

    @classmethod
    def in_folder(cls, folder: Path) -> "Key":
        """Read a folder's key. `folder` may also be the key's own file."""
        path = folder if folder.suffix.lower() == ".json" else folder / KEY_FILE
        if not path.is_file():
            raise UserError(f"{folder} was not written by `retort ratings export`: there is no {path}.")
        content = read_versioned_json(path, KEY_FORMAT)
        try:
            sources = {
                item: [(entry["task"], system) for system in entry["systems"]]
                for item, entry in content["items"].items()
            }
            examples = {item: entry["example"] for item, entry in content["items"].items()}
            groups = {item: entry["group"] for item, entry in content["items"].items() if "group" in entry}
            return cls(path, list(content["criteria"]), sources, examples, content["seed"], groups)
        except (KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{path} is not the key of a ratings export.") from error

    @property
    def rates_conversations(self) -> bool:
        """Whether each item is a whole conversation, and not a single reply."""
        return self.criteria == [criterion.name for criterion in CRITERIA[DIALOGUE_LEVEL]]

    def changes(self, candidates: Iterable[Candidate], criteria: str) -> list[str]:
        """Describe how the sheets differ from the sheets that these candidates and criteria would give.

        An item's id is a hash of everything that the rater sees, so the sheets themselves are not read.
        """
        written, wanted = defaultdict[str, set[str]](set), defaultdict[str, set[str]](set)
        for item, sources in self.sources.items():
            for _, system in sources:
                written[system].add(item)
        for candidate in candidates:
            wanted[candidate.system].add(
                item_id(self.seed, candidate.task, candidate.example, candidate.shown)
            )
        # A system that the key does not name may have been renamed, so it is matched by its items.
        unmatched_item_sets = [items for system, items in written.items() if system not in wanted]
        systems = [
            system
            for system, items in wanted.items()
            if items not in ([written[system]] if system in written else unmatched_item_sets)
        ]
        changes = [f"the examples and replies of {', '.join(systems)}"] if systems else []
        if self.criteria != [criterion.name for criterion in CRITERIA[criteria]]:
            changes.append(f"the criteria {criteria}")
        return changes


def reply_columns(
    context: Sequence[Mapping[str, str]], reply: str, capitals: Mapping[str, str]
) -> dict[str, str]:
    """Lay out a reply and its context's messages for a rater. The speaker who replies is B.

    `capitals` is the result of `usual_capitals`.
    """
    return {"context": context_column(context), "reply": blind_reply(reply, capitals)}


def context_column(messages: Sequence[Mapping[str, str]]) -> str:
    """Lay out the messages that were given to every system, one on each line."""
    return "\n".join(
        f"{ROLE_LABELS[message['role']]}: {tidy_spacing(message['content'])}" for message in messages
    )


def blind_reply(reply: str, capitals: Mapping[str, str]) -> str:
    """Return a reply as a rater sees it, with no spacing or letter case that would reveal its system."""
    return with_capitals(tidy_spacing(reply), capitals) or EMPTY_REPLY


def context_messages(column: str) -> list[dict[str, str]]:
    """Parse the text that `context_column` wrote."""
    roles = {label: role for role, label in ROLE_LABELS.items()}
    turns = (line.partition(": ") for line in column.split("\n") if line)
    return [{"role": roles[label], "content": text} for label, _, text in turns]


def tidy_spacing(text: str) -> str:
    """Remove the extra spaces that a tokenizer leaves, since they would reveal the system to a rater."""
    text = _SPACE_BEFORE_PUNCTUATION.sub("", " ".join(text.split()))
    return _SPACE_WITHIN_CJK.sub("", _SPACED_APOSTROPHE.sub("’", text))


def usual_capitals(texts: Iterable[str]) -> dict[str, str]:
    """Map lower-case words to their usual spelling, if that has capitals mid-sentence, as names do."""
    forms: Counter[str] = Counter()
    for text in texts:
        starts = {match.end() for match in _SENTENCE_START.finditer(text)}
        forms.update(word[0] for word in _WORD.finditer(text) if word.start() not in starts)
    return {
        form.lower(): form
        for form in sorted(forms, key=lambda variant: (forms[variant], variant))
        if forms[form] > forms[form.lower()]
    }


def with_capitals(text: str, usual: Mapping[str, str]) -> str:
    """Add capitals to a reply that has none, since all-lower-case text would reveal its system."""
    if text != text.lower():
        return text
    starts = {match.end() for match in _SENTENCE_START.finditer(text)}
    return _WORD.sub(
        lambda word: usual.get(word[0], word[0].capitalize() if word.start() in starts else word[0]), text
    )


def write_sheets(folder: Path, candidates: Iterable[Candidate], criteria: str, raters: int, seed: int) -> int:
    """Write every rater's sheet and the key, and return the number of rows in a sheet.

    If several systems gave the same reply to an example, the reply is rated once and counts for each system.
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
    """Return an id that hides the system and is unique across exports.

    The leading letter keeps a spreadsheet from reading the id as a number or a date.
    """
    content = json.dumps([seed, task, example, shown])
    return "x" + hashlib.sha256(content.encode()).hexdigest()[:11]
