"""Readers of rated replies, from a file of records or from filled-in rating sheets.

A set is a named group of rated replies. `retort agreement` correlates metrics with ratings within each set.
"""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from datamodules.corpora.custom.values import BadRecord, id_of, list_in, repaired, text_of
from datamodules.example_files import Record, references_in
from evaluation.protocols import scoring_language
from evaluation.ratings.agreement import Rated, context_words
from evaluation.ratings.scoring import read_ratings, read_texts
from evaluation.ratings.sheets import Key
from retort.reports.rating_records import REFERENCES, FieldNames, Records, ratings_in
from retort.run.results import REFERENCE
from retort_core.errors import UserError


def rated_replies(records: Records, task: str | None, named: Mapping[str, str]) -> dict[str, list[Rated]]:
    """Parse records of rated replies. Records with the same set, context and reply are one reply's ratings.

    Args:
        records: The result of `read_rating_records`.
        task: The replies' task. By default, it is guessed for each set from its replies' writing system.
        named: The user's names for any of the fields context, reply, rating, reference and set.
    """
    fields = FieldNames.of(("context", "reply", "rating"), (*REFERENCES, "set"), named)
    sets: dict[str, list[Rated]] = {}
    means = []
    for where, record in records:
        try:
            set_name, rated = _parse_record(where, record, fields)
        except BadRecord as error:
            raise UserError(f"{where}: {error}") from error
        sets.setdefault(set_name, []).append(rated)
        means.append(fmean(rated.ratings))
    if not rated.reply and _ends_in_a_summary(means):
        raise UserError(
            f"{where}: this looks like a summary row. It has no reply, and its rating is the sum or mean of "
            "the ratings above. Delete it."
        )
    return {name: _merged(rows, task) for name, rows in sets.items()}


def _merged(rows: Sequence[Rated], task: str | None) -> list[Rated]:
    """Merge the records that have the same context and reply, and fill in their `task`."""
    language = scoring_language(row.reply for row in rows)
    replies: dict[tuple[object, ...], list[Rated]] = {}
    for row in rows:
        reply = unicodedata.normalize("NFC", " ".join(row.reply.split()))
        replies.setdefault((context_words(row.context), reply), []).append(row)
    return [
        replace(
            duplicates[0],
            task=task or f"{language}-{language}",
            references=list(dict.fromkeys(text for row in duplicates for text in row.references)),
            ratings=[rating for row in duplicates for rating in row.ratings],
        )
        for duplicates in replies.values()
    ]


def _ends_in_a_summary(ratings: list[float]) -> bool:
    """Return whether the last rating is the sum or the rounded mean of the others, as in a spreadsheet."""
    *above, last = ratings
    return len(set(above)) > 1 and min(abs(last - sum(above)), abs(last - fmean(above))) <= 0.005


def _parse_record(where: str, record: Record, fields: FieldNames) -> tuple[str, Rated]:
    """Read one record's set and its rated reply, whose task is not yet known."""
    values = fields.values_in(record)
    if (turns := list_in(values["context"])) is None:
        turns = [line for line in text_of(values["context"]).splitlines() if line.strip()]
    context = [repaired(text_of(turn)).strip() for turn in turns]
    if not any(context):
        raise BadRecord(f"the {record.written_name(fields.names['context'])} is blank.")
    ratings = ratings_in(values["rating"], record.written_name(fields.names["rating"]))
    references = [text for name in REFERENCES for text in references_in(where, values.get(name))]
    reply = repaired(text_of(values["reply"])).strip()
    return id_of(values.get("set")) or "all", Rated("", context, reply, references, ratings)


def rated_sheets(key: Key, sheets: Sequence[Path], given_task: str | None) -> dict[str, list[Rated]]:
    """Return a set of rated replies for each task and criterion.

    `key` records which system gave each reply on the sheets. A reply gets its example's reference only if
    that reference was itself a reply to rate on the sheets. `given_task` replaces the recorded languages.
    """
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
                # Scoring the reference against itself would inflate every reference-based metric.
                is_reference = all(system == REFERENCE for _, system in key.sources[item])
                item_references = (
                    [] if is_reference or (task, example) not in references else [references[task, example]]
                )
                messages, reply = texts[item]
                context = [message["content"] for message in messages]
                languages = given_task or task.rpartition(" ")[2]
                rated = Rated(languages, context, reply, item_references, ratings, messages)
                sets.setdefault(f"{task} {criterion}", []).append(rated)
    if not sets:
        raise UserError(f"There are no ratings yet in {', '.join(map(str, sheets))}.")
    return sets
