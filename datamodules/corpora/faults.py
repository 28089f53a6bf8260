"""Checks and warnings that all readers share."""

import logging
import re
from collections.abc import Collection, Sequence

from datamodules.corpora.sources import Source
from datamodules.dialogue import ReadRequest
from retort_core.errors import UserError, require

log = logging.getLogger(__name__)

MAX_TURNS = 1_000
_MAX_LISTED_LINES = 20
_MAX_LISTED_FILES = 3


def name_lines(numbers: Sequence[int], unit: str = "line") -> str:
    """Format line numbers for a message, as in "lines 3, 7"."""
    if len(numbers) == 1:
        return f"{unit} {numbers[0]}"
    more = f" and {len(numbers) - _MAX_LISTED_LINES:,} more" if len(numbers) > _MAX_LISTED_LINES else ""
    return f"{unit}s {', '.join(map(str, numbers[:_MAX_LISTED_LINES]))}{more}"


def warn_about_lines(file: Source, numbers: Collection[int], fault: str) -> None:
    """Log one warning for all the lines that have the same fault. Log nothing if `numbers` is empty."""
    # `file` may be several files joined together, so find the file and line of each number.
    by_file: dict[Source, list[int]] = {}
    for part, number in map(file.locate, sorted(set(numbers))):
        by_file.setdefault(part, []).append(number)
    places = [f"{part}, {name_lines(lines, part.unit)}" for part, lines in by_file.items()]
    if len(places) > _MAX_LISTED_FILES:
        places[_MAX_LISTED_FILES:] = [f"and {len(places) - _MAX_LISTED_FILES:,} more files"]
    if places:
        log.warning("%s: %s", "; ".join(places), fault)


def check_turn_count(count: int, file: Source, line: int, advice: str = "") -> None:
    if count > MAX_TURNS:
        raise file.error(line, f"{count:,} turns in one dialogue; the limit is {MAX_TURNS:,}.{advice}")


def check_same_length(file: object, length: int, other: object, other_length: int) -> None:
    if length != other_length:
        raise UserError(
            f"{file} has {length:,} lines of text and {other} has {other_length:,}. "
            "Line N must be the same dialogue in both."
        )


def require_languages(
    request: ReadRequest, present: Collection[str], corpus: object, advice: str = ""
) -> list[str]:
    """Raise UserError if the corpus lacks a requested language. Return the requested ones, lower-cased."""
    languages = list(dict.fromkeys(language.strip().lower() for language in request.languages))
    for language in languages:
        if language not in present:
            raise UserError(
                f"data.tasks asks for {language}, but {corpus} has only {', '.join(sorted(present))}.{advice}"
            )
    return languages


def language_code(value: str) -> str:
    """Validate `data.language`, and return it in lower case."""
    code = value.strip().lower()
    require(bool(re.fullmatch("[a-z]{2,3}", code)), "data.language", value, "a code such as en or fr")
    return code
