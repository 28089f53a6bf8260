"""Replies with people's ratings, by set: from a file of records, or from filled-in rating sheets."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from datamodules.corpora.custom.values import (
    BadRecord,
    fields_shown,
    id_of,
    list_in,
    number_of,
    shown,
    structure_in,
    text_of,
)
from datamodules.example_files import FURTHER_REFERENCE_FIELDS, ExampleFile, references_in
from evaluation.protocols import scoring_language
from evaluation.ratings.agreement import Rated
from evaluation.ratings.scoring import Key, read_ratings, read_texts
from retort.run.results import REFERENCE
from retort_core.errors import UserError
from retort_core.tables import fold_name

_NEEDED = ("context", "reply", "rating")
_REFERENCES = ("reference", *FURTHER_REFERENCE_FIELDS)


def rated_records(path: Path, task: str | None) -> dict[str, list[Rated]]:
    """Without a `task`, each set's follows the script of its replies."""
    records = ExampleFile(path, (*_NEEDED, *_REFERENCES, "set")).records
    if not records:
        raise UserError(f"{path} holds no records. Give JSON Lines or a table with {', '.join(_NEEDED)}.")
    sets: dict[str, list[tuple[list[str], str, list[str], list[float]]]] = {}
    means = []
    for where, record in records:
        try:
            fields = _fields(where, record)
        except BadRecord as error:
            raise UserError(f"{where}: {error}") from error
        sets.setdefault(id_of(record.get("set")) or "all", []).append(fields)
        means.append(fmean(fields[-1]))
    if not fields[1] and _ends_in_a_summary(means):
        raise UserError(f"{where}: this has no reply, and the sum or mean of the ratings above. Delete it.")
    languages = {name: scoring_language(reply for _, reply, _, _ in rows) for name, rows in sets.items()}
    return {
        name: [Rated(task or f"{languages[name]}-{languages[name]}", *fields) for fields in rows]
        for name, rows in sets.items()
    }


def _ends_in_a_summary(ratings: list[float]) -> bool:
    """As a spreadsheet may. It rounds a mean, and a single rating is its own sum."""
    *above, last = ratings
    return len(set(above)) > 1 and min(abs(last - sum(above)), abs(last - fmean(above))) <= 0.005


def _fields(where: str, record: Any) -> tuple[list[str], str, list[str], list[float]]:
    if not isinstance(record, dict):
        raise BadRecord(f"this is no record with {', '.join(_NEEDED)}.")
    if missing := [name for name in _NEEDED if name not in record]:
        raise BadRecord(f"there is no {missing[0]}. The fields are:{fields_shown(record)}".rstrip())
    turns = list_in(record["context"])
    context = [text_of(turn).strip() for turn in ([record["context"]] if turns is None else turns)]
    if not any(context):
        raise BadRecord("the context is blank.")
    given = structure_in(record["rating"], of_numbers=True)
    # A gap in a list is a rater who skipped this reply.
    ratings = [number_of(one) for one in (given if isinstance(given, list) else [given]) if one is not None]
    if not ratings or None in ratings:
        raise BadRecord(f"the rating must be a number, or a list with each rater's, not {shown(given)}.")
    references = [text for name in _REFERENCES for text in references_in(where, record.get(fold_name(name)))]
    return context, text_of(record["reply"]).strip(), references, [one for one in ratings if one is not None]


def rated_sheets(key: Key, sheets: Sequence[Path]) -> dict[str, list[Rated]]:
    """A set for each task and criterion. An example has a reference if that was on the sheets too."""
    raters, texts = [read_ratings(sheet, key) for sheet in sheets], read_texts(sheets, key)
    references = {
        (task, key.examples[item]): texts[item][1]
        for item in texts
        for task, system in key.sources[item]
        if system == REFERENCE
    }
    sets: dict[str, list[Rated]] = {}
    for criterion in key.criteria:
        for item in sorted(texts):
            if ratings := [float(rater[item, criterion]) for rater in raters if (item, criterion) in rater]:
                (task, _), example = key.sources[item][0], key.examples[item]
                # Against itself, the reference would flatter every score that compares the two.
                is_reference = all(system == REFERENCE for _, system in key.sources[item])
                known = (
                    [] if is_reference or (task, example) not in references else [references[task, example]]
                )
                messages, reply = texts[item]
                context = [message["content"] for message in messages]
                rated = Rated(task.rpartition(" ")[2], context, reply, known, ratings, messages)
                sets.setdefault(f"{task} {criterion}", []).append(rated)
    if not sets:
        raise UserError(f"There are no ratings yet in {', '.join(map(str, sheets))}.")
    return sets
