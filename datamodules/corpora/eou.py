"""Text files with one dialogue per line, in which `__eou__` ends or separates the utterances."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice

from datamodules.corpora.faults import check_turn_count, warn_about_lines
from datamodules.corpora.sources import Source
from datamodules.dialogue import Dialogue
from retort_core.errors import UserError

EOU = re.compile("__eou__", re.IGNORECASE)
_LINES_SNIFFED = 50


def has_eou(source: Source) -> bool:
    """Return whether `__eou__` occurs near the start of the file."""
    return any(EOU.search(line) for _, line in islice(source.nonblank_lines(), _LINES_SNIFFED))


def split_lines(
    lines: Iterable[tuple[int, str]], source: Source, separator: re.Pattern[str] = EOU
) -> Iterator[tuple[int, tuple[str, ...]]]:
    """Yield each line's number and utterances."""
    lines_with_empty_turns = []
    clean_turn: Callable[[str], str] = (
        str.strip if separator.pattern == EOU.pattern else partial(without_separators, separator=separator)
    )
    for number, line in lines:
        parts = list(map(clean_turn, separator.split(line)))
        if not parts[-1]:
            parts.pop()
        utterances = tuple(filter(None, parts))
        if not utterances:
            raise UserError(f"{source}, line {number}: this dialogue has no text.")
        if len(utterances) < len(parts):
            lines_with_empty_turns.append(number)
        check_turn_count(len(utterances), source, number)
        yield number, utterances
    warn_about_lines(source, lines_with_empty_turns, "empty utterances were left out.")


def lines_with_separator(source: Source, separator: re.Pattern[str] = EOU) -> Iterator[tuple[int, str]]:
    """Yield the numbered lines that contain a separator, and warn about the rest.

    Do not use this for a file that is aligned line by line with another file, since it skips lines.
    """
    skipped_lines = []
    for number, line in source.nonblank_lines():
        if separator.search(line):
            yield number, line
        else:
            skipped_lines.append(number)
    warn_about_lines(
        source, skipped_lines, "left out, because a dialogue needs a separator between its turns."
    )


def read_eou(source: Source, language: str) -> Iterator[Dialogue]:
    return (
        Dialogue({language: utterances})
        for _, utterances in split_lines(lines_with_separator(source), source)
    )


def split_turns(text: str, separator: re.Pattern[str]) -> list[str]:
    return [turn for part in separator.split(text) if (turn := without_separators(part, separator))]


def without_separators(turn: str, separator: re.Pattern[str]) -> str:
    """Return a turn's text without `separator` and without `__eou__`."""
    if "__" not in turn and not separator.search(turn):
        return turn.strip()
    pieces = separator.split(turn)
    return " ".join(filter(None, (part.strip() for piece in pieces for part in EOU.split(piece))))
