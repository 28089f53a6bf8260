"""Scoring filled-in rating sheets: each system's mean ratings, their differences, and rater agreement.

A system is a way of replying, such as a model or a baseline. An item is one row of a sheet. The sheets are
blind, and `key` is their answer key, which records the systems that wrote each item.
"""

import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import combinations, product
from pathlib import Path
from statistics import fmean
from typing import Any

from sklearn.metrics import cohen_kappa_score

from evaluation.ratings.conversation_sheets import CONVERSATION_COLUMN, conversation_in_cell
from evaluation.ratings.criteria import SCALE
from evaluation.ratings.gaps import RatingGap, rating_gaps
from evaluation.ratings.sheets import (
    CONVERSATIONS,
    EMPTY_REPLY,
    SHEETS_FOLDER,
    Key,
    context_messages,
    item_id,
)
from evaluation.scores.published import Published, published_ratings
from retort_core.errors import UserError
from retort_core.tables import read_table
from retort_core.terminal import unescape_controls

Ratings = dict[tuple[str, str], int]  # one rater's grades, by item and criterion

_GRADE = re.compile(r"'?([0-2])(?:[.,]0+)?(?:[eE]\+?0+)?")  # accepts any spreadsheet number format


@dataclass(frozen=True)
class RatingResults:
    means: dict[str, dict[str, dict[str, float]]]  # by task, system and criterion; `n` counts rated items
    kappa: dict[str, float]  # by criterion and `overall`; absent where it is undefined
    unrated: dict[str, int]  # the number of blank cells in each sheet
    gaps: dict[str, dict[str, list[RatingGap]]]  # by task and criterion
    published: dict[str, list[Published]]  # by task


def sheets_in(folder: Path) -> list[Path]:
    """Return the folder's sheets.

    Workbooks such as .xlsx cannot be read. They are listed anyway, so that reading them raises an error and
    no rater's work is skipped silently.
    """
    sheets = [
        path
        for path in sorted((folder / SHEETS_FOLDER).glob("*"))
        if path.suffix.lower() in (".csv", ".tsv", ".txt", ".gz", ".xlsx", ".xls", ".ods", ".numbers")
        and not path.name.lower().startswith((".", "~$", "instructions"))
    ]
    if not sheets:
        raise UserError(
            f"{folder / SHEETS_FOLDER} holds no sheets. Put the sheets there, or list their files after the "
            "folder on the command line."
        )
    return sheets


def score_sheets(key: Key, sheets: Sequence[Path]) -> RatingResults:
    """Score the sheets, one for each rater. Blank cells are skipped and counted."""
    raters = {str(sheet): read_ratings(sheet, key) for sheet in sheets}
    if not any(raters.values()):
        raise UserError(f"There are no ratings yet in {', '.join(raters)}.")
    criterion_sets = {**{name: [name] for name in key.criteria}, "overall": key.criteria}
    kappas = {name: _mean_kappa(list(raters.values()), criteria) for name, criteria in criterion_sets.items()}
    means = _means(key, list(raters.values()))
    return RatingResults(
        means=means,
        kappa={name: kappa for name, kappa in kappas.items() if kappa is not None},
        unrated={sheet: len(key.sources) * len(key.criteria) - len(rated) for sheet, rated in raters.items()},
        gaps={
            task: {
                name: rating_gaps(_grades(key, list(raters.values()), task, name)) for name in key.criteria
            }
            for task in means
        },
        published={task: published_for(task, key.criteria) for task in means},
    )


def read_ratings(sheet: Path, key: Key) -> Ratings:
    ratings: Ratings = {}
    lines: dict[str, int] = {}
    for row in read_table(sheet, ["item", *key.criteria]):
        item, place = row.cells["item"].lstrip("'").lower(), f"{sheet}, line {row.line}"
        if item not in key.sources:
            if not any(row.cells[name] for name in key.criteria):
                continue  # a row that holds only a rater's remark
            raise UserError(f"{place}: {key.path} has no item {item!r}. Is the sheet from another export?")
        if item in lines:
            raise UserError(
                f"{place}: item {item} is on line {lines[item]} too. Use a separate file for each rater."
            )
        lines[item] = row.line
        for name in key.criteria:
            if cell := row.cells[name]:
                grade = _GRADE.fullmatch(unicodedata.normalize("NFKC", cell))
                if grade is None:
                    raise UserError(f"{place} (item {item}): {name} must be 0, 1 or 2, not {cell!r}.")
                ratings[item, name] = int(grade[1])
    return ratings


def read_texts(sheets: Sequence[Path], key: Key) -> dict[str, tuple[list[dict[str, str]], str]]:
    """Read each item's messages and reply from sheets of single replies."""
    return {
        item: (context_messages(shown["context"]), "" if shown["reply"] == EMPTY_REPLY else shown["reply"])
        for item, shown in _original_cells(sheets, key, ["context", "reply"]).items()
    }


def rated_conversations(key: Key, sheets: Sequence[Path]) -> list[dict[str, Any]]:
    """Read sheets of whole conversations, as the records that `retort agreement` takes.

    A conversation that several systems held word for word was rated once, and gives a record for each.
    """
    raters, records = [read_ratings(sheet, key) for sheet in sheets], []
    (criterion,) = key.criteria
    for item, shown in sorted(_original_cells(sheets, key, [CONVERSATION_COLUMN]).items()):
        ratings = [rater[item, criterion] for rater in raters if (item, criterion) in rater]
        for title, system in key.sources[item] if ratings else ():
            task = "" if title == CONVERSATIONS else title.rpartition(" ")[2]
            conversation = conversation_in_cell(shown[CONVERSATION_COLUMN], key.examples[item], task)
            if conversation is None:
                raise UserError(
                    f"{key.path.parent}: the turns of the bot in {key.examples[item]} of {system} are "
                    "unknown. Metrics need transcripts in which each line starts with `Person: ` or `Bot: `."
                )
            rated = {"rating": ratings, "system": system, "set": f"{title} {criterion}"}
            records.append(asdict(conversation) | rated)
    if not records:
        raise UserError(f"There are no ratings yet in {', '.join(map(str, sheets))}.")
    return records


def _original_cells(sheets: Sequence[Path], key: Key, columns: Sequence[str]) -> dict[str, dict[str, str]]:
    """Return the text that was exported for each item on the sheets, by column.

    The answer key holds no text. An item's id is a hash of its original text, so text that a rater has edited
    no longer matches the id.
    """
    texts, locations = {}, {}
    for sheet in sheets:
        for row in read_table(sheet, ["item", *columns]):
            if (item := row.cells["item"].lstrip("'").lower()) not in key.sources:
                continue
            locations[item] = f"{sheet}, line {row.line}"
            for cells in product(*(_possible_originals(row.cells[column]) for column in columns)):
                shown = dict(zip(columns, cells, strict=True))
                if item_id(key.seed, key.sources[item][0][0], key.examples[item], shown) == item:
                    texts[item] = shown
    if item := next((item for item in locations if item not in texts), ""):
        raise UserError(
            f"{locations[item]}: the text of item {item} has been edited, and no sheet has the original "
            "text. Add an unedited copy of an exported sheet."
        )
    return texts


def _possible_originals(cell: str) -> set[str]:
    """Return a cell's possible original texts. Writing a sheet escapes the text, and reading strips it."""
    return {
        guess
        for text in (cell, cell.removeprefix("'"), f"{cell} ")
        for guess in (text, unescape_controls(text))
    }


def _means(key: Key, raters: Sequence[Ratings]) -> dict[str, dict[str, dict[str, float]]]:
    """Return each system's mean ratings. Every item has the same weight, whatever its number of raters."""
    rated: dict[tuple[str, str], list[Mapping[str, float]]] = {}
    for item, sources in key.sources.items():
        grades = {
            name: [rater[item, name] for rater in raters if (item, name) in rater] for name in key.criteria
        }
        if item_means := {name: fmean(given) for name, given in grades.items() if given}:
            for source in sources:
                rated.setdefault(source, []).append(item_means)
    means: dict[str, dict[str, dict[str, float]]] = {}
    for (task, system), items in rated.items():
        columns = {name: [item[name] for item in items if name in item] for name in key.criteria}
        system_means = {name: fmean(column) for name, column in columns.items() if column}
        means.setdefault(task, {})[system] = {"n": len(items), **system_means}
    return means


def _grades(
    key: Key, raters: Sequence[Ratings], task: str, criterion: str
) -> dict[str, dict[str, list[float]]]:
    """Collect each rater's grade by system and example, with NaN for a blank.

    An example's name is prefixed with its group, if any, so that `rating_gaps` resamples whole groups.
    """
    grades: dict[str, dict[str, list[float]]] = {}
    for item, sources in key.sources.items():
        for item_task, system in sources:
            if item_task == task:
                given = [rater.get((item, criterion), math.nan) for rater in raters]
                group = f"group {key.groups[item]}:" if item in key.groups else ""
                grades.setdefault(system, {})[group + key.examples[item]] = given
    return grades


def published_for(title: str, criteria: Sequence[str]) -> list[Published]:
    """Look up published human ratings. `title` is a corpus and a task, such as "dailydialog en-en"."""
    corpus, _, task = title.rpartition(" ")
    # Conversations with people belong to no corpus. Only XDailyDialog's authors published ratings of them.
    return published_ratings("xdailydialog" if corpus == CONVERSATIONS else corpus, task, criteria)


def _mean_kappa(raters: Sequence[Ratings], criteria: Sequence[str]) -> float | None:
    """Return Cohen's kappa with linear weights, averaged over the rater pairs for which it is defined."""
    kappas = []
    for first, second in combinations(raters, 2):
        shared = [cell for cell in first if cell in second and cell[1] in criteria]
        first_grades, second_grades = [first[cell] for cell in shared], [second[cell] for cell in shared]
        if len({*first_grades, *second_grades}) > 1:
            kappas.append(cohen_kappa_score(first_grades, second_grades, labels=SCALE, weights="linear"))
    return fmean(kappas) if kappas else None
